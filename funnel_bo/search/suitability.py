"""What a potential cannot honour in a system, and how large it takes the atoms to be."""

from dataclasses import replace

import numpy as np

from funnel_bo.potentials.base import Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.system.system import System

# The names under which calculators take a charge or a multiplicity of their own, in place of the atoms'.
_OWN_SETTINGS = {"charge": ("charge",), "spin": ("multiplicity", "mult")}


def is_blind_to_elements(potential: Potential) -> bool:
    return isinstance(potential, CompiledPotential) and not potential.tells_apart_all_elements()


def check_suits(potential: Potential, system: System) -> None:
    """Refuse what a built-in potential has no terms for."""
    if not isinstance(potential, CompiledPotential):
        return
    name = type(potential).__name__
    if system.molecules:
        raise ValueError(f"{name} has no chemical bonds to keep {system.molecules[0].name} whole; use a calculator")
    if system.continuous.any():
        raise ValueError(f"{name} has no periodic images, so it cannot hold a periodic support; use a calculator")
    elements = list(dict.fromkeys(system.template.symbols))
    if len(elements) > 1 and is_blind_to_elements(potential):
        first, second = elements[:2]
        raise ValueError(
            f"{name} cannot tell {', '.join(elements)} all apart; give a parameter for each pair of elements "
            f"({first}-{first}, {first}-{second} and so on), or search one element"
        )


def check_electrons(potential: Potential, charge: int | None, spin: int | None) -> None:
    """Refuse a charge or a spin that the potential is sure to ignore."""
    for name, value in (("charge", charge), ("spin", spin)):
        if value is None:
            continue
        if isinstance(potential, CompiledPotential):
            raise ValueError(f"{type(potential).__name__} has no electrons, so it cannot honour a {name}")
        for calculator in potential.calculators if isinstance(potential, CalculatorPotential) else []:
            settings = getattr(calculator, "parameters", None) or {}
            for key in _OWN_SETTINGS[name]:
                if key in settings and settings[key] not in (None, value):
                    raise ValueError(
                        f"{type(calculator).__name__} has a {key} of its own that contradicts {name}={value}"
                    )


def sized(system: System, potential: Potential | None, length: float) -> System:
    """With the radii of a model's atoms, where those are not the elements'. ``length`` is the neighbour distance."""
    if isinstance(potential, CompiledPotential):
        hints = np.resize(potential.length_hints, len(system))
        return replace(system, model_radii=hints * (0.5 * length / hints.mean()))
    return system if system.numbers.all() else replace(system, model_radii=np.full(len(system), 0.5 * length))
