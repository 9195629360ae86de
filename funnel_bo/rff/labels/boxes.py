"""Plane-wave codes compute a molecule in a periodic box of vacuum. The box is no part of the molecule."""

from ase import Atoms

from funnel_bo.system.vacuum import continuous_axes, gathered


def out_of_its_box(atoms: Atoms) -> Atoms:
    """A copy that is whole and not periodic, if vacuum surrounds it on all sides; otherwise ``atoms`` itself."""
    if not atoms.pbc.any() or not atoms.cell.lengths()[atoms.pbc].all() or continuous_axes(atoms).any():
        return atoms
    free = atoms.copy()
    free.positions = gathered(atoms)
    free.pbc = False
    return free
