"""The molecules that a formula may name: those of ASE's G2 collection, and any that the user gives."""

import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.collections import g2
from ase.geometry import find_mic
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from funnel_bo.structure.files import read_structures
from funnel_bo.system.elements import BOND_REACH, IS_METAL, IS_METALLOID
from funnel_bo.system.system import Molecule

_LEAST_METALLOID_MOLECULE = 4  # atoms: SiH4 and BF3 are molecules, where SiO is a unit of a solid


def one_structure(name: str, source: Any) -> Atoms:
    """A copy of the atoms, or the last structure of the file, as ``ase.io.read`` would take."""
    if isinstance(source, (str, os.PathLike)):
        source = read_structures(source)[-1]
    if not isinstance(source, Atoms):
        raise TypeError(f"{name} must be an ase.Atoms or a structure file, got {type(source).__name__}")
    if not len(source):
        raise ValueError(f"{name} has no atoms")
    if not np.isfinite(source.positions).all():
        raise ValueError(f"{name} has positions that are not finite")
    return source.copy()


def _bonded(atoms: Atoms) -> np.ndarray:
    reach = BOND_REACH[atoms.numbers]
    return np.triu(cdist(atoms.positions, atoms.positions) < reach[:, None] + reach, 1)


def as_molecule(name: str, atoms: Atoms, first: int) -> Molecule:
    """``atoms`` as the molecule whose atoms are numbered from ``first`` in a system."""
    shape = atoms.positions - atoms.positions.mean(0)
    return Molecule(first + np.arange(len(atoms)), shape, np.argwhere(_bonded(atoms)), name)


def _checked(name: str, source: Any) -> Atoms:
    label = f"the molecule {name}".strip()
    atoms = one_structure(label, source)
    if len(atoms) < 2 or not atoms.numbers.all():
        raise ValueError(f"{label} must have two or more atoms of real elements, got {atoms.symbols}")
    if any(constraint.get_removed_dof(atoms) for constraint in atoms.constraints):
        kinds = ", ".join(type(constraint).__name__ for constraint in atoms.constraints)
        raise ValueError(f"{label} has constraints that the search cannot honour: {kinds}")
    whole = Atoms(atoms.numbers, atoms.positions)
    if connected_components(_bonded(whole), directed=False)[0] > 1 and atoms.pbc.any():
        whole.positions = find_mic(atoms.positions - atoms.positions[0], atoms.cell, atoms.pbc)[0]
    if (pieces := connected_components(_bonded(whole), directed=False)[0]) > 1:
        raise ValueError(f"{label} is in {pieces} pieces; give one molecule, in Angstrom")
    return whole


def given_molecules(molecules: Any) -> dict[str, Atoms]:
    """By name, from a file, atoms, a list of them, or a map of names to them. A file is named by its stem."""
    if molecules is None:
        return {}
    if isinstance(molecules, Mapping):
        return {str(name): _checked(name, source) for name, source in molecules.items()}
    named = {}
    for source in molecules if isinstance(molecules, (list, tuple)) else [molecules]:
        name = Path(source).stem if isinstance(source, (str, os.PathLike)) else ""
        atoms = _checked(name, source)
        name = name or atoms.get_chemical_formula()
        if name in named:
            raise ValueError(f"two molecules are called {name}; give each a name of its own")
        named[name] = atoms
    return named


def _is_molecular(numbers: np.ndarray) -> bool:
    least = _LEAST_METALLOID_MOLECULE if IS_METALLOID[numbers].any() else 2
    return len(numbers) >= least and not IS_METAL[numbers].any()


@cache
def known_molecules() -> dict[str, Atoms]:
    """The G2 molecules of non-metals. Of CH2 and SiH2 it holds two states, which go by their own longer names."""
    return {name: Atoms(g2[name].numbers, g2[name].positions) for name in g2.names if _is_molecular(g2[name].numbers)}


def names_by_formula(molecules: dict[str, Atoms]) -> dict[str, list[str]]:
    """The names that share each Hill formula."""
    names = defaultdict(list)
    for name, atoms in molecules.items():
        names[atoms.get_chemical_formula()].append(name)
    return dict(names)
