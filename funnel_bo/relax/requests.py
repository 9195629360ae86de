"""Running relaxations on any potential.

A *procedure* is a generator that yields `Relax` requests and is sent each `Relaxed`. Written that way once,
it runs with no Python between calls on a compiled potential, in step with others on a model, and as a chain
of single calls (`chains.py`) on a potential that is paid for.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from funnel_bo.potentials.base import Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.potentials.calls import Result
from funnel_bo.relax import lbfgs
from funnel_bo.relax.springs import BONDS_PER_ATOM


@dataclass(frozen=True)
class Units:
    """Real positions are ``centre + length * reduced``, and real energies ``zero + energy * reduced``."""

    length: float  # the neighbour distance
    energy: float  # about one bond's
    zero: float = 0.0
    stiffness: float = 72.0  # of one bond, in reduced units
    centre: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def real_energy(self, energy: float) -> float:
        return self.zero + self.energy * energy

    def real(self, positions: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.centre + self.length * positions)


@dataclass(frozen=True)
class Relax:
    positions: np.ndarray  # (n, 3), reduced
    tolerance: float  # on the energy
    max_calls: int
    ceiling: float = math.inf  # give up when the energy is not heading below this
    patience: int = 15  # or is still above it after this many steps
    known: tuple[float, np.ndarray] | None = None  # the energy and gradient at the start, which save a call
    fixed: np.ndarray | None = None  # (n,) booleans


@dataclass(frozen=True)
class Relaxed:
    positions: np.ndarray
    energy: float  # NaN if the relaxation failed, or took no step
    gradient: np.ndarray
    status: int  # one of lbfgs's
    calls: int
    reached_at: int  # the call after which the energy hardly fell; 0 if that was the known start
    failures: int
    pair_terms: int
    error: str  # why the last failed call failed


Procedure = Generator[Relax, Relaxed, Result]


class Relaxation:
    """The arrays of one L-BFGS."""

    def __init__(self, request: Relax, units: Units) -> None:
        n = len(request.positions)
        state = lbfgs.new_state(
            request.tolerance, request.ceiling, request.patience, request.max_calls, units.stiffness
        )
        self.state = state[0]
        self.vectors = np.zeros((lbfgs.N_VECTORS, 3 * n))
        self.rows(lbfgs.POINT)[:] = self.rows(lbfgs.TRIAL)[:] = request.positions
        room = BONDS_PER_ATOM * n
        self.arrays = (state, self.vectors, np.empty((room, 2), np.uint32), np.empty((room, 3)))
        if request.fixed is not None:
            self.rows(lbfgs.FREE)[:] = ~request.fixed[:, None]
            self.state["masked"] = 3 * n
        if request.known is not None:
            self.state["calls"] = -1
            self.advance(*request.known)

    def rows(self, vector: int) -> np.ndarray:
        return self.vectors[vector].reshape(3, -1).T

    def advance(self, energy: float, gradient: np.ndarray) -> int:
        """Take in the answer at the trial, and return the status."""
        self.rows(lbfgs.TRIAL_GRADIENT)[:] = gradient
        return lbfgs.advance(*self.arrays, energy)

    def result(self, status: int, error: str = "") -> Relaxed:
        state = self.state
        return Relaxed(
            positions=self.rows(lbfgs.POINT).copy(),
            energy=math.nan if status == lbfgs.FAILED or state["steps"] < 1 else float(state["energy"]),
            gradient=self.rows(lbfgs.GRADIENT).copy(),
            status=status,
            calls=int(state["calls"]),
            reached_at=int(state["reached_at"]),
            failures=int(state["failures"]),
            pair_terms=int(state["pair_terms"]),
            error=error,
        )


def run_compiled(
    potential: CompiledPotential, units: Units, procedure: Procedure[Result], must_stop: Callable[[], bool] = bool
) -> tuple[Result, int]:
    """The procedure's result, and its number of calls. Once ``must_stop()``, its requests get none."""
    parameters = potential.parameters
    scales = np.array([units.length, units.energy, units.zero])
    calls = 0
    try:
        request = next(procedure)
        while True:
            relaxation = Relaxation(request, units)
            status = lbfgs.OUT_OF_CALLS
            if not must_stop():
                status = lbfgs.run_compiled(*relaxation.arrays, potential.kind, parameters, scales)
            relaxed = relaxation.result(status)
            calls += relaxed.calls
            request = procedure.send(relaxed)
    except StopIteration as end:
        return end.value, calls


def is_compiled(potential: Potential) -> bool:
    """Whether it is a built-in potential; a subclass that changes the energy does not count."""
    methods = ("evaluate", "energy_and_gradient")
    return isinstance(potential, CompiledPotential) and all(
        getattr(type(potential), name) is getattr(CompiledPotential, name) for name in methods
    )


def run(potential: Potential, units: Units, procedures: Sequence[Procedure[Result]]) -> Iterator[tuple[int, Result]]:
    """Run the procedures in step, as one batch, on a potential that costs nothing and does not raise, such as a model.

    Yields each one's index and result as it finishes.
    """
    active: dict[int, Relaxation] = {}
    ready: dict[int, Relaxed | None] = dict.fromkeys(range(len(procedures)))
    while ready or active:
        for index, relaxed in ready.items():
            try:
                active[index] = Relaxation(procedures[index].send(relaxed), units)  # type: ignore[arg-type]
            except StopIteration as end:
                yield index, end.value
        ready = {}
        if not active:
            return
        trials = np.array([relaxation.rows(lbfgs.TRIAL) for relaxation in active.values()])
        energies, gradients = potential.evaluate(units.real(trials))
        energies = (energies.reshape(len(trials)) - units.zero) / units.energy
        gradients = gradients.reshape(trials.shape) * (units.length / units.energy)
        for index, energy, gradient in zip(list(active), energies, gradients, strict=True):
            if (status := active[index].advance(energy, gradient)) != lbfgs.RUNNING:
                ready[index] = active.pop(index).result(status)
