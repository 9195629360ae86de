"""FunnelModel: observations in, decisions out."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor

from funnel_bo._support import storage
from funnel_bo._support.tensors import Device, as_float64
from funnel_bo.acquisition.assignment import Assignment
from funnel_bo.acquisition.table import Table
from funnel_bo.gp.compression import FunnelCompression
from funnel_bo.gp.contents import Contents, from_version_1
from funnel_bo.gp.exact import GrowingGP
from funnel_bo.gp.posterior import Posterior
from funnel_bo.surrogate.scoring import Scoring
from funnel_bo.surrogate.training_data import TrainingData

_FORMAT = storage.Format("FunnelModel", (from_version_1,))


class FunnelModel(Scoring, GrowingGP):
    """An exact GP of the lowest energy found at each morphology; also a GPyTorch and a BoTorch model.

    Descriptors are compositions (counts or shares) under the default Hellinger metric. ``amplitude`` and
    ``noise`` are standard deviations in energy units. Hyperparameters left as ``None`` follow the data.
    ``repeats`` is what a descriptor keeps of several energies: the ``"lowest"``, by default, or their ``"mean"``.

    ``train_X``, ``train_Y``, ``train_Yvar`` and ``input_transform`` are for BoTorch's and Ax's tools, which build
    models themselves; see `TrainingData` for the defaults that they imply.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if getattr(options.get("train_X"), "ndim", 0) > 2:
            from funnel_bo.surrogate.batch import from_batched_data  # which imports this module

            return from_batched_data(*arguments, **options)
        return super().__new__(cls)

    def __init__(
        self,
        length_scale: Any = None,
        amplitude: float | None = None,
        noise: float | None = None,
        input_transform: Any = None,  # Ax looks for it among the positional parameters
        *,
        metric: str | None = None,
        repeats: str | None = None,
        device: Device | None = None,
        train_X: Any = None,
        train_Y: Any = None,
        train_Yvar: Any = None,
    ) -> None:
        data = TrainingData.read(train_X, train_Y, train_Yvar, input_transform, metric)
        if data is None:
            super().__init__(
                "hellinger" if metric is None else metric, repeats or "lowest", (length_scale, amplitude, noise), device
            )
            return
        given = (data.in_raw_units(length_scale), amplitude, noise)
        super().__init__(data.metric, repeats or "mean", given, device or data.descriptors.device)
        self._loads_observations = False
        self.observe(data.descriptors, data.energies, data.noise)

    __new__.__signature__ = inspect.signature(__init__)  # type: ignore[attr-defined]  # what help() and Ax read

    @classmethod
    def new_euclidean(cls, *hyperparameters: Any, **options: Any) -> Self:
        """A model for descriptors that are not compositions; it takes the constructor's arguments."""
        return cls(*hyperparameters, metric="euclidean", **options)

    @classmethod
    def construct_inputs(cls, training_data: Any, **options: Any) -> dict[str, Any]:
        """The constructor's arguments, from a BoTorch dataset and Ax's ``model_options``."""
        return {**super().construct_inputs(training_data), **options}

    def __len__(self) -> int:
        return self._posterior.size

    def extra_repr(self) -> str:
        return f"{len(self)} observations, {self.metric}, {self.hyperparameters}"

    @property
    def is_empty(self) -> bool:
        return len(self) == 0

    @property
    def incumbent(self) -> float | None:
        """The lowest energy held."""
        posterior = self._posterior
        return posterior.incumbent.item() if posterior.size else None

    def observe(self, x: Any, y: Any, noise: Any = None) -> None:
        """Add one descriptor and its energy, or ``(n, d)`` and ``(n,)``. Rows that are not finite are dropped.

        ``noise`` is the known standard deviation of each energy, which takes the place of the model's for it.
        """
        descriptors = as_float64("x", x)
        energies = as_float64("y", y)
        if descriptors.shape[:1] == (0,) and energies.numel() == 0:
            return
        if descriptors.ndim == 0 or energies.shape not in (rows := descriptors.shape[:-1], (*rows, 1)):
            raise ValueError(
                f"y must hold one energy for each row of x, got shapes {list(descriptors.shape)} for x and "
                f"{list(energies.shape)} for y"
            )
        known = None if noise is None else self._known_noise(noise, energies.reshape(rows))
        flat = descriptors.reshape(rows.numel(), descriptors.shape[-1])
        self._observe(flat, energies.reshape(-1), None if known is None else known.reshape(-1))

    def _gibbon_rows(self, posterior: Posterior, table: Table, q: int, cap: int | None, n_minima: int) -> Tensor:
        assignment = Assignment(posterior, torch.from_numpy(table.descriptors), "gibbon", n_minima, posterior.version)
        return assignment.pick(table, q, cap, [], {})

    def compress(self, maximum_rank: int) -> FunnelCompression:
        """Keep at most ``maximum_rank`` observations: the lowest, then those that the rest explain least."""
        return self._compress(maximum_rank)[0]

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, self._tree())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        tree = storage.load(path, _FORMAT)
        model = cls(metric=tree["metric"], repeats=tree["repeats"], device=device)
        model._fill(Contents.from_tree(tree), tree["version"])
        return model
