from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funnel_bo import FunnelModel, FunnelModelBatch
from funnel_bo.acquisition import Gibbon, qExpectedImprovement
from funnel_bo.acquisition.selection import BATCH_POLICIES

from counting import counted
from witnesses import GIVEN, assert_matches_dense, compositions, dense_posterior, landscape, table, trained


@given(st.integers(0, 10_000), st.sampled_from([1, 4]), st.sampled_from(["hellinger", "euclidean"]))
def test_a_batch_matches_its_members(seed, rows, metric):
    rng = np.random.default_rng(seed)
    sites = compositions(30)
    batch = FunnelModelBatch(4, **GIVEN, metric=metric)
    singles = [FunnelModel(**GIVEN, metric=metric) for _ in range(4)]
    for _ in range(rng.integers(25)):
        x, y = sites[rng.integers(30, size=(4, rows))], rng.normal(-396, 5, (4, rows))
        mask = rng.random((4, rows)) < np.array([[0.0], [0.3], [0.8], [1.0]])
        batch.observe(*(part.squeeze(1) if rows == 1 else part for part in (x, y, mask)))
        for index, single in enumerate(singles):
            single.observe(x[index, mask[index]], y[index, mask[index]])
    if seed % 2:
        for model in (batch, *singles):
            model.length_scale = 0.2
    assert batch.counts.tolist() == [len(single) for single in singles]
    for call in (
        lambda model: torch.stack(model.predict(table(6)), -1),
        lambda model: model.expected_improvement(table(6)),
        lambda model: model.max_expected_improvement_at_data(),
    ):
        torch.testing.assert_close(call(batch), torch.stack([call(s) for s in singles]), rtol=0, atol=1e-7)


def test_large_per_model_tables_and_a_round_trip(tmp_path):
    x = compositions(5 * 200).reshape(5, 200, 5)
    queries = compositions(5 * 1500, seed=1).reshape(5, 1500, 5)
    batch = FunnelModelBatch(5, **GIVEN)
    batch.observe(x, landscape(x), np.arange(200) < 40 * np.arange(1, 6)[:, None])
    batch.save(tmp_path / "batch")
    mean, std = FunnelModelBatch.load(tmp_path / "batch").predict(queries)
    for index, member in enumerate(batch):
        held = x[index, : 40 * (index + 1)]
        assert_matches_dense(member, held, landscape(held), queries[index, :20])
        torch.testing.assert_close((mean[index], std[index]), member.predict(queries[index]))


def test_a_snapshot_ignores_rows_added_later_to_a_shorter_model():
    batch = FunnelModelBatch(2, **GIVEN)
    batch.observe(table(8).view(2, 4, 5), torch.arange(8.0).view(2, 4), [[1, 1, 1, 1], [1, 0, 0, 0]])
    snapshot = batch.snapshot()
    before = batch.predict(table(3, seed=2))
    batch.observe(table(2, seed=2), [9.0, 9.0], [False, True])
    torch.testing.assert_close(snapshot.predict(table(3, seed=2)), before, rtol=0, atol=0)


def test_wrong_shapes_are_named():
    batch = FunnelModelBatch(3)
    with pytest.raises(ValueError, match=r"shapes \(3, d\)"):
        batch.observe(table(2), [1, 2])
    with pytest.raises(ValueError, match="mask"):
        batch.observe(table(3), [1, 2, 3], [True])
    with pytest.raises(ValueError, match=r"\(3, m, d\)"):
        batch.predict(table(4).view(2, 2, 5))


def ragged(counts=(25, 12, 0, 18), **options):
    """Members of different sizes, each with a landscape of its own."""
    x = compositions(len(counts) * max(counts)).reshape(len(counts), -1, 5)
    y = np.stack([(1 + index % 3) * landscape(np.roll(rows, index, 1)) for index, rows in enumerate(x)])
    batch = FunnelModelBatch(len(counts), **options)
    batch.observe(x, y, np.arange(max(counts)) < np.array(counts)[:, None])
    return batch


