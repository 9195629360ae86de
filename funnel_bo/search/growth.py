"""Growing a cluster from a seed, one atom or one symmetric orbit at a time, with no call of the potential."""

import numpy as np

from funnel_bo.compiled import dot, helper, jit, squared_distance, uniform
from funnel_bo.search.sites import RANGE, TOO_CLOSE, add_sites, any_within, atoms_near, pair_energy

_MAX_ORDER = 6
_ON_AXIS = 0.6  # an image this near its original is the same atom


@helper
def _place_orbit(atoms: np.ndarray, n: int, point: np.ndarray, turn: np.ndarray, order: int, orbit: np.ndarray) -> int:
    """Add a point and those of its images under ``turn`` that fit. Returns the new number of atoms."""
    for axis in range(3):
        orbit[0, axis] = point[axis]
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
        if n < len(atoms) and not any_within(atoms, n, orbit, k, 0.8):
            for axis in range(3):
                atoms[n, axis] = orbit[k, axis]
            n += 1
    return n


@helper
def _score(
    sites: np.ndarray, s: int, atoms: np.ndarray, near: np.ndarray, n_near: int, straightness: float
) -> tuple[float, int]:
    """A site's pair energy, less a bonus for each straight row that it extends; and the terms used."""
    score, terms = 0.0, 0
    for a in range(n_near):
        j = near[a]
        r2 = squared_distance(sites, s, atoms, j)
        if r2 < RANGE**2:
            score, terms = score + pair_energy(r2), terms + 1
        if r2 < 1.44:
            x, y, z = (
                2 * atoms[j, 0] - sites[s, 0],
                2 * atoms[j, 1] - sites[s, 1],
                2 * atoms[j, 2] - sites[s, 2],
            )
            for b in range(n_near):
                k = near[b]
                if (atoms[k, 0] - x) ** 2 + (atoms[k, 1] - y) ** 2 + (atoms[k, 2] - z) ** 2 < 0.073:
                    score -= straightness
                    break
    return score, terms


@jit
def grow(
    seed: np.ndarray,
    atoms: np.ndarray,
    sites: np.ndarray,
    turn: np.ndarray,
    order: int,
    noise: float,
    pull: float,
    straightness: float,
    random: np.ndarray,
) -> tuple[int, int]:
    """Fill ``atoms`` from ``seed``, under the symmetry ``turn`` of the given order about the origin.

    Each step takes the site with the lowest score plus noise plus a pull to the seed's centre. Returns
    how many atoms were placed, which is fewer than asked only if no site is left, and the pair terms used.
    """
    orbit, scores, middle = np.empty((_MAX_ORDER, 3)), np.empty(len(sites)), np.zeros((1, 3))
    scratch = np.empty((2, len(atoms) + 1), np.int64)
    n = m = terms = known = 0
    for row in range(len(seed)):
        n = _place_orbit(atoms, n, seed[row], turn, order, orbit)
    for row in range(n):
        for axis in range(3):
            middle[0, axis] += atoms[row, axis] / n
    while n < len(atoms):
        for new in range(known, n):
            kept = 0
            for s in range(m):
                r2 = squared_distance(sites, s, atoms, new)
                sites[kept, 0], sites[kept, 1], sites[kept, 2] = sites[s, 0], sites[s, 1], sites[s, 2]
                scores[kept] = scores[s] + pair_energy(r2)
                terms += r2 < RANGE**2
                kept += r2 > TOO_CLOSE**2
            m = kept
        for new in range(known, n):
            old, m = m, add_sites(atoms, n, new, sites, m, scratch)
            n_near = atoms_near(atoms, n, new, 1 + RANGE, scratch[0]) if m > old else 0
            for s in range(old, m):
                score, used = _score(sites, s, atoms, scratch[0], n_near, straightness)
                scores[s], terms = score + pull * squared_distance(sites, s, middle, 0), terms + used
        if m == 0:
            break
        best, lowest = 0, np.inf
        for s in range(m):
            if scores[s] < lowest:
                value = scores[s] + noise * uniform(random)
                if value < lowest:
                    best, lowest = s, value
        known, n = n, _place_orbit(atoms, n, sites[best], turn, order, orbit)
        if n == known:  # the orbit does not fit, so the atom goes in alone
            n = _place_orbit(atoms, n, sites[best], turn, min(order, 1), orbit)
    return n, terms
