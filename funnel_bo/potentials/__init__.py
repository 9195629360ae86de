"""Energies and their first derivatives: the interface, built-in potentials, and adapters."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.potentials.adapt import as_potential
    from funnel_bo.potentials.base import Potential
    from funnel_bo.potentials.builtin import Gupta, LennardJones, Morse, SuttonChen
    from funnel_bo.potentials.calculator import CalculatorPotential, Factory
    from funnel_bo.potentials.module import TorchPotential

__all__ = [
    "CalculatorPotential",
    "Factory",
    "Gupta",
    "LennardJones",
    "Morse",
    "Potential",
    "SuttonChen",
    "TorchPotential",
    "as_potential",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "CalculatorPotential": "calculator",
        "Factory": "calculator",
        "Gupta": "builtin",
        "LennardJones": "builtin",
        "Morse": "builtin",
        "Potential": "base",
        "SuttonChen": "builtin",
        "TorchPotential": "module",
        "as_potential": "adapt",
    },
)
