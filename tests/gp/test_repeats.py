"""Repeated descriptors, and energies that come with their noise."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch
from funnel_bo.gp import kernels
from funnel_bo.gp.duplicates import RowIndex

from witnesses import compositions, dense_posterior, landscape

ROW = st.tuples(st.integers(0, 7), st.integers(-50, 50), st.sampled_from([np.nan, np.nan, 0.1, 2.0]))


def test_the_mean_of_noisy_repeats_is_about_zero():
    sites = compositions(10)
    draws = np.random.default_rng(0).normal(size=(20, 10))
    averaged = FunnelModel(repeats="mean")
    lowest = FunnelModel()
    for energies in draws:
        averaged.observe(sites, energies)
        lowest.observe(sites, energies)
    assert len(averaged) == 10 and averaged.predict(sites)[0].abs().max() < 0.45  # two standard errors of a site
    assert averaged.noise == pytest.approx(1, abs=0.15) and lowest.predict(sites)[0].mean() < -1.5


@given(st.lists(st.lists(ROW, min_size=1, max_size=6), min_size=1, max_size=8), st.sampled_from(["mean", "lowest"]))
def test_any_history_equals_a_dense_gp_of_the_rows_that_count(history, repeats):
    sites = compositions(8)
    queries = compositions(5, seed=1)
    model = FunnelModel(0.3, 20.0, 3.0, repeats=repeats)
    model.set_prior_mean(1.0)
    for batch in history:
        index, energies, noise = zip(*batch, strict=True)
        # Noise in the second decimal place breaks ties between energies of different noise.
        energies = np.array(energies) + 0.01 * np.nan_to_num(noise)
        model.observe(sites[list(index)], energies, None if np.isnan(noise).all() else noise)
    rows = [(site, energy + 0.01 * np.nan_to_num(noise), noise) for batch in history for site, energy, noise in batch]
    if repeats == "lowest":
        rows = list({row[0]: row for row in sorted(rows, key=lambda row: -row[1])}.values())
    index, energies, noise = (np.array(column) for column in zip(*rows, strict=True))
    for model.noise in (3.0, 0.5):
        known = np.nan_to_num(noise, nan=model.noise)
        mean, covariance = dense_posterior(sites[index], energies, queries, known, 1.0, length_scale=0.3)
        np.testing.assert_allclose(model.predict(queries), [mean, np.sqrt(covariance.diagonal())], atol=1e-7)
        at_sites = model.expected_improvement(model.train_inputs[0]).max()
        torch.testing.assert_close(model.max_expected_improvement_at_data(), at_sites, rtol=0, atol=1e-7)


def test_a_repeat_updates_a_large_factor_without_factorising(monkeypatch):
    x = compositions(300)
    model = FunnelModel(0.15, 20.0, 1.0, repeats="mean")
    model.observe(x, landscape(x))
    monkeypatch.setattr(torch.linalg, "cholesky_ex", None)
    model.observe(x[[5, 200]], [-390.0, -400.0])
    rows = np.vstack([x, x[[5, 200]]])
    mean = dense_posterior(rows, np.r_[landscape(x), -390, -400], x[:9], 1.0, model.train_targets.mean().item())[0]
    np.testing.assert_allclose(model.predict(x[:9])[0], mean, atol=1e-8)


def test_known_noise_lets_the_fit_discount_bad_points():
    x = compositions(160)
    rng = np.random.default_rng(0)
    noise = np.where(np.arange(80) % 2, 8.0, 0.05)
    y = landscape(x[:80]) + noise * rng.normal(size=80)
    errors = []
    for known in (noise, None):
        model = FunnelModel()
        model.observe(x[:80], y, noise=known)
        errors.append(np.abs(model.predict(x[80:])[0].numpy() - landscape(x[80:])).mean())
    assert errors[0] < errors[1] / 4


@pytest.mark.parametrize(("noise", "message"), [([1, 2], "y's shape"), (-1, "at least 0"), (np.inf, "finite")])
def test_bad_noise_is_named(noise, message):
    model = FunnelModel()
    with pytest.raises(ValueError, match=message):
        model.observe(compositions(3), [1, 2, 3], noise)
    assert model.is_empty


@pytest.mark.parametrize(
    ("metric", "scale"), [("hellinger", 1), ("hellinger", 75), ("euclidean", 1), ("euclidean", 5e3)]
)
def test_the_same_rows_in_float32_are_the_same_descriptors(metric, scale):
    x = scale * compositions(30)
    both = np.vstack([x, x.astype(np.float32)])
    energies = np.arange(60.0)
    at_once = FunnelModel(metric=metric)
    in_turn = FunnelModel(metric=metric)
    models = FunnelModelBatch(1, metric=metric)
    coordinator = Coordinator(metric=metric)
    at_once.observe(both, energies)
    models.observe(both[None], energies[None])
    in_turn.observe(x, energies[:30])
    in_turn.observe(torch.from_numpy(x).float(), energies[30:])
    for row, energy in zip(both, energies, strict=True):
        coordinator.tell(row, energy)
    assert len(at_once) == len(in_turn) == models.counts[0] == len(coordinator) == 30
    index = RowIndex(kernels.KERNELS[metric].normalise(torch.from_numpy(both)).numpy())
    assert index.rows.tolist() == [*range(30)] * 2


def test_rows_far_from_the_origin_stay_distinct():
    model = FunnelModel.new_euclidean()
    model.observe(1.7e9 + np.arange(20.0)[:, None], np.sin(np.arange(20.0)))
    assert len(model) == 20


def test_no_call_of_cdist_sees_too_many_pairs(monkeypatch):
    x = 1e4 * compositions(120).reshape(4, 30, 5)
    pairs = []
    cdist = torch.cdist

    def answers():
        models = FunnelModelBatch.new_euclidean(4, 20.0, 1.0, 0.1)
        models.observe(x, x[..., 0])
        return models.predict(x + 5)

    expected = answers()
    monkeypatch.setattr(kernels, "_MOST_PAIRS", 500)
    monkeypatch.setattr(torch, "cdist", lambda *a, **k: pairs.append(cdist(*a, **k).numel()) or cdist(*a, **k))
    torch.testing.assert_close(answers(), expected)
    assert 0 < max(pairs) <= 500
