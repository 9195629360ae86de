"""Structure files: everything that ASE reads, plus the bare and oddly labelled XYZ of cluster codes."""

import csv
import io
import lzma
import sqlite3
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats, open_with_compression

from funnel_bo._support import storage
from funnel_bo.structure.columns import shape
from funnel_bo.structure.xyz import count_on, read_xyz

MAX_BYTES = 2**31
_OURS = ("xyz", "extxyz")
_OUR_SUFFIXES = (".xyz", ".extxyz", ".txt", ".dat", ".csv", ".tsv", ".coords")
_OTHER_FORMAT = "if it has another format, name that with --format in `describe`, or with format= in Python"


def _lines(path: Path) -> Generator[str, None, None]:
    size = 0
    with io.TextIOWrapper(open_with_compression(str(path), "rb"), "utf-8-sig", errors="replace") as file:
        while line := file.readline(MAX_BYTES - size + 1):
            if (size := size + len(line)) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
            if "\0" in line:
                raise ValueError(f"it is not UTF-8 text; save it as UTF-8, or {_OTHER_FORMAT}")
            yield line


def _format_of(path: Path) -> str:
    try:
        kind = filetype(str(path))
    except UnknownFileTypeError:
        kind = "xyz"
    if kind not in ioformats or get_compression(path.name.lower())[0].endswith(_OUR_SUFFIXES):
        kind = "xyz"
    if ioformats[kind].isbinary or kind == "db":
        return kind
    with closing(_lines(path)) as lines:
        head = [*islice(lines, 3), "", "", ""]
    if head[0].startswith("ITEM:"):
        return "lammps-dump-text"
    # xtb, for one, calls its XYZ files .log.
    return "xyz" if count_on(head[0]) and shape(head[2]).startswith("tnnn") else kind


def _read_database(path: Path) -> list[Atoms]:
    """From a copy, since ASE adds its tables to any database that it opens."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.db")
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as original:
            if not original.execute("SELECT name FROM sqlite_master WHERE name = 'systems'").fetchall():
                raise ValueError("it is another program's database")
            with closing(sqlite3.connect(copy)) as target:
                original.backup(target)
        return list(ase.io.iread(copy, ":", "db", do_not_split_by_at_sign=True))


def _with_elements(lines: Iterator[str]) -> Iterator[str]:
    """A LAMMPS dump, with a column of X where it names no element: ASE would take type 1 for hydrogen."""
    addition = ""
    for line in lines:
        if line.startswith("ITEM:"):
            is_nameless = line.startswith("ITEM: ATOMS") and not {"element", "mass"} & set(line.split())
            addition = " X" * is_nameless
            yield line.rstrip() + " element" * is_nameless + "\n"
        elif line.strip():
            yield line.rstrip() + addition + "\n"


def _read_by_ase(path: Path, kind: str) -> list[Atoms]:
    try:
        if kind == "db":
            return _read_database(path)
        source = io.StringIO("".join(_with_elements(_lines(path)))) if kind == "lammps-dump-text" else path
        frames = list(ase.io.iread(source, ":", kind, do_not_split_by_at_sign=True))
    except Exception as error:  # ASE's many readers raise many kinds
        raise ValueError(f"as {kind} it gives {type(error).__name__}: {error}; {_OTHER_FORMAT}") from error
    for frame in frames:
        if kind == "lammps-dump-binary" or (kind == "lammps-data" and not frame.has("masses")):
            frame.numbers[:] = 0
    return frames


def _read(path: Path, kind: str | None) -> list[Atoms]:
    if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes" if size else "it is empty, and so holds no atoms")
    kind = kind or _format_of(path)
    frames = list(read_xyz(_lines(path))) if kind in _OURS else _read_by_ase(path, kind)
    if not frames or not all(frames):
        raise ValueError(f"as {kind} it holds no atoms; {_OTHER_FORMAT}")
    for index, frame in enumerate(frames, 1):
        if not np.isfinite(frame.positions).all():
            raise ValueError(f"frame {index} has coordinates that are not finite")
        # Some of ASE's readers give every structure a constraint, which may hold no atom.
        frame.constraints = [each for each in frame.constraints if not isinstance(each, FixAtoms) or each.index.size]
    return frames


def read_structures(path: storage.PathLike, format: str | None = None) -> list[Atoms]:
    """Every frame of a structure file. Atoms whose label is not an element get the symbol X.

    ``format`` is one of ASE's names; "xyz" also covers tables. By default the file's name and beginning decide.
    """
    file = Path(path)
    if format is not None and format not in ioformats:
        raise ValueError(f"unknown format {format!r}: give xyz, or another name from `ase info --formats`")
    if not file.is_file():
        raise ValueError(f"cannot read {file}: {'it is a folder' if file.is_dir() else 'there is no such file'}")
    try:
        return _read(file.absolute(), format)  # ASE takes a name that begins with "mysql" for a server's
    except (ValueError, OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot read {file}: {error}") from error
