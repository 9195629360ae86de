import math

import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.cluster import Icosahedron
from scipy.spatial.distance import pdist

from funnel_bo.hmc import UnevenWeightsWarning, mbar, sample, temper
from funnel_bo.hmc.confinement import Sphere, roomy_radius
from funnel_bo.hmc.exchange import Exchanges
from funnel_bo.hmc.integrator import State
from funnel_bo.potentials import LennardJones
from funnel_bo.rff import RFFModel

from molecules import SHAPE, frames

LJ13 = torch.tensor(Icosahedron("Ar", 2, latticeconstant=1.53).positions)
KTS = np.geomspace(0.1, 2, 8)


def double_well(x, tilt=0.1):
    """The barrier is 30 kT on the coldest rung."""
    return (3 * (x**2 - 1) ** 2 + tilt * x).sum(1)


def exactly(observable, kT, tilt=0.1):
    x = torch.linspace(-3, 3, 4001, dtype=torch.float64)[:, None]
    return torch.softmax(-double_well(x, tilt) / kT, 0) @ observable(x).double()


def on_the_right(x):
    return x[:, 0] > 0


@pytest.fixture(scope="module")
def tilt():
    return torch.tensor(0.1, dtype=torch.float64, requires_grad=True)


@pytest.fixture(scope="module")
def ladder(tilt):
    return temper(lambda x: double_well(x, tilt), torch.ones(1), KTS, 1500, max_steps=10)


@pytest.mark.parametrize("kT", [0.1, 0.27, 1.5])
def test_pooled_averages_between_the_rungs_match_quadrature(ladder, kT):
    error = ladder.average(on_the_right, kT) - exactly(on_the_right, kT)
    assert abs(error) < 4 * ladder.standard_error(on_the_right, kT) < 0.15
    mean = exactly(double_well, kT)
    assert abs(ladder.mean_energy(kT) - mean) < 4 * ladder.standard_error(double_well, kT)
    heat = exactly(lambda x: (double_well(x) - mean) ** 2, kT) / kT**2
    assert abs(ladder.heat_capacity(kT) - heat) < 4 * ladder.heat_capacity_error(kT) < 0.3 * heat


def test_pooled_averages_have_gradients(ladder, tilt):
    kT = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(exactly(on_the_right, kT, tilt), [kT, tilt])
    for exact, gradient, error in zip(expected, *ladder.gradient_and_error(on_the_right, [kT, tilt], kT), strict=True):
        assert abs(gradient - exact) < 4 * error < 0.6 * abs(exact)


def test_each_rung_is_tuned_and_replicas_travel(ladder):
    assert ladder.positions.shape == (1500, 8, 1) and ladder.mean_energy().shape == (8,)
    assert ladder.round_trips > 100 and ladder.exchange_acceptance.min() > 0.6
    assert ladder.acceptance.min() > 0.7 and len(ladder.step_sizes.unique()) == 8


def test_round_trips_of_replicas_that_always_trade():
    exchanges = Exchanges(np.arange(1.0, 5), np.zeros((1, 1), int), np.random.default_rng(0))
    state = State(torch.arange(4.0)[:, None], torch.zeros(4), torch.zeros(4, 1))
    for _ in range(16):
        state = exchanges(state)
    exchanges.reset_counts()
    for _ in range(80):
        state = exchanges(state)
    # Each of four replicas takes eight turns to go up and down.
    assert exchanges.round_trips == 40 and state.positions.flatten().tolist() == [0, 1, 2, 3]


def test_mbar_finds_the_free_energies_of_a_harmonic_solid():
    kT = np.geomspace(0.1, 0.4, 6)
    energy = torch.tensor(np.random.default_rng(0).gamma(15, kT, (4000, 6)))
    for guess in (None, torch.zeros(6, dtype=torch.float64)):
        free_energies = mbar.solve(energy, torch.tensor(kT), guess)
        np.testing.assert_allclose(free_energies - free_energies[0], -15 * np.log(kT / kT[0]), atol=0.08)


