"""A network of springs on the bonds: a stand-in for the Hessian that preconditions L-BFGS.

Lengths are in neighbour distances and stiffnesses are relative to a bond at that distance.
"""

import numpy as np

from funnel_bo._support.compiled import dot, helper

BONDS_PER_ATOM = 12  # room for each atom's share of the bonds; close packing needs 6
_CUTOFF = 1.3
_SOFTENING = 10.0  # stiffness falls as exp(-10 (r - 1))
_SIDEWAYS = 0.01  # stiffness across a bond
_TETHER = 0.03  # holds each atom in place, so that the matrix is positive definite
_ITERATIONS = 4


@helper
def build(x: np.ndarray, pairs: np.ndarray, springs: np.ndarray) -> int:
    """List the bonds of ``(3, n)`` coordinates in ``pairs``, with sqrt(stiffness) times their direction
    in ``springs``. Returns their number."""
    n = x.shape[1]
    count = 0
    squared = np.empty(n)
    for i in range(n):
        for j in range(i):
            squared[j] = (x[0, i] - x[0, j]) ** 2 + (x[1, i] - x[1, j]) ** 2 + (x[2, i] - x[2, j]) ** 2
        for j in range(i):
            if 1e-12 < squared[j] < _CUTOFF**2 and count < len(pairs):
                r = np.sqrt(squared[j])
                weight = np.exp(0.5 * _SOFTENING * (1 - max(r, 0.8))) / r
                pairs[count, 0] = i
                pairs[count, 1] = j
                for axis in range(3):
                    springs[count, axis] = weight * (x[axis, i] - x[axis, j])
                count += 1
    return count


@helper
def multiply(pairs: np.ndarray, springs: np.ndarray, count: int, v: np.ndarray, out: np.ndarray) -> None:
    """``out`` = P v, for flat vectors laid out by axis."""
    n = np.uint64(len(v) // 3)
    for index in range(len(v)):
        out[index] = _TETHER * v[index]
    for bond in range(count):
        i, j = np.uint64(pairs[bond, 0]), np.uint64(pairs[bond, 1])
        ux, uy, uz = springs[bond, 0], springs[bond, 1], springs[bond, 2]
        dx, dy, dz = v[i] - v[j], v[n + i] - v[n + j], v[n + n + i] - v[n + n + j]
        stretch = ux * dx + uy * dy + uz * dz
        fx, fy, fz = (
            stretch * ux + _SIDEWAYS * dx,
            stretch * uy + _SIDEWAYS * dy,
            stretch * uz + _SIDEWAYS * dz,
        )
        out[i] += fx
        out[j] -= fx
        out[n + i] += fy
        out[n + j] -= fy
        out[n + n + i] += fz
        out[n + n + j] -= fz


@helper
def solve(pairs: np.ndarray, springs: np.ndarray, count: int, v: np.ndarray, free: np.ndarray, work: np.ndarray) -> int:
    """Overwrite ``v`` with about P^-1 v, by a few conjugate-gradient steps. Returns the spring terms used.

    Coordinates at which ``free`` is 0 stay at 0, so their springs anchor the others.
    """
    residual = work[0]
    direction = work[1]
    product = work[2]
    for index in range(len(v)):
        residual[index] = direction[index] = v[index]
        v[index] = 0.0
    norm = start = dot(residual, residual)
    for iteration in range(_ITERATIONS):
        if norm <= 0.01 * start:
            return iteration * count
        multiply(pairs, springs, count, direction, product)
        for index in range(len(free)):
            product[index] *= free[index]
        step = norm / dot(direction, product)
        for index in range(len(v)):
            v[index] += step * direction[index]
            residual[index] -= step * product[index]
        previous = norm
        norm = dot(residual, residual)
        for index in range(len(v)):
            direction[index] = residual[index] + norm / previous * direction[index]
    return _ITERATIONS * count
