"""The atoms that the potential sees, and the structures to start from."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.formula import Formula

from funnel_bo._support import checks
from funnel_bo.structure.files import read_structures
from funnel_bo.structure.neighbours import coordinates, neighbour_distance
from funnel_bo.system.box import unwrapped
from funnel_bo.system.spacing import separate

logger = logging.getLogger(__name__)
MAX_ATOMS = 2_000
# What a run writes about each structure; it must not reach a calculator or the next run's files.
_RESULT_KEYS = ("energy", "free_energy", "rank", "gap", "times_found", "first_call")
_PASSED_ARRAYS = ("initial_charges", "initial_magmoms", "masses")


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


def _numbers(composition: Any) -> np.ndarray:
    """Atomic numbers, with 0 for atoms of no element."""
    if isinstance(composition, str) and not composition.strip().lstrip("+-").isdigit():
        try:
            counts = {atomic_numbers[symbol]: n for symbol, n in Formula(composition.strip()).count().items()}
        except (ValueError, KeyError, AssertionError):
            raise ValueError(
                f"composition must be a size or a formula such as 'Cu19Au19' (mind the capitals), got {composition!r}"
            ) from None
    elif isinstance(composition, Atoms):
        counts = Counter(composition.numbers.tolist())
    else:
        counts = {0: checks.integer("size", int(composition) if isinstance(composition, str) else composition, 2)}
    checks.integer("size", sum(counts.values()), 2, MAX_ATOMS)
    return composition.numbers if isinstance(composition, Atoms) else np.repeat(list(counts), list(counts.values()))


def _in_order(frame: Atoms, numbers: np.ndarray, label: str) -> Atoms:
    """``frame`` with its atoms in the order of ``numbers``. Atoms of no element match any."""
    if frame.constraints:
        raise ValueError(f"{label} has constraints, which the search cannot honour: {frame.constraints}")
    labelled = frame.numbers.any() and numbers.any()
    if len(frame) != len(numbers) or (labelled and sorted(frame.numbers) != sorted(numbers)):
        wanted = Atoms(numbers).get_chemical_formula() if numbers.any() else f"{len(numbers)} atoms"
        raise ValueError(f"{label} is {frame.get_chemical_formula()}, but the search is for {wanted}")
    if not np.isfinite(frame.positions).all():
        raise ValueError(f"{label} has positions that are not finite")
    if not labelled:
        return frame
    return frame[np.argsort(frame.numbers, kind="stable")[np.argsort(np.argsort(numbers, kind="stable"))]]


def template_and_starts(composition: Any, start: Any) -> tuple[Atoms, list[Atoms]]:
    """The atoms that the potential sees, and the starting structures in their order.

    The box, charges, moments and info come from ``composition`` if it is atoms, or else from the first start.
    """
    numbers = _numbers(composition)
    frames = read_starts(start)
    starts = [_in_order(frame, numbers, f"starting structure {index + 1}") for index, frame in enumerate(frames)]
    template = Atoms(numbers)
    model = _in_order(composition, numbers, "composition") if isinstance(composition, Atoms) else None
    if model is not None or starts:
        model = starts[0] if model is None else model
        template = Atoms(numbers if numbers.any() else model.numbers, cell=model.cell, pbc=model.pbc)
        template.info = {key: value for key, value in model.info.items() if key not in _RESULT_KEYS}
        template.arrays.update({name: model.arrays[name].copy() for name in _PASSED_ARRAYS if model.has(name)})
        starts = [_in_order(frame, template.numbers, f"starting structure {i + 1}") for i, frame in enumerate(starts)]
    return template, starts


def reduced_start(frame: Atoms, length: float, closest: float, rng: np.random.Generator) -> np.ndarray:
    """A starting structure in reduced units, in one piece across the box's faces, and free of overlaps."""
    positions = unwrapped(frame)
    own = neighbour_distance(positions)
    if 0 < own < math.inf and not 0.85 < own / length < 1.2:
        logger.info("rescaling a starting structure from a neighbour distance of %.4g to %.4g", own, length)
        length = own
    return separate((positions - positions.mean(0)) / length, rng, 1.3 * closest)
