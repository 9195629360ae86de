import math
import pickle

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from funnel_bo.hmc import UnevenWeightsWarning, sample
from funnel_bo.potentials import LennardJones, Potential
from funnel_bo.rff import LocalRFFModel, RFFModel

from molecules import SHAPE, frames

DIMER = torch.tensor([[0, 0, 0], [1.12, 0, 0]], dtype=torch.float64)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def square(x):
    return x.square().flatten(1).sum(1)


def bond(x):
    return (x[..., 0, :] - x[..., 1, :]).norm(dim=-1)


@pytest.fixture(scope="module")
def well():
    stiffness = leaf(2.0)
    kT = leaf(0.5)
    return sample(lambda x: 0.5 * stiffness * square(x), torch.zeros(512, 2), kT, 120, n_warmup=60), stiffness, kT


def test_gradients_in_a_harmonic_well(well):
    chains, stiffness, kT = well
    gradients, errors = chains.gradient_and_error(square, [stiffness, kT])
    # <x^2> = 2 kT / k.
    for gradient, error, exact in zip(gradients, errors, (-0.25, 1.0), strict=True):
        assert abs(gradient - exact) < 4 * error < 0.15 * abs(exact)
    average = chains.average(square)
    torch.testing.assert_close(torch.autograd.grad(average, [stiffness, kT]), gradients)
    torch.testing.assert_close(average, chains.positions.square().sum(-1).mean())
    assert abs(average - 0.5) < 4 * chains.standard_error(square) < 0.03


def test_an_observable_with_its_own_parameters(well):
    chains, stiffness, kT = well
    # Equipartition: the mean energy is kT whatever the stiffness, so the two terms of its gradient cancel.
    by_stiffness, by_kT = torch.autograd.grad(chains.mean_energy(), [stiffness, kT])
    assert abs(by_stiffness) < 0.02 and by_kT.item() == pytest.approx(chains.heat_capacity().item())
    assert by_kT.item() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("n_chains", [2, 16])
def test_standard_errors_match_the_spread_between_runs(n_chains):
    stiffness = leaf(1.0)
    rows = []
    chains = sample(lambda x: 0.5 * stiffness * square(x), torch.zeros(n_chains, 1), 1.0, 1, n_warmup=50, max_steps=2)
    for _ in range(20):
        chains = chains.continued(320 // n_chains)
        rows.append(
            [chains.average(square), chains.standard_error(square), *chains.gradient_and_error(square, stiffness)]
        )
    average, average_error, gradient, gradient_error = torch.tensor([[x.item() for x in row] for row in rows]).T
    # Twenty runs fix a standard deviation to 16%.
    assert 0.55 < average.std() / average_error.square().mean().sqrt() < 1.6
    assert 0.55 < gradient.std() / gradient_error.square().mean().sqrt() < 1.6


def test_a_built_in_potential_against_quadrature():
    def exact(epsilon, sigma, kT):
        def weight(r):
            wall = 0.2 * (max(r / 2 - 1, 0) / 0.03) ** 2
            return r**2 * math.exp(-(4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6) + wall) / kT)

        return quad(lambda r: r * weight(r), 0.8, 2.5)[0] / quad(weight, 0.8, 2.5)[0]

    point = np.array([1.0, 1.0, 0.2])
    epsilon, sigma, kT = inputs = [leaf(value) for value in point]
    chains = sample(LennardJones(epsilon, sigma), DIMER.expand(256, 2, 3), kT, 150, n_warmup=100, confine=1.0)
    assert abs(chains.average(bond) - exact(*point)) < 4 * chains.standard_error(bond) < 0.02
    for step, gradient, error in zip(1e-4 * np.eye(3), *chains.gradient_and_error(bond, inputs), strict=True):
        slope = (exact(*(point + step)) - exact(*(point - step))) / 2e-4
        assert abs(gradient - slope) < 4 * error < 0.3 * abs(slope)


