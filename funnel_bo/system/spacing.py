"""How far apart atoms may be."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import KDTree


def length_guess(template: Atoms) -> float:
    return 2 * float(covalent_radii[template.numbers].mean()) if template.numbers.all() else 1.1


def bond_limits(radii: np.ndarray) -> tuple[float, float]:
    """In neighbour distances: nearer than the first is a collapse, and farther than the second is no bond."""
    return 0.5 * radii.min() / radii.mean(), 1.6 * radii.max() / radii.mean()


def separate(positions: np.ndarray, rng: np.random.Generator, closest: float = 0.7) -> np.ndarray:
    """Push apart atoms nearer than ``closest``, which a potential might mishandle."""
    positions = positions.copy()
    for _ in range(100):
        first, second = KDTree(positions).query_pairs(closest, output_type="ndarray").T
        if len(first) == 0:
            break
        apart = positions[first] - positions[second] + rng.normal(0, 1e-3, (len(first), 3))
        distance = np.linalg.norm(apart, axis=1, keepdims=True)
        push = 0.5 * (1.15 * closest - distance) * apart / distance
        np.add.at(positions, first, push)
        np.subtract.at(positions, second, push)
    return positions
