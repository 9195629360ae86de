"""The compiled model potentials. None has a cutoff or periodic images.

Each parameter is one value, or a map from pairs of elements, such as ``"Cu-Au"``, to values. A value that is a tensor
is read afresh at each call, and ``potential(positions)`` carries its gradient.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from funnel_bo.potentials import kernels
from funnel_bo.potentials.base import HostPotential, as_positions
from funnel_bo.potentials.parameters import Parameter, as_numbers, checked, for_each_pair, is_tensor, values_of
from funnel_bo.potentials.sensitivities import add_slopes

if TYPE_CHECKING:
    from torch import Tensor

_ANY_ELEMENT = ("X",)


@dataclass(frozen=True)
class CompiledPotential(HostPotential):
    kind: ClassVar[int]
    _powers: ClassVar[tuple[str, ...]] = ()  # the parameters that are whole numbers
    _symbols: ClassVar[tuple[str, ...] | None] = None  # of each atom; `for_atoms` sets it on a copy

    def __post_init__(self) -> None:
        for name, parameter in self._given.items():
            object.__setattr__(self, name, checked(name, parameter, name in self._powers))

    @abstractmethod
    def _kernel_order(self, given: dict[str, Any]) -> list[Any]:
        """The kernel's parameters from the user's, which are all arrays or all tensors."""

    @abstractmethod
    def _neighbour_distance(self, given: dict[str, np.ndarray]) -> np.ndarray:
        """Roughly."""

    @property
    def _given(self) -> dict[str, Parameter]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [value for parameter in self._given.values() for value in values_of(parameter) if is_tensor(value)]

    @cached_property
    def has_pairs(self) -> bool:
        """Whether any parameter depends on the elements."""
        return any(isinstance(parameter, dict) for parameter in self._given.values())

    def for_atoms(self, atoms: Any) -> CompiledPotential:
        if not self.has_pairs:
            return self
        bound = copy.copy(self)
        for stale in ("_species", "_constant_parameters"):
            vars(bound).pop(stale, None)
        vars(bound)["_symbols"] = tuple(atoms.symbols)
        bound._by_pair()  # a missing pair is refused now, and not at the first call
        return bound

    @cached_property
    def _species(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The elements that are told apart, and each atom's index among them."""
        if not self.has_pairs:
            return _ANY_ELEMENT, np.zeros(1, np.int64)
        if self._symbols is None:
            raise ValueError(
                f"{type(self).__name__} has parameters for pairs of elements, so it needs to know the atoms: "
                "give a formula, such as 'Cu19Au19', or use as_potential(potential, atoms)"
            )
        elements, species = np.unique(self._symbols, return_inverse=True)
        return tuple(elements.tolist()), species

    def _by_pair(self) -> dict[str, np.ndarray]:
        """The user's parameters as they are now, each ``(k, k)``."""
        elements = self._species[0]
        return {
            name: np.array(for_each_pair(name, as_numbers(name, parameter), elements), float).reshape(len(elements), -1)
            for name, parameter in self._given.items()
        }

    @property
    def parameters(self) -> np.ndarray:
        """As the kernel reads them."""
        return self._present_parameters() if self._tensors else self._constant_parameters

    @cached_property
    def _constant_parameters(self) -> np.ndarray:
        return self._present_parameters()

    def _present_parameters(self) -> np.ndarray:
        by_pair = np.array(self._kernel_order(self._by_pair()))
        return by_pair.ravel() if by_pair.shape[1] == 1 else kernels.alloy_table(by_pair, self._species[1])

    def tells_apart_all_elements(self) -> bool:
        """Whether swapping any two atoms of different elements changes the energy."""
        by_pair = np.array(list(self._by_pair().values()))
        return self.has_pairs and len(np.unique(by_pair, axis=1)[0]) == by_pair.shape[1]

    @property
    def length_hints(self) -> np.ndarray:
        """Roughly each atom's distance from a neighbour of its own element; one number if all are alike."""
        return self._neighbour_distance(self._by_pair()).diagonal()[self._species[1]]

    @property
    def length_hint(self) -> float:
        """Roughly the neighbour distance."""
        return float(self.length_hints.mean())

    @property
    def name(self) -> str:
        numbers = {name: as_numbers(name, parameter) for name, parameter in self._given.items()}
        return repr(replace(self, **numbers))

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parameters = self.parameters
        if self._symbols is not None and positions.shape[1] != len(self._symbols):
            raise ValueError(f"positions must hold {len(self._symbols)} atoms, got {positions.shape[1]}")
        by_axis = np.array(positions.transpose(0, 2, 1), dtype=np.float64, order="C")
        energy = np.empty(len(by_axis))
        gradient = np.empty_like(by_axis)
        kernels.evaluate_batch(self.kind, parameters, by_axis, energy, gradient)
        return energy, np.ascontiguousarray(gradient.transpose(0, 2, 1))

    def __call__(self, positions: Any) -> Tensor:
        import torch

        from funnel_bo.potentials.autograd import FirstOrder

        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._tensors)):
            return super().__call__(positions)
        return FirstOrder.apply(as_positions(positions), self, self._by_pair_in_graph())

    def _by_pair_in_graph(self) -> Tensor:
        """The kernel's parameters, ``(p, k, k)``, tied to the user's tensors."""
        import torch

        elements = self._species[0]
        given = {}
        for name, parameter in self._given.items():
            values = [torch.as_tensor(value, dtype=torch.float64) for value in for_each_pair(name, parameter, elements)]
            given[name] = torch.stack([value.cpu().reshape(()) for value in values]).view(len(elements), -1)
        return torch.stack(self._kernel_order(given))

    def parameter_slopes(self, positions: np.ndarray, by_pair: np.ndarray) -> np.ndarray:
        """``(batch, p, k, k)`` derivatives of the energies by the kernel's parameters, at the values ``by_pair``."""
        slopes = np.zeros((len(positions), *by_pair.shape))
        species = np.resize(self._species[1], positions.shape[1])
        add_slopes(self.kind, by_pair, species, np.ascontiguousarray(positions), slopes)
        return slopes

    def _require_steeper(self, repulsive: str, attractive: str, share: float, condition: str) -> None:
        given = {name: as_numbers(name, getattr(self, name)) for name in (repulsive, attractive)}
        tables = [set(parameter) for parameter in given.values() if isinstance(parameter, dict)]
        for pair in set.intersection(*tables) if tables else [""]:
            steep, soft = (value[pair] if isinstance(value, dict) else value for value in given.values())
            if steep <= share * soft:
                raise ValueError(f"{self!r} would collapse or never bind: it needs {condition}")


