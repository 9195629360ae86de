import copy
import io
import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from funnel_bo import Coordinator, Ticket
from funnel_bo._support import storage
from funnel_bo._support.policies import POLICIES
from funnel_bo.coordination import tickets

from witnesses import compositions, dense_posterior, landscape

CANDIDATES = list(enumerate(compositions(30, seed=1)))


def told(count=40, unit=1.0, offset=0.0, **options):
    coordinator = Coordinator(**options)
    for row in compositions(count):
        coordinator.tell(row, unit * landscape(row) + offset)
    return coordinator


def sources(tickets):
    return [ticket.source for ticket in tickets]


def test_predictions_are_a_dense_gp_of_capped_standardised_energies():
    x = compositions(40)
    queries = compositions(9, seed=1)
    y = np.minimum(landscape(x), landscape(x).min() + 5)
    mean, covariance = dense_posterior(x, y, queries, 0.6 * y.std(), length_scale=0.1, amplitude=y.std())
    coordinator = Coordinator(0.1, 0.6, energy_cap=5)
    for row in x:
        coordinator.tell(row, landscape(row) + 1)
        coordinator.predict(row)
        coordinator.tell(row, landscape(row))
    np.testing.assert_allclose(coordinator.predict(queries), [mean, np.sqrt(covariance.diagonal())], atol=1e-9)


@pytest.mark.parametrize("policy", POLICIES)
def test_picks_ignore_the_energy_unit_and_offset(policy):
    picks = [sources(told(40, *scale).ask(CANDIDATES, 8, policy)) for scale in ((1, 0), (1e-4, 3), (96.5, 1e5))]
    assert picks[0] == picks[1] == picks[2] and len(picks[0]) == 8


def test_a_cap_does_not_make_a_high_estimate_look_too_high():
    coordinator = Coordinator(0.1, 0.1, energy_cap=4)
    for row in compositions(10):
        coordinator.tell(row, row[0], estimate=row[0])
    coordinator.tell([1, 0, 0, 0, 0], 50.0, estimate=50.0)
    assert coordinator.predict([[1, 0, 0, 0, 0]], [50.0])[0].item() == pytest.approx(50)


def test_the_size_of_an_outlier_does_not_matter():
    predictions = []
    for outlier in (1e3, 1e12):
        coordinator = told()
        coordinator.tell([1, 0, 0, 0, 0], outlier)
        predictions.append(coordinator.predict(compositions(5)))
    torch.testing.assert_close(*predictions, rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["gibbon", "ei", "mes", "mean"])
def test_single_asks_equal_one_batch_and_cancelling_undoes_them(policy):
    coordinator = told()
    singly = [coordinator.ask(CANDIDATES, 1, policy, max_family_size=2)[0] for _ in range(8)]
    assert coordinator.pending == singly and max(Counter(sources(singly)).values()) <= 2
    assert all(coordinator.cancel(ticket) for ticket in singly) and not coordinator.cancel(singly[0])
    assert sources(coordinator.ask(CANDIDATES, 8, policy, max_family_size=2)) == sources(singly)


def test_pending_work_from_another_table_repels():
    coordinator = told()
    (first,) = coordinator.ask(CANDIDATES)
    nudged = [(source, row + 1e-6) for source, row in CANDIDATES]
    assert coordinator.ask(nudged)[0].source != first.source


@pytest.mark.parametrize("policy", POLICIES)
def test_asking_before_telling(policy):
    assert sorted(sources(Coordinator().ask(CANDIDATES[:3], 9, policy, max_family_size=2))) == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]


def test_the_archive_keeps_the_lowest_payload_and_counts_the_rest():
    coordinator = Coordinator()
    positions = np.ones(3)
    (ticket,) = coordinator.ask([("a", [1, 3])])
    assert coordinator.tell([1, 3], -1.0, {"x": positions}, ticket) and not coordinator.pending
    positions[:] = 0
    version = coordinator.version
    assert not coordinator.tell([0.25, 0.75 + 1e-10], 0.0, "higher", ticket)
    assert not coordinator.tell([1, 3], -np.inf) and not coordinator.tell([np.nan, 1], -9.0)
    assert (len(coordinator), coordinator.dropped, coordinator.version) == (1, 2, version)
    assert (coordinator.best.visits, coordinator.best.payload["x"].tolist()) == (2, [1, 1, 1])


def test_bad_input_leaves_the_ticket_pending():
    coordinator = told()
    (ticket,) = coordinator.ask(CANDIDATES)
    with pytest.raises(ValueError, match="width must be 5"):
        coordinator.tell([1, 2], 0.0, ticket=ticket)
    with pytest.raises(ValueError, match="new_euclidean"):
        coordinator.tell([1, -2, 0, 0, 0], 0.0, ticket=ticket)
    with pytest.raises(TypeError, match="payload"):
        coordinator.tell([1] * 5, 0.0, object(), ticket)
    with pytest.raises(ValueError, match="unknown policy 'best'"):
        coordinator.ask(CANDIDATES, policy="best")
    assert (coordinator.pending, len(coordinator)) == ([ticket], 40)


def test_compression_bounds_the_model_and_keeps_the_archive():
    coordinator = told(600, max_model_size=64, length_scale=0.3, noise=0.05, energy_cap=100)
    queries = compositions(50, seed=1)
    assert np.abs(coordinator.predict(queries)[0].numpy() - landscape(queries)).mean() < 1
    modelled = coordinator.state()["modelled"]
    assert len(coordinator) == 600 and len(modelled) <= 64
    assert set(landscape(compositions(600)).argsort()[:16]) <= set(modelled)


