"""Polyhedral template matching (Larsen, Schmidt and Schiotz 2016).

The RMSD is theirs. The correspondence with a template is found by trying each distinct way to lay two
adjacent neighbours on it, rather than through the convex hull; the two agree at the RMSDs that count as
a match.
"""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np

from funnel_bo._support import checks
from funnel_bo._support.compiled import helper, jit
from funnel_bo.structure.neighbours import nearest, shares

PTM_NAMES = ("fcc", "hcp", "bcc", "ico", "other")
_OTHER = 4
LARGEST_SHELL = 14


def _templates() -> list[np.ndarray]:
    """The neighbour vectors of each structure, at a mean distance of 1."""
    grid = np.array(list(itertools.product((-1, 0, 1), repeat=3)), float)
    faces, edges, corners = (grid[np.abs(grid).sum(1) == k] for k in (1, 2, 3))
    height = edges.sum(1, keepdims=True)
    above = edges[height[:, 0] > 0]
    hcp = np.vstack([edges[height[:, 0] >= 0], above - 4 / 3])  # the upper layer, mirrored in (111)
    golden = (1 + math.sqrt(5)) / 2
    ico = np.array([np.roll([0, a, b * golden], k) for a in (-1, 1) for b in (-1, 1) for k in range(3)])
    shells = (edges, hcp, np.vstack([corners, 2 * faces]), ico)
    return [shell / np.linalg.norm(shell, axis=1).mean() for shell in shells]


@jit
def _align(vectors: np.ndarray, first: int, second: int, out: np.ndarray) -> None:
    """Rotate ``vectors`` so that two of them straddle the x axis in the xy plane."""
    ax, ay, az = vectors[first, 0], vectors[first, 1], vectors[first, 2]
    bx, by, bz = vectors[second, 0], vectors[second, 1], vectors[second, 2]
    a, b = 1 / np.sqrt(ax * ax + ay * ay + az * az), 1 / np.sqrt(bx * bx + by * by + bz * bz)
    ux, uy, uz = a * ax + b * bx, a * ay + b * by, a * az + b * bz
    vx, vy, vz = a * ax - b * bx, a * ay - b * by, a * az - b * bz
    u, v = 1 / np.sqrt(ux * ux + uy * uy + uz * uz), 1 / np.sqrt(vx * vx + vy * vy + vz * vz)
    for row in range(len(vectors)):
        x, y, z = vectors[row, 0], vectors[row, 1], vectors[row, 2]
        out[row, 0] = u * (x * ux + y * uy + z * uz)
        out[row, 1] = v * (x * vx + y * vy + z * vz)
        out[row, 2] = u * v * (x * (uy * vz - uz * vy) + y * (uz * vx - ux * vz) + z * (ux * vy - uy * vx))


@cache
def _poses() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every distinct aligned template as ``(n_poses, 14, 3)``, with its number of neighbours and its label."""
    poses: dict[Any, tuple[np.ndarray, int, int]] = {}
    for label, template in enumerate(_templates()):
        directions = template / np.linalg.norm(template, axis=1, keepdims=True)
        for first, second in itertools.permutations(range(len(template)), 2):
            if directions[first] @ directions[second] > 0.3:
                pose = np.zeros((LARGEST_SHELL, 3))
                _align(template, first, second, pose)
                poses.setdefault(frozenset(map(tuple, pose.round(5))), (pose, len(template), label))
    vectors, sizes, labels = (np.array(column) for column in zip(*poses.values(), strict=True))
    return vectors, sizes, labels


@helper
def _best_overlap(m: np.ndarray) -> float:
    """max over rotations R of tr(R m): the sum of m's singular values, from its invariants."""
    first = second = determinant = 0.0
    for i in range(3):
        for j in range(3):
            k = (i + 1) % 3
            p = (i + 2) % 3
            r = (j + 1) % 3
            s = (j + 2) % 3
            cofactor = m[k, r] * m[p, s] - m[k, s] * m[p, r]
            first = first + m[i, j] ** 2
            second = second + cofactor**2
            determinant += m[i, j] * cofactor / 3
    total = np.sqrt(3 * first)
    for _ in range(12):
        total = np.sqrt(first + 2 * np.sqrt(second + 2 * total * determinant))
    return total


