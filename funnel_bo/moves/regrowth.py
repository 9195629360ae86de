"""Regrowth: keep a ball of the parent and grow it back, perhaps under a symmetry.

A ball cut off-centre from an icosahedron is the seed of a decahedron or of a crystal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from funnel_bo._support.compiled import stream
from funnel_bo.moves.growth import grow
from funnel_bo.moves.move import Candidate, Mixture, Parent, Space
from funnel_bo.moves.ordering import inherit
from funnel_bo.moves.rotations import NO_TURN, crossing, rotation, unit
from funnel_bo.moves.sites import room_for

MIRROR = 0  # the fold that stands for the mirror across an axis
# From an atom, the bond to its partner and a draw of a bond to a common neighbour: a point and a direction.
Axis = Callable[[np.ndarray, np.ndarray, Callable[[], np.ndarray]], tuple[np.ndarray, np.ndarray]]


def along_bond(atom: np.ndarray, edge: np.ndarray, _: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return atom + edge / 2, unit(edge)


def through_triangle(
    atom: np.ndarray, edge: np.ndarray, draw_edge: Callable[[], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    other = draw_edge()
    return atom + (edge + other) / 3, unit(crossing(edge) @ other)


@dataclass(frozen=True)
class _Symmetry:
    origin: np.ndarray
    matrix: np.ndarray
    order: int


def _pick(options: list[int], rng: np.random.Generator) -> int:
    return options[int(rng.random() * len(options))]


@dataclass(frozen=True)
class Regrow:
    fold: int = 1
    axis: Axis = along_bond

    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        n = len(parent.positions)
        where, size, noise, pull, straightness = rng.random(5).tolist()
        symmetry = self._symmetry(parent, where, rng)
        least = min(6, n - 1)
        kept = int(least + size**1.7 * max(0.85 * n - least, 0))
        shifted = parent.positions - symmetry.origin
        seed = shifted[np.argsort(((shifted - rng.normal(0, 0.36, 3)) ** 2).sum(1))[:kept]]
        points = room_for(n)
        weights = (0.5 * noise, 0.02 + pull * min(1.0, (100 / n) ** (1 / 3)), straightness - 0.15)
        placed, terms = grow(seed, points, n, symmetry.matrix, symmetry.order, *weights, stream(rng))
        child = points[:n].copy() if placed == n else shifted
        if space.species.any():
            child = inherit(parent.positions, parent.survey, child)
        # The pair model knows nothing of strain, and would undo a symmetric structure's advantage.
        return Candidate(child, terms, is_rough=symmetry.order == 1)

    def _symmetry(self, parent: Parent, where: float, rng: np.random.Generator) -> _Symmetry:
        """This move's symmetry if the parent allows it, and otherwise the identity about an interior atom."""
        positions = parent.positions
        coordination = parent.survey.coordination
        interior = np.flatnonzero(coordination >= min(9, coordination.max()))
        if self.fold != 1:
            from_centre = np.argsort(((positions - positions.mean(0)) ** 2).sum(1))
            if symmetry := self._symmetry_at(parent, from_centre[int(where**2 * len(interior))], rng):
                return symmetry
        return _Symmetry(positions[interior[int(where * len(interior))]], NO_TURN, 1)

    def _symmetry_at(self, parent: Parent, atom: int, rng: np.random.Generator) -> _Symmetry | None:
        shell = parent.survey.neighbours_of(atom)
        members = set(shell)
        shared = {j: members.intersection(parent.survey.neighbours_of(j)) for j in shell}
        partners = [j for j in shell if self.fold == 5 and len(shared[j]) == 5] or [j for j in shell if shared[j]]
        if not partners:
            return None
        partner = _pick(partners, rng)
        positions = parent.positions
        origin, axis = self.axis(
            positions[atom],
            positions[partner] - positions[atom],
            lambda: positions[_pick(sorted(shared[partner]), rng)] - positions[atom],
        )
        if self.fold == MIRROR:
            return _Symmetry(origin, NO_TURN - 2 * np.outer(axis, axis), 2)
        return _Symmetry(origin, rotation(axis, 2 * math.pi / self.fold), self.fold)


REGROWTHS = Mixture.of(
    (Regrow(), 55),
    (Regrow(2, along_bond), 10),
    (Regrow(5, along_bond), 10),
    (Regrow(3, through_triangle), 10),
    (Regrow(MIRROR, through_triangle), 10),
    (Regrow(MIRROR, along_bond), 5),
)
# Atoms of two sizes also pack around six-fold axes.
ALLOY_REGROWTHS = Mixture.of(*zip(REGROWTHS.moves, REGROWTHS.shares, strict=True), (Regrow(6, along_bond), 0.1))
