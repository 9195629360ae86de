"""The distinct low minima of a run, and how often each was reached."""

from dataclasses import dataclass

import numpy as np

from funnel_bo.relax.lbfgs import REACHED
from funnel_bo.search.minimum import LOOSE, TIGHT, Ancestry, Minimum, are_related, bond_key
from funnel_bo.search.terrain import Terrain

_ASSEMBLIES_WITHIN = 0.12  # neighbour distances: molecules and islands have soft modes


@dataclass(eq=False)
class Entry:
    minimum: Minimum
    key: int
    radii: np.ndarray
    first_call: int
    times_found: int
    finds: list[Ancestry]  # of the descents that count in ``times_found``


class Isomers:
    """At most ``room`` entries within the terrain's window of the lowest, in order of energy."""

    def __init__(self, terrain: Terrain, room: int) -> None:
        self.terrain = terrain
        self.room = room
        self.entries: list[Entry] = []

    def entry_for(
        self, minimum: Minimum, first_call: int, times_found: int = 1, finds: list[Ancestry] | None = None
    ) -> Entry:
        species = self.terrain.species
        key = bond_key(minimum.survey, species)
        return Entry(
            minimum,
            key,
            self.terrain.fingerprint(minimum.positions),
            first_call,
            times_found,
            finds or [minimum.ancestry],
        )

    def add(self, minimum: Minimum, first_call: int, times_found: int = 1, finds: list[Ancestry] | None = None) -> None:
        entries = self.entries
        if entries:
            lowest = entries[0].minimum.energy
            limit = entries[-1].minimum.energy if len(entries) == self.room else lowest + self.terrain.window
            # An unfinished relaxation is no isomer, but it is kept while there is nothing lower.
            if minimum.energy > (limit if minimum.tolerance <= LOOSE else lowest):
                return
        new = self.entry_for(minimum, first_call, times_found, finds)
        near = (entry for entry in entries if abs(entry.minimum.energy - minimum.energy) < 3 * LOOSE)
        twins = [entry for entry in near if self._are_same(new, entry)]
        # A converged entry settles which structure this is; a rough one can resemble several.
        for old in twins if minimum.is_converged else twins[:1]:
            entries.remove(old)
            new = _merged(old, new)
        entries.append(new)
        entries.sort(key=lambda entry: entry.minimum.energy)
        del entries[self.room :]
        while entries[-1].minimum.energy > entries[0].minimum.energy + self.terrain.window:
            entries.pop()

    def _are_same(self, first: Entry, second: Entry) -> bool:
        if not self.terrain.system.is_loose:  # the bond key knows neither molecules nor periodic images
            return np.abs(first.radii - second.radii).max() < _ASSEMBLIES_WITHIN and self.terrain.are_same(
                first.minimum.positions, second.minimum.positions, _ASSEMBLIES_WITHIN
            )
        gap = abs(first.minimum.energy - second.minimum.energy)
        if not (first.minimum.is_converged and second.minimum.is_converged):
            return first.key == second.key and np.abs(first.radii - second.radii).max() < 0.04
        if np.abs(first.radii - second.radii).max() >= 0.02:
            return False
        # Noise in the energy can part two copies of one structure, so then only the geometry can tell.
        return gap < 20 * TIGHT or self.terrain.are_same(first.minimum.positions, second.minimum.positions)


def _merged(old: Entry, new: Entry) -> Entry:
    """The lower of two copies of one structure; or the better converged, if they are as good as equal."""
    if abs(old.minimum.energy - new.minimum.energy) <= REACHED:
        kept = min(old, new, key=lambda entry: (entry.minimum.tolerance, entry.minimum.energy))
        first_call = min(old.first_call, new.first_call)
    else:
        kept = min(old, new, key=lambda entry: entry.minimum.energy)
        first_call = kept.first_call
    independent = [find for find in new.finds if not any(are_related(find, other) for other in old.finds)]
    times_found = max(old.times_found + len(independent), new.times_found)
    return Entry(kept.minimum, kept.key, kept.radii, first_call, times_found, old.finds + independent)
