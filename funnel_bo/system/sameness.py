"""Whether two structures of a system are one, and which symmetries a structure has."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from funnel_bo.structure.neighbours import nearest
from funnel_bo.system.lattice import distances, lattice_of
from funnel_bo.system.superposition import lattice_turns, partners_of, turns_onto
from funnel_bo.system.system import System

_SAME_WITHIN = 0.1  # of the longest bond
_SHELL = 12
_SUPPORT_WITHIN = 0.02  # of the longest bond: a relaxed slab has its symmetries only so well


class Sameness:
    """Equality up to relabelling, rotation and mirroring. On a periodic support, up to the support's own
    symmetries, which include every translation of its surface lattice. Build it once."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.bond = 2 * float(system.radii.max())
        self._kinds = 2 * system.numbers + system.fixed
        self._lattice = lattice_of(system.template.cell, system.continuous, self.bond)

    def __call__(self, a: np.ndarray, b: np.ndarray, tolerance: float | None = None) -> bool:
        """Whether each atom of ``a`` can be laid within ``tolerance`` of its own in ``b``: a tenth of a bond."""
        return next(self.turns(a, b, tolerance or _SAME_WITHIN * self.bond), None) is not None

    def turns(self, a: np.ndarray, b: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
        """The orthogonal part of each operation that lays ``(n, 3)`` positions ``a`` on ``b``."""
        if not self.system.continuous.any():
            yield from turns_onto(self._kinds, a, b, tolerance)
            return
        a, b = self._without_drift(a), self._without_drift(b)
        for turn, shifts in self._support_symmetries:
            turned = a @ turn
            # The last atom is a new one, so it alone rules out nearly every shift.
            reach = distances(self._lattice, turned[-1] + shifts, b[self._kinds == self._kinds[-1]]).min(1)
            fits = (
                partners_of(self._kinds, turned + s, b, tolerance, self._lattice) for s in shifts[reach <= tolerance]
            )
            if any(partners is not None for partners in fits):
                yield turn

    def _without_drift(self, positions: np.ndarray) -> np.ndarray:
        """A slab with no fixed atom may slide as a whole."""
        if self.system.fixed.any():
            return positions
        return positions - (positions - self.system.template.positions)[: self.system.n_support].mean(0)

    def _rarest_atoms(self, tolerance: float) -> np.ndarray:
        """An atom of the support with few equals, then all that a symmetry could put it on."""
        support = self.system.support
        points, neighbours = nearest(support, _SHELL)
        shells = np.linalg.norm(points[neighbours] - points[: len(support), None], axis=-1)
        profiles = np.column_stack([self.bond * self._kinds[: len(support)], shells])
        _, firsts, counts = np.unique(
            (profiles / (4 * tolerance)).round(), axis=0, return_index=True, return_counts=True
        )
        anchor = firsts[counts.argmin()]
        alike = np.flatnonzero(np.abs(profiles - profiles[anchor]).max(1) <= 2 * tolerance)
        return np.append(anchor, alike[alike != anchor])

    @cached_property
    def _support_symmetries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each turn of the cell that has any, with the shifts after which the bare support lies on itself."""
        places = self.system.support.positions
        kinds = self._kinds[: self.system.n_support]
        tolerance = _SUPPORT_WITHIN * self.bond
        targets = self._rarest_atoms(tolerance).tolist()

        def partners(turn: np.ndarray, target: int) -> np.ndarray | None:
            moved = (places - places[targets[0]]) @ turn + places[target]
            return partners_of(kinds, moved, places, tolerance, self._lattice)

        # Atoms that a translation joins are alike under every turn, so one of them is tried for all.
        translates = DisjointSet(range(len(places)))
        settled = targets[:1]
        for target in targets:
            if any(translates.connected(target, other) for other in settled):
                continue
            if (images := partners(np.eye(3), target)) is None:
                settled.append(target)
                continue
            for pair in enumerate(images.tolist()):
                translates.merge(*pair)
        leaders = [translates[target] for target in targets]
        symmetries = []
        for turn in lattice_turns(self._lattice):
            fitting = {leader for leader in set(leaders) if partners(turn, leader) is not None}
            if reached := [target for target, leader in zip(targets, leaders, strict=True) if leader in fitting]:
                symmetries.append((turn, places[reached] - places[targets[0]] @ turn))
        return symmetries
