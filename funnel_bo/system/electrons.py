"""Charge and spin, in each of the places where ASE calculators look for them."""

import numpy as np
from ase import Atoms

from funnel_bo._support import checks

_GRAIN = 2.0**-8  # multiples of it add exactly, and survive the eight decimals of a structure file


def _spread(total: int, n: int, first: int) -> np.ndarray:
    """``(n,)`` nearly equal shares for the atoms from ``first`` on. Some calculators truncate their sum."""
    shares = np.zeros(n)
    shares[first:] = np.diff(np.round(np.linspace(0, total / _GRAIN, n - first + 1))) * _GRAIN
    return shares


def with_electrons(atoms: Atoms, charge: int | None, spin: int | None, first: int = 0) -> Atoms:
    """A copy with this total charge and multiplicity 2S + 1, in ``info`` and spread over the atoms from ``first``."""
    atoms = atoms.copy()
    protons = int(atoms.numbers.sum())
    if (charge is not None or spin is not None) and not atoms.numbers.all():
        raise ValueError("charge and spin need real elements: give a formula, such as 'Na8'")
    if charge is not None:
        atoms.info["charge"] = checks.integer("charge", charge, -protons, protons)
        atoms.set_initial_charges(_spread(atoms.info["charge"], len(atoms), first))
    if spin is not None:
        spin = checks.integer("spin, the multiplicity 2S + 1,", spin, 1, protons + 1)
        electrons = protons - round(atoms.info.get("charge", atoms.get_initial_charges().sum()))
        if (electrons + spin) % 2 == 0:
            allowed = "2, 4, 6" if electrons % 2 else "1, 3, 5"
            raise ValueError(
                f"spin is the multiplicity 2S + 1, which for {electrons} electrons is {allowed}...; got {spin}"
            )
        atoms.info["spin"] = spin
        atoms.set_initial_magnetic_moments(None)
        atoms.set_initial_magnetic_moments(_spread(spin - 1, len(atoms), first))
    return atoms
