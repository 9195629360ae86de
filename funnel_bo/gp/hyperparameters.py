"""Everything other than the observations that a posterior depends on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import as_array
from funnel_bo.gp.kernels import ROOTS

NAMES = ("length_scale", "amplitude", "noise")
# The least noise, as a share of the amplitude. Its square stays well above the kernel's rounding error.
NOISE_FLOOR = 1e-5
# Squares of the hyperparameters must fit in float64.
SMALLEST = 1e-100
LARGEST = 1e100


def checked_scale(name: str, value: Any) -> float:
    number = checks.positive(name, value)
    if not SMALLEST <= number <= LARGEST:
        raise ValueError(f"{name} must be from {SMALLEST:g} to {LARGEST:g}, got {number:g}")
    return number


def is_array(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or len(getattr(value, "shape", ())) > 0


def _checked_length_scale(value: Any) -> float | tuple[float, ...]:
    if not is_array(value):
        return checked_scale("length_scale", value)
    lengths = np.atleast_1d(as_array("length_scale", value).squeeze())
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"length_scale must be one number or one for each dimension, got shape {list(lengths.shape)}")
    numbers = tuple(checked_scale("length_scale", length) for length in lengths.tolist())
    return numbers if len(numbers) > 1 else numbers[0]


@dataclass(frozen=True)
class Hyperparameters:
    """Of one model, or shared by a batch. The defaults stand until the energies have a spread."""

    length_scale: float | tuple[float, ...] = 0.15
    amplitude: float = 20.0
    noise: float = 0.01
    prior_mean: float | None = None  # None: the mean of the stored energies
    power: float = ROOTS  # of the shares, whose differences the length scales measure

    def __post_init__(self) -> None:
        object.__setattr__(self, "length_scale", _checked_length_scale(self.length_scale))
        for name in ("amplitude", "noise"):
            object.__setattr__(self, name, checked_scale(name, getattr(self, name)))
        if self.prior_mean is not None:
            object.__setattr__(self, "prior_mean", checks.finite("prior_mean", self.prior_mean))

    @property
    def n_lengths(self) -> int:
        return len(self.length_scale) if isinstance(self.length_scale, tuple) else 1

    @property
    def correlation(self) -> tuple[float | tuple[float, ...], float]:
        """All that the prior correlations depend on."""
        return self.length_scale, self.power

    @property
    def noise_var(self) -> float:
        """The noise variance in use, with the floor applied."""
        return max(self.noise, NOISE_FLOOR * self.amplitude) ** 2

    @property
    def noise_share(self) -> float:
        return self.noise_var / self.amplitude**2

    def lengths(self, device: torch.device) -> float | Tensor:
        """What ``(..., m, d)`` embeddings are divided by."""
        if isinstance(self.length_scale, tuple):
            return torch.tensor(self.length_scale, dtype=torch.float64, device=device)
        return self.length_scale

    def mean_given(self, average: Tensor) -> Tensor:
        """The prior mean, where the stored energies have this average."""
        return average if self.prior_mean is None else torch.full_like(average, self.prior_mean)

    def members(self, index: slice | Tensor) -> "Hyperparameters":
        return self

    def to(self, device: torch.device) -> "Hyperparameters":
        return self

    def for_each(self, n_models: int, device: torch.device) -> "MemberHyperparameters":
        values = (
            self.length_scale,
            self.amplitude,
            self.noise,
            math.nan if self.prior_mean is None else self.prior_mean,
            self.power,
        )
        columns = (torch.tensor(value, dtype=torch.float64, device=device).reshape(1, -1) for value in values)
        return MemberHyperparameters(*(column.expand(n_models, -1) for column in columns))


@dataclass(frozen=True, eq=False)
class MemberHyperparameters:
    """One set for each model of a batch, on its device. It answers as `Hyperparameters` does, with tensors."""

    length_scale: Tensor  # (n_models, d) or (n_models, 1)
    amplitude: Tensor  # (n_models, 1), as are the rest
    noise: Tensor
    prior_mean: Tensor  # NaN: the mean of the stored energies
    power: Tensor

    @property
    def n_lengths(self) -> int:
        return self.length_scale.shape[-1]

    @property
    def noise_var(self) -> Tensor:
        return torch.maximum(self.noise, NOISE_FLOOR * self.amplitude).square()

    @property
    def noise_share(self) -> Tensor:
        return self.noise_var / self.amplitude.square()

    def lengths(self, device: torch.device) -> Tensor:
        return self.length_scale.unsqueeze(-2)

    def mean_given(self, average: Tensor) -> Tensor:
        return average.where(self.prior_mean.isnan(), self.prior_mean)

    def members(self, index: slice | Tensor) -> "MemberHyperparameters":
        return MemberHyperparameters(*(column[index] for column in vars(self).values()))

    def to(self, device: torch.device) -> "MemberHyperparameters":
        return MemberHyperparameters(*(column.to(device) for column in vars(self).values()))

    def for_each(self, n_models: int, device: torch.device) -> "MemberHyperparameters":
        return self

    def with_members(self, index: Tensor, others: "MemberHyperparameters") -> "MemberHyperparameters":
        width = max(self.n_lengths, others.n_lengths)
        old, new = (vars(replace(each, length_scale=each.length_scale.expand(-1, width))) for each in (self, others))
        return MemberHyperparameters(**{name: old[name].index_copy(0, index, new[name]) for name in old})

    def of_member(self, index: int) -> Hyperparameters:
        *lengths, amplitude, noise, mean, power = torch.cat([column[index] for column in vars(self).values()]).tolist()
        length_scale = tuple(lengths) if len(set(lengths)) > 1 else lengths[0]
        return Hyperparameters(length_scale, amplitude, noise, None if math.isnan(mean) else mean, power)

    def shared_if_equal(self) -> "AnyHyperparameters":
        table = torch.cat(list(vars(self).values()), -1).nan_to_num(math.inf)
        return self.of_member(0) if (table == table[0]).all() else self


AnyHyperparameters = Hyperparameters | MemberHyperparameters
