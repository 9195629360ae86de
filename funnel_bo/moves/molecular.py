"""Moves that only molecules have."""

import numpy as np

from funnel_bo.moves.general import random_axis
from funnel_bo.moves.placing import Bodies
from funnel_bo.moves.rotations import rotation


def reorient(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn a few molecules where they lie: freely, or about one of their bonds, which keeps a contact through it."""
    molecules = bodies.system.molecules
    turned = positions.copy()
    for index in rng.permutation(len(molecules))[: rng.geometric(0.4)]:
        molecule = molecules[index]
        own = positions[molecule.atoms]
        origin = own[bodies.system.radii[molecule.atoms].argmax()]
        axis = random_axis(rng)
        if len(molecule.bonds) > 1 and rng.random() < 0.5:
            origin, end = own[molecule.bonds[rng.integers(len(molecule.bonds))]]
            axis = (end - origin) / np.linalg.norm(end - origin)
        turned[molecule.atoms] = (own - origin) @ rotation(axis, rng.uniform(1, 2 * np.pi - 1)) + origin
    return turned
