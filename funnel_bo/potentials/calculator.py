"""Any ASE calculator as a potential."""

import pkgutil
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.socketio import SocketIOCalculator

from funnel_bo.potentials.base import HostPotential
from funnel_bo.potentials.nesting import calculators_in, forget, within
from funnel_bo.structure.constraints import fixed_atoms

_SHORTEST_SECRET = 4  # characters; shorter values would be found in every message


@dataclass(frozen=True)
class Factory:
    """``module:callable`` and its keyword arguments. Each worker calls it to build its own potential, so
    the potential itself need not be picklable."""

    target: str
    arguments: dict[str, Any] = field(default_factory=dict, repr=False)

    def build(self) -> Any:
        try:
            factory = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the potential {self.target!r}: {error}") from error
        try:
            return factory(**self.arguments)
        except Exception as error:
            given = f" from {', '.join(self.arguments)}" if self.arguments else ""
            reason = self.redacted(f"{type(error).__name__}: {error}")
            raise ValueError(f"cannot build the potential {self.target!r}{given}: {reason}") from error

    def redacted(self, text: str) -> str:
        """``text`` with each argument's name in place of its value, which may be a secret."""
        names = {
            spelling: name
            for name, argument in self.arguments.items()
            for value in (argument, *within(argument))
            if isinstance(value, (str, int)) and not isinstance(value, bool) and len(str(value)) >= _SHORTEST_SECRET
            for spelling in (str(value), repr(value).strip("'\""))
        }
        if not names:
            return text
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(pattern, lambda found: f"<{names[found[0]]}>", text)


class CalculatorPotential(HostPotential):
    """``calculator`` on a copy of ``atoms``, whose cell, arrays and info pass through.

    The gradient is the calculator's own, on fixed atoms too.
    """

    def __init__(self, calculator: Any, atoms: Atoms) -> None:
        fixed_atoms(atoms)  # refuses any other constraint
        self.calculator = calculator
        self.calculators = calculators_in(calculator)
        self.atoms = atoms.copy()
        if not atoms.cell.any() and any(type(each).__module__.startswith("asap3") for each in self.calculators):
            # ASAP crashes without a cell, though it does not confine a free cluster to it.
            self.atoms.cell = np.full(3, 10 + 6 * len(atoms) ** (1 / 3))
        # These start their client at the first call, and start it anew after being closed.
        self._sockets = [
            each for each in self.calculators if isinstance(each, SocketIOCalculator) and each.server is None
        ]

    @property
    def name(self) -> str:
        return type(self.calculator).__name__

    def reset(self) -> None:
        self.atoms.calc = None
        for calculator in self.calculators:
            forget(calculator)

    def close(self, owned: bool) -> None:
        """End the programs that our calls started; and all that the calculator holds, if it is ``owned``."""
        for calculator in self.calculators if owned else self._sockets:
            if hasattr(calculator, "close"):
                calculator.close()

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        atoms = self.atoms
        if positions.shape[1] != len(atoms):
            raise ValueError(f"positions must hold {len(atoms)} atoms, got {positions.shape[1]}")
        energy = np.empty(len(positions))
        gradient = np.empty(positions.shape)
        for index, structure in enumerate(positions):
            if np.abs(atoms.positions - structure).max() <= 1e-13 * np.abs(structure).max():
                self.reset()  # a repeat is a request for a second opinion, not for the cached answer
            atoms.positions = structure
            try:
                if atoms.calc is None:  # attached only now, since some calculators look at the positions at once
                    atoms.calc = self.calculator
                # Forces first: a calculator asked for the energy alone may have to run twice.
                gradient[index] = -np.asarray(atoms.get_forces(apply_constraint=False))
                energy[index] = np.asarray(self._energy()).item()
            except BaseException:
                self.reset()
                self.close(owned=False)
                raise
        return energy, gradient

    def _energy(self) -> Any:
        """The free energy if there is one: with smeared electrons, the forces are its derivative."""
        results = getattr(self.calculator, "results", {})
        stored = results.get("free_energy", results.get("energy"))
        return self.atoms.get_potential_energy(apply_constraint=False) if stored is None else stored
