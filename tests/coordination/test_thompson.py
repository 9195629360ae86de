"""The default policy."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

from funnel_bo import Coordinator, FunnelModel
from funnel_bo.acquisition import paths

from counting import counted
from witnesses import compositions, dense_posterior, landscape, table, trained


def wavy(x):
    return 8 * np.sin(5 * x[..., 0]) + 10 * (x[..., 1] - 0.3) ** 2


@pytest.fixture(scope="module")
def informed():
    coordinator = Coordinator()
    for row in compositions(400):
        coordinator.tell(row, wavy(row))
    coordinator.predict([1] * 5)
    return lambda: copy.deepcopy(coordinator)


def test_paths_have_the_posteriors_mean_and_covariance(monkeypatch):
    monkeypatch.setattr(paths, "_BOLDNESS", (1.0,))
    x = compositions(20)
    points = table(6)
    settings = {"length_scale": 0.3, "amplitude": 5.0, "noise": 1.0}
    posterior = trained(20, **settings).snapshot()
    draws = torch.cat([paths.Paths(posterior, points, seed).values(posterior, [*range(256)]) for seed in range(16)])
    mean, covariance = dense_posterior(x, landscape(x), points.numpy(), **settings)
    std = np.sqrt(covariance.diagonal())
    assert (np.abs(draws.mean(0).numpy() - mean) < 0.07 * std).all()  # four and a half standard errors
    assert (np.abs(draws.T.cov().numpy() - covariance) < 0.12 * np.outer(std, std)).all()


@pytest.mark.parametrize("kept", [2**24, 0])
def test_paths_that_follow_a_model_equal_new_ones(kept, monkeypatch):
    monkeypatch.setattr(paths, "_MOST_KEPT_ENTRIES", kept)
    model = FunnelModel(0.2, 5.0, 0.3)
    points = table(1100)
    x = compositions(200, seed=4)
    following = paths.Paths(model.snapshot(), points, 0)
    for change in (x[:5], x[5:6], x[:2], x[6:], 30):
        model.compress(change) if isinstance(change, int) else model.observe(change, landscape(change) - len(model))
        posterior = model.snapshot()
        expected = paths.Paths(posterior, points, 0).values(posterior, [3, 40])
        torch.testing.assert_close(following.values(posterior, [3, 40]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("q", "rows"), [(8, 4096), (256, 4096), (2048, 8192)])
def test_a_batch_of_any_size_is_distinct_and_in_the_better_half(informed, q, rows):
    points = compositions(rows, seed=1)
    picks = [ticket.source for ticket in informed().ask(list(enumerate(points)), q)]
    assert len(set(picks)) == q and np.mean(wavy(points[picks]) > np.median(wavy(points))) <= 0.02


def test_replicas_that_outnumber_the_rows_go_to_the_best_of_them(informed):
    points = compositions(20, seed=1)
    counts = Counter(ticket.source for ticket in informed().ask(list(enumerate(points)), 1000))
    assert counts.most_common(1)[0][0] == wavy(points).argmin() and 10 <= len(counts) < 16


def test_rows_that_have_been_seen_give_way_and_cancelled_ones_return(informed):
    coordinator = informed()
    candidates = list(enumerate(compositions(50, seed=1)))
    first = coordinator.ask(candidates, 5)
    for ticket in first[1:]:
        coordinator.tell(np.float32(ticket.descriptor), wavy(np.array(ticket.descriptor)), ticket=ticket)
    coordinator.cancel(first[0])
    again = {ticket.source for ticket in coordinator.ask(candidates, 5)}
    assert again & {ticket.source for ticket in first} == {first[0].source}


def test_single_asks_equal_one_batch(informed):
    candidates = [(index % 40, row) for index, row in enumerate(compositions(200, seed=1))]
    one = informed()
    other = informed()
    singly = [one.ask(candidates, max_family_size=2)[0] for _ in range(80)]
    assert singly == other.ask(candidates, 90, max_family_size=2)


def test_a_decision_costs_no_more_with_more_pending_work(informed):
    candidates = list(enumerate(compositions(4096, seed=1)))
    costs = []
    for pending in (256, 2048):
        coordinator = informed()
        coordinator.ask(candidates, pending)
        coordinator.tell([1, 0, 0, 0, 0], -9.0)  # a new best, which is never overlooked
        costs.append(counted(lambda: coordinator.ask(candidates)))  # noqa: B023
    assert costs[0].reads == costs[1].reads < 10 and costs[1].operations < 1.5 * costs[0].operations


def test_a_copy_continues_alike_while_landings_are_being_overlooked(informed):
    coordinator = informed()
    candidates = list(enumerate(compositions(1000, seed=1)))
    coordinator.ask(candidates, 320)
    for row in compositions(5, seed=2):
        coordinator.tell(row, wavy(row) + 3)
    assert copy.deepcopy(coordinator).ask(candidates, 20) == coordinator.ask(candidates, 20)


def test_a_compressed_fit_of_noisy_landings_stays_unbiased():
    x = compositions(1500)
    rng = np.random.default_rng(0)
    coordinator = Coordinator(max_model_size=256)
    for row in x:
        coordinator.tell(row, wavy(row) + rng.normal(0, 2))
    errors = coordinator.predict(x)[0].numpy() - wavy(x)
    assert abs(errors.mean()) < 0.6 and errors.std() < 1
