import copy
import pickle
from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy.linalg.lapack import dpstrf
from scipy.stats import kstest, norm

from funnel_bo import FunnelModel

from witnesses import (
    assert_matches_dense,
    compositions,
    dense_posterior,
    kernel_matrix,
    landscape,
    table,
    trained,
)


def test_an_empty_model_answers_with_its_prior():
    model = FunnelModel()
    assert (len(model), model.is_empty, model.incumbent) == (0, True, None)
    assert [value.item() for value in model.predict([1, 2, 3])] == [0, 20]
    assert model.expected_improvement([1, 2]) == model.log_expected_improvement([1, 2]) == torch.inf
    assert model.max_expected_improvement_at_data() == torch.inf
    assert model.gibbon_batch([], [0.0]) == 0
    model.set_prior_mean(-3)
    assert model.predict([1, 2])[0] == -3
    assert model.sample_minima([[1, 2]], 4).isfinite().all()


def test_version_rises_only_when_predictions_may_change():
    model = trained()
    site = compositions(1)[0]
    energy = landscape(compositions(1)[0])

    def rises(change):
        before = model.version
        change()
        return model.version > before

    assert not rises(lambda: model.observe(site * 75, energy + 1))
    assert not rises(lambda: model.observe([[np.nan] * 5, [1] * 5], [0.0, -np.inf]))
    assert not rises(lambda: model.observe([], []))
    assert not rises(lambda: setattr(model, "noise", 0.01))
    assert not rises(lambda: model.compress(40))
    assert not rises(lambda: model.train().eval().double().posterior(table(2)))
    assert not rises(lambda: model.load_state_dict(model.state_dict()))
    assert rises(lambda: model.observe(site, energy - 1))
    assert rises(lambda: setattr(model, "noise", 0.02))
    assert rises(lambda: model.set_prior_mean(0))
    assert rises(lambda: model.compress(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.observe([1, 2], 0.0), "width must be 5"),
        (lambda m: m.predict([[1, 2]]), "width must be 5"),
        (lambda m: m.observe([[1] * 5, [1, -1, 1, 1, 1]], [-500, -500]), "new_euclidean"),
        (lambda m: m.predict([0] * 5), "new_euclidean"),
        (lambda m: m.observe(table(3), [1, 2]), "one energy for each row"),
        (lambda m: m.observe([[1, 2], [1]], [1, 2]), "one width"),
        (lambda m: m.similarity(table(3), table(2)), "broadcast"),
        (lambda m: setattr(m, "length_scale", 0), "length_scale must be positive"),
        (lambda m: setattr(m, "amplitude", np.nan), "amplitude must be positive"),
        (lambda m: FunnelModel(noise=-1), "noise must be positive"),
        (lambda m: FunnelModel(metric="cosine"), "unknown metric"),
        (lambda m: FunnelModel(device="nowhere"), "not available"),
        (lambda m: m.set_prior_mean(np.inf), "finite"),
        (lambda m: m.compress(0), "maximum_rank"),
        (lambda m: m.observe(table(20_001), np.zeros(20_001)), "at most 20,000"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    model = trained()
    version = model.version
    before = model.predict(table(3))
    with pytest.raises(ValueError, match=message):
        call(model)
    assert model.version == version
    torch.testing.assert_close(model.predict(table(3)), before, rtol=0, atol=0)


def test_rounding_below_zero_is_accepted_and_inputs_are_copied():
    model = FunnelModel()
    row = np.array([0.5, 0.5, -1e-12])
    model.observe(row, -1.0)
    row[:] = [0, 0, 1]
    model.observe([1, 1, 0], -2.0)
    assert (len(model), model.incumbent) == (1, -2.0)


def test_no_stale_cache_after_any_change():
    x = compositions(40)
    queries = compositions(9, seed=1)
    model = trained()
    changes = [
        lambda: setattr(model, "length_scale", 0.3),
        lambda: setattr(model, "amplitude", 3),
        lambda: setattr(model, "noise", 0.2),
        lambda: model.set_prior_mean(-390),
        lambda: setattr(model.covar_module.base_kernel, "lengthscale", 0.25),
        lambda: setattr(model.likelihood, "noise", 0.25),
        lambda: model.to("cpu", torch.float32),
    ]
    for change in changes:
        change()
        assert_matches_dense(model, x, landscape(x), queries)
    assert astuple(model.hyperparameters) == pytest.approx((0.25, 3, 0.5, -390, 0.5))
    other = trained(7, d=3)
    other.predict([1, 1, 1])
    other.load_state_dict(model.state_dict())
    assert astuple(other.hyperparameters) == pytest.approx(astuple(model.hyperparameters))
    assert_matches_dense(other, x, landscape(x), queries)


def test_similarity_and_correlation():
    model = trained(noise=2.0)
    x = compositions(40)
    points = compositions(4, seed=1)
    np.testing.assert_allclose(model.similarity(points[:, None], points), kernel_matrix(points, points))
    covariance = dense_posterior(x, landscape(x), points, noise=2.0)[1]
    noisy = np.sqrt(covariance.diagonal() + 4)
    correlation = model.predictive_observation_correlation(points[:, None], points)
    np.testing.assert_allclose(correlation, covariance / np.outer(noisy, noisy), atol=1e-10)
    assert model.predictive_observation_correlation(points[0], points[0]) < 1


def test_sampled_minima_follow_independent_marginals_and_repeat():
    model = trained(10, noise=3.0)
    extras = table(5)
    minima = model.sample_minima(extras, 4000)
    assert torch.equal(minima, model.sample_minima(extras, 4000)) and minima.max() <= model.incumbent
    mean, std = (part.numpy() for part in model.predict(torch.cat([model.train_inputs[0], extras])))

    def below(level):
        return 1 - norm.sf(np.asarray(level)[..., None], mean, std).prod(-1)

    uncapped = minima[minima < model.incumbent].numpy()
    assert kstest(uncapped, lambda level: below(level) / below(model.incumbent)).pvalue > 0.001


def test_information_ignores_non_finite_minima():
    model = trained()
    for function in (model.max_value_entropy, model.gibbon_information):
        torch.testing.assert_close(function(table(3), [np.nan, -410, -np.inf]), function(table(3), [-410]))
        assert not function(table(3), [np.inf]).any() and not function(table(3), []).any()


@pytest.mark.parametrize(("rank", "noise"), [(10, 0.01), (59, 12.0)])
def test_compression_is_lapacks_pivoted_cholesky(rank, noise):
    x = compositions(60)
    model = trained(60, noise=noise, length_scale=0.25)
    matrix = kernel_matrix(x, x, 0.25)
    matrix[landscape(x).argmin(), landscape(x).argmin()] += 1e-9  # makes the lowest energy LAPACK's first pivot
    lower, pivots, reached, _ = dpstrf(matrix, tol=noise**2, lower=1)
    kept = pivots[: min(rank, reached)] - 1
    residual = 1 - (np.tril(lower)[:, : len(kept)] ** 2).sum() / matrix.trace()
    assert astuple(model.compress(rank)) == (60, len(kept), pytest.approx(residual), rank < reached)
    assert_matches_dense(model, x[kept], landscape(x)[kept], x)


def test_fitting_recovers_the_hyperparameters_of_a_draw():
    x = compositions(400, d=3)
    rng = np.random.default_rng(0)
    y = np.linalg.cholesky(kernel_matrix(x, x, 0.1, 3.0) + 0.04 * np.eye(400)) @ rng.normal(size=400)
    model = FunnelModel()
    model.observe(x, y)
    assert astuple(model.fit_hyperparameters().hyperparameters)[:3] == pytest.approx((0.1, 3.0, 0.2), rel=0.2)


@pytest.mark.parametrize("count", [3, 30])
def test_fitting_follows_the_energy_unit(count):
    x = compositions(count)
    fits = []
    for unit, offset in ((1.0, 0.0), (1e-6, 0.0), (1e5, 1e9)):
        model = FunnelModel()
        model.observe(x, unit * landscape(x) + offset)
        model.fit_hyperparameters()
        fits.append([np.min(model.hyperparameters.length_scale), model.amplitude / unit, model.noise / unit])
    np.testing.assert_allclose(fits[1:], [fits[0]] * 2, rtol=1e-3)
    assert 0.03 < fits[0][0] < 3 and fits[0][2] < fits[0][1]


@pytest.mark.parametrize("count", [0, 30])
@pytest.mark.parametrize("route", ["file", "pickle", "deepcopy"])
def test_copies_are_whole_and_independent(route, count, tmp_path):
    model = trained(count, metric="euclidean", length_scale=0.3)
    model.set_prior_mean(-390)
    model.save(tmp_path / "model")
    routes = {
        "file": lambda _: FunnelModel.load(tmp_path / "model"),
        "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    }
    twin = routes.get(route, copy.deepcopy)(model)
    assert (twin.version, twin.hyperparameters, twin.metric) == (
        model.version,
        model.hyperparameters,
        "euclidean",
    )
    torch.testing.assert_close(twin.sample_minima(table(9), 5), model.sample_minima(table(9), 5))
    twin.observe(table(1), [-500.0])
    twin.covar_module.outputscale = 4.0
    assert (len(model), model.amplitude, twin.amplitude) == (count, 20, pytest.approx(2))
