"""The exact record of a search: the lowest landing at each morphology."""

import bisect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from funnel_bo.gp.duplicates import SAME_DESCRIPTOR, generic_direction


@dataclass(frozen=True, eq=False)
class Landing:
    descriptor: np.ndarray  # read-only, as first told
    energy: float  # the lowest told at this morphology
    payload: Any  # what came with that energy
    visits: int
    estimate: float = 0.0  # the caller's own guess at that energy


class Archive:
    """Landings in order of first arrival. Descriptors match as they do in the model, found in O(log n)."""

    def __init__(self) -> None:
        self.landings: list[Landing] = []
        self.energies: list[float] = []
        self.estimates: list[float] = []
        self._keys: list[np.ndarray] = []
        self._by_projection: list[tuple[float, int]] = []
        self._direction = np.empty(0)

    def record(self, key: np.ndarray, landing: Landing) -> tuple[int, bool]:
        """File a landing under its normalised descriptor. Returns its index, and whether it is new or lower."""
        if not self._keys:
            self._direction = generic_direction(len(key))
        projection = float(key @ self._direction)
        margin = SAME_DESCRIPTOR + 1e-14 * float(np.abs(key).max())
        low, high = (bisect.bisect(self._by_projection, (projection + s * margin, -1)) for s in (-1, 1))
        for _, index in self._by_projection[low:high]:
            if np.abs(self._keys[index] - key).max() <= SAME_DESCRIPTOR:
                held = self.landings[index]
                lower = landing.energy < held.energy
                kept = landing if lower else held
                self.landings[index] = replace(kept, descriptor=held.descriptor, visits=held.visits + landing.visits)
                self.energies[index], self.estimates[index] = kept.energy, kept.estimate
                return index, lower
        bisect.insort(self._by_projection, (projection, len(self.landings)))
        self._keys.append(key)
        self.landings.append(landing)
        self.energies.append(landing.energy)
        self.estimates.append(landing.estimate)
        return len(self.landings) - 1, True
