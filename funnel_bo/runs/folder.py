"""The run folder. The ledger only grows; every other file is replaced whole or not at all."""

import json
import logging
import math
import os
import time
import zipfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ase import Atoms
from filelock import FileLock, Timeout

from funnel_bo import __version__
from funnel_bo._support import storage
from funnel_bo.oracle.oracle import Oracle
from funnel_bo.runs import formats
from funnel_bo.runs.earlier import Earlier
from funnel_bo.runs.report import as_found, write_isomers
from funnel_bo.runs.result import Isomer, SearchResult
from funnel_bo.structure.files import read_structures
from funnel_bo.structure.writing import write_structures
from funnel_bo.system.build import without_results
from funnel_bo.system.system import System

logger = logging.getLogger(__name__)
_CHECKPOINTS = ("checkpoint.zip", "checkpoint.previous.zip")
_BEGINNINGS = ("settings.json", "system.zip", "calls.extxyz")
_FILES = (
    *_BEGINNINGS,
    "summary.json",
    "best.extxyz",
    "isomers.extxyz",
    "isomers.csv",
    "figure.png",
    "model.zip",
    *_CHECKPOINTS,
)
_CHECKPOINT_SECONDS = 2.0


def stored_settings(path: storage.PathLike) -> dict[str, Any] | None:
    """The settings of the run in a folder, or ``None`` if it holds none."""
    file = Path(path, "settings.json")
    try:
        record = json.loads(file.read_bytes())
        version_found = record["format_version"]
        settings = record["settings"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged or is not from a search ({error})") from error
    return formats.SETTINGS.upgraded(settings, version_found, file)


def stored_support(path: storage.PathLike) -> Atoms | None:
    file = Path(path, "system.zip")
    system = formats.system_in(storage.load(file, formats.SYSTEM))[0] if file.exists() else None
    return system.support if system is not None and system.n_support else None


def _write_json(path: Path, record: dict[str, Any]) -> None:
    with storage.replacing(path) as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")


def _structures(path: Path) -> list[Atoms]:
    """Those of a result's file that have their energy and forces; none if it is missing or damaged."""
    try:
        return [atoms for atoms in read_structures(path) if {"energy", "forces"} <= atoms.calc.results.keys()]
    except (OSError, ValueError, AttributeError):
        return []


def _newest_checkpoint(folder: Path) -> dict[str, Any] | None:
    damage = None
    for path in (folder / name for name in _CHECKPOINTS):
        try:
            checkpoint = storage.load(path, formats.CHECKPOINT)
        except FileNotFoundError:
            continue
        except ValueError as error:
            damage = damage or error
            continue
        if damage:
            logger.warning("%s; going on from %s", damage, path.name)
        return checkpoint
    if damage:
        raise ValueError(
            f"{damage}; delete the checkpoints to go on from the folder's other files, "
            f"or start a new run with start={str(folder)!r}"
        )
    return None


def read_run(path: storage.PathLike) -> Earlier:
    """The run in a folder, of any version. Nothing is changed."""
    folder = Path(path)
    settings = stored_settings(folder)
    if settings is None:
        raise ValueError(f"{folder} holds no settings.json, so its run cannot be resumed")
    summary: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        summary = json.loads((folder / "summary.json").read_bytes())
    listed = _structures(folder / "isomers.extxyz")
    # After a kill, best.extxyz can be newer than the list.
    lowest = listed[0].get_potential_energy() if listed else math.inf
    frames = [atoms for atoms in _structures(folder / "best.extxyz") if atoms.get_potential_energy() < lowest] + listed
    system: System | None
    if (folder / "system.zip").exists():
        system, starts = formats.system_in(storage.load(folder / "system.zip", formats.SYSTEM))
    else:
        system = System(without_results(frames[0])) if frames else None
        starts = []
    isomers = [as_found(atoms, summary) for atoms in frames]
    return Earlier(folder, settings, system, starts, _newest_checkpoint(folder), isomers, summary)


class RunFolder:
    """Held under a lock while it is entered, so that two runs cannot share it."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = Path(path)
        self.ledger_file = self.path / "calls.extxyz"
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._due = 0.0
        self._saved_energy = math.inf
        self._is_ours = False  # we made the folder
        self._first_oracle: Oracle | None = None  # of a run that began in it just now

    def __enter__(self) -> "RunFolder":
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"out must be a folder, but {self.path} is a file")
        self._is_ours = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another search is running in {self.path}") from None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that was refused before any call succeeded leaves nothing in the way of the next try."""
        oracle = self._first_oracle
        is_refused = kind is not None and issubclass(kind, (ValueError, TypeError))
        is_bare = set(self._held()) <= set(_BEGINNINGS)
        if is_refused and is_bare and oracle is not None and all(call.failed for call in oracle.calls):
            for name in _BEGINNINGS:
                (self.path / name).unlink(missing_ok=True)
        self._lock.release()
        if self._is_ours and not self._held():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def _held(self) -> list[str]:
        return [name for name in _FILES if (self.path / name).exists()]

    def earlier_run(self, resume: bool) -> Earlier | None:
        held = self._held()
        if not held:
            return None
        if not resume:
            raise ValueError(f"{self.path} already holds a run ({held[0]}); resume it or choose another folder")
        earlier = read_run(self.path)
        self._saved_energy = earlier.isomers[0].energy if earlier.isomers else math.inf
        return earlier

    def begin(self, settings: dict[str, Any], system: System, starts: list[Atoms], oracle: Oracle) -> None:
        """The request has been accepted."""
        self._first_oracle = None if self._held() else oracle
        for leftover in self.path.glob(".partial-*"):
            leftover.unlink()
        libraries = {name: version(name) for name in ("torch", "botorch", "numpy", "numba", "ase")}
        versions = {"funnel-bo": __version__, **libraries}
        record = {"format_version": formats.SETTINGS.version, "settings": settings, "versions": versions}
        _write_json(self.path / "settings.json", record)
        storage.save(self.path / "system.zip", formats.SYSTEM, formats.system_tree(system, starts))
        if oracle.ledger is not None:
            oracle.ledger.drop_torn_end()

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        started = time.monotonic()
        newest, previous = (self.path / name for name in _CHECKPOINTS)
        staged = self.path / ".partial-checkpoint"
        try:
            storage.save(staged, formats.CHECKPOINT, checkpoint)
            if zipfile.is_zipfile(newest):  # a torn one must not replace the good one before it
                os.replace(newest, previous)
            os.replace(staged, newest)
        finally:
            # However large the run grows, checkpoints take no more than a twentieth of its time.
            self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - started))

    def would_improve(self, energy: float | None) -> bool:
        return energy is not None and energy < self._saved_energy

    def write_best(self, isomer: Isomer) -> None:
        write_structures(self.path / "best.extxyz", [isomer.atoms])
        self._saved_energy = isomer.energy

    def write_result(self, result: SearchResult) -> None:
        from funnel_bo.runs.figure import draw

        self.write_best(result.isomers[0])
        write_isomers(self.path, result.isomers)
        if result.model is not None:
            result.model.save(self.path / "model.zip")
        _write_json(self.path / "summary.json", result.summary())
        storage.save_figure(draw(result), self.path / "figure.png")
