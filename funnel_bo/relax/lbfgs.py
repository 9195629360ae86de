"""Preconditioned L-BFGS that takes its energies from outside, one call at a time.

The caller evaluates the row `TRIAL`, writes the gradient to `TRIAL_GRADIENT` and calls `advance`, until that
returns something other than `RUNNING`. Units are reduced: the neighbour distance and the bond energy are 1.
"""

import numpy as np

from funnel_bo._support.compiled import dot, helper, jit
from funnel_bo.potentials.kernels import energy_by_axis
from funnel_bo.relax import springs

RUNNING, CONVERGED, STALLED, ABANDONED, OUT_OF_CALLS, FAILED = range(6)

REACHED = 1e-3  # an energy has been reached once it is this near

_MEMORY = 8
POINT, GRADIENT, TRIAL, TRIAL_GRADIENT, FREE, _STEP, _ANCHOR, _WORK = range(8)
_S = _WORK + 3
_Y = _S + _MEMORY
N_VECTORS = _Y + _MEMORY

STATE = np.dtype(
    [
        ("tolerance", "f8"),  # converged when the predicted remaining fall is below this
        ("ceiling", "f8"),  # abandoned when the energy is not expected to get below this
        ("patience", "i8"),  # or is still above the ceiling after this many steps
        ("max_calls", "i8"),
        ("stiffness", "f8"),  # of one bond
        ("masked", "i8"),  # the length of FREE, which is 0 on fixed atoms and 1 on others; 0 if none is fixed
        ("energy", "f8"),  # at POINT
        ("calls", "i8"),
        ("reached_at", "i8"),  # the last call at which the energy fell by more than REACHED
        ("reached", "f8"),  # the energy then
        ("failures", "i8"),
        ("pair_terms", "i8"),
        ("steps", "i8"),  # accepted; -1 until the starting point has been evaluated
        ("stored", "i8"),
        ("bonds", "i8"),
        ("setbacks", "i8"),  # trials rejected in a row
        ("failures_in_a_row", "i8"),
        ("least_fall", "f8"),
        ("steps_since_least", "i8"),
        ("rho", "f8", _MEMORY),
        ("alpha", "f8", _MEMORY),
    ],
    align=True,
)

_MAX_MOVE = 0.15  # of one coordinate in one step
_REBUILD_AFTER = 0.12
_NOISE = 0.01  # a rise this small is put down to noise if the gradients say that the energy fell
_MAX_FAILURES = 3
_MAX_SETBACKS = 6
_MAX_IDLE_STEPS = 40
_MAX_STEPS = 1000
# The predicted fall is for a quadratic. Real relaxations often find several times more.
_OPTIMISM = 6.0
_SLACK = 0.5


def new_state(tolerance: float, ceiling: float, patience: int, max_calls: int, stiffness: float) -> np.ndarray:
    state = np.zeros(1, STATE)
    state["tolerance"] = tolerance
    state["ceiling"] = ceiling
    state["patience"] = patience
    state["max_calls"] = max_calls
    state["stiffness"] = stiffness
    state["steps"] = -1
    state["least_fall"] = np.inf
    return state


@helper
def _add(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] += factor * source[index]


@helper
def _largest(a: np.ndarray, factor: float, b: np.ndarray) -> float:
    """The largest magnitude in a + factor * b."""
    largest = 0.0
    for index in range(len(a)):
        largest = max(largest, abs(a[index] + factor * b[index]))
    return largest


@helper
def _set_trial(vectors: np.ndarray, factor: float) -> None:
    for index in range(vectors.shape[1]):
        vectors[_STEP, index] *= factor
        vectors[TRIAL, index] = vectors[POINT, index] + vectors[_STEP, index]


@helper
def _accept(state: np.ndarray, vectors: np.ndarray, pairs: np.ndarray, bonds: np.ndarray, energy: float) -> None:
    s = state[0]
    step = vectors[_STEP]
    gradient = vectors[GRADIENT]
    new_gradient = vectors[TRIAL_GRADIENT]
    curvature = dot(step, new_gradient) - dot(step, gradient) if s.steps >= 0 else 0.0
    if curvature > 1e-30:
        slot = s.stored % _MEMORY
        for index in range(len(step)):
            vectors[_S + slot, index] = step[index]
            vectors[_Y + slot, index] = new_gradient[index] - gradient[index]
        s.rho[slot] = 1 / curvature
        s.stored += 1
    elif s.steps >= 0:
        s.stored = 0
        s.stiffness *= 0.5  # concave along the step: go faster
    for index in range(len(step)):
        vectors[POINT, index] = vectors[TRIAL, index]
        gradient[index] = new_gradient[index]
    if s.steps < 0 or _largest(vectors[POINT], -1.0, vectors[_ANCHOR]) > _REBUILD_AFTER:
        s.bonds = springs.build(vectors[POINT].reshape(3, -1), pairs, bonds)
        s.pair_terms += s.bonds
        for index in range(len(step)):
            vectors[_ANCHOR, index] = vectors[POINT, index]
    if curvature > 1e-30:
        springs.multiply(pairs, bonds, s.bonds, step, vectors[_WORK])
        s.pair_terms += s.bonds
        s.stiffness = np.sqrt(s.stiffness * curvature / dot(step, vectors[_WORK]))
    if s.steps < 0 or energy < s.reached - REACHED:
        s.reached = energy
        s.reached_at = s.calls
    s.energy = energy
    s.setbacks = 0
    s.steps += 1


