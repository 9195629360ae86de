"""Where calls are made. A pool has *lanes*, each of which takes one call at a time."""

import sys
from typing import Protocol

from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.potentials.calls import Ask, Call, answer

UNLIMITED = sys.maxsize


class PoolBroken(RuntimeError):
    """No more calls can be made, through no fault of any structure."""


class Pool(Protocol):
    @property
    def lanes(self) -> int: ...

    @property
    def is_in_order(self) -> bool:
        """Whether the order of its answers is the same in every run."""

    def submit(self, lane: int, ask: Ask) -> None: ...

    def collect(self) -> list[tuple[int, Call]]:
        """Wait for at least one answer, and give each with its lane."""

    def close(self) -> None:
        """Abandon the calls in flight, and end what the pool started."""


class Here:
    """In this process: one call at a time on the host, and all lanes as one batch on a torch potential."""

    is_in_order = True

    def __init__(self, potential: Potential) -> None:
        self.potential = potential
        self.lanes = 1 if isinstance(potential, HostPotential) else UNLIMITED
        self._asks: dict[int, Ask] = {}
        self._alone: set[int] = set()

    def submit(self, lane: int, ask: Ask) -> None:
        self._asks[lane] = ask

    def collect(self) -> list[tuple[int, Call]]:
        self._alone &= self._asks.keys()
        lanes = [min(self._alone)] if self._alone else list(self._asks)
        self._alone -= set(lanes)
        calls = answer(self.potential, [self._asks.pop(lane) for lane in lanes])
        if len(lanes) > 1 and calls[0].cause is not None:
            # The batch raised. Its members go alone once, so that only the one at fault keeps failing.
            self._alone = set(lanes)
        return list(zip(lanes, calls, strict=True))

    def close(self) -> None:
        self._asks.clear()