@helper
def _rmsd(shell: np.ndarray, pose: np.ndarray, size: int, m: np.ndarray) -> float:
    """After the best rotation and scaling, the centre atom included; infinite if no pairing is one to one."""
    used = 0
    squares = 0.0
    template_squares = 0.0
    cx, cy, cz = 0.0, 0.0, 0.0
    m.fill(0.0)
    for a in range(size):
        x, y, z = shell[a, 0], shell[a, 1], shell[a, 2]
        match = 0
        closest = -np.inf
        for b in range(size):
            closeness = x * pose[b, 0] + y * pose[b, 1] + z * pose[b, 2]
            if closeness > closest:
                match = b
                closest = closeness
        if used >> match & 1:
            return np.inf
        used |= 1 << match
        squares = squares + x * x + y * y + z * z
        cx, cy, cz = cx + x, cy + y, cz + z
        for i in range(3):
            template_squares += pose[match, i] ** 2
            for j in range(3):
                m[i, j] += pose[match, i] * shell[a, j]
    spread = squares - (cx * cx + cy * cy + cz * cz) / (size + 1)
    return np.sqrt(abs(template_squares - _best_overlap(m) ** 2 / spread) / (size + 1))


@jit
def _match(
    points: np.ndarray,
    neighbours: np.ndarray,
    poses: np.ndarray,
    sizes: np.ndarray,
    best: np.ndarray,
    rmsd: np.ndarray,
) -> None:
    count = neighbours.shape[1]
    vectors = np.empty((count, 3))
    shell = np.empty((count, 3))
    m = np.empty((3, 3))
    for atom in range(len(neighbours)):
        partner = 1
        closest = -np.inf
        for a in range(count):
            along = length = 0.0
            for axis in range(3):
                vectors[a, axis] = points[neighbours[atom, a], axis] - points[atom, axis]
                along = along + vectors[a, axis] * vectors[0, axis]
                length = length + vectors[a, axis] ** 2
            if 0 < a < 12 and along / np.sqrt(length) > closest:
                partner = a
                closest = along / np.sqrt(length)
        _align(vectors, 0, partner, shell)
        for pose in range(len(poses)):
            if sizes[pose] <= count:
                deviation = _rmsd(shell, poses[pose], sizes[pose], m)
                if deviation < rmsd[atom]:
                    best[atom] = pose
                    rmsd[atom] = deviation


def ptm_labels(positions: Any, cutoff: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
    """Each atom's index into `PTM_NAMES`, and its RMSD from the closest template (infinite if none fits).

    An ``ase.Atoms`` may be given, and its periodic cell is honoured.
    """
    return match_shells(*nearest(positions, LARGEST_SHELL), cutoff)


def match_shells(points: np.ndarray, neighbours: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """From what `nearest` gives, with `LARGEST_SHELL` neighbours."""
    cutoff = checks.positive("cutoff", cutoff)
    poses, sizes, labels = _poses()
    best = np.zeros(len(neighbours), np.int64)
    rmsd = np.full(len(neighbours), np.inf)
    if neighbours.shape[1] >= 12:
        _match(points, neighbours, poses, sizes, best, rmsd)
    return np.where(rmsd <= cutoff, labels[best], _OTHER), rmsd


def ptm_fractions(positions: Any, cutoff: float = 0.1) -> np.ndarray:
    """Shares of fcc, hcp, bcc, icosahedral and other atoms; ``cutoff`` is the largest RMSD that matches."""
    return shares(ptm_labels(positions, cutoff)[0], len(PTM_NAMES))
