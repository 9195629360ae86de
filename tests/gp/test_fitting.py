"""Hyperparameters that follow the data."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch
from funnel_bo.gp import surrogate
from funnel_bo.gp.likelihood import Likelihood
from funnel_bo.gp.posterior import Posterior

from witnesses import assert_matches_dense, compositions, kernel_matrix, landscape


def few_matter(x):
    return np.sin(6 * x[:, 0]) + 4 * (x[:, 1] - 0.5) ** 2 + 2 * x[:, 0] * x[:, 2]


def r_squared(mean, truth):
    return 1 - np.mean((mean.numpy() - truth) ** 2) / truth.var()


def test_the_likelihood_is_scipys_and_its_gradient_is_its_slope():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 3)), rng.normal(size=12)
    counts = np.tile([1.0, 3.0, 0.0], 4)
    precisions = np.tile([0.0, 2.0, 9.0], 4)
    live = np.arange(12) < 10
    parts = (x, y * live, 1.0 * live, counts, precisions, np.array([6.0]), np.array([0.7]))
    likelihood = Likelihood(*(torch.from_numpy(part)[None] for part in parts))
    logs = torch.tensor([[0.1, 0.5, -0.2, 0.3, -0.8]], dtype=torch.float64)
    *lengths, amplitude, noise = logs[0].exp().tolist()
    matrix = kernel_matrix(x, x, lengths, amplitude, "euclidean") + np.diag(1 / (counts / noise**2 + precisions))
    exact = -multivariate_normal(cov=matrix[:10, :10]).logpdf(y[:10]) - 5 * np.log(2 * np.pi)
    assert likelihood.value(logs).item() == pytest.approx(exact + 6 * np.log(noise) + 0.35 / noise**2, abs=1e-7)
    for point in (logs, logs[:, 2:]):  # a length scale for each dimension, and one for all
        steps = 1e-6 * torch.eye(point.shape[1], dtype=torch.float64)
        slopes = (
            torch.cat([likelihood.value(point + step) - likelihood.value(point - step) for step in steps], 1) / 2e-6
        )
        torch.testing.assert_close(likelihood.expansion(point).gradient, slopes, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("metric", "width"), [("euclidean", 6), ("euclidean", 20), ("euclidean", 50), ("hellinger", 20)]
)
def test_defaults_predict_when_three_inputs_matter(metric, width):
    rng = np.random.default_rng(1)
    x = rng.random((400, width)) if metric == "euclidean" else rng.dirichlet(np.ones(width), 400)
    y = few_matter(x)
    model = FunnelModel(metric=metric)
    models = FunnelModelBatch(1, metric=metric)
    coordinator = Coordinator(metric=metric)
    model.observe(x[:100], y[:100])
    models.observe(x[None, :100], y[None, :100])
    for row, energy in zip(x[:100], y, strict=False):
        coordinator.tell(row, energy)
    assert all(r_squared(each.predict(x[100:])[0], y[100:]) > 0.96 for each in (model, models, coordinator))
    assert model.length_scale[:2].max() < model.length_scale[3:].min()


def test_one_length_scale_stays_one_where_the_data_ask_for_no_more():
    x = np.random.default_rng(0).random((80, 3))
    draw = np.linalg.cholesky(kernel_matrix(x, x, 0.3, 1.0, "euclidean") + 0.01 * np.eye(80))
    model = FunnelModel.new_euclidean()
    model.observe(x, draw @ np.random.default_rng(1).normal(size=80))
    assert isinstance(model.length_scale, float) and model.length_scale == pytest.approx(0.3, rel=0.2)


def bowl(x):
    return 10 * ((x[..., :2] - 0.3) ** 2).sum(-1)


def test_the_evidence_chooses_between_shares_and_their_roots():
    x = compositions(40)
    queries = compositions(200, seed=1)
    truths = np.stack([bowl(x), np.sin(4 * np.sqrt(x[:, 0])) + np.sqrt(x[:, 1])])
    models = FunnelModelBatch(2)
    models.observe(np.stack([x, x]), truths)
    assert models.power.tolist() == [1.0, 0.5]
    for member, energies in enumerate(truths):
        model = models[member]
        assert_matches_dense(model, x, energies, queries)
        torch.testing.assert_close(models.predict(queries)[0][member], model.predict(queries)[0], rtol=0, atol=1e-6)
        points = torch.from_numpy(x[:5])
        torch.testing.assert_close(model.covar_module(points).to_dense()[0], model.similarity(points[0], points))
    models.reset(0)
    assert models.power.tolist() == [0.5, 0.5]


def test_a_coordinator_keeps_its_power_in_its_state():
    x = compositions(40)
    coordinator = Coordinator()
    for row in x:
        coordinator.tell(row, bowl(row))
    expected = coordinator.predict(compositions(9, seed=1))
    assert coordinator.state()["fit"]["power"] == 1
    restored = Coordinator.from_state(coordinator.state())
    torch.testing.assert_close(restored.predict(compositions(9, seed=1)), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("route", ["setter", "gpytorch", "batch"])
def test_a_given_length_scale_measures_roots_unless_it_is_the_fitted_one(route):
    x = compositions(40)
    model = FunnelModel()
    model.observe(x, bowl(x))
    model.length_scale = model.length_scale
    assert model.power == 1
    if route == "gpytorch":
        model.covar_module.base_kernel.lengthscale = 0.3
    elif route == "setter":
        model.length_scale = 0.3
    else:
        models = FunnelModelBatch(2)
        models[0] = model
        models.length_scale = 0.3
        model = models[0]
    assert model.power == 0.5
    assert_matches_dense(model, x, bowl(x), compositions(9, seed=1))


def test_columns_in_any_units_give_the_same_fit():
    x = np.random.default_rng(0).random((90, 4))
    units = np.array([1e3, 1e-3, 1.0, 50.0])
    means = []
    for scaled in (x, x * units + 7):
        model = FunnelModel.new_euclidean()
        model.observe(scaled[:60], few_matter(x[:60]))
        means.append(model.predict(scaled[60:])[0])
    torch.testing.assert_close(*means, rtol=0, atol=1e-4)


def test_default_intervals_cover_at_any_energy_scale():
    x = compositions(400)
    y = 1e4 * (landscape(x) + np.random.default_rng(0).normal(0, 0.5, 400))
    model = FunnelModel()
    model.observe(x[:100], y[:100])
    mean, std = (part.numpy() for part in model.predict(x[100:]))
    assert 0.88 < np.mean(np.abs(mean - y[100:]) < 1.96 * np.hypot(std, model.noise)) < 0.99


def test_fits_are_geometrically_rare_and_questions_change_none(monkeypatch):
    sizes = []
    fit = surrogate.fitted_hyperparameters
    monkeypatch.setattr(surrogate, "fitted_hyperparameters", lambda *a: sizes.append(a[1].energies.numel()) or fit(*a))
    x = compositions(60)
    quiet = FunnelModel()
    asked = FunnelModel()
    for row in x:
        quiet.observe(row, landscape(row))
    assert sizes[0] == 2 and sizes[-1] >= 50 and all(np.diff(np.log(sizes)) >= np.log(1.2) - 1e-9)
    for row in x:
        asked.observe(row, landscape(row))
        asked.predict(x)
    assert asked.hyperparameters == quiet.hyperparameters
    assert_matches_dense(quiet, x, landscape(x), compositions(9, seed=1))


def test_a_large_block_is_fitted_first_and_factorised_once(monkeypatch):
    x = compositions(1600)
    model = FunnelModel()
    sizes = []
    append = Posterior._append
    monkeypatch.setattr(Posterior, "_append", lambda *a: sizes.append(a[-1]) or append(*a))
    model.observe(x[:1599], landscape(x[:1599]))
    settings = model.hyperparameters
    model.observe(x[-1], landscape(x[-1]))
    assert sizes.count(1599) == 1 and model.hyperparameters == settings and len(model) == 1600
    queries = compositions(50, seed=1)
    assert r_squared(model.predict(queries)[0], landscape(queries)) > 0.9999


def test_given_values_stay_and_none_hands_one_back_to_the_data():
    x = compositions(50)
    model = FunnelModel(noise=0.3)
    model.observe(x[:20], landscape(x[:20]))
    model.length_scale = lengths = [0.2, 0.4, 1.0, 1.0, 2.0]
    amplitude = model.amplitude
    model.observe(x[20:], landscape(x[20:]))
    assert (model.noise, model.length_scale.tolist()) == (0.3, lengths) and model.amplitude != amplitude
    assert_matches_dense(model, x, landscape(x), compositions(9, seed=1))
    model.noise = None
    assert model.noise < 0.1 and model.length_scale.tolist() == lengths
    with pytest.raises(ValueError, match="2 values, but the descriptors have width 5"):
        model.length_scale = [1, 2]
    with pytest.raises(ValueError, match="2 values, but the descriptors have width 5"):
        FunnelModel([1, 2]).observe(x, landscape(x))


@pytest.mark.parametrize("route", ["file", "pickle", "deepcopy", "state_dict"])
def test_a_copy_goes_on_fitting_like_the_original(route, tmp_path):
    x = compositions(40)
    model = FunnelModel(repeats="mean")
    twin = FunnelModel(repeats="mean")
    model.observe(x[:25], landscape(x[:25]))
    model.observe(x[:2], landscape(x[:2]) + 0.1, noise=[0.2, np.nan])
    model.save(tmp_path / "model")
    twin.load_state_dict(model.state_dict())
    twin = {
        "file": lambda: FunnelModel.load(tmp_path / "model"),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "deepcopy": lambda: copy.deepcopy(model),
    }.get(route, lambda: twin)()
    for rows in (x[25:26], x[26:]):  # the first is too few for a new fit
        for each in (model, twin):
            each.observe(rows, landscape(rows))
        torch.testing.assert_close(twin.predict(x), model.predict(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_awkward_data_give_finite_answers(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 3, (rng.integers(1, 30), rng.integers(1, 5))) * 10.0 ** rng.integers(-6, 7)
    x[:, 0] += (seed % 2) * 1e-5 * rng.random(len(x))
    y = rng.choice([0.0, 1.0, 1e9], len(x), p=[0.6, 0.35, 0.05]) * 10.0 ** rng.integers(-12, 12)
    model = FunnelModel.new_euclidean(repeats="mean" if seed % 3 else "lowest")
    for rows in np.array_split(np.arange(len(x)), 3):
        model.observe(x[rows], y[rows])
    assert all(part.isfinite().all() for part in model.predict(x + 0.1))
