"""Running relaxations on any potential.

A *procedure* is a generator that yields `Relax` requests and is sent each `Relaxed`. Written that way once,
it runs with no Python between calls on a compiled potential, in step with others on a torch potential, and
one call at a time on an ASE calculator.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.relax import lbfgs
from funnel_bo.relax.springs import BONDS_PER_ATOM

Result = TypeVar("Result")


@dataclass(frozen=True)
class Units:
    """Real positions are ``centre + length * reduced``, and real energies ``zero + energy * reduced``."""

    length: float  # the neighbour distance
    energy: float  # about one bond's
    zero: float = 0.0
    stiffness: float = 72.0  # of one bond, in reduced units
    centre: np.ndarray = field(default_factory=lambda: np.zeros(3))


@dataclass(frozen=True)
class Relax:
    positions: np.ndarray  # (n, 3), reduced
    tolerance: float  # on the energy
    max_calls: int
    ceiling: float = math.inf  # give up when the energy is not heading below this
    patience: int = 15  # or is still above it after this many steps


@dataclass(frozen=True)
class Relaxed:
    positions: np.ndarray
    energy: float  # NaN if the relaxation failed
    gradient: np.ndarray
    status: int  # one of lbfgs's
    calls: int
    failures: int
    pair_terms: int
    error: Exception | None  # the last that the potential raised


Procedure = Generator[Relax, Relaxed, Result]


class _Relaxation:
    def __init__(self, request: Relax, units: Units) -> None:
        n = len(request.positions)
        state = lbfgs.new_state(
            request.tolerance, request.ceiling, request.patience, request.max_calls, units.stiffness
        )
        self.vectors = np.zeros((lbfgs.N_VECTORS, 3 * n))
        self.rows(lbfgs.POINT)[:] = self.rows(lbfgs.TRIAL)[:] = request.positions
        room = BONDS_PER_ATOM * n
        self.arrays = (state, self.vectors, np.empty((room, 2), np.uint32), np.empty((room, 3)))
        self.error: Exception | None = None

    def rows(self, vector: int) -> np.ndarray:
        return self.vectors[vector].reshape(3, -1).T

    def result(self, status: int) -> Relaxed:
        state = self.arrays[0][0]
        return Relaxed(
            positions=self.rows(lbfgs.POINT).copy(),
            energy=math.nan if status == lbfgs.FAILED or state["steps"] < 1 else float(state["energy"]),
            gradient=self.rows(lbfgs.GRADIENT).copy(),
            status=status,
            calls=int(state["calls"]),
            failures=int(state["failures"]),
            pair_terms=int(state["pair_terms"]),
            error=self.error,
        )


def evaluate_reduced(
    potential: Potential, units: Units, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Exception | None]:
    """Reduced energies and gradients of ``(batch, n, 3)`` reduced positions; NaN where a call raises."""
    try:
        energy, gradient = potential.evaluate(units.centre + units.length * positions)
        energy = (energy.reshape(len(positions)) - units.zero) / units.energy
        return energy, gradient.reshape(positions.shape) * (units.length / units.energy), None
    except Exception as error:  # whatever a user's potential raises costs a call, not the run
        return np.full(len(positions), np.nan), np.zeros(positions.shape), error


def _run_in_step(
    potential: Potential, units: Units, procedures: dict[int, Procedure[Result]]
) -> Iterator[tuple[int, Result]]:
    active: dict[int, _Relaxation] = {}
    ready: dict[int, Relaxed | None] = dict.fromkeys(procedures)
    together = True
    while ready or active:
        for key, relaxed in ready.items():
            try:
                active[key] = _Relaxation(procedures[key].send(relaxed), units)  # type: ignore[arg-type]
            except StopIteration as stop:
                yield key, stop.value
        ready = {}
        # After a batch has raised, its members go alone once, so that only the one at fault keeps failing.
        groups = [list(active)] if together and active else [[key] for key in active]
        together = True
        for keys in groups:
            trials = np.array([active[key].rows(lbfgs.TRIAL) for key in keys])
            energies, gradients, error = evaluate_reduced(potential, units, trials)
            together &= error is None
            for key, energy, gradient in zip(keys, energies, gradients, strict=True):
                relaxation = active[key]
                relaxation.rows(lbfgs.TRIAL_GRADIENT)[:] = gradient
                relaxation.error = error or relaxation.error
                if (status := lbfgs.advance(*relaxation.arrays, energy)) != lbfgs.RUNNING:
                    ready[key] = active.pop(key).result(status)


def _run_compiled(potential: CompiledPotential, units: Units, procedure: Procedure[Result]) -> Result:
    parameters, scales = potential.parameters, np.array([units.length, units.energy, units.zero])
    try:
        request = next(procedure)
        while True:
            relaxation = _Relaxation(request, units)
            status = lbfgs.run_compiled(*relaxation.arrays, potential.kind, parameters, scales)
            request = procedure.send(relaxation.result(status))
    except StopIteration as stop:
        return stop.value


def is_compiled(potential: Potential) -> bool:
    """Whether it is a built-in potential; a subclass that changes the energy does not count."""
    methods = ("evaluate", "energy_and_gradient")
    return isinstance(potential, CompiledPotential) and all(
        getattr(type(potential), name) is getattr(CompiledPotential, name) for name in methods
    )


def run(potential: Potential, units: Units, procedures: Sequence[Procedure[Result]]) -> Iterator[tuple[int, Result]]:
    """Yield each procedure's index and result as it finishes."""
    if not isinstance(potential, HostPotential):
        yield from _run_in_step(potential, units, dict(enumerate(procedures)))
        return
    for index, procedure in enumerate(procedures):
        if isinstance(potential, CompiledPotential) and is_compiled(potential):
            yield index, _run_compiled(potential, units, procedure)
        else:
            potential.reset()
            yield from _run_in_step(potential, units, {index: procedure})


def relax(potential: Potential, units: Units, request: Relax) -> Relaxed:
    """One relaxation by itself."""

    def procedure() -> Procedure[Relaxed]:
        return (yield request)

    return next(run(potential, units, [procedure()]))[1]
