"""From what the user asks for to a `System`. Whatever cannot be honoured is refused here, before any call."""

from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo._support import checks
from funnel_bo.system.electrons import with_electrons
from funnel_bo.system.formula import read_formula
from funnel_bo.system.molecules import as_molecule, given_molecules, known_molecules
from funnel_bo.system.support import check_room, read_support
from funnel_bo.system.system import Molecule, System

MAX_ATOMS = 2_000
# What a run writes about each structure; it must not reach a calculator or the next run's files.
RESULT_KEYS = (
    "energy",
    "free_energy",
    "rank",
    "gap",
    "times_found",
    "first_call",
    "converged",
    "call",
    "failed",
    "comment_energy",
    "point_group",
    "fragments",
    "origins",
)
_RESULT_ARRAYS = ("forces", "momenta", "energies", "extra_columns")


def without_results(atoms: Atoms) -> Atoms:
    """A copy that keeps the cell, constraints, tags, charges and info, and nothing that an earlier run worked out."""
    bare = atoms.copy()
    bare.info = {key: value for key, value in bare.info.items() if key not in RESULT_KEYS}
    bare.arrays = {name: array for name, array in bare.arrays.items() if name not in _RESULT_ARRAYS}
    return bare


def _from_atoms(composition: Atoms, least: int) -> Atoms:
    checks.integer("size", len(composition), least, MAX_ATOMS)
    if any(constraint.get_removed_dof(composition) for constraint in composition.constraints):
        kinds = ", ".join(type(constraint).__name__ for constraint in composition.constraints)
        raise ValueError(f"composition has constraints that the search cannot honour: {kinds}; fix atoms in a support")
    atoms = without_results(composition)
    atoms.set_constraint()
    atoms.positions = 0.0
    return atoms


def _from_formula(formula: str, given: dict[str, Atoms], first: int, least: int) -> tuple[Atoms, list[Molecule]]:
    """The loose atoms, then each molecule's. They will be numbered from ``first``."""
    parts = read_formula(formula, given)
    if unused := [name for name in given if name not in parts.molecules]:
        raise ValueError(f"the molecule {unused[0]} is not in {formula!r}; write it in brackets, as ({unused[0]})2")
    shapes = {name: given[name] if name in given else known_molecules()[name] for name in parts.molecules}
    size = parts.loose.total() + sum(len(shapes[name]) * count for name, count in parts.molecules.items())
    checks.integer("size", size, least, MAX_ATOMS)
    numbers = list(parts.loose.elements())
    molecules = []
    for name in parts.molecules.elements():
        molecules.append(as_molecule(name, shapes[name], first + len(numbers)))
        numbers.extend(shapes[name].numbers)
    return Atoms(numbers), molecules


def _new_atoms(composition: Any, given: dict[str, Atoms], first: int) -> tuple[Atoms, list[Molecule]]:
    least = 1 if first else 2
    if isinstance(composition, str) and not composition.strip().lstrip("+-").isdecimal():
        return _from_formula(composition, given, first, least)
    if given:
        raise ValueError(f"molecules need a formula that names them, such as '({next(iter(given))})4'")
    if isinstance(composition, Atoms):
        return _from_atoms(composition, least), []
    size = int(composition) if isinstance(composition, str) else composition
    return Atoms(np.zeros(checks.integer("size", size, least, MAX_ATOMS), int)), []


def build_system(
    composition: int | str | Atoms,
    *,
    support: Any = None,
    molecules: Any = None,
    charge: int | None = None,
    spin: int | None = None,
) -> System:
    """The support's atoms come first, then the loose ones, then the molecules. New atoms lie at the origin.

    Args:
        composition: a size, a formula, or loose atoms whose box, arrays and info the calculator needs.
        support: a slab or a core, as atoms or a file.
        molecules: files or atoms, or a map of names to them, for bracketed groups of the formula.
        charge, spin: the total charge and the multiplicity 2S + 1, support included.
    """
    base = Atoms() if support is None else without_results(read_support(support))
    template, whole = _new_atoms(composition, given_molecules(molecules), len(base))
    if support is not None:
        if base.numbers.all() != template.numbers.all():
            raise ValueError("the support and the composition must both name their elements, or neither")
        info = base.info | template.info
        template = base + template
        template.info = info
    system = System(with_electrons(template, charge, spin, len(base)), len(base), tuple(whole))
    if support is not None:
        check_room(system)
    return system
