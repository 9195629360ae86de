"""Words for a summary: how the formula was read, and what pieces a structure has."""

from collections import Counter

import numpy as np
from ase.symbols import Symbols
from scipy.sparse.csgraph import connected_components

from funnel_bo.system.elements import BOND_REACH
from funnel_bo.system.lattice import distances, lattice_of
from funnel_bo.system.molecules import known_molecules, names_by_formula
from funnel_bo.system.system import System
from funnel_bo.system.validity import touching_radii


def _in_given_order(numbers: np.ndarray) -> str:
    return Symbols(np.array(list(Counter(numbers.tolist()).elements()))).get_chemical_formula("reduce")


def composition_of(system: System) -> str:
    """The formula of the new atoms, with molecules in brackets: ``Cu13(CO)2``."""
    names = Counter(molecule.name for molecule in system.molecules)
    loose = _in_given_order(system.numbers[system.loose]) if len(system.loose) else ""
    return loose + "".join(f"({name}){count if count > 1 else ''}" for name, count in names.items())


def reading(system: System) -> str:
    """Such as ``13 Cu as loose atoms and 2 CO kept whole, on a slab of Pt50 with 25 atoms fixed``."""
    loose = Counter(system.template.symbols[system.loose])
    whole = Counter(molecule.name for molecule in system.molecules)
    parts = [
        ", ".join(f"{count} {name}" for name, count in counts.items()) + how
        for counts, how in ((loose, " as loose atoms"), (whole, " kept whole"))
        if counts
    ]
    clauses = [" and ".join(parts)]
    if system.n_support:
        kind = ("core", "wire", "slab")[system.continuous.sum()]
        formula = system.support.get_chemical_formula("metal")
        clauses.append(f"on a {kind} of {formula} with {system.fixed.sum() or 'none'} of its atoms fixed")
    clauses += [f"{key} {system.template.info[key]}" for key in ("charge", "spin") if key in system.template.info]
    return ", ".join(clauses)


def _name(system: System, members: np.ndarray) -> str:
    for molecule in system.molecules:
        if np.array_equal(molecule.atoms, members):
            return molecule.name
    symbols = system.template.symbols[members]
    names = names_by_formula(known_molecules()).get(symbols.get_chemical_formula(), [])
    # Only the smallest molecules are told by their formula alone: NH3, where Hill's order gives H3N.
    return names[0] if len(names) == 1 and len(members) <= 4 else symbols.get_chemical_formula("metal")


def fragments(system: System, positions: np.ndarray) -> dict[str, int]:
    """How many of each bonded piece the new atoms form, largest first. Bonds to the support do not join them."""
    new = slice(system.n_support, None)
    reach = (BOND_REACH[system.numbers] if system.model_radii is None else touching_radii(system))[new]
    lattice = lattice_of(system.template.cell, system.template.pbc, 2 * reach.max())
    bonded = distances(lattice, positions[new], positions[new]) < reach[:, None] + reach
    count, labels = connected_components(bonded, directed=False)
    pieces = sorted(
        (system.n_support + np.flatnonzero(labels == label) for label in range(count)), key=len, reverse=True
    )
    return dict(Counter(_name(system, members) for members in pieces))
