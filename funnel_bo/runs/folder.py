"""The run folder: settings, checkpoints and results. Every file in it is replaced whole or not at all."""

import json
import logging
import math
import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from funnel_bo import __version__
from funnel_bo._support import storage
from funnel_bo.runs.report import write_isomers
from funnel_bo.runs.result import Isomer, SearchResult
from funnel_bo.structure.files import read_structures
from funnel_bo.structure.writing import write_structures

logger = logging.getLogger(__name__)
_CHECKPOINT = storage.Format("search checkpoint")
_SETTINGS = storage.Format("search settings")
_CHECKPOINTS = ("checkpoint.zip", "checkpoint.previous.zip")
_FILES = (
    "settings.json",
    "summary.json",
    "best.extxyz",
    "isomers.extxyz",
    "isomers.csv",
    "figure.png",
    *_CHECKPOINTS,
)
_CHECKPOINT_SECONDS = 2.0


def stored_settings(path: storage.PathLike) -> dict[str, Any] | None:
    """The settings of the run in a folder, or ``None`` if it holds none."""
    file = Path(path, "settings.json")
    try:
        record = json.loads(file.read_bytes())
        version_found, settings = record["format_version"], record["settings"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged or is not from a search ({error})") from error
    return _SETTINGS.upgraded(settings, version_found, file)


def _write_json(path: Path, record: dict[str, Any]) -> None:
    with storage.replacing(path) as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")


class RunFolder:
    """Held under a lock from `open` to `close`, so that two runs cannot share it."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._due = 0.0
        self._saved_energy = math.inf

    def open(self, settings: dict[str, Any], resume: bool) -> dict[str, Any] | None:
        """Claim the folder. Returns the checkpoint to resume from, if there is one."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"out must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another search is running in {self.path}") from None
        held = [name for name in _FILES if (self.path / name).exists()]
        if not held:
            return None
        stored = stored_settings(self.path) if resume else None
        if stored is None:
            remedy = "it cannot be resumed without settings.json" if resume else "resume it or choose another folder"
            raise ValueError(f"{self.path} already holds a run ({held[0]}); {remedy}")
        for name, value in settings.items():
            if stored.get(name) != value:
                raise ValueError(f"cannot resume {self.path}: its {name} is {stored.get(name)}, not {value}")
        for leftover in self.path.glob(".partial-*"):
            leftover.unlink()
        return self._newest_checkpoint()

    def close(self) -> None:
        self._lock.release()

    def _newest_checkpoint(self) -> dict[str, Any] | None:
        damage = None
        for path in (self.path / name for name in _CHECKPOINTS):
            try:
                state = storage.load(path, _CHECKPOINT)
            except FileNotFoundError:
                continue
            except ValueError as error:
                damage = damage or error
                continue
            if damage:
                logger.warning("%s; going on from %s", damage, path.name)
                (self.path / _CHECKPOINTS[0]).unlink()  # or it would replace the good one
            return state
        if damage:
            raise ValueError(f"{damage}; its structures can still start a new run: start={str(self.path)!r}")
        return None

    def saved_best(self) -> Any:
        """The structure in best.extxyz, which may be newer than the checkpoint; ``None`` if there is none."""
        try:
            atoms = read_structures(self.path / "best.extxyz")[0]
            self._saved_energy = atoms.get_potential_energy()
        except (OSError, ValueError, RuntimeError):
            return None
        return atoms

    def write_settings(self, settings: dict[str, Any]) -> None:
        libraries = {name: version(name) for name in ("torch", "botorch", "numpy", "numba", "ase")}
        versions = {"funnel-bo": __version__, **libraries}
        record = {"format_version": _SETTINGS.version, "settings": settings, "versions": versions}
        _write_json(self.path / "settings.json", record)

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        started, (newest, previous) = time.monotonic(), (self.path / name for name in _CHECKPOINTS)
        staged = self.path / ".partial-checkpoint"
        try:
            storage.save(staged, _CHECKPOINT, state)
            if newest.exists():
                os.replace(newest, previous)
            os.replace(staged, newest)
        finally:
            # However large the run grows, checkpoints take no more than a twentieth of its time.
            self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - started))

    def write_best(self, isomer: Isomer, final: bool = False) -> None:
        if final or isomer.energy < self._saved_energy:
            write_structures(self.path / "best.extxyz", [isomer.atoms])
            self._saved_energy = isomer.energy

    def write_result(self, result: SearchResult) -> None:
        from funnel_bo.runs.figure import draw

        self.write_best(result.isomers[0], final=True)
        write_isomers(self.path, result.isomers)
        _write_json(self.path / "summary.json", result.summary())
        storage.save_figure(draw(result), self.path / "figure.png")
