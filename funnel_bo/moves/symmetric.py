"""Structures built from the orbits of a random point group. Low minima are symmetric far more often than chance."""

from functools import cache

import numpy as np

from funnel_bo._support.compiled import helper, jit, squared_distance, stream, uniform
from funnel_bo.moves.general import random_axis
from funnel_bo.moves.placing import TOUCHING, Bodies, random_direction
from funnel_bo.moves.rotations import rotation

_MERGED = 0.75  # of a bond: images this near their original are one atom, on a symmetry element
_CLOSEST = 0.8  # of two atoms' contact distance
_X, _Z = np.eye(3)[[0, 2]]
_FLAT_SHARE = 0.15
_HOLLOW_SHARE = 0.2
_FLAT_UP_TO = 40  # atoms


def _generated(*generators: np.ndarray) -> np.ndarray:
    elements = [np.eye(3)]
    for element in elements:
        for product in (element @ generator for generator in generators):
            if np.abs(product - elements).max((1, 2)).min() > 1e-6:
                elements.append(product)
    return np.array(elements)


@cache
def _point_groups() -> tuple[list[np.ndarray], np.ndarray]:
    """The groups, as ``(order, 3, 3)`` matrices, and how often to try each."""
    level = np.diag([1.0, 1, -1])
    upright = np.diag([1.0, -1, 1])
    half_turn = rotation(_X, np.pi)
    groups = [(_generated(level), 4.0), (_generated(-np.eye(3)), 0.5)]
    for fold, share in ((2, 1.5), (3, 1.5), (4, 0.7), (5, 0.7), (6, 0.5)):
        axis = rotation(_Z, 2 * np.pi / fold)
        improper = rotation(_Z, np.pi / fold) @ level
        families = (
            ([axis], 1.0),
            ([axis, upright], 1.5),
            ([axis, level], 0.5),
            ([improper], 0.4),
            ([axis, half_turn], 0.6),
            ([axis, upright, level], 1.0),
            ([improper, upright], 0.7),
        )
        groups += [(_generated(*generators), share * weight) for generators, weight in families]
    diagonal = np.roll(np.eye(3), 1, 0)
    five_fold = rotation(np.array([0, 2, 1 + 5**0.5]) / np.sqrt(10 + 2 * 5**0.5), 0.4 * np.pi)
    groups += [
        (_generated(diagonal, half_turn), 0.5),
        (_generated(diagonal, rotation(_Z, np.pi / 2) @ level), 1.5),
        (_generated(diagonal, rotation(_Z, np.pi / 2), level), 1.0),
        (_generated(diagonal, five_fold, level), 0.5),
    ]
    shares = np.array([share for _, share in groups])
    return [group for group, _ in groups], shares / shares.sum()


@helper
def _orbit(group: np.ndarray, orbit: np.ndarray, merged: float) -> int:
    """Slide ``orbit[0]`` onto the symmetry elements that it is near, then list its images. Returns their number."""
    image = np.empty((1, 3))
    total = np.empty(3)
    for _ in range(6):
        count = 0
        size = 1
        is_settled = True
        total[:] = 0.0
        for matrix in group:
            for k in range(3):
                image[0, k] = matrix[k, 0] * orbit[0, 0] + matrix[k, 1] * orbit[0, 1] + matrix[k, 2] * orbit[0, 2]
            squared = squared_distance(image, 0, orbit, 0)
            if squared < merged**2:
                is_settled &= squared < 1e-4
                count += 1
                for k in range(3):
                    total[k] += image[0, k]
                continue
            is_new = True
            for row in range(1, size):
                is_new &= squared_distance(image, 0, orbit, row) > 1e-3
            for k in range(3):
                orbit[size, k] = image[0, k]
            size += is_new
        if is_settled:
            return size
        for k in range(3):
            orbit[0, k] = total[k] / count
    return 0


@jit
def _fill(
    x: np.ndarray,
    kinds: np.ndarray,
    left: np.ndarray,
    contacts: np.ndarray,
    group: np.ndarray,
    points: np.ndarray,
    tries: int,
    like_worth: float,
    is_flat: bool,
    hollow: float,
    random: np.ndarray,
) -> int:
    """Add orbits to ``x`` until ``left`` counts no atom or none fits. Returns how many atoms were placed.

    ``points`` are tried first, in order; each row is a position and a kind. Later orbits start from places that
    touch an atom, and the best of ``tries`` is kept. With a ``hollow`` radius, all lie on that sphere.
    """
    orbit = np.empty((len(group) + 1, 3))
    kept = np.empty((len(group), 3))
    direction = np.empty(3)
    n = used = 0
    while n < len(x):
        best = -np.inf
        best_size = 0
        best_kind = 0
        fitting = 0
        for _ in range(len(points) + 20 * tries + 60):
            kind = int(uniform(random) * len(left))
            is_given = used < len(points)
            if is_given:
                kind = int(points[used, 3])
                for k in range(3):
                    orbit[0, k] = points[used, k]
                used += 1
            else:
                random_direction(random, direction)
                if is_flat:
                    direction[2] = 0.0
                anchor = int(uniform(random) * n)
                reach = contacts[kind, kinds[anchor]] * (1.0 if n else 1.3 * uniform(random))
                reach /= np.sqrt(direction[0] ** 2 + direction[1] ** 2 + direction[2] ** 2)
                for k in range(3):
                    orbit[0, k] = (x[anchor, k] if n else 0.0) + reach * direction[k]
                if hollow:
                    outward = hollow / np.sqrt(orbit[0, 0] ** 2 + orbit[0, 1] ** 2 + orbit[0, 2] ** 2)
                    for k in range(3):
                        orbit[0, k] *= outward
            size = _orbit(group, orbit, _MERGED * contacts[kind, kind]) if left[kind] else 0
            if not 0 < size <= left[kind]:
                continue
            score = uniform(random)
            for row in range(1, size):
                score += (
                    0.5 * like_worth * (squared_distance(orbit, 0, orbit, row) < (TOUCHING * contacts[kind, kind]) ** 2)
                )
            for other in range(n):
                ratio = np.sqrt(squared_distance(orbit, 0, x, other)) / contacts[kind, kinds[other]]
                if ratio < _CLOSEST:
                    score = -np.inf
                    break
                score += (ratio < TOUCHING) * (like_worth if kinds[other] == kind else 1.0)
            if score > best:
                best = score
                best_size = size
                best_kind = kind
                for row in range(size):
                    for k in range(3):
                        kept[row, k] = orbit[row, k]
            fitting += score > -np.inf
            if fitting >= (1 if is_given or not n else tries):
                break
        if not best_size:
            break
        for row in range(best_size):
            kinds[n + row] = best_kind
            for k in range(3):
                x[n + row, k] = kept[row, k]
        n += best_size
        left[best_kind] -= best_size
    return n