def test_a_gap_in_the_ladder_is_not_bridged_in_silence():
    ladder = temper(lambda x: x.square().sum(1), torch.zeros(200), [0.1, 1.0], 100, n_warmup=50, max_steps=8)
    assert ladder.exchange_acceptance < 1e-6 and ladder.mean_energy().tolist() == pytest.approx([10, 100], rel=0.1)
    with pytest.warns(UnevenWeightsWarning):
        ladder.mean_energy(0.3)


def test_lj13_melts_where_it_should():
    ladder = temper(LennardJones(), LJ13, np.geomspace(0.18, 0.4, 24), 700, max_steps=32)
    kT = np.linspace(0.2, 0.38, 37)
    assert 0.265 <= kT[ladder.heat_capacity(kT).argmax()] <= 0.305 and ladder.radius < 2.6


def test_a_continued_ladder_is_an_unbroken_one_whatever_the_default_device():
    def run(n_samples):
        return temper(LennardJones(), LJ13, [0.1, 0.12, 0.15], n_samples, n_warmup=25, thin=2, max_steps=4, frozen=[0])

    with torch.device("meta"):
        rest = run(7).continued(5)
        error = rest.heat_capacity_error(0.11)
    assert torch.equal(rest.positions, run(12).positions[7:]) and error > 0


def test_a_models_like_atoms_trade_places_unless_frozen():
    model = RFFModel.fit(frames(100), n_features=20, steps=5)
    options = {"n_warmup": 20, "max_steps": 3}
    ladder = temper(model, SHAPE, [0.01, 0.012], 200, frozen=[0, 4], **options)
    handedness = torch.linalg.det(ladder.positions[..., 1:4, :]).sign()
    assert abs(handedness.mean()) < 0.2
    torch.testing.assert_close(model(ladder.positions), ladder.energy, rtol=0, atol=1e-8)
    held = temper(model, SHAPE, [0.01, 0.012], 20, frozen=[1], **options)
    assert (held.positions[:, :, 1].numpy() == SHAPE[1]).all()


def test_a_hot_cluster_stays_together_unless_it_is_let_go():
    def reach(**options):
        x = sample(LennardJones(), LJ13.expand(4, 13, 3), 1.0, 60, n_warmup=60, **options).positions
        return (x - x.mean(-2, keepdim=True)).norm(dim=-1).max()

    assert reach() < 2.7 and reach(confine=math.inf) > 6


def test_springs_are_not_confined():
    def spring(x):
        return 0.5 * (x[:, 0] - x[:, 1]).square().sum(-1)

    chains = sample(spring, torch.tensor([[0, 0, 0], [0.1, 0, 0]]).expand(64, 2, 3), 1.0, 60, n_warmup=40)
    assert chains.radius == math.inf and chains.energy.mean().item() == pytest.approx(1.5, rel=0.08)


def test_a_folded_molecule_has_room_to_stretch():
    turns = torch.arange(20) * 0.55
    coil = torch.stack([1.8 * turns.cos(), 1.8 * turns.sin(), 0.25 * turns], 1).numpy()
    assert roomy_radius(coil) > 9.5 * pdist(coil[:2])[0] and roomy_radius(molecule("H2O").positions) < 2


def test_the_spheres_gradient_is_that_of_its_energy():
    sphere = Sphere.at(0.9, 0.3)
    x = LJ13[None, :9].clone().requires_grad_()
    distance = (x - x.mean(1, keepdim=True)).norm(dim=-1)
    energy = 0.3 * ((distance - 0.9).relu() / 0.027).square().sum(1)
    got = sphere.added_to(x.new_zeros(1), torch.zeros_like(x), x.detach())
    torch.testing.assert_close(got, (energy, torch.autograd.grad(energy.sum(), x)[0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kTs": [0.2, 0.1]}, "rising"),
        ({"kTs": 0.2}, "2 to 1,000"),
        ({"kTs": [0, 0.1]}, "kTs must be positive"),
        ({"positions": LJ13.expand(2, 13, 3)}, "one for each of 3 rungs"),
        ({"n_samples": 10**8}, "at most"),
        ({"thin": 0}, "thin"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        temper(**{"potential": LennardJones(), "positions": LJ13, "kTs": [0.1, 0.2, 0.3], **arguments})


def test_there_is_no_extrapolation(ladder):
    with pytest.raises(ValueError, match="within the ladder"):
        ladder.heat_capacity(0.09)
