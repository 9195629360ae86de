import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funnel_bo import FunnelModel, FunnelModelBatch

from witnesses import assert_matches_dense, compositions, landscape, table


@given(st.integers(0, 10_000), st.sampled_from([1, 4]), st.sampled_from(["hellinger", "euclidean"]))
def test_a_batch_matches_its_members(seed, rows, metric):
    rng, sites = np.random.default_rng(seed), compositions(30)
    batch, singles = FunnelModelBatch(4, metric=metric), [FunnelModel(metric=metric) for _ in range(4)]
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
    x, queries = compositions(5 * 200).reshape(5, 200, 5), compositions(5 * 1500, seed=1).reshape(5, 1500, 5)
    batch = FunnelModelBatch(5)
    batch.observe(x, landscape(x), np.arange(200) < 40 * np.arange(1, 6)[:, None])
    batch.save(tmp_path / "batch")
    mean, std = FunnelModelBatch.load(tmp_path / "batch").predict(queries)
    for index, member in enumerate(batch):
        held = x[index, : 40 * (index + 1)]
        assert_matches_dense(member, held, landscape(held), queries[index, :20])
        torch.testing.assert_close((mean[index], std[index]), member.predict(queries[index]))


def test_a_snapshot_ignores_rows_added_later_to_a_shorter_model():
    batch = FunnelModelBatch(2)
    batch.observe(table(8).view(2, 4, 5), torch.arange(8.0).view(2, 4), [[1, 1, 1, 1], [1, 0, 0, 0]])
    snapshot, before = batch.snapshot(), batch.predict(table(3, seed=2))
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
