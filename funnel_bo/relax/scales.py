"""Finding a potential's neighbour distance and bond energy from the potential itself.

Only gradients and energy differences are used, so a constant added to the energy changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from funnel_bo.potentials.calls import Ask, Call, Chain
from funnel_bo.relax import lbfgs
from funnel_bo.relax.chains import relaxation_chain
from funnel_bo.relax.requests import Relax, Units
from funnel_bo.structure.neighbours import neighbour_distance

_BREATH = 0.02
_MAX_BRACKETING_STEPS = 28
# A learned potential can have a hole just inside its wall, so the first steps inward are too short to jump that.
_CAREFUL_STEP = 1.08
_CAREFUL_STEPS = 4
_HOLE_PULL = 20.0  # times a well's strongest pull; inside the well, only a hole pulls harder
_PULL_PER_BOND = 2.0  # a typical pull of a stretched Morse bond, in its own depth
_SIGH = 0.002  # a stretch so slight that even a bumpy potential's slope holds over it
_ATTEMPTS = 6  # one faulty call can spoil an attempt
_RELAXATION_CALLS = 11
_RANGES = (3.0, 25.0)  # of the Morse curve that is fitted: rho = 3 is long for any material and 25 is short
_PLAUSIBLE_LENGTHS = (0.6, 1.5)  # of the one that was found; beyond them a sound cluster looks broken or collapsed
_USUAL_BOND = 0.5
_USUAL_CONTACT = 0.2  # a hydrogen bond
_USUAL_STIFFNESS = 50.0
_SHORTEST_LENGTH = 1.3  # the bonds of hydrogen would make every step too short


@dataclass(frozen=True)
class Calibration:
    units: Units | None  # None if the calls ran out
    lowest: Call | None  # of its calls


class _OutOfCalls(Exception):
    pass


class _NoScale(Exception):
    pass


class _FliesApart(_NoScale):
    """This shape does, though another may not."""


class _Probe:
    """Scales a shape about its centre, repeating the calls that fail."""

    def __init__(self, centre: np.ndarray) -> None:
        self.centre = centre
        self.error = ""
        self.lowest: Call | None = None
        self.pulls: list[float] = []  # of the calls outside the well

    def at(self, shape: np.ndarray, scale: float) -> Chain[Call]:
        positions = Units(scale, 1.0, centre=self.centre).real(shape)
        for _ in range(3):
            call = yield Ask(positions)
            if call is None:
                raise _OutOfCalls
            if not call.failed:
                if self.lowest is None or call.energy < self.lowest.energy:
                    self.lowest = call
                return call
            self.error = call.error
        return replace(call, gradient=np.full(shape.shape, math.nan))  # type: ignore[type-var,return-value]

    def refusal(self, name: str, reason: str) -> ValueError:
        cause = f"; a call failed with {self.error}" if self.error else ""
        return ValueError(f"cannot find the scales of {name}: {reason}{cause}")

    def virial(self, call: Call) -> float:
        """dE/d(log scale)."""
        return float((call.gradient * (call.positions - self.centre)).sum())


def _balanced_scale(probe: _Probe, shape: np.ndarray, guess: float, is_bumpy: bool) -> Chain[float]:
    """Where the shape stops being pulled in and starts being pushed out, approached from outside."""
    pushed = 0.0
    pulled = math.inf
    push = pull = math.nan
    scale = 1.1 * guess
    factor = _CAREFUL_STEP
    unanswered = 0
    has_weakened = False
    strongest = 0.0
    for step in range(_MAX_BRACKETING_STEPS):
        virial = probe.virial((yield from probe.at(shape, scale)))
        unanswered += math.isnan(virial)
        if unanswered == step + 1 == 3:
            raise _NoScale("it gave no finite energy for a compact cluster")
        if is_bumpy and has_weakened and pull < min(virial, strongest / 4):
            return pulled  # the pull all but vanished there; whatever lies further in is not this well
        if has_weakened and virial > _HOLE_PULL * strongest:
            virial = -math.inf  # the wall of the well lies between this hole and the last step
        has_weakened |= 0 < virial < pull
        strongest = max(strongest, virial)
        if virial > 0:
            probe.pulls.append(virial)
        # Where a weakening pull would vanish. The next step goes only a little past that.
        balance = scale - virial * (pulled - scale) / (pull - virial) if 0 < virial < pull else 0.0
        if virial >= 0:  # zero is beyond a cutoff
            pulled = scale
            pull = virial
        else:
            pushed = scale
            push = -virial
        if pulled < 1.05 * pushed:
            return pushed + (pulled - pushed) * (1 - pull / (push + pull) if push + pull > 0 else 0.5)
        if pushed and pulled < math.inf:
            scale = math.sqrt(pushed * pulled)
        else:
            scale = scale * factor if pushed else max(scale / factor, 0.98 * balance)
            factor = min(factor**1.7, 100.0) if step + 1 >= _CAREFUL_STEPS else factor
    raise _FliesApart("the atoms do not settle at any distance")


def _count_bonds(shape: np.ndarray) -> int:
    return sum(int((np.linalg.norm(shape[:i] - shape[i], axis=1) < 1.2).sum()) for i in range(len(shape)))


def _rough_units(probe: _Probe, shape: np.ndarray, scale: float) -> Chain[tuple[Units, Call] | None]:
    """For a curve too bumpy to have a curvature, though its slope is right: units from its typical pull."""
    first = yield from probe.at(shape, scale * (1 + _BREATH))
    second = yield from probe.at(shape, scale * (1 + _BREATH) * math.exp(_SIGH))
    expected = _SIGH * (probe.virial(first) + probe.virial(second)) / 2
    if not (probe.pulls and abs(second.energy - first.energy - expected) < 0.1 * abs(expected)):
        return None
    energy = float(np.median(probe.pulls)) / _PULL_PER_BOND / _count_bonds(shape)
    return Units(scale * (1 + _BREATH), energy, first.energy, centre=probe.centre), first


def _breathing_units(probe: _Probe, shape: np.ndarray, scale: float) -> Chain[tuple[Units, Call] | None]:
    """Units from the Morse curve with the shape's curvature and skew, which needs no isolated atom; and its middle."""
    stretches = 1 + _BREATH * np.array([-1, 0, 1])
    calls = []
    for stretch in stretches:
        calls.append((yield from probe.at(shape, scale * stretch)))
    slopes = np.array([probe.virial(call) for call in calls]) / stretches
    curvature = (slopes[2] - slopes[0]) / (2 * _BREATH)
    simpson = _BREATH / 12 * np.array([slopes @ [5, 8, -1], slopes @ [-1, 8, 5]])
    mismatch = np.abs(simpson - np.diff([call.energy for call in calls])).max()
    if not mismatch < 0.5 * curvature * _BREATH**2:
        return None
    skew = (slopes[2] - 2 * slopes[1] + slopes[0]) / _BREATH**2
    rho = float(np.clip(-skew / (3 * curvature), *_RANGES))
    stiffness = 2 * rho**2
    return Units(
        scale, float(curvature) / _count_bonds(shape) / stiffness, calls[1].energy, stiffness, probe.centre
    ), calls[1]