def test_many_threads_lose_nothing():
    coordinator = Coordinator(max_model_size=50)
    rows = compositions(240)

    def replica(row):
        (ticket,) = coordinator.ask(CANDIDATES)
        coordinator.tell(row, landscape(row), ticket=ticket)
        return ticket.id

    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(replica, rows))) == 240
    assert sorted(landing.energy for landing in coordinator.landings) == sorted(map(landscape, rows))
    assert not coordinator.pending


def test_a_loaded_coordinator_continues_like_the_original(tmp_path):
    coordinator = told(100, max_model_size=40, seed=3)
    coordinator.tell([1, 0, 0, 0, 0], -500.0, {"positions": np.eye(3, dtype=np.float32), 4: ("a", None)})
    issued = coordinator.ask([(("chain", source), row) for source, row in CANDIDATES], 3)
    coordinator.save(tmp_path / "state")
    for twin in (Coordinator.load(tmp_path / "state"), copy.deepcopy(coordinator)):
        assert twin.pending == issued and twin.best.payload[4] == ("a", None)
        assert twin.best.payload["positions"].dtype == np.float32
        assert twin.ask(CANDIDATES, 8) == copy.deepcopy(coordinator).ask(CANDIDATES, 8)


@pytest.mark.parametrize("policy", ["gibbon", "ei", "mes", "mean"])
def test_estimates_carry_what_the_descriptor_cannot_see(policy, tmp_path):
    rng = np.random.default_rng(0)
    coordinator = Coordinator(0.3, 0.1, energy_cap=100)
    for x, hidden in zip(rng.dirichlet(np.ones(3), 60), rng.normal(0, 3, 60), strict=True):
        coordinator.tell(x, 2 * x[0] + hidden, estimate=hidden + 500)
    coordinator.save(tmp_path / "saved")
    coordinator = Coordinator.load(tmp_path / "saved")
    table = [[0.1, 0.5, 0.4], [0.1, 0.5, 0.4], [0.7, 0.2, 0.1]]
    estimates = [503.0, 483.0, 483.0]
    assert coordinator.predict(table, estimates)[0].tolist() == pytest.approx([3.2, -16.8, -15.6], abs=0.1)
    assert coordinator.ask(list(enumerate(table)), 1, policy, estimates=estimates)[0].source == 1
    for wrong in None, [1.0], [1.0, np.nan, 2.0]:
        with pytest.raises(ValueError, match="estimates"):
            coordinator.ask(list(enumerate(table)), estimates=wrong)


def test_a_ticket_that_has_been_through_json_is_closed_by_its_id():
    coordinator = Coordinator()
    candidates = [(("chain", 1), [1, 3])]
    for form in (lambda fields: Ticket(**fields), dict, lambda fields: fields["id"]):
        (ticket,) = coordinator.ask(candidates, max_family_size=1)
        coordinator.tell([1, 3], 0.0, ticket=form(json.loads(json.dumps(asdict(ticket)))))
        assert not coordinator.pending
    with pytest.raises(TypeError, match="or its id"):
        coordinator.cancel("0")


def test_tickets_expire_and_a_late_result_still_counts(monkeypatch):
    clock = SimpleNamespace(time=lambda: 1000.0)
    monkeypatch.setattr(tickets, "time", clock)
    coordinator = Coordinator(ticket_lifetime=60)
    (first,) = coordinator.ask(CANDIDATES[:1], max_family_size=1)
    clock.time = lambda: 1059.0
    coordinator = copy.deepcopy(coordinator)
    assert not coordinator.ask(CANDIDATES[:1], max_family_size=1)
    clock.time = lambda: 1061.0
    (second,) = coordinator.ask(CANDIDATES[:1], max_family_size=1)
    assert coordinator.tell(first.descriptor, -1.0, ticket=first) and coordinator.pending == [second]


def test_a_repeated_tell_counts_once():
    coordinator = Coordinator()
    (ticket,) = coordinator.ask([("a", [1, 3])])
    for _ in range(2):
        coordinator.tell([1, 3], -1.0, ticket=ticket)
        coordinator.tell([1, 3], -1.0, key="replica 7, turn 2")
        coordinator.tell([1, 3], np.nan, ticket=ticket)
        coordinator = copy.deepcopy(coordinator)
    assert (coordinator.best.visits, coordinator.dropped) == (2, 1)


def test_a_pickle_taken_during_tell_is_whole():
    coordinator = told(3)

    class Interrupting(pickle.Pickler):
        """Tells a landing between any two objects that it writes, as another thread might."""

        def persistent_id(self, _):
            if len(coordinator) < 200:
                coordinator.tell(compositions(1, seed=100 + len(coordinator))[0], 0.0)

    Interrupting(file := io.BytesIO()).dump(coordinator)
    twin = pickle.loads(file.getvalue())
    assert len(twin) == twin.version == len(twin.state()["modelled"]) < len(coordinator) and twin.ask(CANDIDATES)


def test_a_state_of_version_1_is_taken_whole():
    file = Path(__file__).parents[1] / "stored" / "1" / "Coordinator.zip"
    old = storage.load(file, storage.Format("Coordinator"))
    new = Coordinator.from_state(old).state()
    assert "counters" in old and [new[name] for name in ("issued", "version", "dropped", "width")] == old["counters"]
    assert old["settings"].items() <= new["settings"].items() and len(new["pending"]) == len(old["pending"])
    for name in ("descriptors", "energies", "visits", "estimates", "payloads", "modelled"):
        np.testing.assert_equal(new[name], old[name])
    with pytest.raises(ValueError, match="upgrade funnel-bo"):
        Coordinator.from_state({**new, "format_version": 3})
