"""The constructor's arguments as BoTorch and Ax pass them."""

from dataclasses import dataclass
from typing import Any

import torch
from botorch.models.transforms.input import Normalize
from torch import Tensor

from funnel_bo._support.tensors import as_float64


@dataclass(frozen=True)
class TrainingData:
    """Such callers have boxes as often as compositions, and maximise noisy outcomes. So unless they say otherwise,
    the metric is Hellinger only if every row is a set of shares, and repeats are averaged."""

    descriptors: Tensor  # (..., n, d)
    energies: Tensor  # (..., n)
    noise: Tensor | None
    metric: str
    ranges: Tensor | None  # (d,); what an input transform would divide by

    @staticmethod
    def read(x: Any, y: Any, y_var: Any, input_transform: Any, metric: str | None) -> "TrainingData | None":
        if x is None and y is None and y_var is None and input_transform is None:
            return None
        if x is None or y is None:
            raise TypeError("train_X and train_Y go together, and train_Yvar and input_transform need them")
        descriptors = as_float64("train_X", x)
        energies = as_float64("train_Y", y)
        if descriptors.ndim not in (2, 3) or energies.shape != (*descriptors.shape[:-1], 1):
            raise ValueError(
                "train_X and train_Y must have shapes (n, d) and (n, 1), with at most one leading axis; got "
                f"{list(descriptors.shape)} and {list(energies.shape)}. For several outputs, use one model for each"
            )
        variances = None if y_var is None else as_float64("train_Yvar", y_var)
        if variances is not None and (variances < 0).any():
            raise ValueError(f"train_Yvar must be at least 0, got {variances.min().item():g}")
        ranges = None if input_transform is None else _ranges(input_transform, descriptors)
        if metric is None:
            are_shares = (descriptors >= 0).all() and ((descriptors.sum(-1) - 1).abs() < 1e-6).all()
            metric = "hellinger" if are_shares and ranges is None else "euclidean"
        if metric == "hellinger" and ranges is not None:
            raise ValueError("an input_transform would distort compositions; in Ax, set input_transform_classes=None")
        return TrainingData(
            descriptors, energies[..., 0], None if variances is None else variances.sqrt(), metric, ranges
        )

    def in_raw_units(self, length_scale: Any) -> Any:
        """`Normalize` amounts to this. Fitted length scales follow each dimension's spread without it."""
        if length_scale is None or self.ranges is None:
            return length_scale
        return as_float64("length_scale", length_scale).to(self.ranges) * self.ranges


def _ranges(transform: Any, descriptors: Tensor) -> Tensor | None:
    """None if the transform changes nothing."""
    if type(transform) is not Normalize:
        raise TypeError(f"input_transform may only be a Normalize, got {type(transform).__name__}; transform the data")
    rows = descriptors.flatten(0, -2)
    if torch.equal(transform(rows), rows):  # which also lets it learn its bounds
        return None
    ends = transform.eval()(torch.stack([rows[0], rows[0] + 1]))
    return 1 / (ends[1] - ends[0]).reshape(-1)
