"""A formula with ranges, such as ``Cu10..30`` or ``Cu0..13Au13..0``, as the compositions that it stands for."""

import re
from dataclasses import dataclass
from typing import Any

from funnel_bo.system.build import build_system
from funnel_bo.system.formula import read_formula
from funnel_bo.system.molecules import given_molecules
from funnel_bo.system.support import read_support
from funnel_bo.system.system import System

MAX_POINTS = 2_000
_RANGE = re.compile(r"([0-9]{1,9})\.\.([0-9]{1,9})")
_COUNTED = re.compile(r"([A-Z][a-z]?|\([^()]*\))$")


@dataclass(frozen=True)
class Series:
    compositions: tuple[str, ...]
    counts: tuple[int, ...]  # of the first range
    counted: str  # what that range counts: an element, a molecule, or "atoms"
    is_exchange: bool  # one range rises as another falls, so that the size stays the same

    def __len__(self) -> int:
        return len(self.compositions)


def read_series(text: str) -> Series:
    """Several ranges step together, so they must be equally long."""
    if not isinstance(text, str):
        raise TypeError(f"series must be text such as 'Cu10..30', got {text!r}")
    pieces = _RANGE.split(text.strip())
    fixed = pieces[::3]
    ends = [(int(first), int(last)) for first, last in zip(pieces[1::3], pieces[2::3], strict=True)]
    if not ends or any(".." in piece for piece in fixed):
        raise ValueError(f"series must hold a range, as in 'Cu10..30', '10..30' or 'Cu0..13Au13..0', got {text!r}")
    ranges = [range(first, last + 1) if first <= last else range(first, last - 1, -1) for first, last in ends]
    if len(lengths := {len(counts) for counts in ranges}) > 1:
        raise ValueError(f"the ranges of {text!r} step together, so they must be equally long")
    if not 2 <= (length := lengths.pop()) <= MAX_POINTS:
        raise ValueError(f"a series has from 2 to {MAX_POINTS:,} compositions, but {text!r} has {length:,}")
    steps = sorted(zip(*ranges, strict=True))
    compositions = ("".join(f"{a}{b}" for a, b in zip(fixed, [*counts, ""], strict=True)) for counts in steps)
    counted = _COUNTED.search(fixed[0])
    return Series(
        tuple(compositions),
        tuple(counts[0] for counts in steps),
        counted[0].strip("()") if counted else "atoms",
        is_exchange=sum(counts.step for counts in ranges) == 0,
    )


def systems_of(series: Series, support: Any, molecules: Any, charge: int | None, spin: int | None) -> list[System]:
    """All at once, so that what is refused of any is refused before the first call."""
    support = None if support is None else read_support(support)
    given = given_molecules(molecules)
    systems = []
    for composition in series.compositions:
        # A range may start from none of a molecule.
        used = (
            {name: given[name] for name in read_formula(composition, given).molecules if name in given} if given else {}
        )
        systems.append(build_system(composition, support=support, molecules=used, charge=charge, spin=spin))
    if unused := set(given) - {molecule.name for system in systems for molecule in system.molecules}:
        raise ValueError(f"the molecule {unused.pop()} is not in the series; write its name in brackets")
    return systems
