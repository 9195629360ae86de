"""Training frames that need no download, for fit.gin and tune_fit.gin."""

import gin
from ase import Atoms
from ase.calculators.emt import EMT


@gin.configurable
def rattled_copper(count=80):
    """Rattled tetrahedra of copper, labelled by EMT."""
    frames = []
    for seed in range(count):
        atoms = Atoms("Cu4", [(0, 0, 0), (1.7, 1.7, 0), (1.7, 0, 1.7), (0, 1.7, 1.7)], calculator=EMT())
        atoms.rattle(0.08, seed=seed)
        atoms.get_forces()
        frames.append(atoms)
    return frames
