"""Rows of text as atoms: by the header's names, or else only where the columns can mean one thing."""

import csv
import re
from collections import Counter
from contextlib import suppress

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers

Line = tuple[int, str]  # its number in the file, and its text
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([ed][-+]?[0-9]+)?|[-+]?(nan|inf)", re.IGNORECASE)
_AXIS = re.compile(r"(?:(?:pos|position|coord)[._ ]?)?([xyz])(?:[ _/(\[]+(.*?)[)\]]?)?")
_ANGSTROMS = {"bohr": units.Bohr, "au": units.Bohr, "a.u.": units.Bohr, "nm": 10.0, "pm": 0.01}
_ELEMENT_NAMES = ("element", "symbol", "species", "atomic_number", "z")
_CLEAN_ROW = np.dtype([("label", "U16"), ("position", "f8", 3)])


def fault(line: Line, expected: str) -> ValueError:
    return ValueError(f"line {line[0]} should hold {expected}, but is {line[1].strip()[:60]!r}")


def fields(text: str) -> list[str]:
    text = re.split("#(?![A-Z/0]+[!?]|N/A)", text)[0]  # a comment, unless it is a spreadsheet's error
    # With semicolons or spaces between the fields, a comma between digits is a decimal comma.
    if "," in text and "." not in text and (";" in text or len(text.replace(", ", ",").split()) >= 3):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return text.replace(",", " ").replace(";", " ").replace('"', " ").split()


def shape(text: str) -> str:
    """An ``n`` for each number and a ``t`` for each other field."""
    return "".join("n" if NUMBER.fullmatch(field) else "t" for field in fields(text))


def is_atom(text: str) -> bool:
    return re.match("n?t?nnn", shape(text)) is not None


def elements(labels: list[str]) -> list[int]:
    """Atomic numbers of elements in any letter case, also as ``Au12`` or 79. Other labels are atoms of no element."""

    def number(label: str) -> int:
        if label.isdecimal():
            return int(label) if int(label) <= 118 else 0
        # LA, LB and SI are what pele and GMIN call Lennard-Jones atoms, not lanthanum and silicon.
        if label in ("LA", "LB") or distinct == {"SI"}:
            return 0
        return atomic_numbers.get(label.rstrip("0123456789_+-").capitalize(), 0)

    distinct = set(labels)
    known = {label: number(label) for label in distinct}
    return [known[label] for label in labels]


def _atoms(lines: list[Line], labels: list[str], positions: np.ndarray) -> Atoms:
    for line, label in zip(lines, labels, strict=True):
        if not re.fullmatch(r"[\w+'*-]*", label, re.ASCII) or re.match(r"(?i)\W*(total|sum|mean|average)\b", line[1]):
            raise fault(line, "an atom with a plain label")
    return Atoms(numbers=elements(labels), positions=positions)


def _floats(rows: list[list[str]]) -> np.ndarray:
    return np.array([[float(field.lower().replace("d", "e")) for field in row] for row in rows])


def by_position(lines: list[Line], has_atomic_numbers: bool) -> Atoms:
    """Rows of an index, a label, x, y, z and further numbers, of which only x, y and z must be there."""
    with suppress(ValueError):  # the usual four clean columns, at NumPy's speed
        table = np.loadtxt([text for _, text in lines], _CLEAN_ROW, comments=None, ndmin=1)
        if all(re.fullmatch("[A-Z][A-Za-z]?[0-9]*", label) for label in set(table["label"].tolist())):
            return Atoms(numbers=elements(table["label"].tolist()), positions=table["position"])
    layouts = [re.match("(n?t)?(n{3,})(t$)?", shape(text)) for _, text in lines]
    spans = Counter(layout.span(2) for layout in layouts if layout)
    start, end = max(spans, key=spans.__getitem__, default=(0, 0))
    for line, layout in zip(lines, layouts, strict=True):
        if layout is None or layout.span(2) != (start, end):
            raise fault(line, "an atom's x, y and z, in the same columns as the other lines")
    rows = [fields(text) for _, text in lines]
    values = _floats([row[start:end] for row in rows])
    has_label = start > 0 or all(layout and layout[3] for layout in layouts)
    labels = [row[start - 1] if has_label else "" for row in rows]
    first = values[:, 0]
    if end - start > 3 and not has_label and all(row[0].isdecimal() for row in rows):
        is_index = len(rows) > 2 and (np.diff(first) == 1).all()
        labels = [row[0] if has_atomic_numbers and not is_index else "" for row in rows]
        values = values[:, 1:]
    elif end - start > 3 and first.all() and (first == elements(labels)).all():  # GAMESS gives the nuclear charge
        values = values[:, 1:]
    first = values[:, 0]
    is_like_a_type = (first == first.round()).all() or len(set(zip(labels, first, strict=True))) == len(
        set(labels)
    ) < len(rows)
    # Only forces are common enough after z to outweigh a first column that looks like a type, a charge or a mass.
    if values.shape[1] > 3 and first.any() and is_like_a_type and (start, end) != (1, 7):
        raise fault(lines[0], "x, y and z as its first numbers, unless a header such as type,x,y,z names them")
    atoms = _atoms(lines, labels, values[:, :3])
    if values.shape[1] > 3:
        atoms.set_array("extra_columns", values[:, 3:])
    return atoms


def _cells(text: str, header: str) -> list[str]:
    """Split as the header is, so that an empty cell keeps its place."""
    if delimiter := next((mark for mark in ";\t," if mark in header), None):
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    return re.sub(r"\s+(?=[(\[])", "", text).partition("#")[0].split()


def axes_in(header: str) -> dict[int, float]:
    """The columns of x, y and z, each with its unit in Angstrom. Empty unless the header names each once."""
    names = _cells(header.lstrip("# "), header)
    found = [
        (column, _AXIS.fullmatch(name.lower())) for column, name in enumerate(names) if name != "Z" or "z" not in names
    ]
    axes = sorted((axis[1], column, _ANGSTROMS.get(axis[2], 1.0)) for column, axis in found if axis)
    return {column: unit for _, column, unit in axes} if [axis[0] for axis in axes] == ["x", "y", "z"] else {}


def by_header(header: str, lines: list[Line]) -> Atoms:
    axes = axes_in(header)
    names = _cells(header.lstrip("# "), header)
    rows = [_cells(text, header) for _, text in lines]
    numbers = [[row[column].replace(",", ".") for column in axes if column < len(row)] for row in rows]
    for line, row, xyz in zip(lines, rows, numbers, strict=True):
        if len(row) != len(names) or not all(map(NUMBER.fullmatch, xyz)):
            raise fault(line, f"the columns {header.strip()[:60]!r}, with numbers for x, y and z")
    columns = [list(column) for column in zip(*rows, strict=True)]
    named = [columns[i] for i, name in enumerate(names) if name.lower() in _ELEMENT_NAMES and i not in axes]
    worded = [column for column in columns if all(cell[:1].isalpha() for cell in column) and any(elements(column))]
    labels = [*named, *worded, [""] * len(rows)][0]
    return _atoms(lines, labels, _floats(numbers) * list(axes.values()))
