"""Plain lumps of atoms, on which a potential's scales are measured. Neighbours are 1 apart."""

import math

import numpy as np

from funnel_bo.system.elements import IS_METAL, IS_NON_METAL

_JITTER = 0.003  # some calculators fix the symmetry of the first structure that they see
_OFF_CENTRE = (0.31, 0.23, 0.11)


def _grid(n: int) -> np.ndarray:
    reach = math.ceil(0.8 * n ** (1 / 3)) + 1
    side = np.arange(-reach, reach + 1)
    return np.stack(np.meshgrid(side, side, side), -1).reshape(-1, 3)


def _ball(lattice: np.ndarray, n: int) -> np.ndarray:
    return lattice[np.argsort(((lattice - _OFF_CENTRE) ** 2).sum(1), kind="stable")[:n]]


def _shaken(positions: np.ndarray) -> np.ndarray:
    shaken = positions + np.random.default_rng(0).normal(0, _JITTER, positions.shape)
    return shaken - shaken.mean(0)


def close_packing(n: int) -> np.ndarray:
    """Species alternate at random, whatever the order of the formula."""
    grid = _grid(n)
    return _shaken(np.random.default_rng(0).permutation(_ball(grid[grid.sum(1) % 2 == 0] / math.sqrt(2), n)))


def rock_salt(is_anion: np.ndarray) -> np.ndarray:
    """Unlike atoms are neighbours, as far as their numbers allow."""
    ball = _ball(_grid(len(is_anion)), len(is_anion))
    positions = np.empty(ball.shape)
    positions[np.argsort(is_anion, kind="stable")] = ball[np.argsort(ball.sum(1) % 2, kind="stable")]
    return _shaken(positions)


def packings(numbers: np.ndarray) -> list[np.ndarray]:
    """The likeliest to hold together comes first. Ions packed at random fly apart."""
    packed = close_packing(len(numbers))
    if (numbers == numbers[0]).all():
        return [packed]
    if IS_NON_METAL[numbers].any() and IS_METAL[numbers].any():
        return [rock_salt(IS_NON_METAL[numbers]), packed]
    return [packed, rock_salt(numbers == numbers[0])]
