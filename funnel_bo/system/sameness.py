"""Whether two structures of a system are one, and which symmetries a structure has."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from funnel_bo.system.lattice import lattice_of
from funnel_bo.system.superposition import lattice_turns, partners_of, turns_onto
from funnel_bo.system.system import System

_SAME_WITHIN = 0.1  # of the longest bond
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
            if any(
                partners_of(self._kinds, turned + shift, b, tolerance, self._lattice) is not None for shift in shifts
            ):
                yield turn

    def _without_drift(self, positions: np.ndarray) -> np.ndarray:
        """A slab with no fixed atom may slide as a whole."""
        if self.system.fixed.any():
            return positions
        return positions - (positions - self.system.template.positions)[: self.system.n_support].mean(0)

    @cached_property
    def _support_symmetries(self) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        """Each turn of the cell, with the shifts after which the bare support lies on itself."""
        places = self.system.support.positions
        kinds = self._kinds[: self.system.n_support]
        tolerance = _SUPPORT_WITHIN * self.bond
        symmetries = []
        for turn in lattice_turns(self._lattice):
            turned = places @ turn
            shifts = places[kinds == kinds[0]] - turned[0]
            fitting = [
                s for s in shifts if partners_of(kinds, turned + s, places, tolerance, self._lattice) is not None
            ]
            symmetries.append((turn, fitting))
        return symmetries
