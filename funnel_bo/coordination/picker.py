"""Which rows of a table a coordinator hands out next, with what can be kept from one decision to the next."""

from typing import Any

import numpy as np
import torch

from funnel_bo.acquisition.assignment import Assignment, Trend
from funnel_bo.acquisition.table import Table
from funnel_bo.acquisition.thompson import Thompson
from funnel_bo.coordination.archive import Archive
from funnel_bo.coordination.freshness import Freshness
from funnel_bo.coordination.landscape import Landscape
from funnel_bo.coordination.records import Ticket
from funnel_bo.coordination.tickets import TicketBook

# Thompson sampling may overlook one landing for this many pending tickets, whose results it lacks anyway.
_PENDING_PER_OVERLOOKED = 32


class Picker:
    def __init__(self, landscape: Landscape, archive: Archive, tickets: TicketBook, seed: int) -> None:
        self._landscape = landscape
        self._archive = archive
        self._tickets = tickets
        self._seed = seed
        self._verdict: tuple[tuple[Any, ...], Assignment] | None = None
        self._sampler: tuple[Thompson, Freshness] | None = None

    def knows(self, table: Table) -> bool:
        return self._sampler is not None and self._sampler[0].table is table

    def rows(
        self, table: Table, q: int, policy: str, cap: int | None, n_minima: int, estimates: np.ndarray | None
    ) -> list[int]:
        """q rows, for which the table has room."""
        if policy == "thompson":
            return self._sample(table, q, cap, estimates)
        self.forget_table()
        book = self._tickets
        if policy == "uniform":
            return table.sample(q, cap, book.taken, np.random.default_rng([self._seed, book.issued]))
        assignment, pending = self._assignment(table, estimates, policy, n_minima)
        return assignment.pick(table, q, cap, pending, book.taken).tolist()

    def opened(self, tickets: list[Ticket], rows: list[int]) -> None:
        if self._sampler is not None:
            for ticket, row in zip(tickets, rows, strict=True):
                self._sampler[1].opened(ticket.id, row)

    def forget_table(self) -> None:
        self._sampler = self._tickets.on_close = None

    def _sample(self, table: Table, q: int, cap: int | None, estimates: np.ndarray | None) -> list[int]:
        book = self._tickets
        landscape = self._landscape
        slack = len(book.pending) // _PENDING_PER_OVERLOOKED
        if landscape.version < max(self._archive.version - slack, self._archive.urgent_version):
            self._landscape.catch_up(self._archive)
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
            self._archive.version,
            policy,
            n_minima,
            points.tobytes(),
            None if estimates is None else estimates.tobytes(),
        )
        if self._verdict is None or self._verdict[0] != question:
            posterior = self._landscape.catch_up(self._archive)
            seed = [self._seed, self._archive.version]
            trend = None if estimates is None else self._trend(estimates, len(outside))
            self._verdict = question, Assignment(posterior, torch.from_numpy(points), policy, n_minima, seed, trend)
        return self._verdict[1], pending

    def _trend(self, estimates: np.ndarray, n_pending: int) -> Trend:
        """In the model's units. Pending work outside the table has no estimate, and is given the worst."""
        padded = np.pad(estimates, (0, n_pending), "maximum") if n_pending else estimates
        best = self._archive.best
        if best is None:
            return Trend(torch.from_numpy((padded - padded.min()) / (padded.std() or 1.0)), None)
        centre = self._landscape.centre
        scale = self._landscape.scale
        return Trend(torch.from_numpy(padded / scale), (best.energy - centre) / scale)
