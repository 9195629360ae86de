import numpy as np
import pytest
import torch
from scipy import stats

from funnel_bo.stopping import LCModelStopper
from funnel_bo.stopping.families import FAMILIES
from funnel_bo.stopping.likelihood import WALK_WIDTH, CurveLikelihood
from funnel_bo.stopping.posterior import extrapolate, sample_states

# The published forms, written out without reference to the package's.
CURVES = {
    "lin2": lambda z, k: 0.1 + 0.01 * k * z,
    "loglin2": lambda z, k: -np.exp(0.5 - 0.4 * k * np.log(z)),
    "loglin3": lambda z, k: -np.exp(np.polyval([0.03, -0.5 * k, 0.5], np.log(z))),
    "loglin4": lambda z, k: -np.exp(np.polyval([0.01, -0.06, -0.3 * k, 0.5], np.log(z))),
    "pow3": lambda z, k: 0.9 - 0.7 * z ** (-0.6 * k),
    "mmf4": lambda z, k: (0.1 * 8 * k + 0.9 * z**1.3) / (8 * k + z**1.3),
    "vapor3": lambda z, k: np.exp(-0.5 - 1.5 * k / z + 0.08 * np.log(z)),
    "logloglin2": lambda z, k: np.log(0.4 * k * np.log(z) + 1.2),
    "ilog2": lambda z, k: 1.0 - 0.5 * k / np.log(z + 1),
    "hill3": lambda z, k: 0.9 * z**1.4 / ((5 * k) ** 1.4 + z**1.4),
    "logpow3": lambda z, k: 0.8 / (1 + (z / np.exp(1.5 * k)) ** -1.2),
    "pow4": lambda z, k: 0.9 - (0.4 * k * z + 1.1) ** -0.9,
    "exp4": lambda z, k: 0.9 - np.exp(-0.1 - 0.3 * k * z**0.7),
    "janoschek4": lambda z, k: 0.85 - 0.75 * np.exp(-0.1 * k * z**1.1),
    "weibull4": lambda z, k: 0.85 - 0.75 * np.exp(-((0.12 * k * z) ** 0.8)),
}
STEPS = np.arange(1.0, 21)


def test_every_family_has_a_witness():
    assert CURVES.keys() == FAMILIES.keys() and len(CURVES) == 15


@pytest.mark.parametrize("name", CURVES)
def test_each_family_extrapolates_its_own_curves(name):
    rng = np.random.default_rng(0)
    inside = 0
    for k in rng.uniform(0.7, 1.4, 10):
        values = CURVES[name](STEPS, k)
        end = CURVES[name](50.0, k)
        exact = extrapolate(FAMILIES[name], STEPS, values, 50, 0)
        assert np.median(exact) == pytest.approx(end, abs=2e-3)
        noisy = extrapolate(FAMILIES[name], STEPS, values + rng.normal(0, 0.003, 20), 50, 0)
        low, high = np.quantile(noisy, [0.05, 0.95])
        inside += low < end < high
        assert high - low < 0.2
    assert inside >= 8


def dense_posterior(values, exponent_state, walk_state):
    """pow3 by a dense solve: the log density of one state, and the centre and scale of its Student's t."""
    z = np.arange(1.0, len(values) + 1)
    back = np.log(z[-1] / z)
    walk = np.exp(WALK_WIDTH * walk_state)
    degrees = len(z) - 2
    shape = np.append(z, 50.0) ** (-0.6 * np.exp(0.6 * exponent_state))
    shape -= shape[-2]
    design = np.stack([np.ones_like(shape), shape / np.linalg.norm(shape[:-1])], 1)
    covariance = np.diag(z[-1] / z) + walk * np.minimum(back, back[:, None])
    x = design[:-1]
    inverse = np.linalg.inv(covariance)
    information = x.T @ inverse @ x
    weights = np.linalg.solve(information, x.T @ inverse @ values)
    misfit = (values - x @ weights) @ inverse @ (values - x @ weights)
    volume = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]
    variance = 1 + walk * np.log(50 / z[-1]) + design[-1] @ np.linalg.solve(information, design[-1])
    density = -0.5 * (volume + degrees * np.log(misfit) + exponent_state**2 + walk_state**2)
    return density, design[-1] @ weights, np.sqrt(variance * misfit / degrees)


@pytest.mark.parametrize("count", [5, 12])
def test_the_posterior_agrees_with_quadrature(count):
    values = CURVES["pow3"](STEPS[:count], 1.0) + np.random.default_rng(1).normal(0, 0.006, count)
    grid = np.stack(np.meshgrid(np.linspace(-4, 4, 161), np.linspace(-4, 4, 25)), -1).reshape(-1, 2)
    density, centre, scale = np.array([dense_posterior(values, *state) for state in grid]).T
    weights = np.exp(density - density.max()) / np.exp(density - density.max()).sum()
    likelihood = CurveLikelihood(FAMILIES["pow3"], STEPS[:count], values, 50)
    states = torch.cat([sample_states(likelihood, np.random.default_rng(seed)) for seed in range(10)]).numpy()
    spread = np.sqrt(weights @ (grid - weights @ grid) ** 2)
    # About 1,000 independent draws: the tolerances are three to four standard errors.
    assert np.all(np.abs(states.mean(0) - weights @ grid) < 0.12 * spread)
    assert states.std(0) == pytest.approx(spread, rel=0.12)
    draws = np.concatenate([extrapolate(FAMILIES["pow3"], STEPS[:count], values, 50, seed) for seed in range(10)])
    for level in 0.1, 0.5, 0.9:
        exact = weights @ stats.t.cdf(np.quantile(draws, level), count - 2, centre, scale)
        assert exact == pytest.approx(level, abs=0.025)


@pytest.mark.parametrize("name", FAMILIES)
def test_forecasts_follow_the_units_and_the_offset(name):
    def forecast(scale, shift):
        noise = np.random.default_rng(0).normal(0, 0.01, 50)
        rival = scale * (CURVES["mmf4"](np.arange(1.0, 51), 1.0) + noise) + shift
        trial = LCModelStopper(50, lc_model=name).with_history([(range(1, 51), rival)])
        for step in range(1, 9):
            trial.observe(step, scale * (CURVES["mmf4"](step, 1.3) + noise[-step]) + shift)
        return (np.array(trial.predict().interval()) - shift) / scale

    shift = -300.0 if FAMILIES[name].has_offset else 0.0
    assert forecast(1e-9, 0) == pytest.approx(forecast(1, 0), abs=1e-4)
    assert forecast(1e3, shift) == pytest.approx(forecast(1, 0), abs=1e-4)


def test_every_point_of_a_long_curve_counts():
    steps = np.arange(1.0, 3001)
    values = CURVES["pow3"](steps, 1.0) + np.random.default_rng(0).normal(0, 0.01, 3000)
    draws = extrapolate(FAMILIES["pow3"], steps, values, 6000, 0)
    assert np.median(draws) == pytest.approx(CURVES["pow3"](6000.0, 1.0), abs=0.002)


def test_a_spike_does_not_move_the_forecast():
    values = CURVES["mmf4"](STEPS, 1.0)
    values[12] = -5e14
    assert np.median(extrapolate(FAMILIES["mmf4"], STEPS, values, 50, 0)) == pytest.approx(
        CURVES["mmf4"](50, 1), abs=0.05
    )