@pytest.mark.parametrize("repeats", ["lowest", "mean"])
def test_each_member_fits_on_its_own_schedule_as_it_would_alone(repeats):
    rng = np.random.default_rng(0)
    sites = compositions(20)
    batch = FunnelModelBatch(3, repeats=repeats)
    singles = [FunnelModel(repeats=repeats) for _ in range(3)]
    for _ in range(8):
        x = sites[rng.integers(20, size=(3, 3))]
        mask = rng.random((3, 3)) < [[0.2], [0.6], [1]]
        y = landscape(x) * [[1], [1e3], [1e-3]] + rng.normal(0, 0.1, (3, 3))
        noise = rng.choice([np.nan, 0.1], (3, 3))
        batch.observe(x, y, mask, noise)
        for index, single in enumerate(singles):
            single.observe(x[index, mask[index]], y[index, mask[index]], noise[index, mask[index]])
    expected = torch.stack([torch.stack(single.predict(table(6))) for single in singles], 1)
    torch.testing.assert_close(torch.stack(batch.predict(table(6))), expected, rtol=1e-5, atol=1e-6)
    assert batch.amplitude.tolist() == pytest.approx([single.amplitude for single in singles], rel=1e-5)


@pytest.mark.parametrize("options", [{}, GIVEN, {"noise": 0.5}], ids=["fitted", "given", "noise given"])
def test_every_score_and_assignment_is_the_members_own(options):
    batch = ragged(**options)
    points = table(6)
    candidates = list(enumerate(table(9)))
    minima = batch.sample_minima(points, 5)
    assert minima.shape == (4, 5) and (minima <= batch.incumbent[:, None]).all()
    for call in (
        lambda model, minima: model.max_value_entropy(points, minima),
        lambda model, minima: model.gibbon_information(points, minima),
        lambda model, minima: model.gibbon_batch(points, minima),
        lambda model, _: model.q_expected_improvement(points),
        lambda model, _: model.log_expected_improvement(points),
        lambda model, _: model.similarity(points, points[:1]),
        lambda model, _: model.predictive_observation_correlation(points, points[:1]),
        lambda model, _: torch.tensor(model.assign_by_mean(candidates, 2)),
        lambda model, _: torch.tensor(model.assign_q_ei(candidates, 11)),
    ):
        expected = torch.stack([call(member, own) for member, own in zip(batch, minima, strict=True)])
        torch.testing.assert_close(call(batch, minima), expected, rtol=1e-5, atol=1e-6)
    picks = batch.assign_gibbon([(index % 3, row) for index, row in candidates], 9, max_family_size=2)
    assert [sorted(row) for row in picks] == [[0, 0, 1, 1, 2, 2]] * 4


@pytest.mark.parametrize("policy", ["gibbon", "q_ei"])
def test_select_makes_the_picks_of_each_members_acquisition(policy):
    batch = ragged((25, 12, 18), noise=0.5)
    tables = table(120, seed=3).view(3, 40, 5)
    pending = table(2, seed=4)
    tables[1, :5] = torch.nan
    if policy == "gibbon":
        acquisitions = [Gibbon(member, rows, pending) for member, rows in zip(batch, tables, strict=True)]
        options = {"minima": torch.stack([each.minima for each in acquisitions])}
    else:
        acquisitions = [qExpectedImprovement(member, X_pending=pending) for member in batch]
        options = {"seed": 0}
    expected = torch.stack([each.select(rows, 5)[0] for each, rows in zip(acquisitions, tables, strict=True)])
    assert torch.equal(batch.select(tables, 5, policy, pending=pending, **options), expected)


def test_picks_from_the_batchs_own_minima_are_nearly_as_informative_as_from_exact_ones():
    batch = ragged((40,) * 6, **GIVEN)
    points = table(256, seed=3)
    for member, rows in zip(batch, batch.select(points, 8, "gibbon"), strict=True):
        exact = Gibbon(member, points, n_samples=512)
        assert exact(points[rows]) > 0.93 * exact.select(points, 8)[1].sum()


@pytest.mark.parametrize("policy", BATCH_POLICIES)
def test_every_policy_picks_distinct_low_rows_and_copes_with_empty_members(policy):
    batch = ragged((60, 0))
    points = table(100, seed=3)
    rows = batch.select(points, 4, policy)
    assert rows.shape == (2, 4) and all(len(set(row)) == 4 for row in rows.tolist())
    assert (landscape(points.numpy()) < landscape(points[rows[0, 0]].numpy())).sum() < 20
    assert FunnelModelBatch(2).select(points[:3], 5, policy, unique=False).shape == (2, 5)


