"""A coordinator that lives in a folder: a snapshot, a journal of what happened since, and named tables."""

import json
import math
import re
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from funnel_bo._support import storage
from funnel_bo._support.candidates import Candidates
from funnel_bo._support.tensors import Device
from funnel_bo.acquisition.table import Table
from funnel_bo.coordination import journal, stored
from funnel_bo.coordination.coordinator import Coordinator
from funnel_bo.coordination.records import Ticket
from funnel_bo.coordination.wire import ADDRESS_FILE, AUTOMATIC_TABLE

TICKET_LIFETIME = 3600.0
MAX_TABLES = 256
_TABLES_IN_MEMORY = 8
_LEAST_JOURNAL_BYTES = 2**23  # before a new snapshot, which also waits for the journal to outgrow the old one
_TABLE_FORMAT = storage.Format("CandidateTable")


class UnknownTable(LookupError):
    pass


class CoordinatorFolder:
    """Whatever a method has returned survives the death of the process. For one thread."""

    _journal: journal.Journal

    def __init__(self, path: Path, settings: dict[str, Any], device: Device | None = None) -> None:
        """``settings`` are the `Coordinator`'s. Of a folder in use, only the tickets' lifetime may change."""
        fresh = Coordinator(**{"ticket_lifetime": TICKET_LIFETIME, **settings}, device=device)
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = path
        self._snapshot = path / "coordinator.zip"
        self._tables: dict[str, Table] = {}
        self._lock = FileLock(path / "server.lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another server is using {path}") from None
        try:
            self._number = 0
            self.coordinator = self._restored(settings, device) if self._snapshot.exists() else fresh
            self._take_snapshot()
        except BaseException:
            self._lock.release()
            raise

    def _journal_path(self, number: int) -> Path:
        return self.path / f"journal-{number}.jsonl"

    def _restored(self, settings: dict[str, Any], device: Device | None) -> Coordinator:
        state = storage.load(self._snapshot, stored.FORMAT)
        held = state["settings"]
        for name, value in settings.items():
            if name != "ticket_lifetime" and value != held[name]:
                raise ValueError(f"{self.path} was started with {name} {held[name]}, not {value}; use a new folder")
        held["ticket_lifetime"] = settings.get("ticket_lifetime") or held["ticket_lifetime"] or TICKET_LIFETIME
        coordinator = Coordinator.from_state(state, device)
        self._number = state.get("journal", 0)  # a coordinator that a user saved here has none
        if self._number and self._journal_path(self._number).exists():
            for record in journal.records(self._journal_path(self._number)):
                _replay(record, coordinator)
        return coordinator

    def _take_snapshot(self) -> None:
        """The snapshot names its journal, so a death at any point leaves a pair that belongs together."""
        following = journal.Journal(self._journal_path(self._number + 1))
        try:
            storage.save(self._snapshot, stored.FORMAT, {**self.coordinator.state(), "journal": self._number + 1})
        except BaseException:
            following.close()
            raise
        if hasattr(self, "_journal"):
            self._journal.close()
        self._journal = following
        self._number += 1
        self._journal_path(self._number - 1).unlink(missing_ok=True)
        self._journal_limit = max(_LEAST_JOURNAL_BYTES, self._snapshot.stat().st_size)

    def _record(self, **record: Any) -> None:
        self._journal.append(record)
        if self._journal.size > self._journal_limit:
            self._take_snapshot()

    def publish(self, url: str, token: str) -> None:
        with storage.replacing(self.path / ADDRESS_FILE) as scratch:
            scratch.touch(mode=0o600, exist_ok=False)  # private before it holds anything
            scratch.write_text(json.dumps({"url": url, "token": token}) + "\n")

    def close(self) -> None:
        """Leave everything in coordinator.zip, which `Coordinator.load` opens."""
        (self.path / ADDRESS_FILE).unlink(missing_ok=True)
        try:
            self._take_snapshot()
            self._journal.path.unlink()
        finally:
            self._journal.close()
            self._lock.release()

    def ask(self, candidates: Candidates, **options: Any) -> list[Ticket]:
        tickets = self.coordinator.ask(candidates, **options)
        if tickets:
            self._record(issued=[vars(ticket) for ticket in tickets], at=time.time())
        return tickets

    def tell(self, **landing: Any) -> bool:
        """A repeat is written too, in case writing the first one failed."""
        changed = _tell(self.coordinator, landing)
        self._record(told=landing)
        return changed

    def cancel(self, ticket: int) -> bool:
        cancelled = self.coordinator.cancel(ticket)
        self._record(cancelled=ticket)
        return cancelled

    # Named tables

    def _table_path(self, name: str) -> Path:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", name):
            raise ValueError(f"a table's name is 1 to 64 small letters, digits, '_', '.' and '-'; got {name[:80]!r}")
        return self.path / "tables" / f"{name}.zip"

    def put_table(self, name: str, candidates: Candidates) -> int:
        """Returns the number of its finite rows."""
        path = self._table_path(name)
        table = Table.read(candidates)
        self.coordinator.check(table.descriptors)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if not path.exists() and len(list(path.parent.glob("*.zip"))) >= MAX_TABLES:
            automatic = sorted(path.parent.glob(f"{AUTOMATIC_TABLE}*.zip"), key=lambda file: file.stat().st_mtime)
            if not automatic:
                raise ValueError(f"the server keeps at most {MAX_TABLES} tables; delete one, or use its name again")
            self.delete_table(automatic[0].stem)  # its client sends it again if need be
        storage.save(path, _TABLE_FORMAT, {"sources": table.sources, "descriptors": table.descriptors})
        self._tables.pop(name, None)
        return len(table)

    def delete_table(self, name: str) -> None:
        self._table_path(name).unlink(missing_ok=True)
        self._tables.pop(name, None)

    def table(self, name: str) -> Table:
        if name not in self._tables:
            if not (path := self._table_path(name)).exists():
                raise UnknownTable(f"there is no table {name!r}; PUT it to /tables/{name}")
            tree = storage.load(path, _TABLE_FORMAT)
            if len(self._tables) >= _TABLES_IN_MEMORY:
                del self._tables[next(iter(self._tables))]
            self._tables[name] = Table(tree["sources"], tree["descriptors"])
        return self._tables[name]


def _tell(coordinator: Coordinator, landing: dict[str, Any]) -> bool:
    """JSON has no NaN, so a failure comes as null."""
    energy = math.nan if landing["energy"] is None else landing["energy"]
    return coordinator.tell(**{**landing, "energy": energy})


def _replay(record: dict[str, Any], coordinator: Coordinator) -> None:
    if "told" in record:
        _tell(coordinator, record["told"])
    elif "cancelled" in record:
        coordinator.cancel(record["cancelled"])
    else:
        tickets = [Ticket(each["id"], each["source"], tuple(each["descriptor"])) for each in record["issued"]]
        coordinator.reopen(tickets, record["at"])
