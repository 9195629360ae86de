"""Pieces of simple crystals, cut to a random shape. Growth by contacts seldom builds a large salt without a fault."""

from functools import cache

import numpy as np

from funnel_bo.moves.placing import Bodies
from funnel_bo.system.elements import IS_METAL

_FCC = np.array([[0, 0, 0], [0, 2, 2], [2, 0, 2], [2, 2, 0]]) / 4
# Two sublattices in a unit cube: rock salt, caesium chloride (or bcc), and zinc blende (or diamond).
_CRYSTALS = ((_FCC, _FCC + 0.5), (_FCC[:1], _FCC[:1] + 0.5), (_FCC, _FCC + 0.25))
_OF_A_SALT = (0.7, 0.1, 0.2)
_OF_OTHERS = (0.2, 0.4, 0.4)
_ASPECTS = (1.0, 1.0, 1.0, 0.8, 1.25, 0.65, 1.5)


@cache
def _sites(crystal: int, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Of both sublattices within ``reach`` cubes, in bond lengths."""
    cubes = np.mgrid[(slice(-reach, reach),) * 3].reshape(3, -1).T
    first, second = ((cubes[:, None] + basis).reshape(-1, 3) for basis in _CRYSTALS[crystal])
    bond = np.linalg.norm(second, axis=1).min()
    return first / bond, second / bond


def cut_crystal(bodies: Bodies, rng: np.random.Generator) -> np.ndarray:
    """The sites nearest a point under a random norm: a block, a ball or an octahedron. Metals take one sublattice."""
    system = bodies.system
    is_metal = IS_METAL[system.numbers]
    crystal = rng.choice(len(_CRYSTALS), p=_OF_A_SALT if bodies.is_salt else _OF_OTHERS)
    first, second = _sites(int(crystal), int(len(system) ** (1 / 3) * 0.7) + 2)
    centre = rng.integers(2, size=3) / 2 if rng.random() < 0.7 else rng.random(3)
    aspects = rng.choice(_ASPECTS, 3)
    power = rng.choice([1, 2, 8, 30, 30])
    if bodies.is_salt:
        sublattices = [(first, np.flatnonzero(is_metal)), (second, np.flatnonzero(~is_metal))]
        bond = bodies.contacts[np.ix_(is_metal, ~is_metal)].mean()
    else:
        sublattices = [(np.vstack([first, second]), np.arange(len(system)))]
        bond = bodies.bond
    positions = np.empty((len(system), 3))
    tilt = 0.02 * rng.normal(size=3)  # fills the last layer from one side
    for sites, atoms in sublattices:
        reach = np.linalg.norm((sites - centre) * aspects, power, axis=1) + sites @ tilt
        positions[rng.permutation(atoms)] = bond * sites[np.argsort(reach)[: len(atoms)]]
    return positions