@helper
def _choose_step(state: np.ndarray, vectors: np.ndarray, pairs: np.ndarray, bonds: np.ndarray) -> float:
    """The two-loop recursion (Nocedal and Wright, algorithm 7.4). Returns the fall that it predicts."""
    s = state[0]
    step = vectors[_STEP]
    oldest = max(s.stored - _MEMORY, 0)
    for index in range(len(step)):
        step[index] = -vectors[GRADIENT, index]
    for age in range(s.stored - 1, oldest - 1, -1):
        slot = age % _MEMORY
        s.alpha[slot] = s.rho[slot] * dot(vectors[_S + slot], step)
        _add(step, -s.alpha[slot], vectors[_Y + slot])
    s.pair_terms += springs.solve(pairs, bonds, s.bonds, step, vectors[FREE, : s.masked], vectors[_WORK:_S])
    softness = 1 / s.stiffness
    for index in range(len(step)):
        step[index] *= softness
    for age in range(oldest, s.stored):
        slot = age % _MEMORY
        _add(step, s.alpha[slot] - s.rho[slot] * dot(vectors[_Y + slot], step), vectors[_S + slot])
    fall = -0.5 * dot(step, vectors[GRADIENT])
    _set_trial(vectors, min(1.0, _MAX_MOVE / (_largest(step, 0.0, step) + 1e-300)))
    return fall


@jit
def advance(state: np.ndarray, vectors: np.ndarray, pairs: np.ndarray, bonds: np.ndarray, energy: float) -> int:
    """Take in the energy at `TRIAL`, NaN if the call failed, and set the next trial."""
    s = state[0]
    s.calls += 1
    for index in range(s.masked):
        vectors[TRIAL_GRADIENT, index] *= vectors[FREE, index]
    failed = not np.isfinite(energy + dot(vectors[TRIAL_GRADIENT], vectors[TRIAL_GRADIENT]))
    accepted = not failed
    shrink = 0.5
    if accepted and s.steps >= 0:
        change = energy - s.energy
        before = dot(vectors[GRADIENT], vectors[_STEP])
        after = dot(vectors[TRIAL_GRADIENT], vectors[_STEP])
        # An energy that the slopes at both ends cannot explain comes from a faulty call, or follows one.
        allowed = 2 * (abs(before) + abs(after)) + 0.3
        failed = change < -allowed or (change > allowed and _largest(vectors[_STEP], 0.0, vectors[_STEP]) < 0.02)
        accepted = not failed and (change <= 0 or (change < _NOISE and before + after <= 0))
        if change > 0:
            shrink = min(max(-before / (2 * (change - before)), 0.1), 0.5)
        if failed and s.steps == 0:  # the starting energy may be the faulty one, so ask for it again
            s.steps = -1
            shrink = 0.0
    s.failures += failed
    s.failures_in_a_row = s.failures_in_a_row + 1 if failed else (s.failures_in_a_row if s.steps < 0 else 0)
    if s.failures_in_a_row >= _MAX_FAILURES:
        return FAILED

    if accepted:
        _accept(state, vectors, pairs, bonds, energy)
        fall = _choose_step(state, vectors, pairs, bonds)
        s.steps_since_least = 0 if fall < s.least_fall or fall > 1e-4 else s.steps_since_least + 1
        s.least_fall = min(s.least_fall, fall)
        # One step is always taken, so that no energy is believed on the word of a single call.
        if s.steps > 0 and fall < s.tolerance:
            return CONVERGED
        hope = _OPTIMISM * fall + _SLACK if s.steps < s.patience else 0.0
        if s.steps > 2 and s.energy - hope > s.ceiling:
            return ABANDONED
        if s.steps_since_least > _MAX_IDLE_STEPS or s.steps >= _MAX_STEPS:
            return STALLED
    else:
        s.setbacks += 1
        if s.setbacks > _MAX_SETBACKS:
            return STALLED if s.steps > 0 else FAILED
        _set_trial(vectors, shrink)
    return OUT_OF_CALLS if s.calls >= s.max_calls else RUNNING


@jit
def run_compiled(
    state: np.ndarray,
    vectors: np.ndarray,
    pairs: np.ndarray,
    bonds: np.ndarray,
    kind: int,
    parameters: np.ndarray,
    scales: np.ndarray,
) -> int:
    """Drive `advance` with a built-in potential, with no Python in the loop."""
    length = scales[0]
    unit = scales[1]
    zero = scales[2]
    trial = vectors[TRIAL]
    gradient = vectors[TRIAL_GRADIENT]
    real = np.empty(len(trial))
    status = RUNNING
    while status == RUNNING:
        for index in range(len(trial)):
            real[index] = length * trial[index]
        energy = energy_by_axis(kind, parameters, real.reshape(3, -1), gradient.reshape(3, -1))
        for index in range(len(trial)):
            gradient[index] *= length / unit
        status = advance(state, vectors, pairs, bonds, (energy - zero) / unit)
    return status
