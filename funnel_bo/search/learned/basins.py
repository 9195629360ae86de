"""The true calls, grouped by the minimum that each leads to."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

CONVERGED, TIGHT = 0.02, 0.004  # the largest force of an isomer, and of the best structure


class Verdict(Enum):
    GOOD = "good"
    DOUBTED = "doubted"  # far lower than expected, and not yet borne out by another call
    ABSURD = "absurd"
    FAILED = "failed"


@dataclass
class Call:
    positions: np.ndarray
    energy: float  # NaN if the call failed
    gradient: np.ndarray  # zero on fixed atoms
    basin: int
    predicted: float = np.nan
    predicted_std: float = np.nan
    verdict: Verdict = Verdict.GOOD

    @property
    def largest_force(self) -> float:
        return float(np.linalg.norm(self.gradient, axis=1).max())

    @property
    def is_usable(self) -> bool:
        return self.verdict in (Verdict.GOOD, Verdict.DOUBTED)


@dataclass
class Basin:
    """A first call, and the calls that went on downhill from it."""

    calls: list[Call] = field(default_factory=list)
    bottom: np.ndarray | None = None  # where the model last put its minimum
    bottom_energy: float = np.inf

    @property
    def usable(self) -> list[Call]:
        return [call for call in self.calls if call.is_usable]

    @property
    def lowest(self) -> Call | None:
        """Among energies that noise could reorder, the call with the least force."""
        return min(self.usable, key=lambda call: call.energy + 0.1 * min(call.largest_force, 0.1), default=None)

    @property
    def setbacks(self) -> int:
        """How many calls have come since the lowest."""
        lowest = self.lowest
        return next((k for k, call in enumerate(reversed(self.calls)) if call is lowest), len(self.calls))

    def is_within(self, force: float) -> bool:
        lowest = self.lowest
        return lowest is not None and lowest.verdict is Verdict.GOOD and lowest.largest_force < force
