"""Every call of a run, in order, and the extended XYZ file that keeps them through a kill."""

import logging
import os
import re
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io.extxyz import key_val_str_to_dict

from funnel_bo.potentials.calls import Call
from funnel_bo.structure.writing import FrameFormat, header_entry

logger = logging.getLogger(__name__)
_HEADER = re.compile(rb"call=(\d+) (?:energy=(\S+) )?")
_SYNC_SECONDS = 1.0  # of quick calls, for each of which waiting on the disk would cost more than the call


def as_atoms(call: Call, template: Atoms) -> Atoms:
    """As the file holds it: a failed call has its reason in ``info["failed"]``, and no energy."""
    atoms = template.copy()
    atoms.positions = call.positions
    atoms.info["call"] = call.number
    if call.failed:
        atoms.info["failed"] = call.error
    else:
        atoms.calc = SinglePointCalculator(atoms, energy=call.energy, forces=-call.gradient)
    return atoms


def _parsed(lines: list[bytes], n: int) -> Call:
    """Raises `ValueError` or `KeyError` unless the lines are one whole frame."""
    header = _HEADER.match(lines[1]) if len(lines) == n + 2 and lines[-1].endswith(b"\n") else None
    if header is None or int(lines[0]) != n:
        raise ValueError("not a whole frame")
    rows = [line.split() for line in lines[2:]]
    positions = np.array([row[1:4] for row in rows], float).reshape(n, 3)
    if header[2] is None:
        error = key_val_str_to_dict(lines[1].decode())["failed"]
        return Call(positions, np.nan, np.zeros((n, 3)), error, int(header[1]))
    return Call(positions, float(header[2]), -np.array([row[-3:] for row in rows], float), "", int(header[1]))


class Ledger:
    """With no ``path``, it is kept in memory alone. Reading changes nothing; the first `append` drops a torn end."""

    def __init__(self, template: Atoms, path: Path | None = None) -> None:
        self.template = template
        self.path = path
        self.calls: list[Call] = []
        self._answered = FrameFormat(template, [("forces", 3)])
        self._failed = FrameFormat(template)
        self._file: BinaryIO | None = None
        self._whole_bytes = 0
        self._synced_at = 0.0
        if path is not None and path.exists():
            self.calls = list(self._read(path))

    def _read(self, path: Path) -> Iterator[Call]:
        n = len(self.template)
        with path.open("rb") as file:
            while lines := list(islice(file, n + 2)):
                try:
                    call = _parsed(lines, n)
                except (ValueError, KeyError):
                    if file.read().strip(b"\0 \n"):
                        raise ValueError(
                            f"{path} is damaged after byte {self._whole_bytes:,}; mend the frame there, "
                            "or cut the file off at that place"
                        ) from None
                    logger.info("the last frame of %s is torn, and is dropped", path)
                    return
                self._whole_bytes += sum(map(len, lines))
                yield call

    def append(self, call: Call, was_slow: bool) -> None:
        """The call is kept in memory even if the file cannot be written, which raises `OSError`."""
        self.calls.append(call)
        if self.path is None:
            return
        if call.failed:
            text = self._failed.text(call.positions, f"call={call.number}", header_entry("failed", call.error))
        else:
            table = np.concatenate([call.positions, -call.gradient], axis=1)
            text = self._answered.text(table, f"call={call.number} energy={call.energy!r}")
        file = self._opened(self.path)
        frame = memoryview(text.encode(errors="replace"))
        try:
            written = 0
            while written < len(frame):
                written += file.write(frame[written:])
        except OSError:
            file.truncate(self._whole_bytes)
            raise
        self._whole_bytes += len(frame)
        if was_slow or time.monotonic() > self._synced_at + _SYNC_SECONDS:
            self.sync()

    def _opened(self, path: Path) -> BinaryIO:
        if self._file is None:
            self._file = path.open("ab", buffering=0)
            self._file.truncate(self._whole_bytes)
            _sync_folder(path.parent)
        return self._file

    def drop_torn_end(self) -> None:
        if self.path is not None and self.path.exists():
            self._opened(self.path)

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _sync_folder(folder: Path) -> None:
    """A new file survives a power cut only if its name does."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:  # not every file system lets a folder be opened or synced
        pass