@dataclass(frozen=True)
class LennardJones(CompiledPotential):
    """E = sum_{i<j} 4 epsilon [(sigma / r)^12 - (sigma / r)^6]."""

    epsilon: Parameter = 1.0
    sigma: Parameter = 1.0
    kind = kernels.LENNARD_JONES

    def _kernel_order(self, given: dict[str, Any]) -> list[Any]:
        return [given["epsilon"], given["sigma"]]

    def _neighbour_distance(self, given: dict[str, np.ndarray]) -> np.ndarray:
        return 1.1 * given["sigma"]


@dataclass(frozen=True)
class Morse(CompiledPotential):
    """E = sum_{i<j} epsilon u (u - 2), with u = exp(rho (1 - r / r0))."""

    rho: Parameter = 6.0
    epsilon: Parameter = 1.0
    r0: Parameter = 1.0
    kind = kernels.MORSE

    def _kernel_order(self, given: dict[str, Any]) -> list[Any]:
        return [given["epsilon"], given["rho"], given["r0"]]

    def _neighbour_distance(self, given: dict[str, np.ndarray]) -> np.ndarray:
        return given["r0"]


@dataclass(frozen=True)
class SuttonChen(CompiledPotential):
    """E = sum_i [sum_j epsilon (a / r)^n / 2 - sqrt(sum_j (c epsilon)^2 (a / r)^m)]."""

    n: Parameter
    m: Parameter
    c: Parameter
    epsilon: Parameter = 1.0
    a: Parameter = 1.0
    kind = kernels.SUTTON_CHEN
    _powers = ("n", "m")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_steeper("n", "m", 0.5, "n > m / 2")

    def _kernel_order(self, given: dict[str, Any]) -> list[Any]:
        return [0.5 * given["epsilon"], given["c"] * given["epsilon"], given["n"], given["m"], given["a"]]

    def _neighbour_distance(self, given: dict[str, np.ndarray]) -> np.ndarray:
        return 0.7 * given["a"]


@dataclass(frozen=True)
class Gupta(CompiledPotential):
    """E = sum_i [sum_j A exp(-p (r / r0 - 1)) - sqrt(sum_j xi^2 exp(-2 q (r / r0 - 1)))]."""

    A: Parameter
    xi: Parameter
    p: Parameter
    q: Parameter
    r0: Parameter
    kind = kernels.GUPTA

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_steeper("p", "q", 1.0, "p > q")

    def _kernel_order(self, given: dict[str, Any]) -> list[Any]:
        return [given["A"], given["xi"], given["p"], 2 * given["q"], given["r0"]]

    def _neighbour_distance(self, given: dict[str, np.ndarray]) -> np.ndarray:
        return given["r0"]
