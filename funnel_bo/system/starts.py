"""The structures to start from."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo.structure.constraints import fixed_atoms
from funnel_bo.structure.files import read_structures
from funnel_bo.structure.neighbours import coordinates, nearest_distances, neighbour_distance
from funnel_bo.system.box import unwrapped
from funnel_bo.system.build import without_results
from funnel_bo.system.matching import matched
from funnel_bo.system.spacing import length_guess, separate
from funnel_bo.system.system import System

logger = logging.getLogger(__name__)
# Ratios of a start's shortest bonds to the potential's neighbour distance, beyond which its units are others.
_SAME_UNITS = (0.75, 1.33)
_ANGSTROM = (0.65, 1.5)  # ratios to the covalent radii that only lengths in Angstrom have


def read_starts(start: Any) -> list[Atoms]:
    """Structures from a file, an earlier run's folder, atoms, positions, or a list of any of these."""
    if start is None:
        return []
    if isinstance(start, Atoms):
        return [start]
    if isinstance(start, (str, os.PathLike)):
        if not Path(start).is_dir():
            return read_structures(start)
        files = [path for name in ("best.extxyz", "isomers.extxyz") if (path := Path(start, name)).exists()]
        if not files:
            raise ValueError(f"start: the folder {start} holds no structures from a run")
        # After a kill, best.extxyz can be newer than the list.
        return [frame for path in files for frame in read_structures(path)]
    if not isinstance(start, Iterable):
        raise TypeError(f"start must be a file, a run folder, atoms or positions, got {start!r}")
    items = list(start)
    if items and not isinstance(items[0], (Atoms, str, os.PathLike)) and np.ndim(items[0]) == 1:
        return [Atoms(numbers=np.zeros(len(items), int), positions=coordinates(start))]
    return [frame for item in items for frame in read_starts(item)]


def _in_order(frame: Atoms, system: System, label: str) -> Atoms:
    """``frame`` with its atoms in the system's order. Atoms of no element match any."""
    numbers = system.numbers
    if frame.constraints and not (system.n_support and fixed_atoms(frame).sum() <= system.fixed.sum()):
        raise ValueError(f"{label} has constraints, which the search cannot honour: {frame.constraints}")
    labelled = frame.numbers.any() and numbers.any()
    if len(frame) != len(numbers) or (labelled and sorted(frame.numbers) != sorted(numbers)):
        wanted = Atoms(numbers).get_chemical_formula() if numbers.any() else f"{len(numbers)} atoms"
        raise ValueError(f"{label} is {frame.get_chemical_formula()}, but the search is for {wanted}")
    if not np.isfinite(frame.positions).all():
        raise ValueError(f"{label} has positions that are not finite")
    if not system.is_loose:
        return matched(system, frame if labelled else Atoms(numbers, frame.positions), label)
    if not labelled:
        return frame
    return frame[np.argsort(frame.numbers, kind="stable")[np.argsort(np.argsort(numbers, kind="stable"))]]


def in_order_of(system: System, frames: list[Atoms]) -> list[Atoms]:
    return [_in_order(frame, system, f"starting structure {k}") for k, frame in enumerate(frames, 1)]


def with_setting_of(system: System, start: Atoms) -> System:
    """The system with a start's box, arrays and info; and with its elements, if the system named none."""
    template = without_results(start)
    template.positions = system.template.positions
    if system.numbers.all():
        template.numbers = system.numbers
    return replace(system, template=template)


def _shortest_bond(positions: np.ndarray) -> float:
    return float(np.median(nearest_distances(positions)))


def unit_shape(frame: Atoms) -> np.ndarray:
    """Centred, with its shortest bonds 1 long."""
    positions = unwrapped(frame)
    return (positions - positions.mean(0)) / (_shortest_bond(positions) or 1.0)


def _is_in_other_units(frame: Atoms, own: float, length: float) -> bool:
    if frame.numbers.all() and all(_ANGSTROM[0] < size / length_guess(frame) < _ANGSTROM[1] for size in (own, length)):
        return False
    return own > 0 and not _SAME_UNITS[0] < own / length < _SAME_UNITS[1]


def reduced_start(frame: Atoms, length: float, closest: float, rng: np.random.Generator) -> np.ndarray:
    """A starting structure in reduced units, in one piece across the box's faces, and free of overlaps."""
    positions = unwrapped(frame)
    own = _shortest_bond(positions)
    if _is_in_other_units(frame, own, length):
        logger.info("rescaling a starting structure from a neighbour distance of %.4g to %.4g", own, length)
        # In a close packing the shortest bonds are a little shorter than the typical one.
        length = min(neighbour_distance(positions), 1.05 * own)
    return separate((positions - positions.mean(0)) / length, rng, 1.3 * closest)
