"""The GP of an archive: its energies capped and standardised, its hyperparameters fitted and its size bounded."""

from dataclasses import replace

import numpy as np
import torch

from funnel_bo._support.tensors import bookkeeping, moved
from funnel_bo.coordination.archive import Archive
from funnel_bo.gp.compression import choose_pivots
from funnel_bo.gp.factor import padded
from funnel_bo.gp.fitting import Method, fitted_hyperparameters, spread_out
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import DescriptorKernel
from funnel_bo.gp.observations import Observations
from funnel_bo.gp.outliers import cap_below_failures, typical_cap
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.schedule import Schedule, sites_to_fit

_FAILURE_JUMP = 4.0


class Landscape:
    """Its posterior is of (capped energy - estimate - centre) / scale."""

    def __init__(
        self,
        kernel: type[DescriptorKernel],
        settings: Hyperparameters,
        schedule: Schedule,
        energy_cap: float | None,
        max_size: int,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.schedule = schedule
        self.energy_cap = energy_cap
        self.max_size = max_size
        with bookkeeping():
            self.posterior = Posterior.empty(kernel, "lowest", settings, (), device)
        self.modelled: dict[int, None] = {}  # archive indices that the next posterior is to hold, in its order
        self.version = 0  # of the archive, when the posterior was made
        self.centre = 0.0
        self.scale = 1.0
        self._shown: list[int] = []  # archive indices that this one holds

    @property
    def is_fitted(self) -> bool:
        return bool(self.schedule.free.any())

    def catch_up(self, archive: Archive) -> Posterior:
        """Fold in the landings since the last call, as one block."""
        if self.version == archive.version:
            return self.posterior
        with bookkeeping():
            targets = self._targets(archive)
            self._keep_fitted(archive, targets)
            waiting = list(self.modelled)
            kept: list[int] = []
            while waiting:  # in portions, so that a long backlog is never factorised whole
                room = 2 * self.max_size - len(kept)
                kept = kept + waiting[:room]
                waiting = waiting[room:]
                self._show(archive, kept, targets)
                if len(kept) > self.max_size:
                    kept = self._compressed(archive, kept)
                    if not waiting:
                        self._show(archive, kept, targets)
        self.modelled = dict.fromkeys(kept)
        self.version = archive.version
        return self.posterior

    def _default_cap(self, energies: np.ndarray) -> float:
        return cap_below_failures(energies, _FAILURE_JUMP) if self.is_fitted else typical_cap(energies)

    def _targets(self, archive: Archive) -> np.ndarray:
        energies = np.array(archive.energies)
        cap = self.energy_cap or self._default_cap(energies)
        ceiling = energies.min() + cap
        errors = energies - np.array(archive.estimates)
        capped = np.minimum(energies, ceiling) - np.array(archive.estimates)
        # A high estimate of a capped landing was not too high, so the cap takes no error below the usual one.
        energies = np.maximum(capped, np.minimum(errors, np.median(errors[energies <= ceiling])))
        self.centre = float(energies.mean())
        self.scale = float(energies.std()) or 1.0
        return (energies - self.centre) / self.scale

    def _observations(self, archive: Archive, indices: list[int], targets: np.ndarray) -> Observations:
        arrays = (archive.descriptors(indices), targets[indices])
        return Observations(*(moved(torch.from_numpy(array), self.posterior.device) for array in arrays))

    def _keep_fitted(self, archive: Archive, targets: np.ndarray) -> None:
        """From an even sample of the archive: the model's own sites favour low energies."""
        if not self.is_fitted:
            return
        sites = np.array([len(targets)])
        width = len(archive.keys[0])
        device = self.posterior.device
        self.schedule = replace(self.schedule, changes=np.array([float(archive.version)]))
        due = self.schedule.due(sites)
        if not (due.any() and targets.any()):
            return
        sample = spread_out(len(targets), torch.device("cpu")).argsort()[: sites_to_fit(width)].tolist()
        seen = self._observations(archive, sample, targets).members(None)
        free = moved(torch.from_numpy(self.schedule.free), device)
        current = self.settings.for_each(1, device)
        self.settings = fitted_hyperparameters(self.posterior.kernel, seen, current, free, Method()).of_member(0)
        self.schedule = self.schedule.after_fitting(due, sites, width)
        self._shown = []

    def _show(self, archive: Archive, indices: list[int], targets: np.ndarray) -> None:
        posterior = self.posterior
        held = len(self._shown)
        if held and indices[:held] == self._shown:
            energies = moved(torch.from_numpy(targets[self._shown]), posterior.device)
            posterior = replace(posterior, energies=padded(energies, posterior.factor.capacity))
            new = indices[held:]
            posterior = posterior.appended(self._observations(archive, new, targets)) if new else posterior.reweighted()
        else:
            posterior = posterior.rebuilt(self._observations(archive, indices, targets), self.settings)
        self.posterior = posterior
        self._shown = indices

    def _compressed(self, archive: Archive, indices: list[int]) -> list[int]:
        """The sites that span the rest, and the lowest ones, which pivoting by variance would forget."""
        shown = np.array(indices)
        pivots = choose_pivots(self.posterior, self.max_size // 2)
        lowest = np.argsort(np.array(archive.energies)[shown], kind="stable")[: self.max_size // 4]
        kept = np.union1d(pivots.index[pivots.kept].cpu().numpy(), lowest)
        if self.is_fitted:
            # A smooth, noisy landscape has few pivots, and needs an unbiased sample to average over.
            others = np.setdiff1d(np.arange(len(shown)), kept)
            ranks = spread_out(len(archive.landings), torch.device("cpu")).numpy()[shown[others]]
            kept = np.union1d(kept, others[ranks.argsort()[: 3 * self.max_size // 4 - len(kept)]])
        return shown[kept].tolist()