def test_samples_follow_changed_parameters_until_the_weights_are_uneven():
    stiffness = leaf(1.0)
    chains = sample(lambda x: 0.5 * stiffness * square(x), torch.zeros(64, 4), 1.0, 60, n_warmup=40)
    assert chains.effective_share().item() == pytest.approx(1)
    stiffness.data.fill_(1.5)
    # For Gaussians the share is (2 k - 1)^(d / 2) / k^d.
    assert chains.effective_share().item() == pytest.approx(4 / 1.5**4, abs=0.03)
    for average in (chains.average(square), chains.continued(40).positions.square().sum(-1).mean()):
        assert average.item() == pytest.approx(4 / 1.5, rel=0.06)
    colder = chains.average(square, [1.0, 0.8], potential=lambda x: 0.5 * square(x))
    assert colder.tolist() == pytest.approx([4, 3.2], rel=0.06)
    stiffness.data.fill_(20.0)
    with pytest.warns(UnevenWeightsWarning, match="too uneven"):
        chains.average(square)


def test_a_subclass_that_knows_only_its_gradient_still_trains():
    class Spring(Potential):
        stiffness = leaf(4.0)

        def energy_and_gradient(self, positions):
            return 0.5 * self.stiffness * positions.square().sum((-1, -2)), self.stiffness * positions

    gradient, error = sample(Spring(), torch.ones(64, 1, 3), 1.0, 60, n_warmup=40).gradient_and_error(
        square, Spring.stiffness
    )
    assert abs(gradient + 3 / 16) < 4 * error < 0.06


def test_a_models_weights_get_the_covariance_formula():
    model = RFFModel.fit(frames(60), n_features=20, steps=5)
    chains = sample(model, torch.tensor(SHAPE).expand(128, 5, 3), 0.01, 60, n_warmup=20, max_steps=3)
    (gradient,) = torch.autograd.grad(chains.average(bond), model.weights)  # enough samples to be done in chunks
    x = chains.positions.flatten(0, 1)
    (covariance,) = torch.autograd.grad(((bond(x) - bond(x).mean()) * model(x)).mean(), model.weights)
    torch.testing.assert_close(gradient, -covariance / 0.01, rtol=1e-5, atol=1e-9)


def test_the_local_model_is_sampled_and_trained_like_the_molecular_one():
    train = frames(12)
    model = LocalRFFModel.fit(train, n_features=10)
    chains = sample(model, train[:4], 0.01, 5, n_warmup=5, max_steps=3)
    (gradient,) = torch.autograd.grad(chains.average(bond), model.weights)
    x = chains.positions.flatten(0, 1)
    (covariance,) = torch.autograd.grad(((bond(x) - bond(x).mean()) * model(train[0], x)).mean(), model.weights)
    torch.testing.assert_close(gradient, -covariance / 0.01, rtol=1e-4, atol=1e-7)
    assert gradient.abs().max() > 1e-4


def test_a_continued_run_is_an_unbroken_one():
    start = torch.tensor([[0, 0, 0], [1.1, 0, 0], [0.5, 1, 0]]).expand(3, 3, 3)
    whole, first = (sample(LennardJones(), start, 0.1, n, seed=2, n_warmup=30, frozen=[0]) for n in (20, 12))
    rest = pickle.loads(pickle.dumps(first)).continued(8)
    assert torch.equal(torch.cat([first.positions, rest.positions]), whole.positions)
    assert rest.step_size == first.step_size and torch.equal(rest.mass, first.mass)
    assert torch.equal(first.continued(8).energy, rest.energy) and rest.evaluations < first.evaluations / 3


def test_misuse_is_named(well):
    chains, stiffness, _ = well
    with pytest.raises(ValueError, match="a value for each leading row"):
        chains.average(lambda x: x.sum())
    with pytest.raises(ValueError, match="kT must be positive"):
        chains.average(square, -1.0)
    with pytest.raises(ValueError, match="one number"):
        chains.gradient_and_error(lambda x: x, stiffness)
