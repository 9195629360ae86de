"""The generic pair model, and the hollows of a surface where an atom could sit.

All of the search's geometry is in reduced units: neighbours are 1 apart and a bond is worth 1.
"""

import numpy as np

from funnel_bo.compiled import helper, inlined, squared_distance

RANGE = 1.6  # of the pair model
TOO_CLOSE = 0.87  # no site this near an atom is free
CLASH = 30.0  # the pair model's price for an overlap
_EDGE = 1.52  # the longest side of a triangle that holds a site; it admits the diagonal of a square
_SAME_SITE = 0.2


@inlined
def pair_energy(r2: float) -> float:
    """Lennard-Jones, but flat where a relaxation would ease the strain, and zero beyond `RANGE`."""
    s = 1 / max(r2, 1.02)
    s = s * s * s
    return CLASH if r2 < 0.64 else (s * (s - 2) if r2 < RANGE**2 else 0.0)


def site_room(n: int) -> int:
    """More sites than a cluster of n atoms has."""
    return 6 * n + 64


@helper
def atoms_near(atoms: np.ndarray, n: int, centre: int, radius: float, near: np.ndarray) -> int:
    """List in ``near`` those of the first n atoms within ``radius`` of one of them."""
    count = 0
    for j in range(n):
        near[count] = j
        count += squared_distance(atoms, centre, atoms, j) < radius * radius
    return count


@helper
def any_within(points: np.ndarray, count: int, others: np.ndarray, index: int, radius: float) -> bool:
    """Whether one of the first ``count`` points is within ``radius`` of ``others[index]``."""
    hits = 0
    for j in range(count):
        hits += squared_distance(points, j, others, index) < radius * radius
    return hits > 0


@helper
def add_sites(atoms: np.ndarray, n: int, i: int, sites: np.ndarray, m: int, scratch: np.ndarray) -> int:
    """Append to the first m ``sites`` the free ones on triangles whose last atom is i. Returns the new m."""
    near, corners = scratch[0], scratch[1]
    n_near, n_corners = atoms_near(atoms, n, i, 1 + TOO_CLOSE, near), 0
    for a in range(n_near):
        corners[n_corners] = near[a]
        n_corners += near[a] < i and squared_distance(atoms, i, atoms, near[a]) < _EDGE**2
    for a in range(n_corners):
        for b in range(a):
            j, k = corners[a], corners[b]
            if squared_distance(atoms, j, atoms, k) > _EDGE**2:
                continue
            ux, uy, uz = atoms[j, 0] - atoms[i, 0], atoms[j, 1] - atoms[i, 1], atoms[j, 2] - atoms[i, 2]
            vx, vy, vz = atoms[k, 0] - atoms[i, 0], atoms[k, 1] - atoms[i, 1], atoms[k, 2] - atoms[i, 2]
            uu, vv, uv = ux * ux + uy * uy + uz * uz, vx * vx + vy * vy + vz * vz, ux * vx + uy * vy + uz * vz
            gram = uu * vv - uv * uv
            if gram < 1e-3:
                continue
            # The circumcentre is s u + t v; the site is above or below it, 1 away from all three corners.
            s, t = 0.5 * vv * (uu - uv) / gram, 0.5 * uu * (vv - uv) / gram
            squared_height = 1 - 0.5 * (s * uu + t * vv)
            if squared_height < 0.16:
                continue
            height = np.sqrt(squared_height / gram)
            for _ in range(2):
                if m == len(sites):
                    return m
                height = -height
                sites[m, 0] = atoms[i, 0] + s * ux + t * vx + height * (uy * vz - uz * vy)
                sites[m, 1] = atoms[i, 1] + s * uy + t * vy + height * (uz * vx - ux * vz)
                sites[m, 2] = atoms[i, 2] + s * uz + t * vz + height * (ux * vy - uy * vx)
                blocked = 0
                for c in range(n_near):
                    blocked += squared_distance(sites, m, atoms, near[c]) < TOO_CLOSE**2
                if blocked == 0 and not any_within(sites, m, sites, m, _SAME_SITE):
                    m += 1
    return m
