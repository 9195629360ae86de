"""RemoteCoordinator: the client of `funnel-bo serve`. It loads neither torch nor a server library."""

import hashlib
import json
import math
import os
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

import numpy as np

from funnel_bo._support import checks, storage
from funnel_bo._support.candidates import Candidates, split_candidates
from funnel_bo.coordination import wire
from funnel_bo.coordination.records import Landing, Ticket, ticket_id

_FEWEST_ROWS_TO_NAME = 64
_ERRORS = {401: PermissionError, 404: LookupError, 413: ValueError, 422: ValueError}


class RemoteCoordinator:
    """A `Coordinator` in another process. Any thread or process may use one, or a copy of it.

    Refused input raises ``ValueError``, a wrong token ``PermissionError``, and a server that is gone
    ``ConnectionError``. ``timeout`` is how many seconds to wait for an answer.
    """

    def __init__(self, url: str, token: str, *, timeout: float = 300.0) -> None:
        self._point_at(url, token)
        self._timeout = checks.positive("timeout", timeout)
        self._folder: Path | None = None
        self._patience = 0.0
        self._local = threading.local()
        self._sent: deque[str] = deque(maxlen=64)  # the names of the latest tables

    @classmethod
    def from_folder(cls, folder: storage.PathLike, *, patience: float = 60.0, timeout: float = 300.0) -> Self:
        """The server of that folder. Calls wait up to ``patience`` seconds for it to start, or to start again."""
        path = Path(folder).absolute()
        deadline = time.monotonic() + checks.finite("patience", patience)
        while not (path / wire.ADDRESS_FILE).exists():
            if time.monotonic() >= deadline:
                raise ConnectionError(f"{path} has no {wire.ADDRESS_FILE}; start `funnel-bo serve` on that folder")
            time.sleep(0.05)
        self = cls(*_address(path), timeout=timeout)
        self._folder = path
        self._patience = patience
        return self

    def _point_at(self, url: str, token: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must be like http://127.0.0.1:8000, as in server.json")
        if not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise ValueError("token must be the text in server.json, with no line break")
        self._server = parts, token

    @property
    def url(self) -> str:
        return self._server[0].geturl()

    def __repr__(self) -> str:
        return f"RemoteCoordinator({self.url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def close(self) -> None:
        """Close this thread's connection. The next call opens another."""
        if connection := vars(self._local).pop("connection", None):
            connection.close()

    # The coordinator's interface

    def __len__(self) -> int:
        return self._call("GET", "/status")["morphologies"]

    @property
    def version(self) -> int:
        return self._call("GET", "/status")["version"]

    @property
    def dropped(self) -> int:
        return self._call("GET", "/status")["dropped"]

    @property
    def best(self) -> Landing | None:
        fields = self._call("GET", "/status")["best"]
        return None if fields is None else _landing(fields)

    @property
    def landings(self) -> list[Landing]:
        return [_landing(fields) for fields in self._call("GET", "/landings")["landings"]]

    @property
    def pending(self) -> list[Ticket]:
        return _tickets(self._call("GET", "/pending"))

    def tell(
        self,
        descriptor: Any,
        energy: float,
        payload: Any = None,
        ticket: Any = None,
        *,
        estimate: float = 0.0,
        key: str | None = None,
    ) -> bool:
        """See `Coordinator.tell`. Once this returns, the landing survives the server."""
        energy = checks.real("energy", energy)
        body = {
            "descriptor": _listed(_numbers("descriptor", descriptor)),
            "energy": energy if math.isfinite(energy) else None,
            "payload": wire.pack(storage.plain_copy("payload", payload)),
            "ticket": None if ticket is None else ticket_id(ticket),
            "estimate": checks.finite("estimate", estimate),
            "key": uuid.uuid4().hex if key is None and ticket is None else key,  # so that sending it again is safe
        }
        return self._call("POST", "/tell", body)["changed"]

    def cancel(self, ticket: Any) -> bool:
        return self._call("POST", "/cancel", {"ticket": ticket_id(ticket)})["cancelled"]

    def ask(
        self,
        candidates: Candidates | str,
        q: int = 1,
        policy: str = "thompson",
        *,
        max_family_size: int | None = None,
        minimum_samples: int = 64,
        estimates: Any = None,
    ) -> list[Ticket]:
        """See `Coordinator.ask`. ``candidates`` may be the name of a table; a large one that comes back is given a
        name unasked."""
        options = {
            "q": checks.integer("q", q),
            "policy": policy,
            "max_family_size": checks.optional(checks.integer, "max_family_size", max_family_size),
            "minimum_samples": checks.integer("minimum_samples", minimum_samples),
            "estimates": None if estimates is None else _numbers("estimates", estimates).ravel().tolist(),
        }
        if isinstance(candidates, str):
            return _tickets(self._call("POST", "/ask", {"table": candidates, **options}))
        sources, descriptors = _columns(candidates)
        if len(sources) >= _FEWEST_ROWS_TO_NAME:
            digest = hashlib.sha256(repr((sources, descriptors.shape)).encode() + descriptors.tobytes())
            name = wire.AUTOMATIC_TABLE + digest.hexdigest()[:32]
            if name in list(self._sent):
                with suppress(LookupError):
                    return _tickets(self._call("POST", "/ask", {"table": name, **options}))
                self.put_table(name, zip(sources, descriptors, strict=True))
                return _tickets(self._call("POST", "/ask", {"table": name, **options}))
            self._sent.append(name)
        return _tickets(self._call("POST", "/ask", {"candidates": _rows(sources, descriptors), **options}))

    def put_table(self, name: str, candidates: Candidates) -> None:
        """Keep a table on the server, for any client to `ask` from by name."""
        self._call("PUT", f"/tables/{quote(name, safe='')}", {"candidates": _rows(*_columns(candidates))})

    def predict(self, descriptors: Any, estimates: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """See `Coordinator.predict`; it returns arrays."""
        points = np.atleast_1d(_numbers("descriptors", descriptors))
        guesses = None if estimates is None else _numbers("estimates", estimates).ravel().tolist()
        body = {"descriptors": points.reshape(-1, points.shape[-1]).tolist(), "estimates": guesses}
        answer = self._call("POST", "/predict", body)
        return np.reshape(answer["mean"], points.shape[:-1]), np.reshape(answer["std"], points.shape[:-1])

    # Transport

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Repeating a request is safe: a tell counts once, and tickets whose answer was lost expire."""
        content = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        if content and len(content) > wire.byte_limit(path):
            raise ValueError(
                f"a request to {path} may have at most {wire.byte_limit(path):,} bytes, got {len(content):,}"
            )
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return self._exchange(method, path, content)
            except (ConnectionError, PermissionError):
                if self._folder is None or time.monotonic() >= deadline:
                    raise
            time.sleep(0.2)
            with suppress(FileNotFoundError):
                self._point_at(*_address(self._folder))

    def _exchange(self, method: str, path: str, content: bytes | None) -> dict[str, Any]:
        (parts, token) = self._server
        local = vars(self._local)
        # A forked process must not speak on its parent's connection.
        is_reused = "connection" in local and local["owner"] == (os.getpid(), parts)
        if not is_reused:
            self.close()
            kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            local.update(connection=kind(parts.netloc, timeout=self._timeout), owner=(os.getpid(), parts))
        connection = local.pop("connection")  # kept only after a whole answer, or the next call would read this one's
        try:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request(method, parts.path.rstrip("/") + path, content, headers)
            response = connection.getresponse()
            answer = json.loads(response.read())
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            connection.close()
            if is_reused and not isinstance(error, TimeoutError):  # the server closes idle connections
                return self._exchange(method, path, content)
            raise ConnectionError(f"no answer from a coordinator at {self.url} ({error})") from error
        local["connection"] = connection
        if response.status != 200:
            raise _ERRORS.get(response.status, OSError)(answer.get("error", f"status {response.status}"))
        return answer


def _address(folder: Path) -> tuple[str, str]:
    fields = json.loads((folder / wire.ADDRESS_FILE).read_text())
    return fields["url"], fields["token"]


def _numbers(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach") or (isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach")):
        value = storage.plain_copy(name, value)
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in rows of one width ({error})") from error


def _listed(numbers: np.ndarray) -> Any:
    finite = np.isfinite(numbers)
    return (numbers if finite.all() else np.where(finite, numbers, np.array(None))).tolist()


def _columns(candidates: Candidates) -> tuple[list[Any], np.ndarray]:
    sources, rows = split_candidates(candidates)
    return sources, _numbers("candidates' descriptors", rows)


def _rows(sources: list[Any], descriptors: np.ndarray) -> list[Any]:
    packed = map(wire.pack_source, storage.plain_copy("source ids", sources))
    return list(zip(packed, _listed(descriptors), strict=True))


def _tickets(answer: dict[str, Any]) -> list[Ticket]:
    return [
        Ticket(each["id"], wire.unpack_source(each["source"]), tuple(each["descriptor"])) for each in answer["tickets"]
    ]


def _landing(fields: dict[str, Any]) -> Landing:
    return Landing(
        **{**fields, "descriptor": np.array(fields["descriptor"]), "payload": wire.unpack(fields["payload"])}
    )
