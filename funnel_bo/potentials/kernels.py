"""Compiled energies and gradients. Coordinates are laid out ``(3, n)`` so that the inner loops vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from funnel_bo._support.compiled import dot, helper, inlined, jit, multiply_add

LENNARD_JONES, MORSE, SUTTON_CHEN, GUPTA = range(4)
MAX_POWER = 31
_LOG2_HIGH = 0.6931471803691238
_LOG2_LOW = 1.9082149292705877e-10
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13))


@intrinsic
def _float_from_bits(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float64))

    return types.float64(types.int64), generate


@inlined
def _cubic(x: float, a: float, b: float, c: float, d: float) -> float:
    return multiply_add(x, multiply_add(x, multiply_add(x, d, c), b), a)


@inlined
def _exp(x: float) -> float:
    """exp to 1e-14 in plain arithmetic; a call to the C library would keep the loop from vectorising."""
    x = -700.0 if x < -700.0 else (700.0 if x > 700.0 else x)
    k = np.floor(multiply_add(x, 1 / math.log(2), 0.5))
    r = multiply_add(k, -_LOG2_LOW, multiply_add(k, -_LOG2_HIGH, x))
    c = _TAYLOR
    tail = _cubic(r, c[6], c[7], c[8], _cubic(r, c[9], c[10], c[11], c[12]))
    series = _cubic(r, c[0], c[1], c[2], _cubic(r, c[3], c[4], c[5], tail))
    return series * _float_from_bits(np.int64(np.int32(k) + 1023) << 52)


@inlined
def _power(x: float, n: int) -> float:
    """x^n for n up to `MAX_POWER`, without a loop."""
    x2 = x * x
    x4 = x2 * x2
    x8 = x4 * x4
    low = (x if n & 1 else 1.0) * (x2 if n & 2 else 1.0) * (x4 if n & 4 else 1.0)
    return low * (x8 if n & 8 else 1.0) * (x8 * x8 if n & 16 else 1.0)


@inlined
def _pair_sum(is_morse: bool, is_alloy: bool, table: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """Morse with (epsilon, rho, r0), or Lennard-Jones with (epsilon, sigma).

    Each pair is visited twice, and the inner loop adds to its own atom's sums, so that it vectorises.
    """
    n = x.shape[1]
    depth = table[0, 0, 0]
    b = table[0, 1, 0]
    rate = b / table[0, 2, 0] if is_morse else 0.0
    squared = b * b
    energies = np.zeros(n)
    gx, gy, gz = np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        own = int(table[0, -1, i]) if is_alloy else 0
        for j in range(n):
            dx, dy, dz = x[0, j] - xi, x[1, j] - yi, x[2, j] - zi
            other = np.float64(j != i)  # a factor, because a branch would stop vectorisation
            r2 = multiply_add(dx, dx, multiply_add(dy, dy, multiply_add(dz, dz, 1 - other)))
            b_j = table[own, 1, j] if is_alloy else b
            if is_morse:
                r = np.sqrt(r2)
                rate_j = b_j / table[own, 2, j] if is_alloy else rate
                u = other * _exp(multiply_add(-rate_j, r, b_j))
                pair = u * (u - 2)
                slope = u * (1 - u) / r * (rate_j if is_alloy else 1.0)
            else:
                per_square = other / r2 if is_alloy else other * squared / r2
                s = b_j * b_j * per_square if is_alloy else per_square
                s3 = s * s * s
                pair = s3 * (s3 - 1)
                slope = per_square * s3 * (0.5 - s3)
            if is_alloy:
                pair *= table[own, 0, j]
                slope *= table[own, 0, j]
            energies[j] += pair
            gx[j] = multiply_add(slope, dx, gx[j])
            gy[j] = multiply_add(slope, dy, gy[j])
            gz[j] = multiply_add(slope, dz, gz[j])
    if is_alloy:  # these went into each term
        depth = rate = squared = 1.0
    factor = 2 * depth * rate if is_morse else 48 * depth / squared
    energy = 0.0
    for i in range(n):
        gradient[0, i] = factor * gx[i]
        gradient[1, i] = factor * gy[i]
        gradient[2, i] = factor * gz[i]
        energy += energies[i]
    return (0.5 if is_morse else 2.0) * depth * energy


@inlined
def _embedded_sum(is_gupta: bool, is_alloy: bool, table: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """E = sum_i [sum_j A f(r) - sqrt(sum_j B^2 h(r))], from (A, B, p, q, r0).

    For Gupta f and h are exponentials with the rates p and q, and otherwise they are those powers.
    """
    n = x.shape[1]
    repulsion = table[0, 0, 0]
    cohesion = table[0, 1, 0]
    p = table[0, 2, 0]
    q = table[0, 3, 0]
    r0 = table[0, 4, 0]
    if is_alloy:  # these go into each term
        repulsion = cohesion = p = q = 1.0
    per_r0 = 1 / r0
    energy = 0.0
    f = np.empty(n)
    h = np.empty(n)
    per_length = np.empty(n)
    slopes = np.empty(n)
    ones = np.ones(n)
    dx, dy, dz = np.empty(n), np.empty(n), np.empty(n)
    gx, gy, gz = np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        own = int(table[0, -1, i]) if is_alloy else 0
        for j in range(n):
            ux, uy, uz = xi - x[0, j], yi - x[1, j], zi - x[2, j]
            other = np.float64(j != i)
            r = np.sqrt(multiply_add(ux, ux, multiply_add(uy, uy, multiply_add(uz, uz, 1 - other))))
            inverse = other / r
            dx[j] = ux
            dy[j] = uy
            dz[j] = uz
            p_j, q_j, r0_j = (table[own, 2, j], table[own, 3, j], table[own, 4, j]) if is_alloy else (p, q, r0)
            if is_gupta:
                per_r0_j = 1 / r0_j if is_alloy else per_r0
                shortfall = multiply_add(-r, per_r0_j, 1.0)
                f[j] = other * _exp(p_j * shortfall)
                h[j] = other * _exp(q_j * shortfall)
                per_length[j] = inverse * per_r0_j
            else:
                f[j] = _power(r0_j * inverse, int(p_j))
                h[j] = _power(r0_j * inverse, int(q_j))
                per_length[j] = inverse * inverse
        if is_alloy:
            for j in range(n):
                f[j] *= table[own, 0, j]
                h[j] *= table[own, 1, j] ** 2
        root = np.sqrt(dot(h, ones))
        energy += repulsion * dot(f, ones) - cohesion * root
        if is_alloy:
            for j in range(n):
                f[j] *= table[own, 2, j]
                h[j] *= table[own, 3, j]
        pull = 0.5 * q * cohesion / root if root > 0 else 0.0
        push = p * repulsion
        for j in range(n):
            slopes[j] = slope = (pull * h[j] - push * f[j]) * per_length[j]
            gx[j] -= slope * dx[j]
            gy[j] -= slope * dy[j]
            gz[j] -= slope * dz[j]
        gx[i] += dot(slopes, dx)
        gy[i] += dot(slopes, dy)
        gz[i] += dot(slopes, dz)
    for i in range(n):
        gradient[0, i] = gx[i]
        gradient[1, i] = gy[i]
        gradient[2, i] = gz[i]
    return energy


@helper
def energy_by_axis(kind: int, parameters: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """The energy of ``(3, n)`` coordinates; the gradient is written in place.

    ``parameters`` is a vector for one element, or an alloy's `alloy_table`. They differ in type, so every flag
    below is a constant, and each variant is compiled without the others' work.
    """
    is_alloy = parameters.ndim == 3
    table = parameters.reshape(1, -1, 1) if parameters.ndim == 1 else parameters
    if kind == LENNARD_JONES:
        return _pair_sum(False, is_alloy, table, x, gradient)
    if kind == MORSE:
        return _pair_sum(True, is_alloy, table, x, gradient)
    if kind == GUPTA:
        return _embedded_sum(True, is_alloy, table, x, gradient)
    return _embedded_sum(False, is_alloy, table, x, gradient)


def alloy_table(by_pair: np.ndarray, species: np.ndarray) -> np.ndarray:
    """From ``(p, k, k)`` parameters to ``(k, p + 1, n)``: those between each species and each atom, which the inner
    loops can read in order, and then each atom's species."""
    rows = np.concatenate([by_pair[:, :, species], np.broadcast_to(species, (1, by_pair.shape[1], len(species)))])
    return np.ascontiguousarray(rows.transpose(1, 0, 2))


@jit
def evaluate_batch(kind: int, parameters: np.ndarray, x: np.ndarray, energy: np.ndarray, gradient: np.ndarray) -> None:
    """Fill ``(batch,)`` energies and ``(batch, 3, n)`` gradients."""
    for index in range(len(x)):
        energy[index] = energy_by_axis(kind, parameters, x[index], gradient[index])
