"""The units that frames declare, or that a user names, in eV and Angstrom."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ase import units

_ENERGIES = {
    "eV": (1.0, "ev electronvolt"),
    "meV": (1e-3, "mev"),
    "hartree": (units.Hartree, "hartree ha eh au"),
    "rydberg": (units.Rydberg, "rydberg ry"),
    "kcal/mol": (units.kcal / units.mol, "kcal/mol kcal"),
    "kJ/mol": (units.kJ / units.mol, "kj/mol kj"),
}
_LENGTHS = {
    "angstrom": (1.0, "angstrom ang a \u00e5 \u00e5ngstr\u00f6m"),
    "bohr": (units.Bohr, "bohr a0 au"),
    "nm": (units.nm, "nm nanometer nanometre"),
}
_DECLARED_AS = {
    "energy": r"(e|energy|energies)units?",
    "forces": r"(f|forces?|gradients?)units?",
    "length": r"(r|length|distances?|pos|positions?|coordinates?)units?",
}


@dataclass(frozen=True)
class Unit:
    name: str
    size: float  # in eV and Angstrom

    def per(self, other: "Unit") -> "Unit":
        return Unit(f"{self.name}/{other.name}", self.size / other.size)


@dataclass(frozen=True)
class Units:
    energy: Unit
    forces: Unit
    length: Unit
    are_assumed: bool  # nothing said what the energies or the forces are in


def _find(text: str, table: Mapping[str, tuple[float, str]]) -> Unit | None:
    for name, (size, spellings) in table.items():
        if {text, text.removesuffix("s")} & set(spellings.split()):
            return Unit(name, size)
    return None


def parse_unit(kind: str, text: str) -> Unit:
    """``kind`` is energy, forces or length."""
    tidy = re.sub(r"[ *]+(\w+)\^?-1", r"/\1", str(text).lower())  # "kcal mol-1" is kcal/mol
    tidy = re.sub(r"[\s._]", "", tidy)
    if kind == "forces":
        above, _, below = ("au/au" if tidy == "au" else tidy).rpartition("/")
        energy = _find(above, _ENERGIES)
        length = _find(below, _LENGTHS)
        unit = energy.per(length) if energy and length else None
        known = "an energy over a length, such as hartree/bohr"
    else:
        table = _ENERGIES if kind == "energy" else _LENGTHS
        unit = _find(tidy, table)
        known = ", ".join(table)
    if unit is None:
        raise ValueError(f"unknown {kind} unit {text!r}; {kind}_unit takes {known}")
    return unit


def _declared(kind: str, info: Mapping[str, Any], label_key: str) -> str | None:
    """The label's own declaration, such as REF_energy_unit, comes before a general one."""
    by_name = {re.sub(r"[-_ ]", "", key.lower()): value for key, value in info.items() if isinstance(value, str)}
    for pattern in (re.escape(re.sub(r"[-_ ]", "", label_key.lower())) + "units?", _DECLARED_AS[kind]):
        for name, value in by_name.items():
            if re.fullmatch(pattern, name):
                return value
    # A bare "units" is that of the energy.
    return by_name.get("units", by_name.get("unit")) if kind == "energy" else None


def _unit_of_all(kind: str, given: str | None, infos: Sequence[Mapping[str, Any]], label_key: str) -> Unit | None:
    if given is not None:
        return parse_unit(kind, given)
    texts = {_declared(kind, info, label_key) for info in infos}
    found = {parse_unit(kind, text) for text in texts if text is not None}
    if None in texts:
        found.add(Unit("none", 1.0))
    if len({unit.size for unit in found}) > 1:
        names = ", ".join(sorted(unit.name for unit in found))
        raise ValueError(
            f"the frames declare different {kind} units ({names}). Convert them, or name one for all with {kind}_unit"
        )
    return next((unit for unit in found if unit.name != "none"), None)


def choose_units(infos: Sequence[Mapping[str, Any]], keys: tuple[str, str], given: Mapping[str, str | None]) -> Units:
    """What is ``given`` wins over what the frames' ``infos`` declare. Forces default to energy over length."""
    energy = _unit_of_all("energy", given["energy"], infos, keys[0])
    forces = _unit_of_all("forces", given["forces"], infos, keys[1])
    length = _unit_of_all("length", given["length"], infos, "positions") or Unit("angstrom", 1.0)
    are_assumed = energy is None and forces is None
    energy = energy or parse_unit("energy", forces.name.rpartition("/")[0] if forces else "eV")
    return Units(energy, forces or energy.per(length), length, are_assumed)
