"""Where a study is kept, and how workers that share it tell a running trial from an abandoned one."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.trial import FrozenTrial
from sqlalchemy.exc import SQLAlchemyError

from funnel_bo._support.storage import PathLike
from funnel_bo.tuning.journal import Journal
from funnel_bo.tuning.secrets import redacted

_SQLITE = (".db", ".sqlite", ".sqlite3")
_JOURNAL = (".journal", ".log", ".jsonl")
_HEARTBEAT = 30.0
_ALIVE_AT = "alive_at"
_SQLITE_URL = "sqlite:///"
_DATABASE_ERRORS = (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError)
STORAGE_ERRORS = (*_DATABASE_ERRORS, OSError)
# A scheme with too few slashes, or a password before a host. One letter and a colon is a Windows drive.
_MISTYPED_URL = re.compile(r"^[a-z][\w+]+:/|(?<!^[a-z]):.*@", re.IGNORECASE)


def _root_cause(error: BaseException) -> BaseException:
    """The driver's own complaint, without Optuna's guess at it or the statement and its values."""
    while isinstance(error, _DATABASE_ERRORS) and (cause := getattr(error, "orig", error.__cause__)):
        error = cause
    return error


class Checkpoint:
    """A study in memory, which no one else can see."""

    best_file: Path | None = None

    def open(self) -> BaseStorage:
        return InMemoryStorage()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Raise a database's failures, such as a full disk, as ``OSError``."""
        try:
            yield
        except _DATABASE_ERRORS as error:
            raise OSError(
                f"cannot use the checkpoint: {redacted(_root_cause(error))}. Its trials are kept; mend that, and resume"
            ) from error

    def exclusive(self) -> AbstractContextManager[Any]:
        """Keep other workers out while one of them changes the study."""
        return nullcontext()

    def holding(self, trial: optuna.Trial) -> AbstractContextManager[Any]:
        """Show other workers that this trial is in hand."""
        return nullcontext()

    def is_abandoned(self, trial: FrozenTrial) -> bool:
        return False


class _File(Checkpoint):
    """A worker holds a lock for its trial, and the system frees it the moment that the worker dies."""

    def __init__(self, path: Path, best_file: Path) -> None:
        self.path = path
        self.best_file = best_file
        self.locks = self.path.with_name(f".{path.name}.locks")

    def open(self) -> BaseStorage:
        try:
            if self.path.suffix.lower() in _JOURNAL:
                return JournalStorage(Journal(self.path, FileLock(self.locks / "journal")))
            self._refuse_other_databases()
            # A creator, because a URL would misread a path that holds "?" or "%".
            connection = {"creator": lambda: sqlite3.connect(self.path, timeout=60, check_same_thread=False)}
            return RDBStorage("sqlite:///study", engine_kwargs=connection)
        except (*_DATABASE_ERRORS, ValueError, KeyError) as error:
            if isinstance(cause := _root_cause(error), sqlite3.OperationalError):  # the disk's fault, not the file's
                raise
            raise ValueError(f"{self.path} is damaged or is not a study ({cause})") from error

    def _refuse_other_databases(self) -> None:
        """Optuna would add its tables to any."""
        with closing(sqlite3.connect(self.path, timeout=60)) as database:
            is_empty = not database.execute("SELECT name FROM sqlite_master").fetchall()
            columns = database.execute("SELECT name FROM pragma_table_info('studies')").fetchall()
        if not is_empty and columns != [("study_id",), ("study_name",)]:
            raise ValueError("it is another program's database")

    def exclusive(self) -> AbstractContextManager[Any]:
        self.locks.mkdir(parents=True, exist_ok=True)
        return FileLock(self.locks / "study")

    def holding(self, trial: optuna.Trial) -> AbstractContextManager[Any]:
        return FileLock(self.locks / f"trial-{trial.number}")

    def is_abandoned(self, trial: FrozenTrial) -> bool:
        try:
            with FileLock(self.locks / f"trial-{trial.number}", timeout=0):
                return True
        except Timeout:
            return False


class _Server(Checkpoint):
    """Workers on a database server may share no files, so each writes a heartbeat."""

    def __init__(self, url: str) -> None:
        self.url = url

    def open(self) -> BaseStorage:
        for pause in (0.3, 1.0):
            with suppress(Exception):  # workers that start together race to make the tables, and lose in many ways
                return RDBStorage(self.url)
            time.sleep(pause * (1 + os.getpid() % 7 / 7))
        try:
            return RDBStorage(self.url)
        except (*_DATABASE_ERRORS, ImportError, ValueError) as error:
            raise ValueError(f"cannot open the checkpoint's database: {redacted(_root_cause(error))}") from None

    @contextmanager
    def holding(self, trial: optuna.Trial) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT):
                try:
                    with suppress(*STORAGE_ERRORS):  # the server may be back for the next beat
                        trial.set_user_attr(_ALIVE_AT, time.time())
                except optuna.exceptions.UpdateFinishedTrialError:
                    return

        trial.set_user_attr(_ALIVE_AT, time.time())
        with ExitStack() as stack:
            stack.callback(done.set)
            threading.Thread(target=beat, daemon=True).start()
            yield

    def is_abandoned(self, trial: FrozenTrial) -> bool:
        started = trial.datetime_start.timestamp() if trial.datetime_start else time.time()
        return time.time() - trial.user_attrs.get(_ALIVE_AT, started) > 4 * _HEARTBEAT


def anchored(place: PathLike) -> str | Path:
    """A database server's URL, or else an absolute path, which keeps the prefix ``sqlite:///`` if it has one."""
    if isinstance(place, str) and "://" in place and not place.startswith(_SQLITE_URL):
        return place
    path = Path(str(place).removeprefix(_SQLITE_URL)).expanduser()
    # Folders that are there already may be called anything.
    known = next(folder for folder in (path, *path.parents) if folder.exists())
    if _MISTYPED_URL.search(str(path.relative_to(known))):
        # The text is not repeated, since no rule can find the password in a URL that is mistyped.
        raise ValueError("checkpoint looks like a mistyped database URL; write it as dialect://user:password@host/name")
    return f"{_SQLITE_URL}{path.absolute()}" if str(place).startswith(_SQLITE_URL) else path.absolute()


def checkpoint_at(place: PathLike | None) -> Checkpoint:
    """From a folder, an SQLite or journal file, a database URL, or nothing."""
    if place is None:
        return Checkpoint()
    place = anchored(place)
    if isinstance(place, str) and not place.startswith(_SQLITE_URL):
        return _Server(place)
    path = Path(str(place).removeprefix(_SQLITE_URL))
    if not path.is_dir() and (path.is_file() or path.suffix.lower() in _SQLITE + _JOURNAL or isinstance(place, str)):
        return _File(path, path.with_name(f"{path.stem}-best.gin"))
    return _File(path / "study.db", path / "best.gin")
