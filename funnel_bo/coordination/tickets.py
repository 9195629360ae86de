"""The work that is under way, and the results that have already been counted."""

import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from funnel_bo.coordination.records import Ticket

_REMEMBERED_TELLS = 100_000


class TicketBook:
    def __init__(self, lifetime: float | None) -> None:
        self.lifetime = lifetime
        self.issued = 0
        self.pending: OrderedDict[int, Ticket] = OrderedDict()
        self.issued_at: dict[int, float | None] = {}  # by the calendar, which goes on while a server is down
        self.taken: Counter[Any] = Counter()  # pending tickets of each source
        self.on_close: Callable[[int], None] | None = None

    def open(self, tickets: Iterable[Ticket], issued_at: float | None = None) -> None:
        if issued_at is None and self.lifetime is not None:
            issued_at = time.time()
        for ticket in tickets:
            self.pending[ticket.id] = ticket
            self.issued_at[ticket.id] = issued_at
            self.taken[ticket.source] += 1
            self.issued = max(self.issued, ticket.id + 1)

    def close(self, number: int) -> bool:
        """Returns whether the ticket was pending."""
        ticket = self.pending.pop(number, None)
        if ticket is None:
            return False
        del self.issued_at[number]
        self.taken[ticket.source] -= 1
        if not self.taken[ticket.source]:
            del self.taken[ticket.source]
        if self.on_close:
            self.on_close(number)
        return True

    def expire(self) -> None:
        if self.lifetime is None:
            return
        deadline = time.time() - self.lifetime
        while self.pending and (self.issued_at[oldest := next(iter(self.pending))] or 0.0) < deadline:
            self.close(oldest)


class Receipts:
    """Digests of the latest results that came with a ticket or a key, by which a repeat is known."""

    def __init__(self, digests: Iterable[int] = ()) -> None:
        self.digests = OrderedDict.fromkeys(digests)

    def is_new(self, name: str, descriptor: np.ndarray, energy: float) -> bool:
        """Also records it. The result is part of the digest, since one ticket may yield several."""
        message = f"{name!r} {energy!r} ".encode() + descriptor.astype("<f8").tobytes()
        digest = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)
        if digest in self.digests:
            return False
        self.digests[digest] = None
        if len(self.digests) > _REMEMBERED_TELLS:
            self.digests.popitem(last=False)
        return True
