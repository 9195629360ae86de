"""Tables of numbers in CSV files, as programs write them and as spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from funnel_bo._support import storage
from funnel_bo.cli.output import say

MAX_BYTES = 200_000_000
_DELIMITERS = ",;\t| "
_LINES_TO_FIND_THE_HEADER = 50
_MISSING = re.compile(r"|-+|\?|n/?a|null|none|#.*", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\xa0": "", "\u202f": "", " ": "", "'": ""})
_Row = tuple[int, list[str]]  # its line in the file, and its cells


def column_key(name: str) -> str:
    """How column names are compared: without case, a leading # or a unit in brackets."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*[(\[].*[)\]]$", "", name.strip("# \xa0"))).casefold()


def _looks_numeric(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eEdD][-+]?\d+)?%?", cell.translate(_TYPOGRAPHY)))


def _rows(text: str, delimiter: str, path: Path | None = None) -> list[_Row]:
    """With a ``path``, a quotation mark that swallows other rows is an error in that file."""
    # An empty last line ends up inside a cell only if a quotation is still open.
    lines = [*io.StringIO(text.rstrip("\n") + "\n"), "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    first = 1
    try:
        for cells in reader:
            if path and reader.line_num > first:
                _check_quotation(path, first, cells, delimiter, is_open=reader.line_num == len(lines))
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((first, cells))
            first = reader.line_num + 1
    except csv.Error as error:  # a cell of over 128 kB
        raise csv.Error(f"line {first}: {error}; is a quotation mark left open?") from error
    return rows


def _check_quotation(path: Path, line: int, cells: list[str], delimiter: str, is_open: bool) -> None:
    """A remark may run over several lines, but none of them ends in a row's numbers."""
    inner_lines = [part.split(delimiter) for cell in cells for part in cell.split("\n")[:-1]]
    if is_open or any(sum(map(_looks_numeric, parts)) >= 2 and delimiter != " " for parts in inner_lines):
        raise ValueError(f'{path}, line {line}: a quotation mark (") is not closed on its line; remove or close it')


def _header_index(rows: list[_Row], wanted: Sequence[str]) -> int | None:
    """The last row above the numbers that names every wanted column; earlier ones are titles."""
    found = None
    for index, (_, cells) in enumerate(rows):
        if set(wanted) <= {column_key(cell) for cell in cells}:
            found = index
        elif found is not None and any(map(_looks_numeric, cells)):
            break
    return found


def _header_widths(head: str, wanted: Sequence[str]) -> dict[str, int]:
    """The number of columns under each delimiter that reveals a header. Spaces are the last resort."""
    widths: dict[str, int] = {}
    for delimiter in _DELIMITERS:
        if delimiter == " " and max(widths.values(), default=0) > 1:
            break
        rows = _rows(head, delimiter)
        if (index := _header_index(rows, wanted)) is not None:
            widths[delimiter] = len(rows[index][1])
    return widths


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str]
    rows: list[_Row]
    delimiter: str

    @staticmethod
    def read(path: Path, required: Sequence[str]) -> "Sheet":
        """The table whose header holds the ``required`` columns."""
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes")
        try:
            text = path.read_text(encoding="utf-8-sig")
            head = "\n".join(text.split("\n", _LINES_TO_FIND_THE_HEADER)[:_LINES_TO_FIND_THE_HEADER])
            wanted = [column_key(name) for name in required]
            widths = _header_widths(head, wanted)
            if not widths:
                first = head.strip().partition("\n")[0][:80]
                raise ValueError(f"{path} has no header with the columns {', '.join(required)}; it begins {first!r}")
            delimiter = max(widths, key=widths.__getitem__)
            rows = _rows(text, delimiter, path)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise ValueError(f"{path} is not a CSV file ({error})") from error
        index = _header_index(rows[:_LINES_TO_FIND_THE_HEADER], wanted) or 0
        names = rows[index][1]
        if delimiter == " " and names[0] == "#":
            names = names[1:]
        body = []
        for line, cells in rows[index + 1 :]:
            if _is_comment(cells):
                say(f"{path}: skipped line {line}, a remark or a total")
            elif cells != names:
                body.append((line, cells))
        for line, cells in body:
            if any(cells[len(names) :]):
                raise ValueError(f"{path}, line {line}: {len(cells)} values under {len(names)} column names")
        return Sheet(path, [name.lstrip("# ") for name in names], body, delimiter)

    def find(self, name: str) -> int | None:
        exact = [index for index, own in enumerate(self.names) if own == name]
        matches = exact or [index for index, own in enumerate(self.names) if column_key(own) == column_key(name)]
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}")
        return matches[0] if matches else None

    def text(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    def has_numbers(self, name: str) -> bool:
        return any(map(_looks_numeric, self.text(self.find(name) or 0)))

    def numbers(self, names: Sequence[str]) -> list[list[float]]:
        """The named columns, each as a list. An empty or failed cell is NaN; other text is an error."""
        indices = [self.find(name) for name in names]
        columns = [[cell.translate(_TYPOGRAPHY) for cell in self.text(index or 0)] for index in indices]
        decimal = self._decimal_mark([cell for column in columns for cell in column])
        return [
            [self._number(cell, decimal, line, name) for cell, (line, _) in zip(column, self.rows, strict=True)]
            for name, column in zip(names, columns, strict=True)
        ]

    def _decimal_mark(self, cells: list[str]) -> str:
        """Decided for the whole table by any cell that can be read only one way."""
        doubtful = None
        for cell in cells:
            marks = re.findall("[.,]", cell)
            if marks and _looks_numeric(cell):
                if len(set(marks)) == 2 or not _GROUPED[marks[0]].fullmatch(cell):
                    return marks[-1]
                doubtful = cell if "," in marks else doubtful
        if doubtful:
            raise ValueError(
                f"{self.path}: {doubtful!r} could be a decimal or thousands; write it with a decimal point"
            )
        return "."

    def _number(self, cell: str, decimal: str, line: int, name: str) -> float:
        if _MISSING.fullmatch(cell):
            return math.nan
        grouping = "," if decimal == "." else "."
        digits = cell.replace(grouping, "") if _GROUPED[grouping].fullmatch(cell) else cell
        try:
            if grouping in digits or "_" in digits:
                raise ValueError(digits)
            value = float(re.sub(r"(?<=[\d.])[dD]", "e", digits.replace(decimal, ".").removesuffix("%")))
        except ValueError:
            raise ValueError(
                f"{self.path}, line {line}: {cell!r} in column {name!r} is not a number"
                + (" like the others" if _looks_numeric(cell) else "; name the descriptor's columns with --columns")
            ) from None
        return value / 100 if cell.endswith("%") else value


def _is_comment(cells: list[str]) -> bool:
    """A line that is not data: a remark after #, or a spreadsheet's summary row."""
    is_remark = cells[0].startswith("#") and (cells[0][1:2] in ("", " ") or not any(cells[1:]))
    return is_remark or any(_SUMMARY.fullmatch(cell) for cell in cells[:2])


def write_sheet(path: Path, names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not _looks_numeric(cell)
        return f"'{cell}" if risky else cell

    with storage.replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([inert(cell) for cell in row] for row in (names, *rows))
