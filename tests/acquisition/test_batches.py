from collections import Counter

import numpy as np
import pytest
import torch
from botorch.acquisition import qLowerBoundMaxValueEntropy
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from funnel_bo import FunnelModel
from funnel_bo.acquisition.belief import Belief
from funnel_bo.acquisition.minima import joint_minima

from witnesses import compositions, dense_posterior, landscape, stock_twin, table, trained


def test_gibbon_batch_is_botorchs_summed_over_growing_pending_points():
    model = trained(noise=0.5)
    batch = table(5)
    minima = torch.tensor([-405.0, -408.0, -412.0], dtype=torch.float64)
    oracle = qLowerBoundMaxValueEntropy(stock_twin(model), batch, maximize=False)
    oracle.posterior_max_values = -minima[:, None]
    torch.testing.assert_close(model.gibbon_information(batch, minima), oracle(batch[:, None]), rtol=0, atol=1e-8)
    total = 0
    for index in range(5):
        oracle.X_pending = batch[:index] if index else None
        total += oracle(batch[index][None, None]).item()
    assert model.gibbon_batch(batch, minima).item() == pytest.approx(total, abs=1e-8)


@pytest.mark.parametrize("rows", [12, 600])
def test_assign_gibbon_is_the_greedy_maximiser_of_gibbon_batch(rows):
    model = trained(noise=1.0)
    points = table(rows)
    belief = Belief.from_model(model, points)
    minima = joint_minima(belief, model.snapshot().incumbent, 64, np.random.default_rng(model.version))
    chosen = []
    for _ in range(15):
        batches = torch.cat([points[chosen].expand(rows, -1, -1), points[:, None]], 1)
        values = model.gibbon_batch(batches, minima)
        values[[row for row in chosen if chosen.count(row) == 2]] = -torch.inf
        chosen.append(int(values.argmax()))
    assert model.assign_gibbon(list(enumerate(points)), 15, 2, 64) == chosen


@pytest.mark.parametrize(("rows", "observed"), [(300, 40), (2500, 10), (2500, 300)])
def test_joint_minima_follow_dense_joint_draws(rows, observed):
    x = compositions(observed)
    points = compositions(rows, seed=1)
    rng = np.random.default_rng(0)
    mean, covariance = dense_posterior(x, landscape(x), points)
    root = np.linalg.cholesky(covariance + 1e-8 * np.eye(rows))
    exact = (mean + rng.normal(size=(1500, rows)) @ root.T).min(1)
    belief = Belief.from_model(trained(observed), torch.from_numpy(points))
    assert ks_2samp(joint_minima(belief, torch.tensor(torch.inf), 1500, rng), exact).pvalue > 0.001


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(0, 20), st.integers(0, 4))
def test_family_caps_hold_and_the_batch_is_short_only_when_they_run_out(sources, q, cap):
    picks = trained(8).assign_gibbon(list(zip(sources, table(len(sources)), strict=True)), q, cap, 8)
    assert len(picks) == min(q, cap * len(set(sources)))
    assert all(count <= cap for count in Counter(picks).values())


def test_ties_go_to_the_source_with_fewer_picks():
    shares = np.array([0.1, 0.2, 0.3, 0.2, 0.2])
    assert trained().assign_gibbon([("a", shares), ("b", shares * 7), ("c", shares)], 6, 6, 16) == list("abcabc")


def test_q_ei_cycles_through_the_ranking():
    model = trained()
    points = table(4)
    ranking = model.expected_improvement(points).argsort(descending=True).tolist()
    assert model.assign_q_ei(list(enumerate(points)), 6) == ranking + ranking[:2]
    assert FunnelModel().assign_q_ei(list(enumerate(points)), 5) == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("method", ["assign_by_mean", "assign_q_ei", "assign_gibbon"])
def test_assignment_prefers_the_low_end_and_skips_bad_rows(method):
    model = FunnelModel.new_euclidean(0.3, 1.0, 0.01)
    model.observe(np.linspace(0, 1, 7)[:, None], np.linspace(0, 1, 7))
    assign = getattr(model, method)
    assert assign([("nan", [np.nan]), ("high", [1.08]), ("low", [-0.08])], 1) == ["low"]
    assert assign([], 3) == assign([("a", [0.5])], 0) == assign([("nan", [np.inf])], 2) == []
    assert len(getattr(FunnelModel(), method)([("a", [1, 2]), ("b", [2, 1])], 3)) == 3
    with pytest.raises(ValueError, match="width must be 1"):
        assign([("a", [1, 2])], 1)
    with pytest.raises(ValueError, match="q must be at least 0"):
        assign([("a", [1])], -1)
    with pytest.raises(TypeError, match="pairs"):
        assign([0.5], 1)
