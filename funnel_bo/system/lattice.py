"""Distances between atoms that have periodic images."""

import itertools
from typing import NamedTuple

import numpy as np
from ase.cell import Cell
from ase.geometry import minkowski_reduce

from funnel_bo._support.compiled import inlined, jit


class Lattice(NamedTuple):
    """The k periodic vectors of a cell. With none, distances are plain."""

    vectors: np.ndarray  # (k, 3), as short as they can be
    duals: np.ndarray  # (k, 3): ``duals @ r`` counts the vectors in r
    shifts: np.ndarray  # (m, 3): images that may be nearer than the one that rounding gives


def lattice_of(cell: Cell, periodic: np.ndarray, reach: float) -> Lattice:
    """A lattice in which `separation` is right for every pair that is within ``reach``."""
    if not periodic.any():
        return Lattice(np.empty((0, 3)), np.empty((0, 3)), np.empty((0, 3)))
    vectors = np.array(minkowski_reduce(cell.complete(), periodic)[0])[periodic]
    duals = np.ascontiguousarray(np.linalg.pinv(vectors).T)
    is_narrow = reach * np.linalg.norm(duals, axis=1) > 0.5
    steps = itertools.product(*([0, -1, 1] if narrow else [0] for narrow in is_narrow))
    return Lattice(vectors, duals, (np.array(list(steps)) @ vectors)[1:])


@inlined
def separation(lattice: Lattice, a: np.ndarray, i: int, b: np.ndarray, j: int) -> float:
    """The squared distance from row i of ``a`` to the nearest image of row j of ``b``."""
    vectors, duals, shifts = lattice
    x, y, z = a[i, 0] - b[j, 0], a[i, 1] - b[j, 1], a[i, 2] - b[j, 2]
    for axis in range(len(vectors)):
        count = np.rint(x * duals[axis, 0] + y * duals[axis, 1] + z * duals[axis, 2])
        x, y, z = x - count * vectors[axis, 0], y - count * vectors[axis, 1], z - count * vectors[axis, 2]
    least = x * x + y * y + z * z
    for image in range(len(shifts)):
        least = min(least, (x + shifts[image, 0]) ** 2 + (y + shifts[image, 1]) ** 2 + (z + shifts[image, 2]) ** 2)
    return least


@jit
def _separations(lattice: Lattice, a: np.ndarray, b: np.ndarray, squared: np.ndarray) -> None:
    for i in range(len(a)):
        for j in range(len(b)):
            squared[i, j] = separation(lattice, a, i, b, j)


def distances(lattice: Lattice, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``(len(a), len(b))`` distances to the nearest images."""
    squared = np.empty((len(a), len(b)))
    _separations(lattice, np.ascontiguousarray(a), np.ascontiguousarray(b), squared)
    return np.sqrt(squared)
