"""The true calls, in the model's units, grouped by the minimum that each leads to."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

CONVERGED = 0.02  # the largest force of an isomer
TIGHT = 0.004  # and of the best structure
_MOST_SETBACKS = 4
_MOST_STEPS = 40


class Verdict(Enum):
    GOOD = "good"
    DOUBTED = "doubted"  # far lower than expected or contradicted, and not yet borne out by another call
    ABSURD = "absurd"
    FAILED = "failed"


@dataclass(eq=False)
class Call:
    positions: np.ndarray
    energy: float  # NaN if the call failed
    gradient: np.ndarray  # zero on fixed atoms
    basin: int
    predicted: float = np.nan
    predicted_std: float = np.nan  # NaN for a step down a basin
    verdict: Verdict = Verdict.GOOD
    number: int = 0  # in the ledger
    force_error: float = np.nan  # of the model before it saw this call, if that opened a basin
    is_confirmed: bool = False  # by a neighbouring call
    closest: float = np.inf  # the nearest pair's distance over its radii
    pull: float = 0.0  # of the potential on that pair, inwards

    @property
    def largest_force(self) -> float:
        return float(np.sqrt((self.gradient**2).sum(1).max()))

    @property
    def is_usable(self) -> bool:
        return self.verdict in (Verdict.GOOD, Verdict.DOUBTED)


@dataclass(eq=False)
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
        return min(self.usable, key=lambda call: call.energy + 0.5 * min(call.largest_force, 0.04), default=None)

    @property
    def energy(self) -> float:
        """Of the lowest call."""
        lowest = self.lowest
        return np.inf if lowest is None else lowest.energy

    @property
    def landing(self) -> float:
        """How low it is expected to go."""
        return min(self.energy, self.bottom_energy)

    @property
    def setbacks(self) -> int:
        """How many calls have come since the lowest. One that failed counts for half."""
        lowest = self.lowest
        later = self.calls[self.calls.index(lowest) + 1 :] if lowest else self.calls
        return int(sum(0.5 if call.verdict is Verdict.FAILED else 1 for call in later))

    @property
    def is_stuck(self) -> bool:
        return self.setbacks >= _MOST_SETBACKS or len(self.calls) >= _MOST_STEPS

    def is_within(self, force: float) -> bool:
        lowest = self.lowest
        return lowest is not None and lowest.verdict is Verdict.GOOD and lowest.largest_force < force
