"""ASE calculators that hold others, as sums, dispersion corrections and socket drivers do."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ase import Atoms
from ase.calculators.calculator import BaseCalculator, FileIOCalculator
from ase.calculators.genericfileio import GenericFileIOCalculator

_DEPTH = 3  # a sum keeps its terms in a list in a mixer
_LONGEST = 100  # a longer collection holds data, not settings


def members(holder: Any) -> list[Any]:
    """What an object, a list or a map holds directly."""
    if isinstance(holder, (Atoms, ModuleType, type)):
        return []
    held = holder if isinstance(holder, (dict, list, tuple)) else getattr(holder, "__dict__", ())
    if len(held) > _LONGEST:
        return []
    return list(held.values() if isinstance(held, dict) else held)


def within(holder: Any, depth: int = _DEPTH) -> Iterator[Any]:
    for member in members(holder):
        yield member
        if depth > 1:
            yield from within(member, depth - 1)


def _is_calculator(member: Any) -> bool:
    return hasattr(type(member), "get_forces") and not isinstance(member, Atoms)


def calculators_in(outermost: Any) -> list[Any]:
    """The calculator and every other that it holds, each once."""
    found = [outermost]
    for calculator in found:
        for member in filter(_is_calculator, within(calculator)):
            if not any(member is known for known in found):
                found.append(member)
    return found


def runs_a_program(calculator: Any) -> bool:
    return isinstance(calculator, (FileIOCalculator, GenericFileIOCalculator)) or hasattr(calculator, "command")


def forget(calculator: Any) -> None:
    """Drop one calculator's results, and the wave functions from which it would start its next call."""
    if hasattr(calculator, "reset"):
        calculator.reset()
    elif isinstance(calculator, BaseCalculator):
        calculator.atoms = None
        calculator.results = {}
    elif hasattr(calculator, "_dft"):  # GPAW's current calculator has no public way
        calculator._dft = None
