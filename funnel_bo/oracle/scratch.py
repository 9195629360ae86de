"""A folder of its own for each calculator of a worker, with the files that its settings name."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from funnel_bo.potentials.nesting import within

_LARGEST_COPY = 64 * 2**20  # bytes. What is larger is linked, on the guess that it is input, which is only read.
_WORD = re.compile(r"""[^\s'"=<>|;&,]+""")


def _named_paths(calculator: Any, home: Path) -> Iterator[Path]:
    """The relative paths in a calculator's command and settings that exist in its directory."""
    for member in within(calculator):
        text = os.fspath(member) if isinstance(member, (str, Path)) else ""
        for word in {text, *_WORD.findall(text)} if 0 < len(text) < 4096 else ():
            path = Path(os.path.normpath(word))
            if not path.is_absolute() and os.path.exists(home / path):
                target = (home / path).resolve()
                if not home.resolve().is_relative_to(target):
                    yield path


def _is_small(source: Path) -> bool:
    size = 0
    for path in source.rglob("*") if source.is_dir() else [source]:
        size += path.lstat().st_size + 4096
        if size > _LARGEST_COPY:
            return False
    return True


def _provide(source: Path, target: Path) -> None:
    """A copy where that is cheap, since the file may be one that the program writes."""
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if not _is_small(source.resolve()):
        target.symlink_to(source.resolve())
    elif source.is_dir():
        shutil.copytree(source, target, ignore_dangling_symlinks=True)
    else:
        shutil.copy2(source, target)


def give_own_folders(calculators: Sequence[Any], scratch: Path) -> None:
    """Move each calculator to ``worker-*`` in the directory that was set for it, or else into ``scratch``.

    Calculators that shared a directory still do, since one may read what another wrote.
    """
    sharing: dict[Path, list[Any]] = {}
    for calculator in calculators:
        if isinstance(getattr(calculator, "directory", None), (str, Path)):
            sharing.setdefault(Path(calculator.directory), []).append(calculator)
    for home, residents in sharing.items():
        home.mkdir(parents=True, exist_ok=True)
        named = sorted({path for calculator in residents for path in _named_paths(calculator, home)})
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=scratch if home == Path() else home))
        # Deep enough that a path such as ../pseudo stays inside the worker's own folder.
        folder = folder.joinpath(*["in"] * max((path.parts.count("..") for path in named), default=0))
        folder.mkdir(parents=True, exist_ok=True)
        for path in named:
            _provide(home / path, Path(os.path.normpath(folder / path)))
        for calculator in residents:
            calculator.directory = folder
