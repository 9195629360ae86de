"""New structures from old: regrowth, which builds other morphologies, and plain disturbances."""

import math

import numpy as np
from scipy.spatial import KDTree

from funnel_bo._support.compiled import stream
from funnel_bo.search.growth import grow
from funnel_bo.search.sites import room_for
from funnel_bo.search.survey import Survey

# Axes run along a bond or through a triangle of neighbours; a fold of 0 stands for the mirror across that axis.
_SYMMETRIES = [("none", 1), ("bond", 2), ("bond", 5), ("triangle", 3), ("triangle", 0), ("bond", 0)]
SYMMETRY_SHARES = np.array([0.55, 0.1, 0.1, 0.1, 0.1, 0.05])
_NO_TURN = np.eye(3)


def _crossing(vector: np.ndarray) -> np.ndarray:
    """The matrix that takes the cross product with ``vector``."""
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def _rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    cross = _crossing(axis)
    return _NO_TURN + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (math.sqrt(vector @ vector) or 1.0)


def _pick(options: list, rng: np.random.Generator) -> int:
    return options[int(rng.random() * len(options))]


def _local_symmetry(
    positions: np.ndarray, survey: Survey, atom: int, element: str, fold: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The origin, matrix and order of a symmetry that a bond or triangle at ``atom`` could have."""
    shell = survey.neighbours_of(atom)
    members = set(shell)
    shared = {j: members.intersection(survey.neighbours_of(j)) for j in shell}
    partners = [j for j in shell if fold == 5 and len(shared[j]) == 5] or [j for j in shell if shared[j]]
    if not partners:
        return None
    partner = _pick(partners, rng)
    origin, edge = positions[atom], positions[partner] - positions[atom]
    if element == "bond":
        origin, axis = origin + edge / 2, _unit(edge)
    else:
        other = positions[_pick(sorted(shared[partner]), rng)] - origin
        origin, axis = origin + (edge + other) / 3, _unit(_crossing(edge) @ other)
    if fold == 0:
        return origin, _NO_TURN - 2 * np.outer(axis, axis), 2
    return origin, _rotation(axis, 2 * math.pi / fold), fold


def regrow(
    positions: np.ndarray, survey: Survey, symmetry: int, rng: np.random.Generator
) -> tuple[np.ndarray, bool, int]:
    """Keep a ball of the parent and grow it back under one of the symmetries. Returns the child, whether the
    parent allowed a symmetry, and the pair terms used.

    A ball cut off-centre from an icosahedron is the seed of a decahedron or of a crystal.
    """
    n, coordination = len(positions), survey.coordination
    where, size, noise, pull, straightness = rng.random(5).tolist()
    element, fold = _SYMMETRIES[symmetry]
    interior = np.flatnonzero(coordination >= min(9, coordination.max()))
    operation = None
    if fold != 1:
        from_centre = np.argsort(((positions - positions.mean(0)) ** 2).sum(1))
        operation = _local_symmetry(positions, survey, from_centre[int(where**2 * len(interior))], element, fold, rng)
    origin, turn, order = operation or (positions[interior[int(where * len(interior))]], _NO_TURN, 1)
    least = min(6, n - 1)
    kept = int(least + size**1.7 * max(0.85 * n - least, 0))
    shifted = positions - origin
    seed = shifted[np.argsort(((shifted - rng.normal(0, 0.36, 3)) ** 2).sum(1))[:kept]]
    points = room_for(n)
    weights = (0.5 * noise, 0.02 + pull * min(1.0, (100 / n) ** (1 / 3)), straightness - 0.15)
    placed, terms = grow(seed, points, n, turn, order, *weights, stream(rng))
    return (points[:n].copy() if placed == n else shifted), order > 1, terms


def separate(positions: np.ndarray, rng: np.random.Generator, closest: float = 0.7) -> np.ndarray:
    """Push apart atoms nearer than ``closest``, which a potential might mishandle."""
    positions = positions.copy()
    for _ in range(100):
        first, second = KDTree(positions).query_pairs(closest, output_type="ndarray").T
        if len(first) == 0:
            break
        apart = positions[first] - positions[second] + rng.normal(0, 1e-3, (len(first), 3))
        distance = np.linalg.norm(apart, axis=1, keepdims=True)
        push = 0.5 * (1.15 * closest - distance) * apart / distance
        np.add.at(positions, first, push)
        np.subtract.at(positions, second, push)
    return positions


def random_cluster(n: int, rng: np.random.Generator) -> np.ndarray:
    """Atoms at random in a ball of about a liquid's density."""
    directions = rng.normal(size=(n, 3))
    radii = 0.5 * (n * rng.random((n, 1))) ** (1 / 3)
    return separate(radii * directions / np.linalg.norm(directions, axis=1, keepdims=True), rng, 0.8)


def disturb(positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A fresh random cluster, a rattle, or a twist of one cap."""
    choice = rng.random()
    if choice < 0.3:
        return random_cluster(len(positions), rng)
    if choice < 0.6:
        return separate(positions + rng.uniform(-0.38, 0.38, positions.shape), rng)
    positions, axis = positions - positions.mean(0), _unit(rng.normal(size=3))
    cap = positions @ axis > 0.9 * rng.random()
    positions[cap] = positions[cap] @ _rotation(axis, rng.uniform(0, 2 * math.pi)).T + 0.18 * axis
    return separate(positions, rng)
