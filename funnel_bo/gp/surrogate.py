"""The mutable owner of a posterior snapshot, shared by the single model and the batch."""

import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.storage import Tree
from funnel_bo._support.tensors import Device, as_float64, bookkeeping, moved, resolve_device
from funnel_bo.gp.compression import FunnelCompression, choose_pivots
from funnel_bo.gp.contents import Contents
from funnel_bo.gp.fitting import Method, fitted_hyperparameters, spread_out
from funnel_bo.gp.hyperparameters import NAMES, AnyHyperparameters, Hyperparameters
from funnel_bo.gp.kernels import KERNELS, ROOTS
from funnel_bo.gp.observations import REPEATS, Observations
from funnel_bo.gp.posterior import MAX_OBSERVATIONS, Posterior, too_many_observations
from funnel_bo.gp.schedule import Schedule, sites_to_fit

_LARGE_BLOCK = 1500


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
    return property(lambda self: self._get(name), lambda self, value: self._set(name, value), doc=doc)


class Surrogate:
    """Writers take a lock and publish a new snapshot; readers take the snapshot and no lock.

    A hyperparameter is given, and then only the user changes it, or is ``None``, and then follows the data.
    """

    length_scale = _setting("length_scale", "The kernel's length scale: one number, or one for each dimension.")
    amplitude = _setting("amplitude", "The prior standard deviation, in energy units.")
    noise = _setting("noise", "The noise's standard deviation; at least 1e-5 of the amplitude is used.")

    def _start(
        self, metric: str, repeats: str, given: tuple[Any, ...], batch_shape: tuple[int, ...], device: Device | None
    ) -> None:
        """``given`` are the constructor's length scale, amplitude and noise."""
        kernel = KERNELS[checks.one_of("metric", metric, KERNELS)]
        checks.one_of("repeats", repeats, REPEATS)
        values = {name: value for name, value in zip(NAMES, given, strict=True) if value is not None}
        device = resolve_device(device)
        self._lock = WriterLock()
        self._schedule = Schedule.start(batch_shape[0] if batch_shape else 1, set(NAMES) - set(values))
        self._version = 0
        with bookkeeping():
            self._settings: AnyHyperparameters = self._changed(Hyperparameters(), values, device)
            self._posterior = Posterior.empty(kernel, repeats, self._settings, batch_shape, device)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return dict(self.__dict__)

    @property
    def hyperparameters(self) -> Any:
        return self._settings

    @property
    def repeats(self) -> str:
        return self._posterior.repeats

    @property
    def metric(self) -> str:
        return self._posterior.kernel.metric

    @property
    def power(self) -> Any:
        """0.5 while the Hellinger kernel compares the roots of the shares; 1 where a fit chose the shares."""
        power = self.hyperparameters.power
        return power[:, 0].clone() if isinstance(power, Tensor) else power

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

    # Hyperparameters

    def _get(self, name: str) -> Any:
        value = getattr(self.hyperparameters, name)
        return self._posterior.energies.new_tensor(value) if isinstance(value, tuple) else value

    def _set(self, name: str, value: Any) -> None:
        with self._lock, bookkeeping():
            if value is not None:
                self._configure(**{name: value}, **self._implied_by(name, value))
                self._schedule = self._schedule.with_free(name, False)
                return
            posterior = self.snapshot()
            self._schedule = self._schedule.with_free(name, True).restarted()
            self._publish(self._kept_fitted(posterior, posterior.cleared()))

    def _implied_by(self, name: str, value: Any) -> dict[str, float]:
        """A given length scale measures roots, unless it only holds the fitted one where it is."""
        if name != "length_scale":
            return {}
        present = self.hyperparameters
        given = self._changed(present, {name: value}, self.device)
        old, new = (torch.as_tensor(each.length_scale, dtype=torch.float64) for each in (present, given))
        return {} if torch.equal(old, new) else {"power": ROOTS}

    def _configure(self, **changes: Any) -> None:
        with self._lock:
            settings = self._changed(self.hyperparameters, changes, self.device)
            if self._posterior.size:
                _check_lengths(settings, self._posterior.width)
            if settings != self._settings:
                self._version += 1
                self._adopt(settings)

    def _changed(self, settings: Any, changes: dict[str, Any], device: torch.device) -> AnyHyperparameters:
        return replace(settings, **changes)

    def _adopt(self, settings: Any) -> None:
        self._settings = settings

    def fit_hyperparameters(self, keep: Collection[str] = ()) -> Self:
        """Fit the length scale, amplitude and noise now, given ones too, except those named in ``keep``.

        It maximises the marginal likelihood under weak priors, with a length scale for each dimension if the data
        favour that.
        """
        kept = [checks.one_of("hyperparameter", name, NAMES) for name in ([keep] if isinstance(keep, str) else keep)]
        if self._posterior.size < 3:
            raise ValueError(f"fitting hyperparameters needs at least 3 observations, got {self._posterior.size}")
        self._fit_now(kept, Method())
        return self

    def _fit_now(self, kept: Collection[str], method: Method) -> None:
        with self._lock, bookkeeping():
            posterior = self.snapshot()
            sites = posterior.counts.reshape(-1).cpu().numpy()
            free = Schedule.start(len(sites), set(NAMES) - set(kept)).free & (sites >= 3)[:, None]
            self._publish(self._fitted(posterior, free, sites, method))

    def _kept_fitted(self, posterior: Posterior, before: Posterior) -> Posterior:
        """Count each model's changes since ``before``, and fit those that are due."""
        if not (self._schedule.free.any() and posterior.size):
            return posterior
        changes = posterior.counts + posterior.alterations - before.counts - before.alterations
        varies = ((posterior.energies != posterior.incumbent) & posterior.factor.live.bool()).any(-1)
        sites, gained, has_spread = torch.stack([posterior.counts, changes, varies]).reshape(3, -1).cpu().numpy()
        self._schedule = replace(self._schedule, changes=self._schedule.changes + gained)
        due = self._schedule.due(sites) & (has_spread.astype(bool) | (posterior.repeats == "mean")) & (sites > 0)
        return self._fitted(posterior, self._schedule.free & due[:, None], sites, Method(sites_to_fit(posterior.width)))

    def _fitted(self, posterior: Posterior, free: np.ndarray, sites: np.ndarray, method: Method) -> Posterior:
        """The posterior after fitting what ``(n_models, 3)`` ``free`` marks."""
        due = np.asarray(free.any(1))
        if not due.any():
            return posterior
        self._schedule = self._schedule.after_fitting(due, sites, posterior.width)
        is_batch = posterior.counts.ndim > 0
        device = posterior.device
        index, marks = (moved(torch.from_numpy(array), device) for array in (np.flatnonzero(due), free[due]))
        seen = posterior.observations().members(index if is_batch else None).sliced(slice(sites[due].max()))
        current = posterior.hyperparameters.for_each(len(due), device)
        method = replace(method, may_wait=not is_batch)
        fitted = fitted_hyperparameters(posterior.kernel, seen, current.members(index), marks, method)
        if not is_batch:
            settings = fitted.of_member(0)
            return posterior if settings == posterior.hyperparameters else posterior.with_hyperparameters(settings)
        if due.all():
            return posterior.rebuilt(seen, fitted)
        return posterior.with_members(index, seen, current.with_members(index, fitted))

    # Observations

    def _publish(self, posterior: Posterior) -> None:
        if posterior is not self._posterior:
            if posterior.hyperparameters is not self._settings:
                self._adopt(posterior.hyperparameters)
            self._install(posterior, self._version + 1)

    def _install(self, posterior: Posterior, version: int) -> None:
        self._posterior = replace(posterior, version=version)
        self._version = version

    def _observe(self, descriptors: Tensor, energies: Tensor, noise: Tensor | None = None) -> None:
        with self._lock, bookkeeping():
            before = self.snapshot()
            self._check_width(descriptors, before)
            known = None if noise is None else moved(noise, self.device)
            rows = Observations(*self._incoming(descriptors, energies))
            schedule = self._schedule
            try:
                ready = self._fitted_ahead(before, rows, known)
                after = ready.observe(rows.descriptors, rows.energies, known)
            finally:
                self._schedule = schedule
            if ready is not before:
                counted = replace(schedule, changes=schedule.changes + after.size - before.size)
                self._schedule = counted.after_fitting(np.array([True]), np.array([after.size]), after.width)
                self._publish(after)
            elif after is not before:
                self._publish(self._kept_fitted(after, before))

    def _fitted_ahead(self, before: Posterior, rows: Observations, noise: Tensor | None) -> Posterior:
        """One model about to take in a large block fits a sample of it first, and so factorises the block once."""
        count = rows.energies.numel()
        if rows.energies.ndim > 1 or count < max(_LARGE_BLOCK, before.size) or not self._schedule.free.any():
            return before
        method = Method(sites_to_fit(rows.descriptors.shape[-1]))
        index = spread_out(count, self.device).argsort()[: method.max_sites]
        sample = rows.take(index)
        trial = before.observe(sample.descriptors, sample.energies, None if noise is None else noise[index])
        if trial.size - before.size < method.max_sites // 2:  # mostly repeats or failures, so the block is small
            return before
        settings = self._fitted(trial, self._schedule.free, np.array([trial.size]), method).hyperparameters
        return before if settings == before.hyperparameters else before.with_hyperparameters(settings)

    @staticmethod
    def _known_noise(noise: Any, energies: Tensor) -> Tensor | None:
        if noise is None:
            return None
        known = as_float64("noise", noise).detach()
        if known.numel() != 1 and known.shape not in (energies.shape, (*energies.shape, 1)):
            raise ValueError(
                f"noise must be one number or have y's shape {list(energies.shape)}, got {list(known.shape)}"
            )
        if (wrong := (known < 0) | known.isinf()).any():
            raise ValueError(f"noise must be finite and at least 0, or NaN if unknown; got {known[wrong][0].item():g}")
        return known.reshape(()).expand(energies.shape) if known.numel() == 1 else known.reshape(energies.shape)

    def _compress(self, maximum_rank: int) -> list[FunnelCompression]:
        maximum_rank = checks.integer("maximum_rank", maximum_rank, 1)
        with self._lock, bookkeeping():
            posterior = self.snapshot()
            pivots = choose_pivots(posterior, maximum_rank)
            if posterior.size > maximum_rank:
                self._publish(posterior.rebuilt(posterior.observations().take(pivots.index, pivots.kept)))
            return pivots.reports()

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
                self._settings = self.hyperparameters.to(device)
                self._install(old.rebuilt(old.observations().to(device), self._settings), self._version)

    @staticmethod
    def _check_width(descriptors: Tensor, posterior: Posterior) -> None:
        if descriptors.ndim == 0 or descriptors.shape[-1] == 0:
            raise ValueError(f"a descriptor needs at least one component, got shape {list(descriptors.shape)}")
        if posterior.size and descriptors.shape[-1] != posterior.width:
            raise ValueError(
                f"descriptor width must be {posterior.width}, like those observed, got {descriptors.shape[-1]}"
            )
        if not posterior.size:
            _check_lengths(posterior.hyperparameters, descriptors.shape[-1])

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

    # Copies

    def _contents(self) -> Contents:
        with self._lock:
            settings = self.hyperparameters.for_each(len(self._schedule.free), self.device)
            seen = self._posterior.observations()
            return Contents(seen if self._posterior.counts.ndim else seen.members(None), settings, self._schedule)

    def _fill(self, contents: Contents, version: int) -> None:
        with self._lock, bookkeeping():
            contents = contents.to(self.device)
            seen: Observations = contents.seen if self._posterior.counts.ndim else contents.seen.members(0)
            self._adopt(contents.settings.shared_if_equal())
            self._schedule = contents.schedule
            self._install(self._posterior.rebuilt(seen, self._settings), version)

    def _tree(self) -> Tree:
        with self._lock:
            return {"metric": self.metric, "repeats": self.repeats, "version": self.version, **self._contents().tree()}


def _check_lengths(settings: AnyHyperparameters, width: int) -> None:
    if settings.n_lengths not in (1, width):
        raise ValueError(f"length_scale has {settings.n_lengths} values, but the descriptors have width {width}")
