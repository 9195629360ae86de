"""XYZ files, plain or extended, and tables of coordinates without a count."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice

import ase.io
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers, chemical_symbols

from funnel_bo.structure.columns import Line, axes_in, by_header, by_position, elements, fault, fields, is_atom, shape
from funnel_bo.structure.neighbours import MAX_ATOMS

_DECIMAL = r"([-+]?\d+\.\d*(?:e[-+]?\d+)?)(?!\S*\w)"
_LEADING_ENERGY = re.compile(rf"\s*{_DECIMAL}(?!\s+[-+]?[\d.]+\s+[-+]?\d)", re.IGNORECASE)  # three numbers are a box
_NAMED_ENERGY = re.compile(rf"\b(?:e|energy|energy of minimum\s+\d+)\s*[:=\s]\s*{_DECIMAL}", re.IGNORECASE)
_MOST_TITLES = 100
_ATOM_OR_TITLE = "either an atom or a title, which may begin with #"


def count_on(text: str) -> int | None:
    words = fields(text)
    return int(words[0]) if len(words) == 1 and words[0].isdecimal() else None


def _by_ase(comment: str, rows: list[str], line: int) -> Atoms:
    for key in ("Properties", "Lattice", "pbc"):
        comment = re.sub(rf"(?i)\b{key}(?=\s*=)", key, comment)
    try:
        atoms = ase.io.read(io.StringIO("\n".join([str(len(rows)), comment, *rows, ""])), format="extxyz")
    except Exception as error:  # ASE's parser raises many kinds
        raise ValueError(f"the frame from line {line} is not valid extended XYZ ({error})") from error
    assert isinstance(atoms, Atoms)
    return atoms


def _frame(comment: str, lines: list[Line], line: int) -> Atoms:
    if re.search(r"(?i)\bproperties\s*=", comment):
        rows = [text for _, text in lines]
        labels = [row.split(None, 1)[0] for row in rows]
        if "properties=species:s:1" in comment.lower() and not set(labels) <= atomic_numbers.keys():
            symbols = [chemical_symbols[number] for number in elements(labels)]
            rows = [row.replace(old, new, 1) for row, old, new in zip(rows, labels, symbols, strict=True)]
        return _by_ase(comment, rows, line)
    atoms = by_position(lines, has_atomic_numbers="Timestep:" not in comment)  # LAMMPS writes types there
    energy = _LEADING_ENERGY.match(comment)
    if re.search(r"[A-Za-z_]\d*\s*=", comment):  # ASE reads the keys, from a frame of one atom
        keys = _by_ase(comment[energy.end() if energy else 0 :], ["X 0 0 0"], line)
        atoms.info = keys.info
        atoms.cell = keys.cell
        atoms.pbc = keys.pbc
        if keys.calc is not None:
            atoms.calc = SinglePointCalculator(atoms, **keys.calc.results)
    if atoms.calc is None and (energy := energy or _NAMED_ENERGY.search(comment)):
        atoms.info["comment_energy"] = float(energy[1])
    return atoms


def _stem(text: str) -> str:
    return fields(text)[0].rstrip("0123456789_")


def _table(lines: list[Line]) -> Atoms:
    """Titles, perhaps a header, and then one row for each atom."""
    rows = [line for line in lines if fields(line[1])]
    first = next((line for line in rows if "nnn" in shape(line[1])), None)
    for number, text in lines[:_MOST_TITLES]:
        if axes_in(text) and (below := [line for line in rows if line[0] > number]):
            return by_header(text, below)
    if first is None:
        raise ValueError("it holds no atoms: no line has x, y and z")
    # Nothing says where the atoms begin, so the lines on both sides of that place must be beyond doubt.
    titles = rows[: rows.index(first)]
    rows = rows[rows.index(first) :]
    is_stranger = shape(first[1])[0] == "t" and not any(elements([_stem(first[1])]))
    is_stranger &= all(_stem(text) != _stem(first[1]) for _, text in rows[1:])
    if len(rows) > 3 and (is_stranger or str(len(rows) - 1) in fields(first[1])[-3:]):
        raise fault(first, _ATOM_OR_TITLE)
    for title in titles:
        if {"x", "y"} <= set(fields(title[1].lower())):
            raise fault(title, "the names x, y and z, each once")
        is_number = [re.match(r"\W?\d", word) is not None for word in fields(title[1])]
        if sum(is_number) >= 2 and (
            is_number[0] or _stem(title[1]) == _stem(first[1]) or any(elements([_stem(title[1])]))
        ):
            raise fault(title, _ATOM_OR_TITLE)
    return by_position(rows, has_atomic_numbers=False)


def read_xyz(text: Iterable[str]) -> Iterator[Atoms]:
    """Only one frame's text is held at a time. ORCA puts a line with ``>`` between frames."""
    tidy = (line.rstrip("\n").replace("\N{MINUS SIGN}", "-") for line in text)
    filled = (line for line in enumerate(tidy, 1) if line[1].strip(" \t,;>"))
    head = []
    for line in filled:
        head.append(line)
        if count_on(line[1]) is not None or "nnn" in shape(line[1]):
            break
    if not head or count_on(head[-1][1]) is None:
        yield _table([*head, *filled])
        return
    ahead = head[-1:]
    while ahead := ahead or list(islice(filled, 1)):
        line = ahead.pop(0)
        if line[1].lstrip().startswith("#"):
            continue
        if not (count := count_on(line[1])) or count > MAX_ATOMS:
            raise fault(line, f"a number of atoms, up to {MAX_ATOMS:,}")
        ahead += islice(filled, count + 1)
        comment, following = (ahead[index][1] if index < len(ahead) else "" for index in (0, count))
        # The comment may be blank or left out. One that looks like an atom shows by leaving a line over.
        start = int(not is_atom(comment) or (ahead[0][0] == line[0] + 1 and is_atom(following)))
        body = ahead[start : start + count]
        ahead = ahead[start + count :]
        if len(body) < count:
            raise ValueError(f"line {line[0]} announces {count:,} atoms, but only {len(body):,} lines follow")
        yield _frame(comment if start else "", body, line[0])
