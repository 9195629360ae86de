"""Moves that assume no kind of bonding. They keep molecules whole and leave a support where it is.

Each takes ``(n, 3)`` positions in the system's own units, and returns new ones.
"""

import numpy as np

from funnel_bo.moves.placing import TOUCHING, Bodies
from funnel_bo.moves.rotations import rotation
from funnel_bo.system.lattice import distances

_RATTLE = 0.25  # of a bond


def random_axis(rng: np.random.Generator) -> np.ndarray:
    axis = rng.normal(size=3)
    return axis / np.linalg.norm(axis)


def assemble(bodies: Bodies, rng: np.random.Generator, tries: int | None = None) -> np.ndarray:
    """A structure from nothing, from open to compact."""
    tries = tries or int(rng.choice([4, 12, 40, 120]))
    return bodies.put_back(bodies.system.template.positions, rng.permutation(len(bodies.members)), tries, rng)


def relocate(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Take the least bound bodies elsewhere."""
    new = slice(bodies.system.n_support, None)
    touching = (distances(bodies.lattice, positions[new], positions) < TOUCHING * bodies.contacts[new]).sum(1)
    bound = np.bincount(bodies.owners[new], touching) / np.bincount(bodies.owners[new])
    count = min(rng.geometric(0.5), max(len(bound) - 1, 1))
    lifted = np.argsort(bound + rng.uniform(0.5, 2) * rng.normal(size=len(bound)))[:count]
    return bodies.put_back(positions, lifted, int(rng.choice([1, 3, 8])) * len(bound), rng)


def rebuild_side(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep the bodies around some point, and grow the others back on them."""
    centres = bodies.centres(positions)
    kept = max(int(rng.uniform(0.25, 0.85) * len(centres)), 1)
    lifted = _by_distance(centres, bodies.bond, rng)[kept:]
    return bodies.put_back(positions, rng.permutation(lifted), 4 * len(centres), rng)


def rattle(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shake the bodies around some point."""
    centres = bodies.centres(positions)
    shaken = _by_distance(centres, bodies.bond, rng)[: 1 + rng.integers(len(centres))]
    shifts = np.zeros((len(centres) + 1, 3))  # the last is the support's
    shifts[shaken] = rng.normal(0, _RATTLE * bodies.bond, (len(shaken), 3))
    return positions + shifts[bodies.owners]


def twist(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn a cap against the rest. On a slab, turn and slide all that lies above some height."""
    centres = bodies.centres(positions)
    up = bodies.system.up
    axis = random_axis(rng) if up is None else up
    middle = centres.mean(0)
    heights = (centres - middle) @ axis
    if up is None:
        level = 0.5 * bodies.bond * rng.random()
        shift = 0.1 * bodies.bond * axis
    else:
        level = rng.uniform(2 * heights.min() - 1, heights.max())
        shift = 0.5 * bodies.bond * np.cross(up, random_axis(rng))
    cap = np.append(heights > level, False)[bodies.owners]
    twisted = positions.copy()
    twisted[cap] = (positions[cap] - middle) @ rotation(axis, rng.uniform(0, 2 * np.pi)) + middle + shift
    return twisted


def turn_bond(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn two neighbouring atoms by a right angle about their midpoint, which rewires a covalent network."""
    loose = bodies.system.loose
    first = rng.choice(loose)
    nearest = np.argsort(((positions[loose] - positions[first]) ** 2).sum(1))[1:4]
    pair = [first, loose[rng.choice(nearest)]]
    middle = positions[pair].mean(0)
    half = positions[first] - middle
    across = np.cross(half, middle - positions[loose].mean(0) + 0.2 * bodies.bond * random_axis(rng))
    across *= np.linalg.norm(half) / np.linalg.norm(across)
    turned = positions.copy()
    turned[pair] = middle + across, middle - across
    return turned


def swap(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exchange two loose atoms of different elements."""
    loose = bodies.system.loose
    numbers = bodies.system.numbers
    first = rng.choice(loose)
    second = rng.choice(loose[numbers[loose] != numbers[first]])
    swapped = positions.copy()
    swapped[[first, second]] = positions[[second, first]]
    return swapped


def _by_distance(centres: np.ndarray, bond: float, rng: np.random.Generator) -> np.ndarray:
    point = centres[rng.integers(len(centres))] + 0.3 * bond * rng.normal(size=3)
    return np.argsort(((centres - point) ** 2).sum(1))
