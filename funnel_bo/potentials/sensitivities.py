"""The derivatives of the compiled energies by their parameters. `kernels` gives the forms and the order."""

import numpy as np

from funnel_bo._support.compiled import helper, jit, squared_distance
from funnel_bo.potentials.kernels import GUPTA, LENNARD_JONES, MORSE


@helper
def _add_pair_terms(kind: int, by_pair: np.ndarray, species: np.ndarray, x: np.ndarray, slopes: np.ndarray) -> None:
    for i in range(len(x)):
        for j in range(i):
            a, b = species[i], species[j]
            r = np.sqrt(squared_distance(x, i, x, j))
            epsilon = by_pair[0, a, b]
            if kind == LENNARD_JONES:
                sigma = by_pair[1, a, b]
                s6 = (sigma / r) ** 6
                slopes[0, a, b] += 4 * s6 * (s6 - 1)
                slopes[1, a, b] += 24 * epsilon * s6 * (2 * s6 - 1) / sigma
            else:
                rho = by_pair[1, a, b]
                r0 = by_pair[2, a, b]
                u = np.exp(rho * (1 - r / r0))
                by_exponent = 2 * epsilon * u * (u - 1)
                slopes[0, a, b] += u * (u - 2)
                slopes[1, a, b] += by_exponent * (1 - r / r0)
                slopes[2, a, b] += by_exponent * rho * r / r0**2


@helper
def _add_embedded_terms(kind: int, by_pair: np.ndarray, species: np.ndarray, x: np.ndarray, slopes: np.ndarray) -> None:
    """Both forms have f = exp(p t) and h = exp(q t), with t = 1 - r / r0 for Gupta and log(r0 / r) otherwise."""
    n = len(x)
    t = np.empty(n)
    t_by_r0 = np.empty(n)
    h = np.empty(n)
    for i in range(n):
        a = species[i]
        density = 0.0
        for j in range(n):
            if j != i:
                b = species[j]
                r = np.sqrt(squared_distance(x, i, x, j))
                r0 = by_pair[4, a, b]
                t[j], t_by_r0[j] = (1 - r / r0, r / r0**2) if kind == GUPTA else (np.log(r0 / r), 1 / r0)
                h[j] = np.exp(by_pair[3, a, b] * t[j])
                density += by_pair[1, a, b] ** 2 * h[j]
        by_density = -0.5 / np.sqrt(density) if density > 0 else 0.0
        for j in range(n):
            if j != i:
                b = species[j]
                repulsion = by_pair[0, a, b]
                cohesion = by_pair[1, a, b]
                p = by_pair[2, a, b]
                q = by_pair[3, a, b]
                f = np.exp(p * t[j])
                bonding = by_density * cohesion**2 * h[j]
                slopes[0, a, b] += f
                slopes[1, a, b] += 2 * bonding / cohesion
                slopes[2, a, b] += repulsion * f * t[j]
                slopes[3, a, b] += bonding * t[j]
                slopes[4, a, b] += (repulsion * p * f + bonding * q) * t_by_r0[j]


@jit
def add_slopes(kind: int, by_pair: np.ndarray, species: np.ndarray, x: np.ndarray, slopes: np.ndarray) -> None:
    """For ``(batch, n, 3)`` positions, add dE/d(``by_pair``) to ``(batch, p, k, k)`` slopes."""
    for index in range(len(x)):
        if kind in (LENNARD_JONES, MORSE):
            _add_pair_terms(kind, by_pair, species, x[index], slopes[index])
        else:
            _add_embedded_terms(kind, by_pair, species, x[index], slopes[index])
