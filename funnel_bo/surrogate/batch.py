"""FunnelModelBatch: one independent model per replica, updated and queried together."""

from typing import Any, Self

import torch
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, as_float64, moved, resolve_device
from funnel_bo.acquisition import formulas
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.surrogate import Surrogate
from funnel_bo.surrogate.model import FunnelModel

MAX_MODELS = 100_000

_FORMAT = storage.Format("FunnelModelBatch")


class FunnelModelBatch(Surrogate):
    """``n_models`` models that share hyperparameters, each with its own observations and prior mean.

    Queries take an ``(m, d)`` table for all or ``(n_models, m, d)``, and return ``(n_models, m)``.
    """

    def __init__(
        self,
        n_models: int,
        length_scale: float = 0.15,
        amplitude: float = 20.0,
        noise: float = 0.01,
        *,
        metric: str = "hellinger",
        device: Device | None = None,
    ) -> None:
        shape = (checks.integer("n_models", n_models, 1, MAX_MODELS),)
        self._start(metric, Hyperparameters(length_scale, amplitude, noise), shape, device)

    @classmethod
    def new_euclidean(cls, n_models: int, *hyperparameters: float, **options: Any) -> Self:
        return cls(n_models, *hyperparameters, metric="euclidean", **options)

    def __len__(self) -> int:
        return len(self._posterior.counts)

    def __getitem__(self, index: int) -> FunnelModel:
        """An independent copy of one member, for BoTorch or the assign methods."""
        state = self._stored_state(index)
        model = FunnelModel(metric=self.metric, device=self.device)
        model._restore(state)
        return model

    @property
    def counts(self) -> Tensor:
        """``(n_models,)`` numbers of observations."""
        return self._posterior.counts.clone()

    @property
    def incumbent(self) -> Tensor:
        """``(n_models,)`` lowest energies; infinite for a model with none."""
        return self._posterior.incumbent.squeeze(-1).clone()

    def to(self, device: Device) -> Self:
        self._move(resolve_device(device))
        return self

    def observe(self, x: Any, y: Any, mask: Any = None) -> None:
        """Give each model one row, ``(n_models, d)`` and ``(n_models,)``, or k: ``(n_models, k, d)`` and
        ``(n_models, k)``. Rows are skipped where ``mask``, shaped like ``y``, is false."""
        descriptors, energies = as_float64("x", x), as_float64("y", y)
        if energies.ndim not in (1, 2) or len(energies) != len(self) or descriptors.shape[:-1] != energies.shape:
            n = len(self)
            raise ValueError(
                f"x and y must have shapes ({n}, d) and ({n},), or ({n}, k, d) and ({n}, k); "
                f"got {list(descriptors.shape)} and {list(energies.shape)}"
            )
        if mask is not None:
            wanted = moved(as_float64("mask", mask), energies.device)
            if wanted.shape != energies.shape:
                raise ValueError(f"mask must have y's shape {list(energies.shape)}, got {list(wanted.shape)}")
            energies = energies.where(wanted != 0, torch.nan)
        if energies.ndim == 1:
            descriptors, energies = descriptors.unsqueeze(1), energies.unsqueeze(1)
        self._observe(descriptors, energies)

    def predict(self, x: Any) -> tuple[Tensor, Tensor]:
        """The latent means and standard deviations."""
        return self._predict(x, self.snapshot())

    def _predict(self, x: Any, posterior: Posterior) -> tuple[Tensor, Tensor]:
        points = self._query(x, posterior)
        if points.shape[:-2] not in ((), (len(self),)) or points.ndim < 2:
            raise ValueError(f"x must have shape (m, d) or ({len(self)}, m, d), got {list(points.shape)}")
        return posterior.predict(points)

    def expected_improvement(self, x: Any) -> Tensor:
        """Each model's expected improvement below its own incumbent; infinite for an empty model."""
        posterior = self.snapshot()
        return formulas.expected_improvement(*self._predict(x, posterior), posterior.incumbent)

    def log_expected_improvement(self, x: Any) -> Tensor:
        posterior = self.snapshot()
        return formulas.log_expected_improvement(*self._predict(x, posterior), posterior.incumbent)

    def max_expected_improvement_at_data(self) -> Tensor:
        """``(n_models,)``; see `FunnelModel.max_expected_improvement_at_data`."""
        posterior = self.snapshot()
        if posterior.size == 0:
            return self.incumbent
        at_sites = formulas.expected_improvement(*posterior.at_data(), posterior.incumbent)
        return at_sites.where(posterior.factor.live.bool(), 0.0).amax(-1).where(posterior.counts > 0, torch.inf)

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, self._stored_state())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        state = storage.load(path, _FORMAT)
        models = cls(len(state["energies"]), metric=state["metric"], device=device)
        models._restore(state)
        return models
