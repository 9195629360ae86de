"""Coordinator: the ask/tell face of the surrogate, for a search that someone else runs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.policies import POLICIES
from funnel_bo._support.tensors import Device, as_array
from funnel_bo.acquisition.assignment import Assignment, Trend
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.minima import MAX_SAMPLES
from funnel_bo.acquisition.table import Candidates, Table
from funnel_bo.coordination.archive import Archive, Landing
from funnel_bo.gp.compression import choose_pivots
from funnel_bo.gp.kernels import KERNELS
from funnel_bo.gp.posterior import MAX_OBSERVATIONS
from funnel_bo.gp.surrogate import WriterLock
from funnel_bo.surrogate.model import FunnelModel

_FORMAT = storage.Format("Coordinator")
# Without a given cap, energies are capped at this many median gaps above the best.
_MEDIAN_GAPS = 4.0


@dataclass(frozen=True)
class Ticket:
    """Work handed out by `Coordinator.ask`, pending until it is told or cancelled."""

    id: int
    source: Any
    descriptor: tuple[float, ...]


def capped_energies(energies: np.ndarray, cap: float | None = None) -> np.ndarray:
    """Energies held to at most ``cap`` above the lowest, so that one failed structure sets no scale."""
    best = energies.min()
    if cap is None:
        gaps = np.sort(energies[energies > best]) - best
        cap = _MEDIAN_GAPS * gaps[(len(gaps) - 1) // 2] if len(gaps) else 0.0
    return np.minimum(energies, best + cap)


class Coordinator:
    """Keeps every morphology's lowest landing, and hands out work from a GP of them. Thread-safe.

    The GP sees energies capped at ``energy_cap`` above the best and then standardised, so ``noise`` is a
    share of their spread and no setting but the cap depends on the energy unit. Past ``max_model_size``
    morphologies the GP is compressed; the archive never is.
    """

    def __init__(
        self,
        length_scale: float = 0.1,
        noise: float = 0.6,
        *,
        metric: str = "hellinger",
        energy_cap: float | None = None,
        max_model_size: int = 512,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        self._model = FunnelModel(length_scale, 1.0, noise, metric=metric, device=device)
        self._model.set_prior_mean(0.0)
        self._kernel = KERNELS[metric]
        self._energy_cap = None if energy_cap is None else checks.positive("energy_cap", energy_cap)
        self._max_model_size = checks.integer("max_model_size", max_model_size, 4, MAX_OBSERVATIONS // 2)
        self._seed = checks.integer("seed", seed)
        self._lock = WriterLock()
        self._archive = Archive()
        self._width: int | None = None
        self._modelled: dict[int, None] = {}  # archive indices, in the model's order
        self._pending: dict[int, Ticket] = {}
        self._issued = self._version = self._dropped = 0
        self._model_version = 0
        self._centre, self._scale = 0.0, 1.0
        self._verdict: tuple[tuple[Any, ...], Assignment] | None = None

    def __len__(self) -> int:
        """The number of distinct morphologies told."""
        return len(self._archive.landings)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {**self.__dict__, "_verdict": None}

    @property
    def version(self) -> int:
        """Rises whenever a landing changes what the GP will say."""
        return self._version

    @property
    def dropped(self) -> int:
        """How many landings were not finite."""
        return self._dropped

    @property
    def landings(self) -> list[Landing]:
        with self._lock:
            return list(self._archive.landings)

    @property
    def best(self) -> Landing | None:
        return min(self.landings, key=lambda landing: landing.energy, default=None)

    @property
    def pending(self) -> list[Ticket]:
        with self._lock:
            return list(self._pending.values())

    def tell(
        self,
        descriptor: Any,
        energy: float,
        payload: Any = None,
        ticket: Ticket | None = None,
        *,
        estimate: float = 0.0,
    ) -> bool:
        """Record where a replica landed, and close its ticket. Returns whether the landing was new or lower.

        ``payload`` may hold JSON values and arrays, and is copied. A landing that is not finite is counted
        in `dropped`. A ticket that is no longer pending is ignored, so a late result is never lost.
        ``estimate`` is what `ask` was given for it.
        """
        point, energy = as_array("descriptor", descriptor).copy(), checks.real("energy", energy)
        payload, estimate = storage.plain_copy("payload", payload), checks.finite("estimate", estimate)
        if point.ndim != 1:
            raise ValueError(f"descriptor must be a vector, got shape {list(point.shape)}")
        usable = math.isfinite(energy) and bool(np.isfinite(point).all())
        with self._lock:
            self._check(point[None] if usable else np.ones((1, len(point))))
            if ticket is not None:
                self.cancel(ticket)
            if not usable:
                self._dropped += 1
                return False
            index, changed = self._record(Landing(point, energy, payload, 1, estimate))
            if changed:
                self._modelled.setdefault(index)
                self._version += 1
            return changed

    def cancel(self, ticket: Ticket) -> bool:
        """Withdraw a ticket. Returns whether it was still pending."""
        if not isinstance(ticket, Ticket):
            raise TypeError(f"ticket must be a Ticket from ask(), got {ticket!r}")
        with self._lock:
            return self._pending.get(ticket.id) == ticket and bool(self._pending.pop(ticket.id))

    def ask(
        self,
        candidates: Candidates,
        q: int = 1,
        policy: str = "gibbon",
        *,
        max_family_size: int | None = None,
        minimum_samples: int = 64,
        estimates: Any = None,
    ) -> list[Ticket]:
        """Up to q tickets for rows of a table of ``(source id, descriptor)``, steered clear of pending work.

        No source gets more than ``max_family_size`` tickets, pending ones included. ``estimates`` are cheap
        guesses at the rows' energies, up to a constant; the GP then learns only how they err.
        """
        q, policy = checks.integer("q", q, 0, MAX_BATCH), checks.one_of("policy", policy, POLICIES)
        cap = None if max_family_size is None else checks.integer("max_family_size", max_family_size)
        n_minima = checks.integer("minimum_samples", minimum_samples, 1, MAX_SAMPLES)
        table = Table.read(candidates)
        if q == 0 or len(table) == 0:
            return []
        with self._lock:
            self._check(table.descriptors)
            estimates = self._checked_estimates(estimates, len(table))
            taken = Counter(ticket.source for ticket in self._pending.values())
            if policy == "uniform":
                rng = np.random.default_rng([self._seed, self._issued])
                rows = table.sample(q, cap, taken, rng)
            else:
                assignment, pending = self._assignment(table, estimates, policy, n_minima)
                rows = assignment.pick(table, q, cap, pending, taken)[0]
            # Sources are checked now, so that a later save() cannot fail.
            sources = storage.plain_copy("source ids", [table.sources[row] for row in rows])
            tickets = [
                Ticket(self._issued + slot, source, tuple(table.descriptors[row].tolist()))
                for slot, (row, source) in enumerate(zip(rows, sources, strict=True))
            ]
            self._issued += len(tickets)
            self._width = table.descriptors.shape[1]
            self._pending.update((ticket.id, ticket) for ticket in tickets)
            return tickets

    def predict(self, descriptors: Any, estimates: Any = None) -> tuple[Tensor, Tensor]:
        """The GP's mean and standard deviation, in the energy units that were told."""
        with self._lock:
            mean, std = self._current_model().predict(descriptors)
            mean = self._centre + self._scale * mean
            if (estimates := self._checked_estimates(estimates, mean.numel())) is not None:
                mean = mean + torch.from_numpy(estimates).to(mean).reshape(mean.shape)
            return mean, self._scale * std

    def max_expected_improvement_at_data(self) -> float:
        """See `FunnelModel.max_expected_improvement_at_data`; in the energy units that were told."""
        with self._lock:
            return self._current_model().max_expected_improvement_at_data().item() * self._scale

    def _check(self, descriptors: np.ndarray) -> None:
        width = descriptors.shape[1]
        if width != (self._width or max(width, 1)):
            raise ValueError(f"descriptor width must be {self._width or 'at least 1'}, got {width}")
        self._kernel.check(torch.from_numpy(descriptors))

    def _checked_estimates(self, estimates: Any, count: int) -> np.ndarray | None:
        if estimates is None:
            if any(self._archive.estimates):
                raise ValueError("estimates are needed for the candidates too, since landings were told with them")
            return None
        values = as_array("estimates", estimates).ravel()
        if len(values) != count or not np.isfinite(values).all():
            raise ValueError(f"estimates must be {count} finite numbers, one for each candidate")
        return values

    def _record(self, landing: Landing) -> tuple[int, bool]:
        key = self._kernel.normalise(torch.from_numpy(landing.descriptor)).numpy()
        landing.descriptor.flags.writeable = False
        self._width = len(key)
        return self._archive.record(key, landing)

    def _current_model(self) -> FunnelModel:
        """Fold in the landings since the last question, as one block."""
        if self._model_version != self._version:
            energies = capped_energies(np.array(self._archive.energies), self._energy_cap)
            energies -= self._archive.estimates
            self._centre, self._scale = float(energies.mean()), float(energies.std()) or 1.0
            targets = (energies - self._centre) / self._scale
            waiting = list(self._modelled)
            kept: list[int] = []
            while waiting:  # in portions, so that a long backlog is never factorised whole
                room = 2 * self._max_model_size - len(kept)
                kept, waiting = kept + waiting[:room], waiting[room:]
                self._show_model(kept, targets)
                if len(kept) > self._max_model_size:
                    kept = self._compressed(kept)
                    self._show_model(kept, targets)
            self._modelled, self._model_version = dict.fromkeys(kept), self._version
        return self._model

    def _show_model(self, indices: list[int], targets: np.ndarray) -> None:
        descriptors = np.array([self._archive.landings[index].descriptor for index in indices])
        self._model.set_train_data(descriptors, targets[indices], strict=False)

    def _compressed(self, indices: list[int]) -> list[int]:
        """The sites that span the rest, and the lowest ones, which pivoting by variance would forget."""
        shown, size = np.array(indices), self._max_model_size
        pivots = choose_pivots(self._model.snapshot(), size // 2)[0].cpu().numpy()
        lowest = np.argsort(np.array(self._archive.energies)[shown], kind="stable")[: size // 4]
        return shown[np.union1d(pivots, lowest)].tolist()

    def _assignment(
        self, table: Table, estimates: np.ndarray | None, policy: str, n_minima: int
    ) -> tuple[Assignment, list[int]]:
        """The scored table and where the pending work is in it, reused until either of them or the GP moves."""
        rows = {row.tobytes(): index for index, row in enumerate(table.descriptors)} if self._pending else {}
        outside: list[tuple[float, ...]] = []
        pending = []
        for ticket in self._pending.values():
            key = np.array(ticket.descriptor).tobytes()
            if key not in rows:
                rows[key] = len(table) + len(outside)
                outside.append(ticket.descriptor)
            pending.append(rows[key])
        points = np.vstack([table.descriptors, *outside])
        question = (
            self._version,
            policy,
            n_minima,
            points.tobytes(),
            None if estimates is None else estimates.tobytes(),
        )
        if self._verdict is None or self._verdict[0] != question:
            posterior, seed = self._current_model().snapshot(), [self._seed, self._version]
            trend = None if estimates is None else self._trend(estimates, len(outside))
            self._verdict = question, Assignment(posterior, torch.from_numpy(points), policy, n_minima, seed, trend)
        return self._verdict[1], pending

    def _trend(self, estimates: np.ndarray, n_pending: int) -> Trend:
        """In the model's units. Pending work outside the table has no estimate, and is given the worst."""
        padded, energies = np.pad(estimates, (0, n_pending), "maximum"), self._archive.energies
        if not energies:
            return Trend(torch.from_numpy((padded - padded.min()) / (padded.std() or 1.0)), None)
        return Trend(torch.from_numpy(padded / self._scale), (min(energies) - self._centre) / self._scale)

    def state(self) -> dict[str, Any]:
        """Everything, as JSON values and arrays, for a caller who keeps it inside a checkpoint of their own."""
        with self._lock:
            landings = self._archive.landings
            return {
                "settings": {
                    "length_scale": self._model.length_scale,
                    "noise": self._model.noise,
                    "metric": self._model.metric,
                    "energy_cap": self._energy_cap,
                    "max_model_size": self._max_model_size,
                    "seed": self._seed,
                },
                "descriptors": np.array([landing.descriptor for landing in landings]),
                "energies": np.array(self._archive.energies),
                "visits": np.array([landing.visits for landing in landings]),
                "estimates": np.array(self._archive.estimates),
                "payloads": [landing.payload for landing in landings],
                "modelled": np.array(list(self._modelled), dtype=np.int64),
                "pending": [[ticket.id, ticket.source, ticket.descriptor] for ticket in self._pending.values()],
                "counters": [self._issued, self._version, self._dropped, self._width],
            }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: Device | None = None) -> Self:
        self = cls(**state["settings"], device=device)
        columns = (
            state["descriptors"].copy(),
            state["energies"].tolist(),
            state["payloads"],
            state["visits"].tolist(),
            state["estimates"].tolist(),
        )
        for row in zip(*columns, strict=True):
            self._record(Landing(*row))
        self._modelled = dict.fromkeys(state["modelled"].tolist())
        self._pending = {row[0]: Ticket(*row) for row in state["pending"]}
        self._issued, self._version, self._dropped, self._width = state["counters"]
        return self

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, self.state())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        return cls.from_state(storage.load(path, _FORMAT), device)
