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
from funnel_bo.acquisition.assignment import Assignment, Trend
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.minima import MAX_SAMPLES
from funnel_bo.acquisition.table import Table, check_hashable
from funnel_bo.acquisition.thompson import Thompson
from funnel_bo.coordination import stored
from funnel_bo.coordination.archive import Archive
from funnel_bo.coordination.freshness import Freshness
from funnel_bo.coordination.landscape import Landscape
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
# Thompson sampling may overlook one landing for this many pending tickets, whose results it lacks anyway.
_PENDING_PER_OVERLOOKED = 32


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
        self._version = 0
        self._dropped = 0
        self._urgent_version = 0  # the latest that no decision may overlook
        self._verdict: tuple[tuple[Any, ...], Assignment] | None = None
        self._sampler: tuple[Thompson, Freshness] | None = None

    def __len__(self) -> int:
        """The number of distinct morphologies told."""
        return len(self._archive.landings)

    def __reduce__(self) -> tuple[Any, ...]:
        # One state, taken under the lock: the attributes themselves would be pickled after it was released.
        return type(self).from_state, (self.state(), self._landscape.posterior.device)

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
        with self._lock:
            lowest = self._archive.lowest
            return None if lowest is None else self._archive.landings[lowest]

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
        point, energy = as_array("descriptor", descriptor).copy(), checks.real("energy", energy)
        payload, estimate = storage.plain_copy("payload", payload), checks.finite("estimate", estimate)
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
                self._dropped += 1
                return False
            self._width = len(point)
            index, changed = self._archive.record(self._normalised(point), Landing(point, energy, payload, 1, estimate))
            if changed:
                self._landscape.modelled.setdefault(index)
                self._version += 1
                if index == self._archive.lowest:
                    self._urgent_version = self._version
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
        q, policy = checks.integer("q", q, 0, MAX_BATCH), checks.one_of("policy", policy, POLICIES)
        cap = None if max_family_size is None else checks.integer("max_family_size", max_family_size)
        n_minima = checks.integer("minimum_samples", minimum_samples, 1, MAX_SAMPLES)
        table = Table.read(candidates)
        if q == 0 or len(table) == 0:
            return []
        with self._lock:
            is_known = self._sampler is not None and self._sampler[0].table is table
            self.check(table.descriptors[:1] if is_known else table.descriptors)
            estimates = self._checked_estimates(estimates, len(table))
            book = self._tickets
            book.expire()
            if (q := table.room(q, cap, book.taken)) == 0:
                return []
            if policy == "thompson":
                rows = self._sample(table, q, cap, estimates)
            elif policy == "uniform":
                rows = table.sample(q, cap, book.taken, np.random.default_rng([self._seed, book.issued]))
            else:
                assignment, pending = self._assignment(table, estimates, policy, n_minima)
                rows = assignment.pick(table, q, cap, pending, book.taken).tolist()
            # Sources are checked now, so that neither counting them nor a later save() can fail.
            sources = storage.plain_copy("source ids", [table.sources[row] for row in rows])
            check_hashable(sources)
            columns = zip(count(book.issued), sources, map(tuple, table.descriptors[rows].tolist()))
            tickets = [Ticket(*fields) for fields in columns]
            self._width = table.descriptors.shape[1]
            book.open(tickets)
            if policy == "thompson" and self._sampler:
                for ticket, row in zip(tickets, rows, strict=True):
                    self._sampler[1].opened(ticket.id, row)
            else:
                self._forget_sampler()
            return tickets

    def reopen(self, tickets: list[Ticket], issued_at: float) -> None:
        """Make tickets pending that were handed out after the state that this coordinator was restored from."""
        with self._lock:
            self._forget_sampler()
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
        return self._landscape.catch_up(self._archive, self._version)

    def _forget_sampler(self) -> None:
        self._sampler = self._tickets.on_close = None

    def _sample(self, table: Table, q: int, cap: int | None, estimates: np.ndarray | None) -> list[int]:
        book, landscape = self._tickets, self._landscape
        slack = len(book.pending) // _PENDING_PER_OVERLOOKED
        if landscape.version < max(self._version - slack, self._urgent_version):
            self._posterior()
        if self._sampler is None or not self._sampler[0].table.has_rows_of(table):
            sampler = Thompson(table, landscape.posterior, self._seed)
            self._sampler = sampler, Freshness(sampler, book.pending)
            book.on_close = self._sampler[1].closed
        sampler, freshness = self._sampler
        sampler.table = table
        # A morphology that has been seen is fresh again when an estimate tells this candidate apart.
        used = freshness.used(self._archive if estimates is None else None)
        trend = None if estimates is None else self._trend(estimates, 0).at_points.numpy()
        serials = range(book.issued, book.issued + q)
        return sampler.pick(landscape.posterior, serials, len(book.pending), used, cap, book.taken, trend, ahead=slack)

    def _assignment(
        self, table: Table, estimates: np.ndarray | None, policy: str, n_minima: int
    ) -> tuple[Assignment, list[int]]:
        """The scored table and where the pending work is in it, reused until either of them or the GP moves."""
        tickets = self._tickets.pending.values()
        rows = {row.tobytes(): index for index, row in enumerate(table.descriptors)} if tickets else {}
        outside: list[tuple[float, ...]] = []
        pending = []
        for ticket in tickets:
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
            posterior, seed = self._posterior(), [self._seed, self._version]
            trend = None if estimates is None else self._trend(estimates, len(outside))
            self._verdict = question, Assignment(posterior, torch.from_numpy(points), policy, n_minima, seed, trend)
        return self._verdict[1], pending

    def _trend(self, estimates: np.ndarray, n_pending: int) -> Trend:
        """In the model's units. Pending work outside the table has no estimate, and is given the worst."""
        padded, best = np.pad(estimates, (0, n_pending), "maximum") if n_pending else estimates, self.best
        if best is None:
            return Trend(torch.from_numpy((padded - padded.min()) / (padded.std() or 1.0)), None)
        centre, scale = self._landscape.centre, self._landscape.scale
        return Trend(torch.from_numpy(padded / scale), (best.energy - centre) / scale)

    def state(self) -> dict[str, Any]:
        """Everything, as JSON values and arrays, for a caller who keeps it inside a checkpoint of their own."""
        with self._lock:
            landings, landscape, book = self._archive.landings, self._landscape, self._tickets
            self._urgent_version = self._version  # as it will be for the copy
            settings, schedule = landscape.settings, landscape.schedule
            is_length_fitted, _, is_noise_fitted = schedule.free[0]
            fit = {
                "length_scale": settings.length_scale,
                "amplitude": settings.amplitude,
                "noise": settings.noise,
                "power": settings.power,
                "next_at_sites": float(schedule.next_sites[0]),
                "next_at_changes": float(schedule.next_changes[0]),
            }
            return {
                "format_version": stored.FORMAT.version,
                "settings": {
                    "length_scale": None if is_length_fitted else settings.length_scale,
                    "noise": None if is_noise_fitted else settings.noise,
                    "metric": self._kernel.metric,
                    "energy_cap": landscape.energy_cap,
                    "max_model_size": landscape.max_size,
                    "ticket_lifetime": book.lifetime,
                    "seed": self._seed,
                },
                "fit": fit if landscape.is_fitted else None,
                "descriptors": np.array([landing.descriptor for landing in landings]),
                "energies": np.array(self._archive.energies),
                "visits": np.array([landing.visits for landing in landings]),
                "estimates": np.array(self._archive.estimates),
                "payloads": [landing.payload for landing in landings],
                "modelled": np.array(list(landscape.modelled), dtype=np.int64),
                "pending": [
                    {
                        "id": number,
                        "source": each.source,
                        "descriptor": each.descriptor,
                        "issued_at": book.issued_at[number],
                    }
                    for number, each in book.pending.items()
                ],
                "receipts": np.array(list(self._receipts.digests), dtype=np.int64),
                "issued": book.issued,
                "version": self._version,
                "dropped": self._dropped,
                "width": self._width,
            }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: Device | None = None) -> Self:
        """From what `state` returned, in this version or an earlier one."""
        state = stored.upgraded(state)
        self = cls(**state["settings"], device=device)
        descriptors = np.array(state["descriptors"], np.float64)
        energies, visits, estimates = (state[name].tolist() for name in ("energies", "visits", "estimates"))
        keys = self._normalised(descriptors) if len(descriptors) else descriptors
        for key, *fields in zip(keys, descriptors, energies, state["payloads"], visits, estimates, strict=True):
            self._archive.append(key, Landing(*fields))
        landscape = self._landscape
        landscape.modelled = dict.fromkeys(state["modelled"].tolist())
        if fit := state["fit"]:
            landscape.settings = Hyperparameters(fit["length_scale"], fit["amplitude"], fit["noise"], 0.0, fit["power"])
            next_sites, next_changes = np.array([[fit["next_at_sites"]], [fit["next_at_changes"]]])
            landscape.schedule = replace(landscape.schedule, next_sites=next_sites, next_changes=next_changes)
        for entry in state["pending"]:
            self._tickets.open([Ticket(entry["id"], entry["source"], tuple(entry["descriptor"]))], entry["issued_at"])
        self._tickets.issued = state["issued"]
        self._receipts = Receipts(state["receipts"].tolist())
        self._version = self._urgent_version = state["version"]
        self._dropped = state["dropped"]
        self._width = state["width"]
        return self

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, stored.FORMAT, self.state())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        return cls.from_state(storage.load(path, stored.FORMAT), device)
