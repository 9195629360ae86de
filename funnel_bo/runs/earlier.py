"""The run that a folder already holds, and whether a request may go on with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo.search.protocol import Found
from funnel_bo.system.naming import composition_of
from funnel_bo.system.starts import in_order_of
from funnel_bo.system.system import System

_SCALES = ("length_scale", "energy_scale")


@dataclass(frozen=True)
class Earlier:
    path: Path
    settings: dict[str, Any]
    system: System | None  # None if version 1 wrote the folder and reached no structure
    starts: list[Atoms]
    checkpoint: dict[str, Any] | None
    isomers: list[Found]  # in the result's files, lowest first
    summary: dict[str, Any]

    def _refusal(self, name: str, stored: object, given: object) -> ValueError:
        return ValueError(f"cannot resume {self.path}: its {name} is {stored}, not {given}")

    def check_settings(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            # A scale that was refused may be put right, since no search rests on it.
            if self.settings[name] != value and not (name in _SCALES and self.checkpoint is None):
                raise self._refusal(name, self.settings[name], value)

    def continued_with(self, system: System, starts: list[Atoms]) -> tuple[System, list[Atoms]]:
        """The stored system, unless the request contradicts it; and the stored starts, followed by any new ones."""
        stored = self.system
        if stored is None:
            return system, starts
        is_unnamed = len(system) == len(stored) and not system.numbers.any()
        if not (is_unnamed or np.array_equal(system.numbers, stored.numbers)):
            raise self._refusal("composition", stored.template.symbols, system.template.symbols)
        if (system.molecules or stored.molecules) and composition_of(system) != composition_of(stored):
            raise self._refusal("composition", composition_of(stored), composition_of(system))
        if system.n_support != stored.n_support or not _are_alike(_places(system), _places(stored)):
            raise ValueError(f"cannot resume {self.path} with another support")
        known = _setting(stored.template)
        for name, value in _setting(system.template).items():
            if name not in known or not _are_alike(value, known[name]):
                raise self._refusal(name, _brief(known.get(name)), _brief(value))
        used = {start.positions.tobytes() for start in self.starts}
        new = [start for start in in_order_of(stored, starts) if start.positions.tobytes() not in used]
        return stored, self.starts + new


def _places(system: System) -> np.ndarray:
    return np.column_stack([system.support.positions, system.fixed[: system.n_support]])


def _setting(atoms: Atoms) -> dict[str, Any]:
    """What the atoms say about the box and the electrons. What they leave out contradicts nothing."""
    setting = {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info}
    if atoms.cell.any():
        setting |= {"cell": atoms.cell.cellpar(), "pbc": atoms.pbc}
    for name, array in (("initial charge", "initial_charges"), ("initial magnetic moment", "initial_magmoms")):
        if atoms.has(array) and atoms.arrays[array].any():
            setting[name] = atoms.arrays[array].sum()
    return setting


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return str(first) == str(second)
    return np.allclose(first, second, atol=1e-6)  # files round


def _brief(value: Any) -> object:
    return "unset" if value is None else np.asarray(value).tolist()