def test_thompson_picks_each_row_as_often_as_it_is_the_lowest():
    x = compositions(15)
    points = compositions(12, seed=3)
    batch = FunnelModelBatch(2000, 0.3, 5.0, 0.1)
    batch[range(2000)] = trained(15, length_scale=0.3, amplitude=5.0, noise=0.1)
    mean, covariance = dense_posterior(x, landscape(x), points, 0.1, length_scale=0.3, amplitude=5.0)
    exact = np.random.default_rng(0).multivariate_normal(mean, covariance, 20_000).argmin(1)
    shares = [np.bincount(rows, minlength=12) / len(rows) for rows in (batch.select(points)[:, 0], exact)]
    np.testing.assert_allclose(*shares, atol=0.045)  # four standard errors


def test_compression_and_fitting_are_each_members_own():
    batch = ragged((25, 6, 0, 18), length_scale=[[0.2], [0.3], [0.3], [1.5]], amplitude=20.0, noise=3.0)
    members = list(batch)
    reports = [astuple(member.compress(10)) for member in members]
    np.testing.assert_allclose([astuple(report) for report in batch.compress(10)], reports)
    assert batch.counts.tolist() == [len(member) for member in members] and 1 < len(members[3]) < 10
    batch.fit_hyperparameters(keep=["noise"])
    expected = [member.fit_hyperparameters(["noise"]) if len(member) else member for member in members]
    torch.testing.assert_close(batch.predict(table(4))[0], torch.stack([m.predict(table(4))[0] for m in expected]))
    assert batch.noise == 3.0


def test_members_can_be_reset_and_replaced(tmp_path):
    batch = ragged(noise=0.5)
    model = trained(50)
    x = compositions(20, seed=5)
    before = batch.predict(table(4))[0]
    batch.reset([True, False, False, False])
    batch[2] = model
    batch.save(tmp_path / "batch")
    batch = FunnelModelBatch.load(tmp_path / "batch")
    assert batch.counts.tolist() == [0, 12, 50, 18] and batch.noise.tolist() == [0.5, 0.5, 0.01, 0.5]
    torch.testing.assert_close(batch.predict(table(4))[0][[1, 3]], before[[1, 3]])
    fresh = FunnelModel(noise=0.5)
    for each in (fresh, model):
        each.observe(x, landscape(x))
    batch.observe(np.tile(x, (4, 1, 1)), np.tile(landscape(x), (4, 1)))
    for index, each in ((0, fresh), (2, model)):
        torch.testing.assert_close(batch.predict(table(4))[0][index], each.predict(table(4))[0])
    with pytest.raises(ValueError, match="one width"):
        batch[0] = trained(d=3)
    with pytest.raises(ValueError, match="members must be 4 booleans"):
        batch.reset(7)
    batch.reset()
    assert batch.is_empty.all() and batch.predict(table(4))[1].shape == (4, 4)


JOBS = {
    "observe": lambda batch, k: batch.observe(table(len(batch), seed=7), np.zeros(len(batch))),
    "observe and fit": lambda batch, k: batch.observe(
        table(9 * len(batch), seed=7).view(-1, 9, 5), np.eye(9)[[0] * len(batch)]
    ),
    "fit": lambda batch, k: batch.fit_hyperparameters(),
    "compress": lambda batch, k: batch.compress(k),
    "reset": lambda batch, k: batch.reset(range(len(batch) // 2)),
    "assign": lambda batch, k: batch.assign_gibbon(list(enumerate(compositions(30))), k),
    **{policy: lambda batch, k, policy=policy: batch.select(table(30), k, policy) for policy in BATCH_POLICIES},
}


@pytest.mark.parametrize("name", JOBS)
def test_operations_do_not_grow_with_members_nor_host_reads_with_picks_or_pivots(name):
    def counts(n_models, k):
        batch = ragged((20,) * n_models, length_scale=0.1, amplitude=None if "fit" in name else 20.0, noise=0.01)
        return counted(lambda: JOBS[name](batch, k))

    few = counts(2, 4)
    many = counts(32, 4)
    longer = counts(2, 16)
    assert few.operations == many.operations
    assert few.reads == many.reads == longer.reads < 16
