"""A few numbers that tell rings, sheets, cages, salts and compact packings apart."""

import numpy as np

from funnel_bo.moves.placing import Bodies
from funnel_bo.system.lattice import distances

_BONDED = 1.28  # of the contact distance: where a bond ends
_EDGE = 0.05  # and how sharply


def morphology(bodies: Bodies, positions: np.ndarray) -> np.ndarray:
    """The mean and spread of the coordination, the thickness and width, and the shares of mixed bonds and of bonds
    to a support. Each is scaled so that 1 is about the step to another kind of structure."""
    system = bodies.system
    new = slice(system.n_support, None)
    ratios = distances(bodies.lattice, positions[new], positions) / bodies.contacts[new]
    bonds = 1 / (1 + np.exp(((ratios - _BONDED) / _EDGE).clip(-30, 30)))
    bonds[bodies.owners[new, None] == bodies.owners] = 0
    coordination = bonds.sum(1)
    total = bonds.sum() + 1e-9
    centred = positions[new] - positions[new].mean(0)
    thickness, width, length = np.sqrt(np.linalg.eigvalsh(centred.T @ centred).clip(1e-12))
    mixed = (bonds * (system.numbers[new, None] != system.numbers)).sum() / total
    supported = bonds[:, : system.n_support].sum() / total
    shape = [4 * np.sqrt(coordination.mean()), coordination.std(), 3 * thickness / length, 2 * width / length]
    return np.array([*shape, 4 * mixed, 4 * supported])


def niche_of(descriptor: np.ndarray) -> tuple[int, ...]:
    """A coarse class: the coordination, the thickness and the mixing."""
    return tuple(descriptor[[0, 2, 4, 5]].astype(int).tolist())
