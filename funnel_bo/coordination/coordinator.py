"""Coordinator: the ask/tell face of the surrogate, for a search that someone else runs."""

import math
from dataclasses import replace
from itertools import count
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.candidates import Candidates
from funnel_bo._support.policies import POLICIES
from funnel_bo._support.tensors import Device, as_array, resolve_device
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.minima import MAX_SAMPLES
from funnel_bo.acquisition.table import Table, check_hashable
from funnel_bo.coordination import stored
from funnel_bo.coordination.archive import Archive
from funnel_bo.coordination.landscape import Landscape
from funnel_bo.coordination.picker import Picker
from funnel_bo.coordination.records import Landing, Ticket, ticket_id
from funnel_bo.coordination.tickets import Receipts, TicketBook
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import KERNELS
from funnel_bo.gp.posterior import MAX_OBSERVATIONS, Posterior
from funnel_bo.gp.schedule import Schedule
from funnel_bo.gp.surrogate import Surrogate, WriterLock
from funnel_bo.surrogate.scoring import max_expected_improvement_at_data

# In units of the energies' spread, until there is one to fit.
_UNFITTED = Hyperparameters(length_scale=0.1, amplitude=1.0, noise=0.6, prior_mean=0.0)


class Coordinator:
    """Keeps every morphology's lowest landing, and hands out work from a GP of them. Thread-safe.

    The GP sees energies capped at ``energy_cap`` above the best and then standardised, so ``noise`` is a
    share of their spread and no setting but the cap depends on the energy unit. Hyperparameters left as ``None``
    follow the data. Past ``max_model_size`` morphologies the GP is compressed; the archive never is. A ticket
    expires ``ticket_lifetime`` seconds after it was issued.
    """

    def __init__(
        self,
        length_scale: Any = None,
        noise: float | None = None,
        *,
        metric: str = "hellinger",
        energy_cap: float | None = None,
        max_model_size: int = 512,
        ticket_lifetime: float | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        self._kernel = KERNELS[checks.one_of("metric", metric, KERNELS)]
        given = {"length_scale": length_scale, "noise": noise}
        free = [name for name, value in given.items() if value is None]
        self._landscape = Landscape(
            self._kernel,
            replace(_UNFITTED, **{name: value for name, value in given.items() if name not in free}),
            Schedule.start(1, [*free, "amplitude"] if free else []),
            checks.optional(checks.positive, "energy_cap", energy_cap),
            checks.integer("max_model_size", max_model_size, 4, MAX_OBSERVATIONS // 2),
            resolve_device(device),
        )
        self._tickets = TicketBook(checks.optional(checks.positive, "ticket_lifetime", ticket_lifetime))
        self._seed = checks.integer("seed", seed)
        self._lock = WriterLock()
        self._archive = Archive()
        self._receipts = Receipts()
        n_lengths = self._landscape.settings.n_lengths
        self._width: int | None = n_lengths if n_lengths > 1 else None
        self._picker = Picker(self._landscape, self._archive, self._tickets, self._seed)

    def __len__(self) -> int:
        """The number of distinct morphologies told."""
        return len(self._archive.landings)

    def __reduce__(self) -> tuple[Any, ...]:
        # One state, taken under the lock: the attributes themselves would be pickled after it was released.
        return type(self).from_state, (self.state(), self._landscape.posterior.device)

    @property
    def version(self) -> int:
        """Rises whenever a landing changes what the GP will say."""
        return self._archive.version

    @property
    def dropped(self) -> int:
        """How many landings were not finite."""
        return self._archive.dropped

    @property
    def landings(self) -> list[Landing]:
        with self._lock:
            return list(self._archive.landings)

    @property
    def best(self) -> Landing | None:
        with self._lock:
            return self._archive.best

    @property
    def pending(self) -> list[Ticket]:
        with self._lock:
            self._tickets.expire()
            return list(self._tickets.pending.values())

    def tell(
        self,
        descriptor: Any,
        energy: float,
        payload: Any = None,
        ticket: Any = None,
        *,
        estimate: float = 0.0,
        key: str | None = None,
    ) -> bool:
        """Record where a replica landed, and close its ticket. Returns whether the landing was new or lower.

        ``payload`` may hold JSON values and arrays, and is copied. A landing that is not finite is counted
        in `dropped`. A ticket that is no longer pending is ignored, so a late result is never lost. The same result
        under the same ticket, or the same ``key``, counts once. ``estimate`` is what `ask` was given for it.
        """
        point = as_array("descriptor", descriptor).copy()
        energy = checks.real("energy", energy)
        payload = storage.plain_copy("payload", payload)
        estimate = checks.finite("estimate", estimate)
        number = None if ticket is None else ticket_id(ticket)
        if point.ndim != 1:
            raise ValueError(f"descriptor must be a vector, got shape {list(point.shape)}")
        usable = math.isfinite(energy) and bool(np.isfinite(point).all())
        with self._lock:
            self.check(point[None] if usable else np.ones((1, len(point))))
            if number is not None:
                self._tickets.close(number)
            if (number, key) != (None, None):
                name = f"key {key}" if number is None else f"ticket {number}"
                if not self._receipts.is_new(name, point, energy):
                    return False
            if not usable:
                self._archive.dropped += 1
                return False
            self._width = len(point)
            index, changed = self._archive.record(self._normalised(point), Landing(point, energy, payload, 1, estimate))
            if changed:
                self._landscape.modelled.setdefault(index)
                self._archive.count_change(index)
            return changed

    def cancel(self, ticket: Any) -> bool:
        """Withdraw a ticket, given as itself or by its id. Returns whether it was still pending."""
        number = ticket_id(ticket)
        with self._lock:
            self._tickets.expire()
            return self._tickets.close(number)

    def ask(
        self,
        candidates: Candidates,
        q: int = 1,
        policy: str = "thompson",
        *,
        max_family_size: int | None = None,
        minimum_samples: int = 64,
        estimates: Any = None,
    ) -> list[Ticket]:
        """Up to q tickets for rows of a table of ``(source id, descriptor)``, steered clear of pending work.

        No source gets more than ``max_family_size`` tickets, pending ones included. ``estimates`` are cheap
        guesses at the rows' energies, up to a constant; the GP then learns only how they err.
        """
        q = checks.integer("q", q, 0, MAX_BATCH)
        policy = checks.one_of("policy", policy, POLICIES)
        cap = None if max_family_size is None else checks.integer("max_family_size", max_family_size)
        n_minima = checks.integer("minimum_samples", minimum_samples, 1, MAX_SAMPLES)
        table = Table.read(candidates)
        if q == 0 or len(table) == 0:
            return []
        with self._lock:
            self.check(table.descriptors[:1] if self._picker.knows(table) else table.descriptors)
            estimates = self._checked_estimates(estimates, len(table))
            book = self._tickets
            book.expire()
            if (q := table.room(q, cap, book.taken)) == 0:
                return []
            rows = self._picker.rows(table, q, policy, cap, n_minima, estimates)
            # Sources are checked now, so that neither counting them nor a later save() can fail.
            sources = storage.plain_copy("source ids", [table.sources[row] for row in rows])
            check_hashable(sources)
            columns = zip(count(book.issued), sources, map(tuple, table.descriptors[rows].tolist()))
            tickets = [Ticket(*fields) for fields in columns]
            self._width = table.descriptors.shape[1]
            book.open(tickets)
            self._picker.opened(tickets, rows)
            return tickets

    def reopen(self, tickets: list[Ticket], issued_at: float) -> None:
        """Make tickets pending that were handed out after the state that this coordinator was restored from."""
        with self._lock:
            self._picker.forget_table()
            self._tickets.open(tickets, issued_at)
            self._width = len(tickets[0].descriptor) if tickets else self._width

    def predict(self, descriptors: Any, estimates: Any = None) -> tuple[Tensor, Tensor]:
        """The GP's mean and standard deviation, in the energy units that were told."""
        with self._lock:
            posterior = self._posterior()
            points = Surrogate._query(descriptors, posterior)
            mean, std = (
                part.view(points.shape[:-1]) for part in posterior.predict(points.reshape(-1, points.shape[-1]))
            )
            mean = self._landscape.centre + self._landscape.scale * mean
            if (estimates := self._checked_estimates(estimates, mean.numel())) is not None:
                mean = mean + torch.from_numpy(estimates).to(mean).reshape(mean.shape)
            return mean, self._landscape.scale * std

    def max_expected_improvement_at_data(self) -> float:
        """See `FunnelModel.max_expected_improvement_at_data`; in the energy units that were told."""
        with self._lock:
            return max_expected_improvement_at_data(self._posterior()).item() * self._landscape.scale

    def check(self, descriptors: np.ndarray) -> None:
        """Raise unless these finite ``(m, d)`` descriptors could be told or offered."""
        width = descriptors.shape[1]
        if width != (self._width or max(width, 1)):
            raise ValueError(f"descriptor width must be {self._width or 'at least 1'}, got {width}")
        self._kernel.check(torch.from_numpy(descriptors))

    def _checked_estimates(self, estimates: Any, n_rows: int) -> np.ndarray | None:
        if estimates is None:
            if self._archive.has_estimates:
                raise ValueError("estimates are needed for the candidates too, since landings were told with them")
            return None
        values = as_array("estimates", estimates).ravel()
        if len(values) != n_rows or not np.isfinite(values).all():
            raise ValueError(f"estimates must be {n_rows} finite numbers, one for each candidate")
        return values

    def _normalised(self, descriptors: np.ndarray) -> np.ndarray:
        return self._kernel.normalise(torch.from_numpy(descriptors)).numpy()

    def _posterior(self) -> Posterior:
        return self._landscape.catch_up(self._archive)

    def state(self) -> dict[str, Any]:
        """Everything, as JSON values and arrays, for a caller who keeps it inside a checkpoint of their own."""
        with self._lock:
            self._archive.urgent_version = self._archive.version  # as it will be for the copy
            return stored.as_tree(
                self._landscape, self._archive, self._tickets, self._receipts, self._seed, self._width
            )

    @classmethod
    def from_state(cls, state: dict[str, Any], device: Device | None = None) -> Self:
        """From what `state` returned, in this version or an earlier one."""
        state = stored.upgraded(state)
        self = cls(**state["settings"], device=device)
        stored.fill(self._landscape, self._archive, self._tickets, state)
        self._receipts = Receipts(state["receipts"].tolist())
        self._width = state["width"]
        return self

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, stored.FORMAT, self.state())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        return cls.from_state(storage.load(path, stored.FORMAT), device)