def _build(bodies: Bodies, parent: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    system = bodies.system
    n = len(bodies.system)
    groups, shares = _point_groups()
    _, first, kinds = np.unique(system.numbers, return_index=True, return_inverse=True)
    contacts = bodies.contacts[np.ix_(first, first)]
    # An alloy's sites may have a symmetry that its ordering lacks.
    is_blind = len(first) > 1 and not bodies.is_salt and rng.random() < 0.4
    if is_blind:
        kinds = np.zeros(n, np.int64)
        contacts = np.full((1, 1), bodies.bond)
    like_worth = bodies.like_worth(rng) if len(contacts) > 1 else 1.0
    shape = rng.random() if parent is None else 1.0
    is_flat = shape < _FLAT_SHARE and n <= _FLAT_UP_TO
    hollow = 0.0
    if _FLAT_SHARE <= shape < _FLAT_SHARE + _HOLLOW_SHARE:
        hollow = bodies.bond * np.sqrt(n * rng.uniform(0.8, 1.3) / (4 * np.pi))
    elif shape < 0.2 * _FLAT_SHARE and is_flat:  # a ring
        hollow = bodies.bond * n / (2 * np.pi) * rng.uniform(0.5, 1.0)
    for _ in range(6):
        group = groups[rng.choice(len(groups), p=shares)]
        points = np.empty((0, 4)) if parent is None else _core(parent, kinds, bodies.bond, rng)
        x = np.zeros((n, 3))
        placed_kinds = np.zeros(n, np.int64)
        tries = int(rng.choice([1, 3, 10, 30]))
        count = _fill(
            x,
            placed_kinds,
            np.bincount(kinds),
            contacts,
            group,
            points,
            tries,
            like_worth,
            is_flat,
            hollow,
            stream(rng),
        )
        if count == n or (count >= n - max(1, n // 10) and rng.random() < 0.4):
            break
    positions = np.zeros((n, 3))
    missing = []
    for kind in range(len(contacts)):
        atoms = rng.permutation(np.flatnonzero(kinds == kind))
        sites = x[:count][placed_kinds[:count] == kind]
        if is_blind:  # the smaller atoms go inside, as they most often do
            atoms = np.argsort(system.radii + 1e-6 * system.numbers * rng.choice([-1, 1]))
            sites = sites[np.argsort(np.linalg.norm(sites, axis=1) + 0.2 * bodies.bond * rng.normal(size=count))]
        positions[atoms[: len(sites)]] = sites
        missing += atoms[len(sites) :].tolist()
    return bodies.put_back(positions, rng.permutation(missing), 4 * n, rng) if missing else positions


def _core(parent: np.ndarray, kinds: np.ndarray, bond: float, rng: np.random.Generator) -> np.ndarray:
    """Rows of a position and a kind: the parent's inner atoms, turned so that its likely axes are the group's."""
    centred = parent - parent.mean(0)
    inner = np.argsort((centred**2).sum(1))
    atom = inner[int(rng.random() ** 2 * len(inner))]
    near = np.argsort(((centred - centred[atom]) ** 2).sum(1))[1:5]
    facet = centred[[atom, *rng.permutation(near)[: rng.integers(3)]]].mean(0)
    axis = facet + 1e-3 * bond * random_axis(rng)
    if rng.random() < 0.4:
        axis = np.linalg.eigh(centred.T @ centred)[1][:, rng.integers(3)]
    axis /= np.linalg.norm(axis)
    side = np.cross(axis, centred[rng.choice(near)] + 1e-3 * bond * random_axis(rng))
    side /= np.linalg.norm(side)
    turned = centred @ np.array([np.cross(side, axis), side, axis]).T
    order = np.argsort(np.linalg.norm(turned - 0.5 * bond * rng.normal(size=3), axis=1))
    kept = order[: max(int(rng.uniform(0.3, 1) * len(order)), 1)]
    return np.column_stack([turned[kept], kinds[kept]])


def symmetric(bodies: Bodies, rng: np.random.Generator) -> np.ndarray:
    """Loose atoms as a solid, a sheet, a ring or a cage. Atoms that fill no orbit are added without symmetry."""
    return _build(bodies, None, rng)


def symmetrise(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A part of the parent, completed by a symmetry that it does not have."""
    return _build(bodies, positions, rng)
