import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from funnel_bo import FunnelModel, FunnelModelBatch

RNG = np.random.default_rng(0)


def draw(*shape):
    return RNG.dirichlet(np.ones(4), shape)


def assert_agrees_with_a_new_solve(model, table):
    """A table that needs gradients is never remembered."""
    expected = model.predict(torch.tensor(table, requires_grad=True))
    torch.testing.assert_close(model.predict(table), expected, rtol=0, atol=1e-8)


def test_a_table_follows_every_kind_of_change():
    model = FunnelModel(0.15, 20.0, 0.5)
    table = draw(40)
    first = draw(20)
    model.observe(first, RNG.normal(size=20))
    changes = [
        lambda: model.observe(draw(1)[0], 1.0),
        lambda: model.observe(draw(3), RNG.normal(size=3)),
        lambda: model.observe(first[0], -RNG.exponential(10)),
        lambda: model.set_prior_mean(RNG.normal()),
        lambda: copy.deepcopy(model).observe(draw(1)[0], 9.0),
        lambda: table.__setitem__(0, draw(1)[0]),
        lambda: model.compress(18),
    ]
    remembered = 0
    for index in RNG.choice(len(changes), 60, p=[0.4, 0.15, 0.1, 0.1, 0.1, 0.1, 0.05]):
        changes[index]()
        with torch.inference_mode(bool(RNG.integers(2))):
            model.predict(table)
        assert_agrees_with_a_new_solve(model, table)
        remembered += model.snapshot().factor.tables[0].whitened is not None
    assert remembered > 20


@pytest.mark.parametrize("shape", [(40,), (3, 40)])
def test_models_of_a_batch_may_grow_at_different_rates(shape):
    models = FunnelModelBatch(3, 0.15, 20.0, 0.5)
    table = draw(*shape)
    for _ in range(40):
        models.observe(draw(3), RNG.normal(size=3), mask=RNG.random(3) < [0.2, 0.6, 1])
        assert_agrees_with_a_new_solve(models, table)


def test_older_snapshots_and_threads_get_their_own_answers():
    model = FunnelModel(0.15, 20.0, 0.5)
    table = torch.from_numpy(draw(40))
    snapshots = []
    for point in draw(14):
        model.observe(point, RNG.normal())
        snapshots.append(model.snapshot())
    asked = [snapshots[index] for index in RNG.integers(14, size=200)]
    with ThreadPoolExecutor(4) as pool:
        for snapshot, answer in zip(asked, pool.map(lambda each: each.predict(table), asked), strict=True):
            exact = snapshot.project(table)
            torch.testing.assert_close(answer, (exact.mean, exact.std), rtol=0, atol=1e-8)
