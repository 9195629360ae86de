"""Any ASE calculator as a potential."""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator

from funnel_bo.potentials.base import HostPotential


@dataclass(frozen=True)
class Factory:
    """``module:callable`` and its keyword arguments. Each worker calls it to build its own potential, so
    the potential itself need not be picklable."""

    target: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Any:
        try:
            factory = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the potential {self.target!r}: {error}") from error
        try:
            return factory(**self.arguments)
        except TypeError as error:
            raise ValueError(f"cannot build the potential {self.target!r} from {self.arguments}: {error}") from error


def _caches_as_ase_does(calculator: Any) -> bool:
    methods = ("get_forces", "get_property", "check_state")
    return isinstance(calculator, Calculator) and all(
        getattr(getattr(calculator, name), "__func__", None) is getattr(Calculator, name) for name in methods
    )


class CalculatorPotential(HostPotential):
    """``calculator`` on copies of ``atoms``, whose cell, charges, magnetic moments and info pass through."""

    def __init__(self, calculator: Any, atoms: Atoms) -> None:
        if atoms.constraints:
            raise ValueError(f"constraints are not supported, got {atoms.constraints}; remove them from the atoms")
        self.calculator, self.atoms = calculator, atoms.copy()
        self._may_skip_check = _caches_as_ase_does(calculator)
        self._last_seen: Atoms | None = None  # the calculator's own copy of the atoms of our last call

    @property
    def name(self) -> str:
        return type(self.calculator).__name__

    def reset(self) -> None:
        # A neighbour list carried over from another structure changes the order of sums, and so the bits.
        if hasattr(self.calculator, "reset"):
            self.calculator.reset()

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if positions.shape[1] != len(self.atoms):
            raise ValueError(f"positions must hold {len(self.atoms)} atoms, got {positions.shape[1]}")
        energy, gradient = np.empty(len(positions)), np.empty(positions.shape)
        for index, structure in enumerate(positions):
            if np.abs(self.atoms.positions - structure).max() <= 1e-13 * np.abs(structure).max():
                self.reset()  # a repeat is a request for a second opinion, not for the cached answer
            self.atoms.positions = structure
            try:
                # Forces first: a calculator asked for the energy alone may have to run twice.
                gradient[index] = -self._forces()
                energy[index] = self._energy()
            except BaseException:
                self.reset()
                raise
        return energy, gradient

    def _forces(self) -> np.ndarray:
        """Only the positions change between our calls. ASE takes 8% of an EMT call to find that out, so tell it."""
        calculator = self.calculator
        if not self._may_skip_check:
            return calculator.get_forces(self.atoms)
        if self._last_seen is not None and calculator.atoms is self._last_seen:
            calculator.atoms, calculator.results = None, {}  # as `get_property` does
            calculator.calculate(self.atoms, ["forces"], ["positions"])
            forces = calculator.results["forces"]
        else:
            forces = calculator.get_forces(self.atoms)
        self._last_seen = calculator.atoms
        return forces

    def _energy(self) -> float:
        """The free energy if there is one: with smeared electrons, the forces are its derivative."""
        results = getattr(self.calculator, "results", {})
        stored = results.get("free_energy", results.get("energy"))
        return self.calculator.get_potential_energy(self.atoms) if stored is None else stored
