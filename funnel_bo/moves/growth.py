"""Growing a cluster from a seed, one atom or one symmetric orbit at a time, with no call of the potential."""

import numpy as np

from funnel_bo._support.compiled import dot, helper, jit, squared_distance, uniform
from funnel_bo.moves.sites import RANGE, TOO_CLOSE, add_sites, any_within, gather_near, pair_energy

_MAX_ORDER = 6
_ON_AXIS = 0.6  # an image this near its original is the same atom


@helper
def _place_orbit(atoms: np.ndarray, n: int, most: int, orbit: np.ndarray, turn: np.ndarray, order: int) -> int:
    """Add ``orbit[0]`` and those of its images under ``turn`` that fit. Returns the new number of atoms."""
    for k in range(1, order):
        for axis in range(3):
            orbit[k, axis] = dot(turn[axis], orbit[k - 1])
    if order > 1 and squared_distance(orbit, 0, orbit, 1) < _ON_AXIS**2:
        for axis in range(3):
            for k in range(1, order):
                orbit[0, axis] += orbit[k, axis]
            orbit[0, axis] /= order
        order = 1
    for k in range(order):
        if n < most and not any_within(atoms, 0, n, orbit[k, 0], orbit[k, 1], orbit[k, 2], 0.8):
            for axis in range(3):
                atoms[n, axis] = orbit[k, axis]
            n += 1
    return n


@helper
def _score(points: np.ndarray, site: int, local: np.ndarray, n_near: int, straightness: float) -> tuple[float, int]:
    """A site's pair energy, less a bonus for each straight row that it extends; and the terms used."""
    score = 0.0
    terms = 0
    for j in range(n_near):
        r2 = squared_distance(points, site, local, j)
        if r2 < RANGE**2:
            score = score + pair_energy(r2)
            terms = terms + 1
            if r2 < 1.44:
                x, y, z = (
                    2 * local[j, 0] - points[site, 0],
                    2 * local[j, 1] - points[site, 1],
                    2 * local[j, 2] - points[site, 2],
                )
                score -= straightness * any_within(local, 0, n_near, x, y, z, 0.27)
    return score, terms


@helper
def _update_sites(points: np.ndarray, scores: np.ndarray, first: int, end: int, atom: int) -> tuple[int, int]:
    """Add a new atom's pair energies, and drop the sites that it blocks. Returns the new end, and the terms used."""
    x, y, z = points[atom, 0], points[atom, 1], points[atom, 2]
    terms = 0
    for s in range(np.uint64(first), np.uint64(end)):
        r2 = (points[s, 0] - x) ** 2 + (points[s, 1] - y) ** 2 + (points[s, 2] - z) ** 2
        scores[s] += pair_energy(r2) if r2 > TOO_CLOSE**2 else np.inf
        terms += r2 < RANGE**2
    for s in range(end - 1, first - 1, -1):
        if scores[np.uint64(s)] == np.inf:
            end -= 1
            points[s, 0], points[s, 1], points[s, 2] = points[end, 0], points[end, 1], points[end, 2]
            scores[s] = scores[end]
    return end, terms


@jit
def grow(
    seed: np.ndarray,
    points: np.ndarray,
    size: int,
    turn: np.ndarray,
    order: int,
    noise: float,
    pull: float,
    straightness: float,
    random: np.ndarray,
) -> tuple[int, int]:
    """Fill the first ``size`` rows of ``points`` from ``seed``, under the symmetry ``turn`` about the origin.

    Each step takes the site with the lowest score plus noise plus a pull to the seed's centre. Returns
    how many atoms were placed, which is fewer than asked only if no site is left, and the pair terms used.
    """
    orbit = np.empty((_MAX_ORDER, 3))
    scores = np.empty(len(points))
    middle = np.zeros((1, 3))
    near = np.empty(size + 1, np.int64)
    local = np.empty((3, size)).T
    n = terms = known = 0
    for row in range(len(seed)):
        orbit[0, 0], orbit[0, 1], orbit[0, 2] = seed[row, 0], seed[row, 1], seed[row, 2]
        n = _place_orbit(points, n, size, orbit, turn, order)
    for row in range(n):
        for axis in range(3):
            middle[0, axis] += points[row, axis] / n
    end = size
    while n < size:
        for new in range(known, n):
            end, used = _update_sites(points, scores, size, end, new)
            terms += used
        for new in range(known, n):
            old = end
            end = add_sites(points, n, new, size, end, near, local)
            n_near = gather_near(points, n, new, 1 + RANGE, near, local) if end > old else 0
            for s in range(old, end):
                score, used = _score(points, s, local, n_near, straightness)
                scores[s] = score + pull * squared_distance(points, s, middle, 0)
                terms = terms + used
        if end == size:
            break
        best = size
        lowest = np.inf
        for s in range(size, end):
            if scores[np.uint64(s)] < lowest:
                value = scores[s] + noise * uniform(random)
                if value < lowest:
                    best = s
                    lowest = value
        known = n
        for images in (order, 1):  # if the orbit does not fit, the atom goes in alone
            orbit[0, 0], orbit[0, 1], orbit[0, 2] = points[best, 0], points[best, 1], points[best, 2]
            n = _place_orbit(points, n, size, orbit, turn, images) if n == known else n
    return n, terms
