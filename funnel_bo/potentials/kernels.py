"""Compiled energies and gradients. Coordinates are laid out ``(3, n)`` so that the inner loops vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from funnel_bo._support.compiled import dot, helper, inlined, jit, multiply_add

LENNARD_JONES, MORSE, SUTTON_CHEN, GUPTA = range(4)
MAX_POWER = 31
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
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
    r, c = multiply_add(k, -_LOG2_LOW, multiply_add(k, -_LOG2_HIGH, x)), _TAYLOR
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
def _pair_sum(is_morse: bool, a: float, b: float, c: float, x: np.ndarray, gradient: np.ndarray) -> float:
    """Morse with (epsilon, rho, r0), or Lennard-Jones with (epsilon, sigma).

    Each pair is visited twice, and the inner loop adds to its own atom's sums, so that it vectorises.
    """
    n, rate, squared = x.shape[1], b / c, b * b
    energies, gx, gy, gz = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        for j in range(n):
            dx, dy, dz = x[0, j] - xi, x[1, j] - yi, x[2, j] - zi
            other = np.float64(j != i)  # a factor, because a branch would stop vectorisation
            r2 = multiply_add(dx, dx, multiply_add(dy, dy, multiply_add(dz, dz, 1 - other)))
            if is_morse:
                r = np.sqrt(r2)
                u = other * _exp(multiply_add(-rate, r, b))
                pair, slope = u * (u - 2), u * (1 - u) / r
            else:
                s = other * squared / r2
                s3 = s * s * s
                pair, slope = s3 * (s3 - 1), s * s3 * (0.5 - s3)
            energies[j] += pair
            gx[j] = multiply_add(slope, dx, gx[j])
            gy[j] = multiply_add(slope, dy, gy[j])
            gz[j] = multiply_add(slope, dz, gz[j])
    energy, factor = 0.0, 2 * a * rate if is_morse else 48 * a / squared
    for i in range(n):
        gradient[0, i], gradient[1, i], gradient[2, i] = factor * gx[i], factor * gy[i], factor * gz[i]
        energy += energies[i]
    return (0.5 if is_morse else 2.0) * a * energy


@inlined
def _embedded_sum(is_gupta: bool, parameters: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """E = sum_i [A sum_j f(r) - B sqrt(sum_j h(r))], with exponentials for Gupta and powers otherwise."""
    repulsion, cohesion, p, q, r0 = parameters[0], parameters[1], parameters[2], parameters[3], parameters[4]
    n, energy, whole_p, whole_q, per_r0 = x.shape[1], 0.0, int(p), int(q), 1 / r0
    f, h, per_length, slopes, ones = np.empty(n), np.empty(n), np.empty(n), np.empty(n), np.ones(n)
    dx, dy, dz, gx, gy, gz = np.empty(n), np.empty(n), np.empty(n), np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        for j in range(n):
            ux, uy, uz = xi - x[0, j], yi - x[1, j], zi - x[2, j]
            other = np.float64(j != i)
            r = np.sqrt(multiply_add(ux, ux, multiply_add(uy, uy, multiply_add(uz, uz, 1 - other))))
            inverse = other / r
            dx[j], dy[j], dz[j] = ux, uy, uz
            if is_gupta:
                shortfall = multiply_add(-r, per_r0, 1.0)
                f[j], h[j], per_length[j] = other * _exp(p * shortfall), other * _exp(q * shortfall), inverse * per_r0
            else:
                f[j], h[j] = _power(r0 * inverse, whole_p), _power(r0 * inverse, whole_q)
                per_length[j] = inverse * inverse
        root = np.sqrt(dot(h, ones))
        energy += repulsion * dot(f, ones) - cohesion * root
        pull, push = 0.5 * q * cohesion / root if root > 0 else 0.0, p * repulsion
        for j in range(n):
            slopes[j] = slope = (pull * h[j] - push * f[j]) * per_length[j]
            gx[j] -= slope * dx[j]
            gy[j] -= slope * dy[j]
            gz[j] -= slope * dz[j]
        gx[i] += dot(slopes, dx)
        gy[i] += dot(slopes, dy)
        gz[i] += dot(slopes, dz)
    for i in range(n):
        gradient[0, i], gradient[1, i], gradient[2, i] = gx[i], gy[i], gz[i]
    return energy


@helper
def energy_by_axis(kind: int, parameters: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """The energy of ``(3, n)`` coordinates; the gradient is written in place."""
    if kind == LENNARD_JONES:
        return _pair_sum(False, parameters[0], parameters[1], 1.0, x, gradient)
    if kind == MORSE:
        return _pair_sum(True, parameters[0], parameters[1], parameters[2], x, gradient)
    if kind == GUPTA:
        return _embedded_sum(True, parameters, x, gradient)
    return _embedded_sum(False, parameters, x, gradient)


@jit
def evaluate_batch(kind: int, parameters: np.ndarray, x: np.ndarray, energy: np.ndarray, gradient: np.ndarray) -> None:
    """Fill ``(batch,)`` energies and ``(batch, 3, n)`` gradients."""
    for index in range(len(x)):
        energy[index] = energy_by_axis(kind, parameters, x[index], gradient[index])
