"""ASE constraints that samplers and models can honour."""

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms


def fixed_atoms(atoms: Atoms) -> np.ndarray:
    """``(n,)`` booleans from the FixAtoms constraints. Any other kind is refused rather than dropped."""
    if others := [constraint for constraint in atoms.constraints if not isinstance(constraint, FixAtoms)]:
        raise ValueError(f"of constraints, only FixAtoms is supported, got {others}")
    mask = np.zeros(len(atoms), bool)
    for constraint in atoms.constraints:
        mask[constraint.index] = True
    return mask
