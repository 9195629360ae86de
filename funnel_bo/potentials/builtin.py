"""The compiled model potentials. None has a cutoff, and each treats all atoms alike."""

from abc import abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from funnel_bo._support import checks
from funnel_bo.potentials import kernels
from funnel_bo.potentials.base import HostPotential


@dataclass(frozen=True)
class CompiledPotential(HostPotential):
    kind: ClassVar[int]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = checks.positive(field.name, getattr(self, field.name))
            whole = field.type is int
            object.__setattr__(
                self, field.name, checks.integer(field.name, value, 1, kernels.MAX_POWER) if whole else value
            )

    @property
    @abstractmethod
    def parameters(self) -> np.ndarray:
        """In the order that the kernel reads them."""

    @property
    @abstractmethod
    def length_hint(self) -> float:
        """Roughly the neighbour distance."""

    @property
    def name(self) -> str:
        return repr(self)

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_axis = np.array(positions.transpose(0, 2, 1), dtype=np.float64, order="C")
        energy, gradient = np.empty(len(by_axis)), np.empty_like(by_axis)
        kernels.evaluate_batch(self.kind, self.parameters, by_axis, energy, gradient)
        return energy, np.ascontiguousarray(gradient.transpose(0, 2, 1))

    def _require_steeper(self, repulsive: float, attractive: float, condition: str) -> None:
        if repulsive <= attractive:
            raise ValueError(f"{self!r} would collapse or never bind: it needs {condition}")


@dataclass(frozen=True)
class LennardJones(CompiledPotential):
    """E = 4 epsilon sum_{i<j} [(sigma / r)^12 - (sigma / r)^6]."""

    epsilon: float = 1.0
    sigma: float = 1.0
    kind = kernels.LENNARD_JONES

    @property
    def parameters(self) -> np.ndarray:
        return np.array([self.epsilon, self.sigma])

    @property
    def length_hint(self) -> float:
        return 1.1 * self.sigma


@dataclass(frozen=True)
class Morse(CompiledPotential):
    """E = epsilon sum_{i<j} u (u - 2), with u = exp(rho (1 - r / r0))."""

    rho: float = 6.0
    epsilon: float = 1.0
    r0: float = 1.0
    kind = kernels.MORSE

    @property
    def parameters(self) -> np.ndarray:
        return np.array([self.epsilon, self.rho, self.r0])

    @property
    def length_hint(self) -> float:
        return self.r0


@dataclass(frozen=True)
class SuttonChen(CompiledPotential):
    """E = epsilon sum_i [sum_j (a / r)^n / 2 - c sqrt(sum_j (a / r)^m)]."""

    n: int
    m: int
    c: float
    epsilon: float = 1.0
    a: float = 1.0
    kind = kernels.SUTTON_CHEN

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_steeper(self.n, self.m / 2, "n > m / 2")

    @property
    def parameters(self) -> np.ndarray:
        return np.array([0.5 * self.epsilon, self.c * self.epsilon, self.n, self.m, self.a])

    @property
    def length_hint(self) -> float:
        return 0.7 * self.a


@dataclass(frozen=True)
class Gupta(CompiledPotential):
    """E = sum_i [A sum_j exp(-p (r / r0 - 1)) - xi sqrt(sum_j exp(-2 q (r / r0 - 1)))]."""

    A: float
    xi: float
    p: float
    q: float
    r0: float
    kind = kernels.GUPTA

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_steeper(self.p, self.q, "p > q")

    @property
    def parameters(self) -> np.ndarray:
        return np.array([self.A, self.xi, self.p, 2 * self.q, self.r0])

    @property
    def length_hint(self) -> float:
        return self.r0
