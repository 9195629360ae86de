"""Optuna's journal file, made to survive a write that stopped halfway."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages.journal import JournalFileBackend

from funnel_bo._support import storage

logger = logging.getLogger(__name__)
_RECORD_START = b'{"op_code":'


def _last_record(line: bytes) -> bytes:
    """Optuna alone appends to a torn line, which leaves a whole record behind a part of another."""
    if (start := line.rfind(_RECORD_START)) <= 0:
        return line
    try:
        json.loads(line)
    except ValueError:
        return line[start:]
    return line


class Journal(JournalFileBackend):
    """``lock`` is freed when its holder dies, which Optuna's own lock is not."""

    def __init__(self, path: Path, lock: FileLock) -> None:
        super().__init__(str(path), lock)  # type: ignore[arg-type]
        self.path = path
        self.lock = lock
        with lock, path.open("rb") as file:
            if not _RECORD_START.startswith(file.read(len(_RECORD_START))):
                raise ValueError("it does not begin with a record of Optuna's")
            file.seek(0)
            lines = file.readlines()
            if (mended := [_last_record(line) for line in lines]) != lines:
                with storage.replacing(path) as scratch:
                    scratch.write_bytes(b"".join(mended))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.lock:
            self._drop_torn_record()
            super().append_logs(logs)

    def _drop_torn_record(self) -> None:
        """No worker has acted on it, since readers wait for a record's line break."""
        with self.path.open("rb+") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
                logger.warning("%s ended in the middle of a record, which is dropped", self.path)
