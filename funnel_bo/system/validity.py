"""Whether positions, in the potential's own units, are a structure of the system."""

from typing import NamedTuple

import numpy as np

from funnel_bo._support.compiled import helper, jit, root_of, squared_distance
from funnel_bo.system.elements import IS_METAL, IS_VOLATILE, contact_reach
from funnel_bo.system.lattice import Lattice, lattice_of, separation
from funnel_bo.system.support import upper_side
from funnel_bo.system.system import System

CLOSEST = 0.55  # of two covalent radii; the shortest bond known, in Cr2, is 0.60
_FARTHEST = 1.6  # of two covalent radii
LONGEST_BOND = 1.3  # of a molecule's own; O2 on a metal, and a shared proton, reach 1.25


class _Rules(NamedTuple):
    lattice: Lattice
    core: np.ndarray  # (n,): two atoms within the sum of these have collapsed
    reach: np.ndarray  # (n,): and within the sum of these, they touch
    movable: np.ndarray  # indices
    fixed: np.ndarray  # indices
    places: np.ndarray  # (n_support, 3)
    bonds: np.ndarray  # (n_bonds, 2), of all molecules
    longest: np.ndarray  # (n_bonds,)
    up: np.ndarray  # (3,)
    floor: float
    ceiling: float


@helper
def _is_packed(rules: _Rules, x: np.ndarray) -> bool:
    """Join the atoms that touch. Those of the support that are near their places are one piece already."""
    lattice = rules.lattice
    core = rules.core
    reach = rules.reach
    movable = rules.movable
    fixed = rules.fixed
    parents = np.arange(len(x))
    anchor = -1
    for i in range(len(rules.places)):
        if squared_distance(x, i, rules.places, i) < reach[i] ** 2:
            anchor = i if anchor < 0 else anchor
            parents[i] = anchor
    for rank in range(len(movable)):
        i = movable[rank]
        for other in range(rank + len(fixed)):
            j = movable[other] if other < rank else fixed[other - rank]
            squared = separation(lattice, x, i, x, j)
            if squared < (reach[i] + reach[j]) ** 2:
                if squared < (core[i] + core[j]) ** 2:
                    return False
                parents[root_of(parents, i)] = root_of(parents, j)
    pieces = 0
    for i in range(len(x)):
        pieces += parents[i] == i
    return pieces == 1


@helper
def _is_valid(rules: _Rules, x: np.ndarray) -> bool:
    for i in range(len(x)):
        height = x[i, 0] * rules.up[0] + x[i, 1] * rules.up[1] + x[i, 2] * rules.up[2]
        if not np.isfinite(height):
            return False
        if i >= len(rules.places) and not rules.floor < height < rules.ceiling:
            return False
    for bond in range(len(rules.bonds)):
        if separation(rules.lattice, x, rules.bonds[bond, 0], x, rules.bonds[bond, 1]) > rules.longest[bond] ** 2:
            return False
    return _is_packed(rules, x)


@jit
def _judge_each(rules: _Rules, x: np.ndarray, verdicts: np.ndarray) -> None:
    for index in range(len(x)):
        verdicts[index] = _is_valid(rules, x[index])


def touching_radii(system: System) -> np.ndarray:
    """``(n,)``: two atoms within the sum of theirs hold together, by a bond or as molecules do."""
    reach = _FARTHEST * system.radii
    if system.model_radii is None:
        is_closed_shell = ~IS_METAL[system.numbers]
        is_closed_shell[system.loose] = IS_VOLATILE[system.numbers[system.loose]]
        reach[is_closed_shell] = np.maximum(reach[is_closed_shell], contact_reach(system.numbers[is_closed_shell]))
    return reach


class Validity:
    """No collapse, one piece with the support, molecules whole, and new atoms above a slab. Build it once."""

    def __init__(self, system: System, closest: float = CLOSEST) -> None:
        """``closest`` is the share of two atoms' radii within which they have collapsed."""
        reach = touching_radii(system)
        bonds = [molecule.atoms[molecule.bonds] for molecule in system.molecules]
        vectors = [np.diff(molecule.shape[molecule.bonds], axis=1)[:, 0] for molecule in system.molecules]
        self._size = len(system)
        self._rules = _Rules(
            lattice_of(system.template.cell, system.template.pbc, 2 * reach.max()),
            closest * system.radii,
            reach,
            np.flatnonzero(~system.fixed),
            np.flatnonzero(system.fixed),
            system.template.positions[: system.n_support].copy(),
            np.vstack([np.empty((0, 2), np.int64), *bonds]).copy(),
            LONGEST_BOND * np.linalg.norm(np.vstack([np.empty((0, 3)), *vectors]), axis=1),
            np.zeros(3) if system.up is None else system.up,
            *upper_side(system),
        )

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """``(...)`` booleans for ``(..., n, 3)`` positions."""
        x = np.ascontiguousarray(positions, dtype=np.float64)
        if x.shape[-2:] != (self._size, 3):
            raise ValueError(f"positions must have shape (..., {self._size}, 3), got {list(x.shape)}")
        verdicts = np.empty(x.shape[:-2], bool)
        _judge_each(self._rules, x.reshape(-1, self._size, 3), verdicts.reshape(-1))
        return verdicts
