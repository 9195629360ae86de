import numpy as np
import pytest
import torch
from ase import Atoms
from scipy.optimize import minimize

from funnel_bo.oracle.opening import open_oracle
from funnel_bo.potentials import LennardJones, as_potential
from funnel_bo.relax import lbfgs
from funnel_bo.relax.chains import relaxation_chain
from funnel_bo.relax.requests import Relax, Units, run
from funnel_bo.relax.scales import calibrate
from funnel_bo.system.packings import close_packing, packings

from calculators import Salt
from clusters import MACKAY, ModelCalculator, torch_lennard_jones

START = MACKAY - MACKAY.mean(0) + np.random.default_rng(0).normal(0, 0.06, MACKAY.shape)
UNITS = Units(1.1, 0.9)


def driven(source, formula, chain):
    """The chain's result, and its calls."""
    atoms = Atoms(formula)
    with open_oracle(source, as_potential(source, atoms), atoms) as oracle:
        return oracle.drive([chain])[0].result, oracle.calls


def calibrated(source, formula, guess, *scales):
    return driven(source, formula, calibrate("it", packings(Atoms(formula).numbers), guess, np.zeros(3), *scales))


@pytest.mark.parametrize("source", [LennardJones(), torch_lennard_jones, ModelCalculator()])
def test_relaxation_reaches_scipys_minimum_in_fewer_calls(source):
    def objective(flat):
        energy, gradient = LennardJones().evaluate(flat.reshape(1, -1, 3))
        return energy[0], gradient.ravel()

    ours, calls = driven(source, "Ar55", relaxation_chain(UNITS, Relax(START, 1e-10, 500)))
    theirs = minimize(objective, UNITS.length * START.ravel(), jac=True, method="L-BFGS-B", tol=1e-12)
    assert ours.status == lbfgs.CONVERGED and ours.calls == len(calls) < theirs.nfev
    assert UNITS.real_energy(ours.energy) == pytest.approx(theirs.fun, abs=1e-7)
    near = [call.energy < theirs.fun + 2 * lbfgs.REACHED for call in calls]
    assert near[ours.reached_at - 1] and not any(near[: ours.reached_at - 3])


def test_procedures_in_step_match_one_at_a_time():
    def procedure(start):
        return (yield Relax(start, 1e-6, 500))

    starts = [START, close_packing(55)]
    together = dict(run(LennardJones(), UNITS, [procedure(start) for start in starts]))
    for index, start in enumerate(starts):
        ((_, alone),) = run(LennardJones(), UNITS, [procedure(start)])
        assert (alone.energy, alone.calls) == (together[index].energy, together[index].calls)


def test_noise_in_the_last_bits_does_not_change_the_path():
    class Unsteady(LennardJones):
        def evaluate(self, positions):
            energy, gradient = super().evaluate(positions)
            return energy * (1 + 2e-16), gradient + np.random.default_rng(0).normal(0, 1e-15, gradient.shape)

    paths = [
        driven(source, "Ar55", relaxation_chain(UNITS, Relax(START, 1e-6, 500)))[1]
        for source in (LennardJones(), Unsteady())
    ]
    assert np.array_equal(*([call.positions for call in path] for path in paths))


@pytest.mark.parametrize(
    ("epsilon", "sigma", "offset"), [(1, 1, 0), (0.0104, 3.4, -5e4), (1.6e-21, 3.4e-10, 0), (120, 340, 9)]
)
def test_scales_follow_any_units(epsilon, sigma, offset):
    calculator = ModelCalculator(epsilon, sigma, offset)
    calibration, calls = calibrated(calculator, "Ar38", 2.0)
    assert calibration.units.length / sigma == pytest.approx(1.105, rel=0.01)
    assert calibration.units.energy / epsilon == pytest.approx(0.9, rel=0.15)
    assert len(calls) == calculator.calls < 80


@pytest.mark.parametrize("formula", ["Na16Cl16", "Na18Cl18", "Na32Cl32", "Cl7Na6"])
def test_the_scales_of_a_salt(formula):
    units = calibrated(Salt(), formula, 2.68)[0].units
    assert 2.5 < units.length < 2.9 and 0.1 < units.energy < 3


def holed(positions, bumps=0.0):
    """Like SevenNet on platinum: a bumpy well, a thin wall, and behind that a hole."""
    r = torch.pdist(positions)
    u = torch.exp(4 * (1 - r / 2.65))
    return ((0.6 + bumps * torch.sin(60 * r)) * u * (u - 2) - 1e7 * torch.sigmoid((1.7 - r) / 0.035)).sum()


@pytest.mark.parametrize("bumps", [0.0, 0.01])
@pytest.mark.parametrize("guess", [2.5, 2.72, 3.0, 3.3])
def test_a_hole_just_inside_the_wall_does_not_set_the_scales(bumps, guess):
    units = calibrated(lambda positions: holed(positions, bumps), "Pt13", guess)[0].units
    assert units.length == pytest.approx(2.6, abs=0.3) and 0.1 < units.energy < 5


def test_a_relaxation_into_a_hole_is_given_up_quickly():
    start = close_packing(13)
    start[0] += 0.15 * (start[np.linalg.norm(start - start[0], axis=1).argsort()[1]] - start[0])
    relaxed, calls = driven(holed, "Pt13", relaxation_chain(Units(2.6, 0.6, -25.0), Relax(start, 1e-6, 500)))
    assert relaxed.status == lbfgs.FAILED and len(calls) < 25


def test_given_scales_serve_where_none_can_be_found():
    def repulsive(positions):
        return torch.pdist(positions).reciprocal().sum()

    with pytest.raises(ValueError, match="do not settle.*give both"):
        calibrated(repulsive, "Ar5", 1.0)
    units = calibrated(repulsive, "Ar5", 1.0, 1.5, 0.2)[0].units
    assert (units.length, units.energy) == (1.5, 0.2)


def test_forces_of_the_wrong_size_are_named():
    class Halved(LennardJones):
        def evaluate(self, positions):
            energy, gradient = super().evaluate(positions)
            return energy, gradient / 27.2

    with pytest.raises(ValueError, match="gradients do not match"):
        calibrated(Halved(), "Ar13", 1.0)
