"""Whatever a user calls a potential, as a `Potential`."""

from typing import Any

from funnel_bo.potentials.base import Potential


def as_potential(source: Any, atoms: Any = None) -> Potential:
    """Adapt a `Potential`, an ASE calculator, a torch module or function, or a `Factory` of any of them.

    A calculator needs ``atoms``, an ``ase.Atoms`` that gives the species and their order.
    """
    if isinstance(source, Potential):
        return source if atoms is None else source.for_atoms(atoms)
    if isinstance(source, type):
        raise TypeError(f"potential must be an instance, got the class {source.__name__}; call it first")
    if callable(source) and not hasattr(source, "get_forces"):
        from funnel_bo.potentials.module import TorchPotential

        return TorchPotential(source)
    from funnel_bo.potentials.calculator import CalculatorPotential, Factory

    if isinstance(source, Factory):
        return as_potential(source.build(), atoms)
    if not hasattr(source, "get_forces"):
        raise TypeError(f"potential must be a Potential, an ASE calculator or a torch module, got {source!r}")
    if atoms is None:
        raise ValueError("an ASE calculator needs to know the elements: give a formula, such as 'Cu38', or atoms")
    return CalculatorPotential(source, atoms)
