"""Structure files: everything that ASE reads, plus the bare and oddly labelled XYZ of cluster codes."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from funnel_bo._support import storage
from funnel_bo.structure.neighbours import MAX_ATOMS

MAX_BYTES = 2**31
_XYZ_SUFFIXES = (".xyz", ".extxyz", ".txt", ".dat", ".csv", ".tsv", ".coords")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eEdD][-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_SEPARATORS = str.maketrans(',;"', "   ")
_CLEAN_ROW = np.dtype([("label", "U16"), ("position", "f8", 3)])
_Line = tuple[int, str]  # its number in the file, and its text


def _fields(text: str) -> list[str]:
    # With semicolons or spaces between the fields, a comma between digits is a decimal comma.
    if "," in text and (";" in text or len(text.replace(", ", ",").split()) >= 3) and "." not in text:
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return text.translate(_SEPARATORS).split()


def _count(text: str) -> int | None:
    fields = _fields(text)
    return int(fields[0]) if len(fields) == 1 and fields[0].isdecimal() else None


def _atom(text: str) -> tuple[str, list[str]] | None:
    """The label and three coordinates of a line that holds an atom."""
    fields = _fields(text.partition("#")[0])
    label = fields.pop(0) if len(fields) > 3 and (fields[0].isdecimal() or not _NUMBER.fullmatch(fields[0])) else ""
    return (label, fields[:3]) if len(fields) >= 3 and all(map(_NUMBER.fullmatch, fields[:3])) else None


def _atomic_numbers(labels: list[str]) -> list[int]:
    """Elements in any letter case, also as ``Au12`` or 79. Other labels are atoms of no element."""

    def number(label: str) -> int:
        if label.isdecimal():
            return int(label) if int(label) <= 118 else 0
        # LA, LB and SI are what pele and GMIN call Lennard-Jones atoms, not lanthanum and silicon.
        if label in ("LA", "LB") or set(known) == {"SI"}:
            return 0
        return atomic_numbers.get(label.rstrip("0123456789_").capitalize(), 0)

    known = dict.fromkeys(labels, 0)
    known.update({label: number(label) for label in known})
    return [known[label] for label in labels]


def _frame(lines: list[_Line], counted: bool) -> Atoms:
    with suppress(ValueError):  # the usual four clean columns, at NumPy's speed
        table = np.loadtxt([text for _, text in lines], _CLEAN_ROW, comments=None, ndmin=1)
        if counted and all(label.isalnum() for label in set(table["label"].tolist())):
            return Atoms(numbers=_atomic_numbers(table["label"].tolist()), positions=table["position"])
    atoms = []
    for number, text in lines:
        if (atom := _atom(text)) is None:
            raise ValueError(f"line {number} should hold an atom's x, y and z, but is {text.strip()[:60]!r}")
        atoms.append(atom)
    # Without a count line the file is not XYZ, and a leading integer is an index or a type, not an element.
    labels = [label if counted or not label.isdecimal() else "" for label, _ in atoms]
    positions = [[float(value.lower().replace("d", "e")) for value in xyz] for _, xyz in atoms]
    return Atoms(numbers=_atomic_numbers(labels), positions=positions)


def _extended_frame(comment: str, lines: list[_Line]) -> Atoms:
    """ASE reads the keys and columns; it is given a tidy frame, with labels that it knows."""
    rows = [text for _, text in lines]
    if "properties=" not in comment.lower() or "properties=species:s:1" in comment.lower():
        labels = [row.split(None, 1)[0] for row in rows]
        if not set(labels) <= atomic_numbers.keys():
            numbers = _atomic_numbers(labels)
            rows = [
                row.replace(label, chemical_symbols[z], 1) for row, label, z in zip(rows, labels, numbers, strict=True)
            ]
    for key in ("Properties", "Lattice", "pbc"):
        comment = re.sub(rf"(?i)\b{key}(?=\s*=)", key, comment)
    try:
        atoms = ase.io.read(io.StringIO("\n".join([str(len(rows)), comment, *rows, ""])), format="extxyz")
    except Exception as error:  # ASE's parser raises many kinds
        raise ValueError(f"the frame from line {lines[0][0] - 2} is not valid extended XYZ ({error})") from error
    assert isinstance(atoms, Atoms)
    return atoms


def _xyz_frames(lines: Iterable[str]) -> Iterator[Atoms]:
    """Only one frame's text is held at a time."""
    filled = ((number, line.rstrip("\n")) for number, line in enumerate(lines, 1) if line.strip(" \t,;\n"))
    # Anything above the first count or atom is a title.
    ahead = list(islice(dropwhile(lambda line: _count(line[1]) is None and not _atom(line[1]), filled), 1))
    if ahead and _count(ahead[0][1]) is None:
        yield _frame([line for line in chain(ahead, filled) if not line[1].lstrip().startswith("#")], counted=False)
        return
    while ahead := ahead or list(islice(filled, 1)):
        number, line = ahead.pop(0)
        if line.lstrip().startswith("#"):
            continue
        if not (count := _count(line)) or count > MAX_ATOMS:
            raise ValueError(
                f"line {number} should hold a number of atoms, up to {MAX_ATOMS:,}, but is {line.strip()[:60]!r}"
            )
        ahead += islice(filled, count + 1)
        comment, following = (ahead[index][1] if index < len(ahead) else "" for index in (0, count))
        # The comment may be blank or left out. One that looks like an atom shows by leaving a line over.
        has_comment = _atom(comment) is None or (ahead[0][0] == number + 1 and _atom(following) is not None)
        comment, start = (comment, 1) if has_comment else ("", 0)
        body, ahead = ahead[start : start + count], ahead[start + count :]
        if len(body) < count:
            raise ValueError(f"line {number} announces {count:,} atoms, but only {len(body):,} lines follow")
        is_extended = re.search(r"(?i)^\s*[\w-]+\s*=|\b(properties|lattice)\s*=", comment)
        yield _extended_frame(comment, body) if is_extended else _frame(body, counted=True)


def _read(path: Path) -> list[Atoms]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        kind = filetype(str(path))
    except UnknownFileTypeError:
        kind = "extxyz"
    is_xyz = kind == "extxyz" and path.suffix not in (".gz", ".bz2", ".xz")
    if is_xyz or kind not in ioformats or path.suffix.lower() in _XYZ_SUFFIXES:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return list(_xyz_frames(file))
    try:
        return list(ase.io.iread(path, ":", kind, do_not_split_by_at_sign=True))
    except Exception as error:  # ASE's many readers raise many kinds
        raise ValueError(f"ASE's {kind} reader says {type(error).__name__}: {error}") from error


def read_structures(path: storage.PathLike) -> list[Atoms]:
    """Every frame of a structure file. Atoms whose label is not an element get the symbol X."""
    file = Path(path)
    if not file.is_file():
        raise ValueError(f"cannot read {file}: {'it is a folder' if file.is_dir() else 'there is no such file'}")
    try:
        frames = _read(file)
        if not frames or not all(frames):
            raise ValueError("it holds no atoms (text must be UTF-8)")
        for index, frame in enumerate(frames, 1):
            if not np.isfinite(frame.positions).all():
                raise ValueError(f"frame {index} has coordinates that are not finite")
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    return frames
