"""A file of JSON lines that only grows. A line is with the operating system before `append` returns."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from funnel_bo._support.storage import Format

_FORMAT = Format("CoordinatorJournal")
# A killed process loses nothing. This bounds what a busy server loses when its whole machine fails.
_SECONDS_BETWEEN_SYNCS = 1.0


class Journal:
    def __init__(self, path: Path) -> None:
        """Start an empty one."""
        self.path = path
        self.size = 0
        self._synced_at = -_SECONDS_BETWEEN_SYNCS
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self.append({"kind": _FORMAT.kind, "format_version": _FORMAT.version})

    def append(self, record: dict[str, Any]) -> None:
        # At an offset, so that a line which a full disk cut short is overwritten by the next.
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        if os.pwrite(self._descriptor, line, self.size) < len(line):
            raise OSError(f"could not write all of a record to {self.path}; is the disk full?")
        self.size += len(line)
        if time.monotonic() - self._synced_at >= _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._descriptor)
            self._synced_at = time.monotonic()

    def close(self) -> None:
        os.close(self._descriptor)


def records(path: Path) -> Iterator[dict[str, Any]]:
    """What follows the last line break was cut short, and so was never acknowledged."""
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            record = json.loads(line)
        except ValueError:
            raise ValueError(f"{path}, line {number}, is damaged; delete that line to go on without it") from None
        if "format_version" in record:
            _FORMAT.check(record["format_version"], path)
        else:
            yield record
