"""The distinct low minima of a run, and how often each was reached."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from funnel_bo.search.minimum import LOOSE, TIGHT, Minimum, bond_key


@dataclass(eq=False)
class Entry:
    minimum: Minimum
    key: int
    radii: np.ndarray
    times_found: int
    first_call: int

    def is_same(self, other: "Entry") -> bool:
        gap = abs(self.minimum.energy - other.minimum.energy)
        if max(self.minimum.tolerance, other.minimum.tolerance) <= TIGHT:
            alike, shift = gap < 20 * TIGHT, 0.01
        else:
            alike, shift = gap < 3 * LOOSE and self.key == other.key, 0.04
        return alike and np.abs(self.radii - other.radii).max() < shift


class Isomers:
    """At most ``room`` entries within ``window`` of the lowest, in order of energy."""

    def __init__(self, species: np.ndarray, window: float, room: int) -> None:
        self.species, self.window, self.room = species, window, room
        self.entries: list[Entry] = []

    def add(self, minimum: Minimum, times_found: int = 1, first_call: int | None = None) -> None:
        entries = self.entries
        if entries:
            full = len(entries) == self.room
            limit = entries[-1].minimum.energy if full else entries[0].minimum.energy + self.window
            # An unfinished relaxation is no isomer, but it is kept while there is nothing lower.
            if minimum.energy > (limit if minimum.tolerance <= LOOSE else entries[0].minimum.energy):
                return
        call = minimum.call if first_call is None else first_call
        new = Entry(minimum, bond_key(minimum.survey, self.species), minimum.radii(self.species), times_found, call)
        near = (entry for entry in entries if abs(entry.minimum.energy - minimum.energy) < 3 * LOOSE)
        if (old := next(filter(new.is_same, near), None)) is not None:
            entries.remove(old)
            totals = (old.times_found + times_found, min(old.first_call, call))
            new = min(old, new, key=lambda entry: entry.minimum.energy - 1e-9 * (entry.minimum.tolerance < TIGHT))
            new.times_found, new.first_call = totals
        entries.append(new)
        entries.sort(key=lambda entry: entry.minimum.energy)
        del entries[self.room :]
        while entries[-1].minimum.energy > entries[0].minimum.energy + self.window:
            entries.pop()

    def state(self) -> list[Any]:
        return [[entry.minimum.state(), entry.times_found, entry.first_call] for entry in self.entries]

    def restore(self, state: list[Any]) -> None:
        for row, *counts in state:
            minimum = Minimum(*row)
            key, radii = bond_key(minimum.survey, self.species), minimum.radii(self.species)
            self.entries.append(Entry(minimum, key, radii, *counts))
