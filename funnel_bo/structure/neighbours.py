"""Each atom's nearest neighbours, at any scale, in a cluster or a periodic cell."""

import itertools
from typing import Any

import numpy as np
from scipy.spatial import KDTree

MAX_ATOMS = 10_000_000


def coordinates(structure: Any) -> np.ndarray:
    """Checked ``(n, 3)`` positions from an array, a tensor, a list or an ``ase.Atoms``."""
    positions = getattr(structure, "positions", structure)
    if hasattr(positions, "detach"):
        positions = positions.detach().cpu().numpy()
    positions = np.asarray(positions, dtype=np.float64)
    if positions.ndim != 2 or positions.shape[1] != 3 or not 0 < len(positions) <= MAX_ATOMS:
        raise ValueError(f"positions must have shape (n, 3), 1 <= n <= {MAX_ATOMS:,}, got {list(positions.shape)}")
    if not np.isfinite(positions).all():
        raise ValueError(f"positions must be finite, but atom {np.isfinite(positions).all(1).argmin()} is not")
    return positions


def _with_images(atoms: Any, reach: float) -> np.ndarray:
    """The wrapped positions, then their periodic images within ``reach`` of the cell."""
    cell = atoms.cell.complete()
    fractions = atoms.get_scaled_positions(wrap=True)
    margins = np.where(atoms.pbc, reach * np.linalg.norm(cell.reciprocal(), axis=1), 0)
    blocks = [fractions]
    for shift in itertools.product(*(range(-count, count + 1) for count in np.ceil(margins).astype(int))):
        if any(shift):
            image = fractions + shift
            blocks.append(image[((np.abs(image - 0.5) <= 0.5 + margins) | ~atoms.pbc).all(1)])
    return np.vstack(blocks) @ cell


def _tree(points: np.ndarray) -> KDTree:
    return KDTree(points, leafsize=24, balanced_tree=False, compact_nodes=False)  # the fastest to build and ask


def nearest(structure: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points, and ``(n, k)`` indices into them of each atom's neighbours, nearest first; k <= ``count``.

    The first n points are the atoms. An ``ase.Atoms`` with a periodic cell has its images after them.
    """
    points = coordinates(structure)
    n = len(points)
    if np.any(getattr(structure, "pbc", False)):
        lengths = structure.cell.lengths()[structure.pbc]
        if not lengths.all():
            raise ValueError("the structure is periodic along an axis that has no cell vector")
        # An atom's own images bound the reach; a first pass usually shows that far less is needed.
        reach = 2 * (lengths.prod() / n) ** (1 / len(lengths))
        while True:
            points = _with_images(structure, reach)
            distances, indices = _tree(points).query(points[:n], count + 1)
            if distances.max() <= reach:
                return points, indices[:, 1:].copy()
            reach = min(distances.max(), 2 * reach)
    if n == 1:
        return points.copy(), np.empty((1, 0), np.int64)
    return np.array(points, order="C"), _tree(points).query(points, min(count + 1, n))[1][:, 1:].copy()


def neighbour_distance(positions: np.ndarray) -> float:
    """The median of each atom's four shortest distances."""
    points, indices = nearest(positions, 4)
    return float(np.median(np.linalg.norm(points[indices] - points[:, None], axis=-1)))


def nearest_distances(positions: np.ndarray) -> np.ndarray:
    """Each atom's shortest distance, whose median means the same in a ring as in a close packing."""
    return _tree(positions).query(positions, 2)[0][:, 1]


def shares(labels: np.ndarray, kinds: int) -> np.ndarray:
    return np.bincount(labels, minlength=kinds) / len(labels)
