"""read_labels: frames with any keys and units in, plain frames in eV and Angstrom out."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from scipy.spatial import KDTree

from funnel_bo.rff.labels.boxes import out_of_its_box
from funnel_bo.rff.labels.consistency import check_forces_against_energies
from funnel_bo.rff.labels.keys import choose_keys, holds_gradients
from funnel_bo.rff.labels.units import Units, choose_units

logger = logging.getLogger(__name__)
_COINCIDENT = 1e-3
# The median force component of hot molecules is under 2 eV/Angstrom, and over 10 in kcal/mol.
_LARGEST_TYPICAL_FORCE = 8.0
Check = Callable[[Atoms, str], None]


@dataclass(frozen=True)
class Labelled:
    frames: list[Atoms]  # each with its energy and forces attached, in eV and Angstrom
    energy_key: str
    forces_key: str
    units: Units
    negated: bool  # the arrays under forces_key were gradients


@dataclass(frozen=True)
class _Entry:
    index: int
    atoms: Atoms
    scalars: dict[str, Any]
    vectors: dict[str, Any]

    @staticmethod
    def of(index: int, atoms: Atoms) -> "_Entry":
        computed = {}
        if atoms.calc is not None:
            for name in ("forces", "energy"):
                try:
                    computed[name] = atoms.calc.get_property(name, atoms)
                except NotImplementedError:  # a stored result that is absent, or is for other positions
                    continue
            if computed and "free_energy" in getattr(atoms.calc, "results", {}):
                computed["free_energy"] = atoms.calc.results["free_energy"]
        scalars = {key: value for key, value in {**atoms.info, **computed}.items() if _is_number(value)}
        arrays = {**atoms.arrays, **computed}
        vectors = {key: value for key, value in arrays.items() if np.ndim(value) == 2 and key != "positions"}
        return _Entry(index, atoms, scalars, vectors)

    def fault(self, energy_key: str, forces_key: str) -> str | None:
        """Why nothing can be learned from this frame, if so."""
        for kind, key, stored in (("energy", energy_key, self.scalars), ("forces", forces_key, self.vectors)):
            if key not in stored:
                return f"frame {self.index} has no {key}"
            if not np.isfinite(stored[key]).all():
                return f"frame {self.index} has NaN or infinity in its {kind}"
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)


def _entries(frames: Iterable[Atoms], check: Check | None) -> list[_Entry]:
    """Without the failed calls of a search, and without the lone atoms that other codes take as references."""
    entries = []
    lone = []
    for index, atoms in enumerate([frames] if isinstance(frames, Atoms) else frames):
        if not isinstance(atoms, Atoms):
            raise TypeError(f"frame {index} must be an ase.Atoms, got {type(atoms).__name__}")
        if len(atoms) < 2:
            lone.append(index)
        elif not atoms.info.get("failed"):
            if check is not None:
                check(atoms, f"frame {index}")
            entries.append(_Entry.of(index, atoms))
    if not entries:
        raise ValueError("frames is empty" + (", but for single atoms" if lone else ""))
    if lone:
        logger.info("left out %d frame(s) of a single atom, from frame %d on", len(lone), lone[0])
    return entries


def _keys(entries: Sequence[_Entry], energy_key: str | None, forces_key: str | None) -> tuple[str, str]:
    scalars = list(dict.fromkeys(key for entry in entries for key in entry.scalars))
    vectors = list(dict.fromkeys(key for entry in entries for key in entry.vectors))
    differences = [entry.scalars.get("free_energy") not in (None, entry.scalars.get("energy")) for entry in entries]
    if energy_key is None and "free_energy" in scalars and not any(differences):
        scalars.remove("free_energy")  # a copy of the energy, which some frames may well lack
    return choose_keys(scalars, vectors, energy_key, forces_key)


def _usable(entries: list[_Entry], keys: tuple[str, str], skip_unlabelled: bool) -> list[_Entry]:
    faults = [entry.fault(*keys) for entry in entries]
    named = [fault for fault in faults if fault]
    if len(named) == len(entries):
        raise ValueError(f"no frame has both {keys[0]} and {keys[1]}, finite: {named[0]}")
    if named and not skip_unlabelled:
        raise ValueError(f"{named[0]}. Give skip_unlabelled=True to leave out such frames ({len(named):,} in all)")
    if named:
        logger.warning("left out %d of %d frames for want of labels: %s", len(named), len(entries), named[0])
    return [entry for entry, fault in zip(entries, faults, strict=True) if not fault]


def _converted(entry: _Entry, keys: tuple[str, str], units: Units, negated: bool) -> Atoms:
    source = entry.atoms
    frame = f"frame {entry.index}"
    forces = np.asarray(entry.vectors[keys[1]], np.float64)
    if forces.shape != source.positions.shape:
        raise ValueError(f"{frame} has forces of shape {forces.shape}, not {source.positions.shape}")
    if not np.isfinite(source.positions).all():
        raise ValueError(f"{frame} has NaN or infinity in its positions")
    length = units.length.size
    atoms = Atoms(source.numbers, length * source.positions, cell=length * source.cell.array, pbc=source.pbc)
    atoms.constraints = source.constraints
    atoms = out_of_its_box(atoms)
    if close := KDTree(atoms.positions).query_pairs(_COINCIDENT):
        raise ValueError("{} has coincident atoms: {} and {}".format(frame, *min(close)))
    energy = units.energy.size * float(entry.scalars[keys[0]])
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=(-1 if negated else 1) * units.forces.size * forces)
    return atoms


def _check_size_of_forces(frames: Sequence[Atoms]) -> None:
    """Energies and forces that are both in kcal/mol agree with each other; only their size gives them away."""
    real = [atoms.get_forces() for atoms in frames[:: max(len(frames) // 200, 1)] if atoms.numbers.all()]
    if real and (typical := np.median(np.abs(np.concatenate(real)))) > _LARGEST_TYPICAL_FORCE:
        raise ValueError(
            f"the frames declare no unit, and a typical force of {typical:.3g} is too large for eV/Angstrom. "
            'Give energy_unit="kcal/mol", or whichever it is; or energy_unit="eV" if that is right'
        )


def read_labels(
    frames: Iterable[Atoms],
    check: Check | None = None,
    /,
    *,
    energy_key: str | None = None,
    forces_key: str | None = None,
    energy_unit: str | None = None,
    forces_unit: str | None = None,
    length_unit: str | None = None,
    gradients: bool | None = None,
    skip_unlabelled: bool = False,
    check_forces: bool = True,
) -> Labelled:
    """Find the labels of frames of any sizes, convert them, and check them. Errors count frames from 0.

    Args:
        check: a model's own test of each frame and its name, made before any calculator is asked for labels.
        energy_key, forces_key: needed where the names are unusual, or there is more than one set of labels.
        energy_unit, forces_unit, length_unit: by default what the frames declare, or else eV and Angstrom.
        gradients: whether the arrays are dE/dx rather than forces. By default their key says.
        skip_unlabelled: leave out frames whose energy or forces are missing or not finite, instead of raising.
        check_forces: refuse forces whose sign or size contradicts the energies.
    """
    entries = _entries(frames, check)
    keys = _keys(entries, energy_key, forces_key)
    entries = _usable(entries, keys, skip_unlabelled)
    given = {"energy": energy_unit, "forces": forces_unit, "length": length_unit}
    units = choose_units([entry.atoms.info for entry in entries], keys, given)
    negated = holds_gradients(keys[1]) if gradients is None else gradients
    converted = [_converted(entry, keys, units, negated) for entry in entries]
    if check_forces:
        check_forces_against_energies(converted, negated)
        if units.are_assumed:
            _check_size_of_forces(converted)
    return Labelled(converted, *keys, units, negated)
