"""Compiled energies and gradients. Coordinates are laid out ``(3, n)`` so that the inner loops vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from funnel_bo.compiled import helper, inlined, jit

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
def _exp(x: float) -> float:
    """exp to 1e-14 in plain arithmetic; a call to the C library would keep the loop from vectorising."""
    x = -700.0 if x < -700.0 else (700.0 if x > 700.0 else x)
    k = np.floor(x * (1 / math.log(2)) + 0.5)
    r, c = x - k * _LOG2_HIGH - k * _LOG2_LOW, _TAYLOR
    tail = c[7] + r * (c[8] + r * (c[9] + r * (c[10] + r * (c[11] + r * c[12]))))
    series = c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * (c[5] + r * (c[6] + r * tail))))))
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
    """Morse with (epsilon, rho, r0), or Lennard-Jones with (epsilon, sigma). Visiting each pair twice
    is faster than updating both of its atoms."""
    n, energy = x.shape[1], 0.0
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        gx = gy = gz = 0.0
        for j in range(n):
            dx, dy, dz = xi - x[0, j], yi - x[1, j], zi - x[2, j]
            other = np.float64(j != i)  # a factor, because a branch on the sums would stop vectorisation
            r2 = dx * dx + dy * dy + dz * dz + (1 - other)
            if is_morse:
                r = np.sqrt(r2)
                u = other * _exp(b - b / c * r)
                pair, slope = u * (u - 2), 2 * b / c * u * (1 - u) / r
            else:
                s = other * b * b / r2
                s3 = s * s * s
                pair, slope = 4 * s3 * (s3 - 1), s * s3 * (24 - 48 * s3) * (1 / (b * b))
            energy += pair
            gx, gy, gz = gx + slope * dx, gy + slope * dy, gz + slope * dz
        gradient[0, i], gradient[1, i], gradient[2, i] = a * gx, a * gy, a * gz
    return 0.5 * a * energy


@inlined
def _embedded_sum(is_gupta: bool, parameters: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """E = sum_i [A sum_j f(r) - B sqrt(sum_j h(r))], with exponentials for Gupta and powers otherwise."""
    repulsion, cohesion, p, q, r0 = parameters[0], parameters[1], parameters[2], parameters[3], parameters[4]
    n, energy, whole_p, whole_q = x.shape[1], 0.0, int(p), int(q)
    f_slope, h_slope = np.empty(n), np.empty(n)
    gx, gy, gz = np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        xi, yi, zi = x[0, i], x[1, i], x[2, i]
        f_sum = h_sum = 0.0
        for j in range(n):
            dx, dy, dz = xi - x[0, j], yi - x[1, j], zi - x[2, j]
            other = np.float64(j != i)
            r = np.sqrt(dx * dx + dy * dy + dz * dz + (1 - other))
            inverse = other / r
            if is_gupta:
                f, h, per_length = _exp(p - p / r0 * r), _exp(q - q / r0 * r), inverse / r0
            else:
                f, h, per_length = (
                    _power(r0 * inverse, whole_p),
                    _power(r0 * inverse, whole_q),
                    inverse * inverse,
                )
            f_sum += other * f
            h_sum += other * h
            f_slope[j], h_slope[j] = -p * f * per_length, -q * h * per_length
        root = np.sqrt(h_sum)
        energy += repulsion * f_sum - cohesion * root
        pull = 0.5 * cohesion / root if root > 0 else 0.0
        sx = sy = sz = 0.0
        for j in range(n):
            slope = repulsion * f_slope[j] - pull * h_slope[j]
            dx, dy, dz = slope * (xi - x[0, j]), slope * (yi - x[1, j]), slope * (zi - x[2, j])
            sx, sy, sz = sx + dx, sy + dy, sz + dz
            gx[j] -= dx
            gy[j] -= dy
            gz[j] -= dz
        gx[i] += sx
        gy[i] += sy
        gz[i] += sz
    for i in range(n):
        gradient[0, i], gradient[1, i], gradient[2, i] = gx[i], gy[i], gz[i]
    return energy


@helper
def energy_by_axis(kind: int, parameters: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> float:
    """The energy of ``(3, n)`` coordinates; the gradient is written in place."""
    if kind == LENNARD_JONES:
        return _pair_sum(False, parameters[0], parameters[1], 0.0, x, gradient)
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
