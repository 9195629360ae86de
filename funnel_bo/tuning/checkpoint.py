"""Where a study is kept, and how workers that share it tell a running trial from an abandoned one."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial
from sqlalchemy.exc import SQLAlchemyError

from funnel_bo._support.storage import PathLike

_SQLITE, _JOURNAL = (".db", ".sqlite", ".sqlite3"), (".journal", ".log", ".jsonl")
_HEARTBEAT, _ALIVE_AT = 30.0, "alive_at"


class Checkpoint:
    """A study in memory, which no one else can see."""

    best_file: Path | None = None

    def open(self) -> BaseStorage:
        return InMemoryStorage()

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
        self.path, self.best_file = path.absolute(), best_file.absolute()
        self.locks = self.path.with_name(f".{path.name}.locks")

    def open(self) -> BaseStorage:
        try:
            if self.path.suffix.lower() in _JOURNAL:
                return JournalStorage(JournalFileBackend(str(self.path)))
            # A creator, because a URL would misread a path that holds "?" or "%".
            connection = {"creator": lambda: sqlite3.connect(self.path, timeout=60, check_same_thread=False)}
            return RDBStorage("sqlite:///study", engine_kwargs=connection)
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError, ValueError, KeyError) as error:
            raise ValueError(f"{self.path} is damaged or is not a study ({getattr(error, 'orig', error)})") from error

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
        except (SQLAlchemyError, ImportError) as error:
            raise ValueError(f"cannot open the checkpoint's database: {getattr(error, 'orig', error)}") from error

    @contextmanager
    def holding(self, trial: optuna.Trial) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT):
                try:
                    trial.set_user_attr(_ALIVE_AT, time.time())
                except optuna.exceptions.UpdateFinishedTrialError:
                    return

        trial.set_user_attr(_ALIVE_AT, time.time())
        with ExitStack() as stack:
            stack.callback(done.set)
            threading.Thread(target=beat, daemon=True).start()
            yield

    def is_abandoned(self, trial: FrozenTrial) -> bool:
        return time.time() - trial.user_attrs.get(_ALIVE_AT, time.time()) > 4 * _HEARTBEAT


def checkpoint_at(place: PathLike | None) -> Checkpoint:
    """From a folder, an SQLite or journal file, a database URL, or nothing."""
    if place is None:
        return Checkpoint()
    if isinstance(place, str) and "://" in place and not place.startswith("sqlite:///"):
        return _Server(place)
    path = Path(str(place).removeprefix("sqlite:///")).expanduser()
    if not path.is_dir() and (path.is_file() or path.suffix.lower() in _SQLITE + _JOURNAL or "://" in str(place)):
        return _File(path, path.with_name(f"{path.stem}-best.gin"))
    return _File(path / "study.db", path / "best.gin")