def _measured_units(probe: _Probe, shape: np.ndarray, guess: float) -> Chain[tuple[Units, float]]:
    """The units of the shape as it is, and the neighbour distance once it has relaxed a little."""
    for attempt in range(_ATTEMPTS):
        scale = yield from _balanced_scale(probe, shape, guess * (1 + 0.02 * attempt), is_bumpy=attempt > 0)
        breathing = yield from _breathing_units(probe, shape, scale)
        if breathing is None and attempt:
            breathing = yield from _rough_units(probe, shape, scale)
        if breathing is not None:
            break
    else:
        raise _NoScale("its gradients do not match its energies (forces are minus the gradient)")
    units, middle = breathing
    known = (0.0, middle.gradient * (units.length / units.energy))
    relaxed = yield from relaxation_chain(units, Relax(shape, 0.02, _RELAXATION_CALLS, known=known))
    if relaxed.status == lbfgs.OUT_OF_CALLS and relaxed.calls < _RELAXATION_CALLS:
        raise _OutOfCalls
    stretch = neighbour_distance(relaxed.positions) if math.isfinite(relaxed.energy) else 1.0
    return units, units.length * (stretch if 0.7 < stretch < 1.3 else 1.0)


def assumed_units(
    guess: float, has_bonds: bool, centre: np.ndarray, length: float | None = None, energy: float | None = None
) -> Units:
    """In Angstrom and eV, for molecules and supports, which cannot be scaled to measure them.

    ``has_bonds`` says whether the search makes and breaks bonds, and not only contacts between molecules.
    """
    usual = _USUAL_BOND if has_bonds else _USUAL_CONTACT
    return Units(length or max(guess, _SHORTEST_LENGTH), energy or usual, 0.0, _USUAL_STIFFNESS, centre)


def calibrate(
    name: str,
    shapes: Sequence[np.ndarray],
    guess: float,
    centre: np.ndarray,
    length: float | None = None,
    energy: float | None = None,
) -> Chain[Calibration]:
    """Calibrate on the first of the shapes that holds together. Each is centred, with neighbours 1 apart.

    ``guess`` is a rough neighbour distance. ``length`` and ``energy`` override what is found.
    """
    probe = _Probe(centre)
    reason = ""
    for shape in shapes:
        try:
            units, found = yield from _measured_units(probe, shape, length or guess)
        except _OutOfCalls:
            return Calibration(None, probe.lowest)
        except _FliesApart as failure:
            reason = f"{failure}, so give both length_scale and energy_scale"
            continue
        except _NoScale as failure:
            raise probe.refusal(name, str(failure)) from None
        if length is not None and not _PLAUSIBLE_LENGTHS[0] < length / found < _PLAUSIBLE_LENGTHS[1]:
            raise ValueError(f"length_scale cannot be {length:g}: under {name}, neighbours are {found:.3g} apart")
        length = length or found
        energy = energy or units.energy
        stiffness = units.stiffness * units.energy / energy * (length / units.length) ** 2
        return Calibration(replace(units, length=length, energy=energy, stiffness=stiffness), probe.lowest)
    if length is not None and energy is not None and probe.lowest is not None:
        return Calibration(Units(length, energy, probe.lowest.energy, centre=centre), probe.lowest)
    raise probe.refusal(name, reason)
