"""The mutable owner of a posterior snapshot, shared by the single model and the batch."""

import threading
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import Device, as_float64, bookkeeping, moved, resolve_device
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import KERNELS
from funnel_bo.gp.posterior import MAX_OBSERVATIONS, Posterior, too_many_observations


class WriterLock:
    """A re-entrant lock whose copies and pickles are fresh locks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WriterLock, ()


def _setting(name: str, doc: str) -> Any:
    def read(self: "Surrogate") -> float:
        return getattr(self.hyperparameters, name)

    def write(self: "Surrogate", value: float) -> None:
        self._configure(**{name: value})

    return property(read, write, doc=doc)


class Surrogate:
    """Writers take a lock and publish a new snapshot; readers take the snapshot and no lock."""

    length_scale = _setting("length_scale", "The kernel's length scale.")
    amplitude = _setting("amplitude", "The prior standard deviation, in energy units.")
    noise = _setting("noise", "The noise's standard deviation; at least 1e-5 of the amplitude is used.")

    def _start(
        self, metric: str, settings: Hyperparameters, batch_shape: tuple[int, ...], device: Device | None
    ) -> None:
        kernel = KERNELS[checks.one_of("metric", metric, KERNELS)]
        self._lock = WriterLock()
        self._settings = settings
        self._version = 0
        with bookkeeping():
            self._posterior = Posterior.empty(kernel, settings, batch_shape, resolve_device(device))

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self._settings

    @property
    def metric(self) -> str:
        return self._posterior.kernel.metric

    @property
    def device(self) -> torch.device:
        return self._posterior.device

    @property
    def version(self) -> int:
        """Rises whenever predictions may have changed, and only then."""
        _ = self.hyperparameters  # a subclass may find here that they were changed from outside
        return self._version

    def set_prior_mean(self, mean: float | None) -> None:
        """Fix the prior mean; ``None`` returns to the mean of the stored energies."""
        self._configure(prior_mean=mean)

    def snapshot(self) -> Posterior:
        """The current posterior, which no later change alters."""
        posterior = self._posterior
        if posterior.hyperparameters is self.hyperparameters:
            return posterior
        # Refactorise here, not in the setters, so that setting three values costs one factorisation.
        with self._lock, bookkeeping():
            if self._posterior.hyperparameters is not self._settings:
                rebuilt = self._posterior.with_hyperparameters(self._settings)
                self._posterior = replace(rebuilt, version=self._version)
            return self._posterior

    def _configure(self, **changes: Any) -> None:
        with self._lock:
            settings = replace(self.hyperparameters, **changes)
            if settings != self._settings:
                self._version += 1
                self._adopt(settings)

    def _adopt(self, settings: Hyperparameters) -> None:
        self._settings = settings

    def _publish(self, posterior: Posterior) -> None:
        if posterior is not self._posterior:
            self._posterior = replace(posterior, version=self._version + 1)
            self._version += 1

    def _observe(self, descriptors: Tensor, energies: Tensor) -> None:
        with self._lock, bookkeeping():
            posterior = self.snapshot()
            self._check_width(descriptors, posterior)
            self._publish(posterior.observe(*self._incoming(descriptors, energies)))

    def _replace_observations(self, descriptors: Tensor, energies: Tensor) -> None:
        with self._lock, bookkeeping():
            empty = replace(self._posterior, hyperparameters=self.hyperparameters).cleared()
            self._publish(empty.observe(*self._incoming(descriptors, energies)))

    def _incoming(self, descriptors: Tensor, energies: Tensor) -> tuple[Tensor, Tensor]:
        if energies.shape[-1] > MAX_OBSERVATIONS and energies.ndim == 1:
            # Refuse now rather than after minutes of factorising.
            rows = descriptors[descriptors.isfinite().all(-1) & energies.isfinite()]
            distinct = len(self._posterior.kernel.normalise(rows).round(decimals=9).unique(dim=0))
            if distinct > MAX_OBSERVATIONS:
                raise ValueError(too_many_observations(distinct))
        return moved(descriptors.detach(), self.device), moved(energies.detach(), self.device)

    def _move(self, device: torch.device) -> None:
        with self._lock, bookkeeping():
            old = self._posterior
            if device != old.device:
                empty = Posterior.empty(old.kernel, self.hyperparameters, old.counts.shape, device)
                rebuilt = empty.observe(*(part.to(device) for part in old.observations()))
                self._posterior = replace(rebuilt, version=self._version)

    @staticmethod
    def _check_width(descriptors: Tensor, posterior: Posterior) -> None:
        if descriptors.ndim == 0 or descriptors.shape[-1] == 0:
            raise ValueError(f"a descriptor needs at least one component, got shape {list(descriptors.shape)}")
        if posterior.size and descriptors.shape[-1] != posterior.width:
            raise ValueError(
                f"descriptor width must be {posterior.width}, like those observed, got {descriptors.shape[-1]}"
            )

    @staticmethod
    def _query(value: Any, posterior: Posterior, allow_zero: bool = False) -> Tensor:
        """Checked descriptors on the model's device."""
        descriptors = as_float64("descriptors", value)
        Surrogate._check_width(descriptors, posterior)
        if descriptors.is_cpu:
            posterior.kernel.check(descriptors, allow_zero)
        else:
            # Raising would mean waiting for the device, so a refused row gets NaN answers.
            refused = posterior.kernel.refused(descriptors) & (descriptors.any(-1) if allow_zero else True)
            descriptors = descriptors.masked_fill(refused.unsqueeze(-1), torch.nan)
        return moved(descriptors, posterior.device)

    def _stored_state(self, member: int | slice = slice(None)) -> dict[str, Any]:
        with self._lock:
            descriptors, energies = self._posterior.observations()
            return {
                "metric": self.metric,
                "hyperparameters": asdict(self.hyperparameters),
                "descriptors": descriptors[member].cpu().numpy(),
                "energies": energies[member].cpu().numpy(),
                "version": self.version,
            }

    def _restore(self, state: dict[str, Any]) -> None:
        self._configure(**state["hyperparameters"])
        self._replace_observations(torch.from_numpy(state["descriptors"]), torch.from_numpy(state["energies"]))
        self._version = state["version"]
        self._posterior = replace(self._posterior, version=self._version)
