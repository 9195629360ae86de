"""Rotations in three dimensions."""

import math

import numpy as np

NO_TURN = np.eye(3)


def crossing(vector: np.ndarray) -> np.ndarray:
    """The matrix that takes the cross product with ``vector``."""
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    cross = crossing(axis)
    return NO_TURN + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / (math.sqrt(vector @ vector) or 1.0)
