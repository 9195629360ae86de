import numpy as np
import pytest
import torch
from ase import Atoms
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from pyro.infer import MCMC, NUTS
from pyro.ops import stats

from funnel_bo.hmc import sample
from funnel_bo.hmc.diagnostics import effective_sample_size, split_r_hat
from funnel_bo.hmc.integrator import State, leapfrog
from funnel_bo.potentials import LennardJones
from funnel_bo.rff import RFFModel

from clusters import LJ_MINIMA, ModelCalculator
from molecules import SHAPE, frames

LJ13 = torch.tensor(Icosahedron("Ar", 2, latticeconstant=1.53).positions)


def trajectory(state, momentum, step, n_steps):
    return leapfrog(LennardJones().energy_and_gradient, state, momentum, torch.full_like(momentum, step), 0.1, n_steps)


def test_leapfrog_is_reversible_and_second_order():
    x = LJ13[None]
    momentum = torch.tensor(np.random.default_rng(0).normal(size=(1, 13, 3)))
    start = State(x, *LennardJones().energy_and_gradient(x))
    end, final = trajectory(start, momentum, 0.005, 20)
    back, returned = trajectory(end, -final, 0.005, 20)
    torch.testing.assert_close((back.positions, -returned), (x, momentum), rtol=0, atol=1e-11)
    errors = []
    for n_steps in (20, 40):
        end, final = trajectory(start, momentum, 0.02 / n_steps, n_steps)
        errors.append((end.energy - start.energy) / 0.1 + 0.5 * (final.square() - momentum.square()).sum())
    assert (errors[0] / errors[1]).item() == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_moments_of_a_badly_scaled_gaussian(shape, device):
    std = torch.logspace(-2, 1, 6, dtype=torch.float64, device=device).view(shape)
    chains = sample(lambda x: (((x - 3) / std) ** 2).flatten(1).sum(1), (3 + std).expand(32, *shape), 2.0, 200)
    scores = ((chains.positions - 3) / std).flatten(0, 1)
    # 6,400 draws: over four standard errors even if only a third are effective.
    assert scores.mean(0).abs().max() < 0.1 and (scores.std(0) - 1).abs().max() < 0.07
    assert chains.r_hat < 1.03 and 0.7 < chains.acceptance.mean() < 0.95 and not chains.divergences.any()


def test_equipartition_in_a_cold_cluster_that_stays_in_place():
    chains = sample(LennardJones(), LJ13.expand(16, 13, 3), 0.01, 200)
    assert (chains.energy.mean().item() - LJ_MINIMA[13]) / 0.01 == pytest.approx(33 / 2, rel=0.03)
    assert (chains.positions - LJ13).abs().max() < 0.15 and chains.structure_r_hat < 1.05
    torch.testing.assert_close(LennardJones()(chains.positions), chains.energy)


def test_a_calculator_with_fixed_atoms_and_failures():
    atoms = Atoms("Ar3", [[0, 0, 0], [1.12, 0, 0], [0.56, 0.97, 0]], constraint=FixAtoms([0, 1]))
    chains = sample(
        ModelCalculator(fault="raise", rate=0.01, after=50), [atoms] * 4, 0.01, 150, n_warmup=50, max_steps=6
    )
    assert (chains.positions[:, :, :2].numpy() == atoms.positions[:2]).all() and chains.divergences.sum() > 0
    assert (chains.energy.mean().item() + 3) / 0.01 == pytest.approx(1, abs=0.3)  # two bonds vibrate


def test_a_non_finite_energy_is_a_rejection_and_a_divergence():
    def half_normal(x):
        return (0.5 * x**2).where(x > 0, -torch.inf).sum(1)

    chains = sample(half_normal, torch.ones(64, 1), 1.0, 300, max_steps=4)
    assert chains.positions.min() > 0 and chains.divergences.sum() > 0
    assert chains.positions.mean().item() == pytest.approx((2 / np.pi) ** 0.5, abs=0.05)


def test_a_hot_cluster_can_be_confined():
    positions = sample(LennardJones(), LJ13.expand(4, 13, 3), 2.0, 100, confine=2.5, n_warmup=60).positions
    assert 2.3 < (positions - positions.mean(-2, keepdim=True)).norm(dim=-1).max() < 2.8


def test_a_seed_gives_one_result_whatever_the_default_device():
    first = sample(LennardJones(), LJ13, 0.05, 10, seed=3, n_warmup=25)
    with torch.device("meta"):
        again = sample(LennardJones(), LJ13, 0.05, 10, seed=3, n_warmup=25)
    assert torch.equal(first.positions, again.positions) and first.positions.shape == (10, 1, 13, 3)


def test_diagnostics_on_an_autoregression():
    rng = np.random.default_rng(0)
    draws = torch.zeros(2000, 16, dtype=torch.float64)
    for index in range(1, 2000):
        draws[index] = 0.8 * draws[index - 1] + torch.tensor(rng.normal(size=16))
    assert effective_sample_size(draws).item() == pytest.approx(32_000 * 0.2 / 1.8, rel=0.12)
    draws[:, 0] += 4
    assert (
        split_r_hat(draws).item() == pytest.approx(stats.split_gelman_rubin(draws.T).item())
        and split_r_hat(draws) > 1.1
    )


def test_agrees_with_pyros_nuts_on_a_fitted_model():
    model = RFFModel.fit(frames(100), n_features=30, steps=20)
    start = torch.tensor(SHAPE)
    ours = sample(model, start.expand(16, 5, 3), 0.02, 150, n_warmup=80)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kernel = NUTS(potential_fn=model.pyro_potential(0.02, start), max_tree_depth=4)
        nuts = MCMC(kernel, 300, 100, initial_params={"positions": start}, disable_progbar=True)
        nuts.run()
    theirs = model(nuts.get_samples()["positions"])
    error = theirs.std() / stats.effective_sample_size(theirs[None]).sqrt()
    assert (ours.energy.mean() - theirs.mean()).abs() < 4 * error < 0.03 and ours.wall_share < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kT": 0}, "kT must be positive"),
        ({"n_samples": 10**9}, "at most"),
        ({"positions": torch.zeros(2, 13, 3)}, "not finite at the start of chain 0"),
        ({"positions": torch.zeros(2, 13, 2)}, "shape"),
        ({"frozen": [13]}, "frozen"),
        ({"potential": ModelCalculator()}, "elements"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"potential": LennardJones(), "positions": LJ13, "kT": 0.1, **arguments})
