"""What a coordinator hands out and keeps. A client needs these, and none of the numerical libraries behind them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ticket:
    """Work handed out by `Coordinator.ask`, pending until it is told, is cancelled or expires."""

    id: int
    source: Any
    descriptor: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Landing:
    descriptor: np.ndarray  # read-only, as first told
    energy: float  # the lowest told at this morphology
    payload: Any  # what came with that energy
    visits: int
    estimate: float = 0.0  # the caller's own guess at that energy


def ticket_id(ticket: Any) -> int:
    """The id of a `Ticket`, of one that has been through JSON, or the id itself."""
    number = ticket.id if isinstance(ticket, Ticket) else ticket.get("id") if isinstance(ticket, Mapping) else ticket
    if isinstance(number, bool) or not isinstance(number, (int, np.integer)):
        raise TypeError(f"ticket must be a Ticket from ask(), or its id; got {ticket!r}")
    return int(number)
