"""Finding a potential's neighbour distance and bond energy from the potential itself.

Only gradients and energy differences are used, so a constant added to the energy changes nothing.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from funnel_bo.potentials.base import Potential
from funnel_bo.relax.requests import Relax, Units, evaluate_reduced, relax
from funnel_bo.structure.neighbours import neighbour_distance

_BREATH = 0.02
_MAX_BRACKETING_STEPS = 24
_RELAXATION_CALLS = 12
# The range rho of the Morse curve that is fitted: 3 is long for any material and 25 is short.
_RANGES = (3.0, 25.0)


@dataclass(frozen=True)
class Calibration:
    units: Units
    calls: int
    failures: int


def _compact_packing(n: int) -> np.ndarray:
    """An off-centre ball of close packing, at unit distance. The search never sees it."""
    side = np.arange(-(reach := math.ceil(0.8 * n ** (1 / 3)) + 1), reach + 1)
    grid = np.stack(np.meshgrid(side, side, side), -1).reshape(-1, 3)
    lattice = grid[grid.sum(1) % 2 == 0] / math.sqrt(2)
    ball = lattice[np.argsort(((lattice - [0.31, 0.23, 0.11]) ** 2).sum(1), kind="stable")[:n]]
    # Species alternate at random, whatever the order of the formula.
    return np.random.default_rng(0).permutation(ball - ball.mean(0))


class _Probe:
    """Scales one structure about its centre, counting calls and repeating those that fail."""

    def __init__(self, potential: Potential, centre: np.ndarray) -> None:
        self.potential, self.real = potential, Units(1.0, 1.0, centre=centre)
        self.calls = self.failures = 0
        self.error: Exception | None = None

    def at(self, shape: np.ndarray, scale: float) -> tuple[float, float]:
        """The energy and dE/d(log scale); NaN if three calls fail."""
        positions = shape * scale
        for _ in range(3):
            energy, gradient, error = evaluate_reduced(self.potential, self.real, positions[None])
            self.calls += 1
            virial = float((gradient[0] * positions).sum())
            if math.isfinite(energy[0] + virial):
                return float(energy[0]), virial
            self.failures, self.error = self.failures + 1, error or self.error
        return math.nan, math.nan

    def give_up(self, reason: str) -> ValueError:
        cause = f"; it raised {type(self.error).__name__}: {self.error}" if self.error else ""
        failure = ValueError(f"cannot find the scales of {self.potential.name}: {reason}{cause}")
        failure.__cause__ = self.error
        return failure


def _balanced_scale(probe: _Probe, shape: np.ndarray, guess: float) -> float:
    """Where the packing stops being pulled in and starts being pushed out, approached from outside."""
    pushed, pulled, scale, factor, unanswered = 0.0, math.inf, 1.1 * guess, 1.12, 0
    push = pull = math.nan
    for step in range(_MAX_BRACKETING_STEPS):
        virial = probe.at(shape, scale)[1]
        unanswered += math.isnan(virial)
        if unanswered == step + 1 == 3:
            raise probe.give_up("it gave no finite energy for a compact cluster")
        if virial >= 0:  # zero is beyond a cutoff
            pulled, pull = scale, virial
        else:
            pushed, push = scale, -virial
        if pulled < 1.04 * pushed:
            return pushed + (pulled - pushed) * (push / (push + pull) if push + pull > 0 else 0.5)
        if pushed and pulled < math.inf:
            scale = math.sqrt(pushed * pulled)
        else:
            scale = scale * factor if pushed else scale / factor
            factor = min(factor**1.5 if step else factor, 100.0)
    raise probe.give_up("the atoms do not settle at any distance")


def _breathing_units(probe: _Probe, shape: np.ndarray, scale: float) -> Units | None:
    """Units from the Morse curve with the packing's curvature and skew, which needs no isolated atom."""
    (low, inner), (energy, middle), (high, outer) = (
        probe.at(shape, scale * (1 + step)) for step in (-_BREATH, 0, _BREATH)
    )
    slopes = np.array([inner / (1 - _BREATH), middle, outer / (1 + _BREATH)])
    curvature = (slopes[2] - slopes[0]) / (2 * _BREATH)
    simpson = _BREATH / 12 * np.array([slopes @ [5, 8, -1], slopes @ [-1, 8, 5]])
    mismatch = np.abs(simpson - [energy - low, high - energy]).max()
    if not mismatch < 0.5 * curvature * _BREATH**2:
        return None
    skew = (slopes[2] - 2 * slopes[1] + slopes[0]) / _BREATH**2
    rho = float(np.clip(-skew / (3 * curvature), *_RANGES))
    bonds = sum(int((np.linalg.norm(shape[:i] - shape[i], axis=1) < 1.2).sum()) for i in range(len(shape)))
    stiffness = 2 * rho**2
    return Units(scale, float(curvature) / bonds / stiffness, energy, stiffness, probe.real.centre)


def find_units(
    potential: Potential,
    n: int,
    guess: float,
    centre: np.ndarray,
    length: float | None = None,
    energy: float | None = None,
) -> Calibration:
    """Calibrate on n atoms, from a rough neighbour distance. ``length`` and ``energy`` override the result."""
    probe, shape = _Probe(potential, centre), _compact_packing(n)
    potential.reset()
    units = None
    for attempt in range(6):  # one faulty call can spoil an attempt
        scale = _balanced_scale(probe, shape, (length or guess) * (1 + 0.02 * attempt))
        if (units := _breathing_units(probe, shape, scale)) is not None:
            break
    if units is None:
        raise probe.give_up("its gradients do not match its energies (forces are minus the gradient)")
    relaxed = relax(potential, units, Relax(shape, 0.02, _RELAXATION_CALLS))
    stretch = neighbour_distance(relaxed.positions) if math.isfinite(relaxed.energy) else 1.0
    length = length or units.length * (stretch if 0.7 < stretch < 1.3 else 1.0)
    energy = energy or units.energy
    stiffness = units.stiffness * units.energy / energy * (length / units.length) ** 2
    final = replace(units, length=length, energy=energy, stiffness=stiffness)
    return Calibration(final, probe.calls + relaxed.calls, probe.failures + relaxed.failures)
