"""The curves that trials share."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np


class Status(Enum):
    RUNNING = auto()
    FINISHED = auto()
    PRUNED = auto()  # it has ended, and can never be chosen


@dataclass(eq=False)
class Curve:
    steps: list[float] = field(default_factory=list)
    observed: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # what the rules judge at each step
    status: Status = Status.RUNNING
    sampled: tuple[np.ndarray, np.ndarray] | None = None  # a cache: a grid of steps, and the values on it

    def at(self, step: float) -> float:
        """Interpolated between the steps, and constant beyond them."""
        after = min(bisect_left(self.steps, step), len(self.steps) - 1)
        if after == 0 or self.steps[after] <= step:
            return self.values[after]
        share = (self.steps[after] - step) / (self.steps[after] - self.steps[after - 1])
        return share * self.values[after - 1] + (1 - share) * self.values[after]


@dataclass(frozen=True)
class Others:
    """The curves that one trial is compared with."""

    curves: list[Curve]

    def ended(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.status is not Status.RUNNING]

    def rival(self) -> Curve | None:
        """The finished curve that ended highest."""
        finished = (curve for curve in self.curves if curve.status is Status.FINISHED)
        sound = (curve for curve in finished if math.isfinite(curve.values[-1]))
        return max(sound, key=lambda curve: curve.values[-1], default=None)

    def values_at(self, step: float) -> np.ndarray:
        """The finite values of the curves that reached this step."""
        values = np.array([curve.at(step) for curve in self.curves if curve.steps[0] <= step <= curve.steps[-1]])
        return values[np.isfinite(values)]
