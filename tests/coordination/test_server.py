"""The real server, started on loopback and killed."""

import json
import os
import pickle
import shlex
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

from funnel_bo import Coordinator, RemoteCoordinator
from funnel_bo.coordination.wire import MAX_TELL_BYTES

from witnesses import compositions, landscape

COMMAND = [sys.executable, "-m", "funnel_bo"]
CANDIDATES = [(("chain", index), row) for index, row in enumerate(compositions(100, seed=1))]


@contextmanager
def running(folder, *options):
    with (folder.parent / "log").open("a") as log:
        process = subprocess.Popen([*COMMAND, "serve", folder, "--port", "0", *options], stdout=log, stderr=log)
    try:
        with closing(RemoteCoordinator.from_folder(folder, patience=300)) as remote:
            len(remote)
            yield process, remote
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "served"
    with running(path):
        yield path


def address(folder):
    return json.loads((folder / "server.json").read_text())


def request(folder, method, path, body=None, token=None, **headers):
    """As a program in another language would."""
    url, own = address(folder).values()
    if token != "":
        headers["Authorization"] = f"Bearer {token or own}"
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_it_decides_as_a_coordinator_does_and_survives_sigkill(tmp_path):
    folder = tmp_path / "served"
    local = Coordinator(seed=3)
    payload = {"positions": np.eye(3, dtype=np.float32), 4: ("a", None, np.inf), "__funnel_bo__": 1}
    with running(folder, "--seed", "3") as (process, remote):
        assert remote.best is None
        for each in (local, remote):
            for row in compositions(20):
                each.tell(row, landscape(row))
        for policy in ("thompson", "thompson", "gibbon"):  # the table goes whole, then to be named, then by name
            tickets = remote.ask(CANDIDATES, 3, policy)
            assert tickets == local.ask(CANDIDATES, 3, policy)
        assert len(list((folder / "tables").iterdir())) == 1
        np.testing.assert_allclose(remote.predict(compositions(3)), local.predict(compositions(3)))
        remote.put_table("pool", CANDIDATES)
        for each in (local, remote):
            assert each.cancel(tickets[0]) and not each.tell([np.nan] * 5, np.inf)
            assert each.tell(tickets[1].descriptor, -500.0, payload, tickets[1])
        old = RemoteCoordinator(**address(folder))
        process.kill()
    with pytest.raises(ConnectionError, match="no answer"):
        len(old)

    with running(folder) as (process, _):
        assert not remote.tell(tickets[1].descriptor, -500.0, payload, tickets[1])  # it finds the new address itself
        assert (len(remote), remote.dropped, remote.best.visits, remote.pending) == (21, 1, 1, local.pending)
        np.testing.assert_equal(remote.best.payload, payload)
        assert remote.best.payload["positions"].dtype == np.float32 and remote.ask("pool")[0].id == 9
        token = address(folder)["token"]
        process.terminate()
        process.wait(300)
    assert len(Coordinator.load(folder / "coordinator.zip").pending) == 8 and not (folder / "server.json").exists()
    assert token not in (tmp_path / "log").read_text() + repr(remote)


def test_it_is_private(folder):
    assert urlsplit(address(folder)["url"]).hostname == "127.0.0.1"
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir()))
    for path in ("/status", "/openapi.json", "/nowhere"):
        assert [request(folder, "GET", path, token=token)[0] for token in ("", "wrong")] == [401, 401]
    with pytest.raises(PermissionError, match="server.json"):
        RemoteCoordinator(address(folder)["url"], "wrong").tell([1] * 5, 0.0)


def test_oversized_bodies_are_refused(folder):
    # Only the head is sent, so the refusal cannot have waited for the body.
    assert request(folder, "POST", "/ask", **{"Content-Length": str(10**10)})[0] == 413
    assert request(folder, "POST", "/tell", iter([b" " * (MAX_TELL_BYTES + 1)]))[0] == 413
    with pytest.raises(ValueError, match="at most 1,048,576 bytes"):
        RemoteCoordinator(**address(folder)).tell([1] * 5, 0.0, "x" * MAX_TELL_BYTES)


@pytest.mark.parametrize(
    ("line", "body", "status", "message"),
    [
        ("POST /tell", "{", 422, "JSON"),
        ("POST /tell", {"descriptor": [1] * 5}, 422, "energy: Field required"),
        ("POST /tell", {"descriptor": [1] * 5, "energy": 1, "tiket": 2}, 422, "tiket"),
        ("POST /tell", {"descriptor": [1, -1, 1, 1, 1], "energy": 1}, 422, "not a composition"),
        ("POST /ask", {}, 422, "either candidates or"),
        ("POST /ask", {"table": "absent"}, 404, "no table 'absent'"),
        ("POST /ask", {"table": "../coordinator"}, 422, "a table's name"),
        ("POST /ask", {"candidates": [[0, [1] * 5]], "q": 10**6}, 422, "q must be at most"),
        ("PUT /tables/a", {"candidates": [[0, [1, 2]], [1, [1]]]}, 422, "one width"),
        ("GET /ask", None, 405, "openapi.json"),
    ],
)
def test_bad_requests_are_named_and_change_nothing(folder, line, body, status, message):
    before = request(folder, "GET", "/status")
    got, answer = request(folder, *line.split(), body)
    assert got == status and message in answer["error"] and request(folder, "GET", "/status") == before


def test_plain_json_closes_a_ticket_once_and_the_schema_says_how(folder):
    ask = {"candidates": [["only", [1, 2, 3, 4, 5]]], "max_family_size": 1}
    (ticket,) = request(folder, "POST", "/ask", ask)[1]["tickets"]
    assert request(folder, "POST", "/ask", ask)[1] == {"tickets": []}
    tell = {"descriptor": ticket["descriptor"], "energy": -900}
    answers = [request(folder, "POST", "/tell", {**tell, "ticket": form})[1] for form in (ticket, ticket["id"])]
    assert answers == [{"changed": True}, {"changed": False}]
    assert (
        request(folder, "GET", "/status")[1]["best"]["visits"] == 1
        and request(folder, "POST", "/ask", ask)[1]["tickets"]
    )
    published = request(folder, "GET", "/openapi.json")[1]
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    assert all(
        f"`{method.upper()} {path}`" in page for path, methods in published["paths"].items() for method in methods
    )
    assert published["components"]["schemas"]["Tell"]["required"] == ["descriptor", "energy"]


def test_many_threads_and_a_copy_share_one_client(folder):
    remote = pickle.loads(pickle.dumps(RemoteCoordinator(**address(folder))))
    before = len(remote)

    def replica(row):
        (ticket,) = remote.ask(CANDIDATES[:9])
        remote.tell(row, landscape(row), ticket=ticket)
        return ticket.id

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(replica, compositions(24, seed=5)))) == 24
    assert len(remote) == len(remote.landings) == before + 24


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_example_of_replicas_in_the_shell(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "curl_replicas.sh"
    environment = {**os.environ, "FUNNEL_BO": shlex.join(COMMAND)}
    finished = subprocess.run(["sh", script, tmp_path], env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    status = json.loads(finished.stdout)
    assert status["pending"] == 0 and status["morphologies"] > 30 and status["best"]["energy"] < -396.8
