"""Where a periodic cell is empty. That tells a slab from a core in a box, and both from a crystal."""

import numpy as np
from ase import Atoms

_LEAST_VACUUM = 4.0  # Angstrom. The sheets of a layered solid are up to 3.5 apart.


def cell_widths(atoms: Atoms) -> np.ndarray:
    """``(3,)`` distances between the cell's opposite faces."""
    return 1 / atoms.cell.complete().reciprocal().lengths()


def _widest_gaps(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """For each cell vector, where the widest empty layer ends and its width, as fractions of the cell."""
    fractions = np.sort(atoms.get_scaled_positions(wrap=False) % 1, axis=0)
    gaps = fractions - np.vstack([fractions[-1] - 1, fractions[:-1]])
    return fractions[gaps.argmax(0), range(3)], gaps.max(0)


def continuous_axes(atoms: Atoms) -> np.ndarray:
    """``(3,)`` booleans: along which cell vectors the atoms join their own images."""
    return atoms.pbc & (_widest_gaps(atoms)[1] * cell_widths(atoms) < _LEAST_VACUUM)


def gathered(atoms: Atoms) -> np.ndarray:
    """The positions, with the atoms that were wrapped across a vacuum back beside the others."""
    ends, gaps = _widest_gaps(atoms)
    cells = np.floor(atoms.get_scaled_positions(wrap=False) - (ends - gaps / 2))
    cells -= np.round(np.median(cells, axis=0))
    return atoms.positions - (cells * (atoms.pbc & ~continuous_axes(atoms))) @ atoms.cell.complete()
