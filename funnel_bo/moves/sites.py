"""The generic pair model, and the hollows of a surface where an atom could sit.

All of the search's geometry is in reduced units: neighbours are 1 apart and a bond is worth 1.
"""

import numpy as np

from funnel_bo._support.compiled import helper, inlined, squared_distance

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


def room_for(n: int) -> np.ndarray:
    """Rows for n atoms followed by all their sites, laid out by axis so that loops over them vectorise."""
    return np.empty((7 * n + 64, 3), order="F")


@helper
def atoms_near(atoms: np.ndarray, n: int, centre: int, radius: float, near: np.ndarray) -> int:
    """List in ``near`` those of the first n atoms within ``radius`` of one of them."""
    x, y, z = atoms[centre, 0], atoms[centre, 1], atoms[centre, 2]
    count = 0
    for j in range(n):
        near[j] = (atoms[j, 0] - x) ** 2 + (atoms[j, 1] - y) ** 2 + (atoms[j, 2] - z) ** 2 < radius * radius
    for j in range(n):
        is_near = near[j]
        near[count] = j
        count += is_near
    return count


@helper
def gather_near(atoms: np.ndarray, n: int, centre: int, radius: float, near: np.ndarray, local: np.ndarray) -> int:
    """`atoms_near`, which also copies their positions to ``local``."""
    count = atoms_near(atoms, n, centre, radius, near)
    for a in range(count):
        local[a, 0], local[a, 1], local[a, 2] = atoms[near[a], 0], atoms[near[a], 1], atoms[near[a], 2]
    return count


@inlined
def any_within(points: np.ndarray, start: int, end: int, x: float, y: float, z: float, radius: float) -> bool:
    """Whether one of the rows from ``start`` up to ``end`` is within ``radius`` of a point."""
    hits = 0
    for j in range(np.uint64(start), np.uint64(end)):
        hits += (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2 < radius * radius
    return hits > 0


@helper
def add_sites(points: np.ndarray, n: int, i: int, first: int, end: int, near: np.ndarray, local: np.ndarray) -> int:
    """The first n ``points`` are atoms, and those from ``first`` up to ``end`` are sites. Append the free sites on
    triangles whose last atom is i, and return the new end. ``near`` and ``local`` are scratch."""
    n_near = gather_near(points, n, i, 1 + TOO_CLOSE, near, local)
    n_corners = 0
    for a in range(n_near):
        is_corner = (near[a] < i) & (squared_distance(points, i, local, a) < _EDGE**2)
        near[n_corners] = a
        n_corners += is_corner
    ox, oy, oz = points[i, 0], points[i, 1], points[i, 2]
    for a in range(n_corners):
        j = np.uint64(near[a])
        ux, uy, uz = local[j, 0] - ox, local[j, 1] - oy, local[j, 2] - oz
        for b in range(a):
            k = np.uint64(near[b])
            vx, vy, vz = local[k, 0] - ox, local[k, 1] - oy, local[k, 2] - oz
            uu = ux * ux + uy * uy + uz * uz
            vv = vx * vx + vy * vy + vz * vz
            uv = ux * vx + uy * vy + uz * vz
            gram = uu * vv - uv * uv
            if (uu + vv - 2 * uv > _EDGE**2) | (gram < 1e-3):
                continue
            # The circumcentre is s u + t v; the site is above or below it, 1 away from all three corners.
            s, t = 0.5 * vv * (uu - uv) / gram, 0.5 * uu * (vv - uv) / gram
            squared_height = 1 - 0.5 * (s * uu + t * vv)
            if squared_height < 0.16:
                continue
            height = np.sqrt(squared_height / gram)
            for _ in range(2):
                height = -height
                x = ox + s * ux + t * vx + height * (uy * vz - uz * vy)
                y = oy + s * uy + t * vy + height * (uz * vx - ux * vz)
                z = oz + s * uz + t * vz + height * (ux * vy - uy * vx)
                if any_within(local, 0, n_near, x, y, z, TOO_CLOSE) or end == len(points):
                    continue
                if not any_within(points, first, end, x, y, z, _SAME_SITE):
                    points[end, 0], points[end, 1], points[end, 2] = x, y, z
                    end += 1
    return end
