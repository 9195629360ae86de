"""Which atom of a given structure is which in a system that has a support or molecules."""

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from scipy.optimize import linear_sum_assignment

from funnel_bo.system.lattice import distances, lattice_of
from funnel_bo.system.system import Molecule, System
from funnel_bo.system.vacuum import gathered
from funnel_bo.system.validity import LONGEST_BOND

_FIXED_WITHIN = 0.05  # of an atom's radius; files round


def _support_atoms(system: System, frame: Atoms, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Their indices in ``frame``, and their positions as the images nearest to their places."""
    support = system.support
    apart = distances(lattice_of(support.cell, support.pbc, np.inf), support.positions, frame.positions)
    members = linear_sum_assignment(np.where(support.numbers[:, None] == frame.numbers, apart**2, np.inf))[1]
    shifts, lengths = find_mic(frame.positions[members] - support.positions, support.cell, support.pbc)
    fixed = system.fixed[: len(support)]
    if (lengths > _FIXED_WITHIN * system.radii[: len(support)])[fixed].any():
        raise ValueError(f"{label} does not have the support's fixed atoms in their places")
    return members, support.positions + shifts * ~fixed[:, None]


def _molecule_atoms(molecule: Molecule, fits: np.ndarray, apart: np.ndarray) -> np.ndarray | None:
    """Atoms that are bonded as the molecule's are. ``fits`` is ``(k, n)``: which atoms each of its own may be."""
    longest = np.full((len(fits), len(fits)), np.inf)
    for i, j in molecule.bonds:
        longest[i, j] = longest[j, i] = LONGEST_BOND * np.linalg.norm(molecule.shape[i] - molecule.shape[j])
    order = [0]  # each atom after one that it is bonded to, so that few can be it
    for atom in order:
        order += [other for other in np.flatnonzero(longest[atom] < np.inf).tolist() if other not in order]
    partial: list[list[int]] = [[]]
    while partial:
        chosen = partial.pop()
        if len(chosen) == len(order):
            return np.array(chosen)[np.argsort(order)]
        atom = order[len(chosen)]
        allowed = fits[atom] & (apart[chosen] < longest[order[: len(chosen)], atom, None]).all(0)
        partial += [[*chosen, other] for other in np.flatnonzero(allowed)[::-1] if other not in chosen]
    return None


def matched(system: System, frame: Atoms, label: str) -> Atoms:
    """``frame``, which has the system's elements, in the system's order and with no molecule across a cell's face."""
    order = np.full(len(system), -1)
    frame = frame.copy()
    frame.set_constraint()
    if system.n_support:
        frame.cell = system.template.cell
        frame.pbc = system.template.pbc
        members, places = _support_atoms(system, frame, label)
        order[: system.n_support] = members
        frame.positions[members] = places
    else:
        frame.positions = gathered(frame)
    apart = distances(lattice_of(frame.cell, frame.pbc, np.inf), frame.positions, frame.positions)
    for molecule in sorted(system.molecules, key=lambda molecule: -len(molecule.atoms)):
        fits = (system.numbers[molecule.atoms, None] == frame.numbers) & ~np.isin(np.arange(len(frame)), order)
        if (atoms := _molecule_atoms(molecule, fits, apart)) is None:
            raise ValueError(f"{label} lacks a whole {molecule.name}; drop the brackets to search loose atoms")
        order[molecule.atoms] = atoms
        first = frame.positions[atoms[0]]
        frame.positions[atoms] = first + find_mic(frame.positions[atoms] - first, frame.cell, frame.pbc)[0]
    rest = np.setdiff1d(np.arange(len(frame)), order)
    loose = system.loose[np.argsort(system.numbers[system.loose], kind="stable")]
    order[loose] = rest[np.argsort(frame.numbers[rest], kind="stable")]
    return frame[order]
