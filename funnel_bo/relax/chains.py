"""Relaxations as chains of single calls, which an oracle can count, record and hand to any worker."""

import math
from dataclasses import replace

import numpy as np

from funnel_bo.potentials.calls import Ask, Chain, Result
from funnel_bo.relax import lbfgs
from funnel_bo.relax.requests import Procedure, Relax, Relaxation, Relaxed, Units

_GRAIN = 1e-3  # of the tolerance on the energy, and of the gradient that goes with it
# A relaxation has fallen into a hole if, on its way down, its force has grown this large and by this factor.
_HOLE_FORCE = 100.0
_HOLE_GROWTH = 10.0
FELL_INTO_A_HOLE = "the cluster fell into a hole of the potential"


def _grain(size: float) -> float:
    return 2.0 ** math.floor(math.log2(_GRAIN * size))


def relaxation_chain(units: Units, request: Relax) -> Chain[Relaxed]:
    """One relaxation.

    A calculator's last bits depend on its earlier calls, which a resumed run or another worker has not made.
    So the steps are chosen from answers that are rounded well below the tolerance; the result has the exact ones.
    """
    energy_grain = _grain(request.tolerance)
    gradient_grain = _grain(math.sqrt(request.tolerance))

    def rounded(energy: float, gradient: np.ndarray) -> tuple[float, np.ndarray]:
        return float(np.rint(energy / energy_grain)) * energy_grain, np.rint(gradient / gradient_grain) * gradient_grain

    exact = request.known
    relaxation = Relaxation(replace(request, known=exact and rounded(*exact)), units)
    state = relaxation.state
    status = lbfgs.RUNNING
    error = ""
    first_force = math.inf
    # A jump makes the last wave functions a poor guess, and a poor guess can end in a false energy.
    afresh = True
    again = False
    while status == lbfgs.RUNNING:
        call = yield Ask(units.real(relaxation.rows(lbfgs.TRIAL)), afresh, again)
        if call is None:
            status = lbfgs.OUT_OF_CALLS
            break
        answer = ((call.energy - units.zero) / units.energy, call.gradient * (units.length / units.energy))
        steps = state["steps"]
        failures = state["failures"]
        status = relaxation.advance(*rounded(*answer))
        error = call.error or error
        if state["steps"] > steps:
            exact = answer
            force = np.abs(answer[1]).max()
            first_force = min(first_force, force) if steps < 1 else first_force
            if force > max(_HOLE_FORCE, _HOLE_GROWTH * first_force):
                state["failures"] += 1
                status = lbfgs.FAILED
                error = FELL_INTO_A_HOLE
        # Without any force the next trial is this point again, and only a new call can confirm it.
        afresh = again = bool(state["failures"] > failures) or not call.gradient.any()
    if status == lbfgs.OUT_OF_CALLS and exact is not None and np.abs(exact[1]).max() > _HOLE_FORCE / 2:
        status = lbfgs.FAILED  # it may be on its way into a hole, and is in any case nowhere near a minimum
    relaxed = relaxation.result(status, error)
    if exact is None or math.isnan(relaxed.energy):
        return relaxed
    return replace(relaxed, energy=exact[0], gradient=exact[1])


def as_chain(units: Units, procedure: Procedure[Result]) -> Chain[Result]:
    try:
        request = next(procedure)
        while True:
            request = procedure.send((yield from relaxation_chain(units, request)))
    except StopIteration as end:
        return end.value
