"""Writing extended XYZ that reads back the same.

ASE's own writer keeps eight decimals, which are all zeros in SI units, and loses empty strings and backslashes.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io.extxyz import SPECIAL_3_3_KEYS, key_val_str_to_dict
from ase.io.extxyz import per_atom_properties as PER_ATOM_RESULTS

from funnel_bo._support import storage

logger = logging.getLogger(__name__)
_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L", "U": "S"}
_EXACT = "%.17g"  # the digits that bring back every float64
_RESERVED = ("lattice", "properties", "pbc")


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _word(value: Any) -> str:
    return "FT"[value] if isinstance(value, bool) else str(value)


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        if not hasattr(part, "tolist"):
            raise TypeError(f"{type(part).__name__} is not JSON")
        return part.tolist()

    return _quoted("_JSON " + json.dumps(value, default=plain))


def _text(text: str) -> str:
    text = " ".join(text.splitlines())  # a line break would end the header
    # Readers take some text for a number, a boolean or nothing at all.
    is_safe = text and text.isprintable() and not text.startswith("_JSON")
    if is_safe and isinstance(key_val_str_to_dict(f"key={_quoted(text)}")["key"], str):
        return _quoted(text)
    return _as_json(text)


def header_entry(key: str, value: Any) -> str:
    """``key=value``. Raises `TypeError` for a value that a header cannot hold."""
    if isinstance(value, str):
        text = _text(value)
    elif isinstance(value, (bool, int, float, np.number, np.bool_)):
        text = _word(np.asarray(value).item())
    elif isinstance(value, np.ndarray) and key in SPECIAL_3_3_KEYS and value.shape == (3, 3):
        text = _quoted(" ".join(map(_word, value.ravel("F").tolist())))
    elif isinstance(value, np.ndarray) and value.ndim == 1 and len(value) > 1 and value.dtype.kind in "fiub":
        text = _quoted(" ".join(map(_word, value.tolist())))
    else:
        text = _as_json(value)
    name = key if key.replace("-", "_").isidentifier() else _quoted(" ".join(key.splitlines()))
    return f"{name}={text}"


class FrameFormat:
    """The text that all frames of the same atoms share. Their positions and the ``varying`` columns are filled in."""

    def __init__(self, atoms: Atoms, varying: Sequence[tuple[str, int]] = ()) -> None:
        """``varying`` gives the name and width of each column of real numbers that follows the atoms' own arrays."""
        skipped = {"numbers", "positions", *(name for name, _ in varying)}
        arrays = {name: array for name, array in atoms.arrays.items() if name not in skipped}
        if fixed := [constraint.index for constraint in atoms.constraints if isinstance(constraint, FixAtoms)]:
            arrays["move_mask"] = ~np.isin(np.arange(len(atoms)), np.concatenate(fixed))
        properties = ["species:S:1", "pos:R:3"]
        rows = [[symbol, *[_EXACT] * 3] for symbol in atoms.symbols]
        for name, array in arrays.items():
            if array.dtype.kind not in _TYPES or not name.replace("-", "_").isidentifier():
                logger.warning("the array %r cannot be written as extended XYZ", name)
                continue
            table = array.reshape(len(atoms), -1)
            properties.append(f"{name}:{_TYPES[array.dtype.kind]}:{table.shape[1]}")
            for row, values in zip(rows, table.tolist(), strict=True):
                row += ["_".join(_word(value).split()).replace("%", "%%") or "_" for value in values]
        properties += [f"{name}:R:{width}" for name, width in varying]
        tail = [_EXACT] * sum(width for _, width in varying)
        self._rows = "".join(" ".join(row + tail) + "\n" for row in rows)
        self._count = len(atoms)
        self._header = " ".join(self._entries(atoms, ":".join(properties)))

    @staticmethod
    def _entries(atoms: Atoms, properties: str) -> Iterable[str]:
        # These lead, because some readers take the first place where their names occur.
        if atoms.cell.any():
            yield header_entry("Lattice", atoms.cell.array.ravel())
        yield f"Properties={properties}"
        yield header_entry("pbc", atoms.pbc)
        for key, value in atoms.info.items():
            try:
                if str(key).lower() not in _RESERVED:
                    yield header_entry(str(key), value)
            except TypeError:
                logger.warning("the info %r cannot be written as extended XYZ", key)

    def text(self, table: np.ndarray, before: str = "", after: str = "") -> str:
        """A frame from an ``(n, 3 + widths)`` table, with more entries before and after the shared header."""
        header = f"{before} {self._header} {after}".strip()
        return f"{self._count}\n{header}\n{self._rows % tuple(table.ravel().tolist())}"


def frame_text(atoms: Atoms) -> str:
    """One frame, with the results of its calculator."""
    results = getattr(atoms.calc, "results", {})
    columns = {name: np.reshape(results[name], (len(atoms), -1)) for name in results if name in PER_ATOM_RESULTS}
    bare = atoms.copy()
    bare.info |= {name: value for name, value in results.items() if name not in columns}
    layout = FrameFormat(bare, [(name, column.shape[1]) for name, column in columns.items()])
    return layout.text(np.hstack([atoms.positions, *columns.values()]))


def write_structures(path: storage.PathLike, frames: Iterable[Atoms]) -> None:
    """Write extended XYZ, whole or not at all."""
    with storage.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(map(frame_text, frames))
