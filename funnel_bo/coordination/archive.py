"""The exact record of a search: the lowest landing at each morphology."""

import bisect
from array import array
from dataclasses import replace

import numpy as np

from funnel_bo.coordination.records import Landing
from funnel_bo.gp.duplicates import generic_directions, same, tolerance


class Archive:
    """Landings in order of first arrival. Descriptors match as they do in the model, found in O(log n)."""

    def __init__(self) -> None:
        self.landings: list[Landing] = []
        self.keys: list[np.ndarray] = []  # their normalised descriptors
        self.energies = array("d")
        self.estimates = array("d")
        self.has_estimates = False
        self.lowest: int | None = None
        self.version = 0  # rises with each landing that is new or lower
        self.urgent_version = 0  # the latest that no decision may overlook
        self.dropped = 0  # landings that were not finite
        self._by_projection: list[tuple[float, int]] = []

    def record(self, key: np.ndarray, landing: Landing) -> tuple[int, bool]:
        """File a landing under its normalised descriptor. Returns its index, and whether it is new or lower."""
        projection = _projection(key)
        margin = float(tolerance(key).max()) + 1e-14 * abs(projection)
        low, high = (bisect.bisect(self._by_projection, (projection + s * margin, -1)) for s in (-1, 1))
        for _, index in self._by_projection[low:high]:
            if same(key, self.keys[index]):
                held = self.landings[index]
                lower = landing.energy < held.energy
                kept = landing if lower else held
                self.landings[index] = replace(kept, descriptor=held.descriptor, visits=held.visits + landing.visits)
                self.energies[index] = kept.energy
                self.estimates[index] = kept.estimate
                self._note(index)
                return index, lower
        return self.append(key, landing), True

    def append(self, key: np.ndarray, landing: Landing) -> int:
        """File a landing at a morphology that is taken to be new."""
        index = len(self.landings)
        landing.descriptor.flags.writeable = False
        bisect.insort(self._by_projection, (_projection(key), index))
        self.keys.append(key)
        self.landings.append(landing)
        self.energies.append(landing.energy)
        self.estimates.append(landing.estimate)
        self._note(index)
        return index

    def _note(self, index: int) -> None:
        self.has_estimates = self.has_estimates or self.estimates[index] != 0
        if self.lowest is None or (self.energies[index], index) < (self.energies[self.lowest], self.lowest):
            self.lowest = index

    @property
    def best(self) -> Landing | None:
        return None if self.lowest is None else self.landings[self.lowest]

    def count_change(self, index: int) -> None:
        self.version += 1
        if index == self.lowest:
            self.urgent_version = self.version

    def descriptors(self, indices: list[int]) -> np.ndarray:
        return np.array([self.landings[index].descriptor for index in indices])


def _projection(key: np.ndarray) -> float:
    return float(key @ generic_directions(len(key))[0])
