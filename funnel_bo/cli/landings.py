"""The two tables that `funnel-bo suggest` reads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from funnel_bo.cli.output import say
from funnel_bo.cli.sheet import Sheet, column_key


@dataclass(frozen=True)
class Rows:
    names: list[str]  # of the descriptor's columns
    descriptors: np.ndarray
    energies: np.ndarray
    sources: list[str]
    dropped: int


def _usable_rows(sheet: Sheet, names: list[str], energy: list[str], source_column: str, metric: str) -> Rows:
    if not sheet.rows:
        raise ValueError(f"{sheet.path} has no row below its header")
    values = np.array(sheet.numbers([*names, *energy])).T.reshape(len(sheet.rows), len(names) + len(energy))
    usable, lines = np.isfinite(values).all(1), np.array([line for line, _ in sheet.rows])
    if not usable.any():
        worst = [*names, *energy][np.isfinite(values).sum(0).argmin()]
        raise ValueError(f"{sheet.path} has no row in which every value is a finite number; see the column {worst!r}")
    if dropped := int((~usable).sum()):
        listed = ", ".join(map(str, lines[~usable][:8])) + (", ..." if dropped > 8 else "")
        say(
            f"{sheet.path}: dropped {dropped:,} of {len(usable):,} rows "
            f"with an empty or non-finite cell (line {listed})"
        )
    descriptors = values[usable, : len(names)]
    totals = descriptors.sum(1)
    if metric == "hellinger" and (refused := (descriptors.min(1) < -1e-6 * totals) | (totals <= 0)).any():
        raise ValueError(
            f"{sheet.path}, line {lines[usable][refused][0]}: the descriptor ({', '.join(names)}) is negative or all "
            "zero, so it is not a composition; use --metric euclidean, or choose the columns with --columns"
        )
    column = sheet.find(source_column)
    sources = [str(number + 1) for number in range(len(usable))] if column is None else sheet.text(column)
    return Rows(names, descriptors, values[usable, -1], np.array(sources, object)[usable].tolist(), dropped)


def read_landings(path: Path, energy_column: str, source_column: str, columns: str | None, metric: str) -> Rows:
    chosen = [name.strip() for name in columns.split(",")] if columns else []
    sheet = Sheet.read(path, [energy_column, *chosen])
    # A column with no name is an index that a data frame wrote, or a spreadsheet's margin.
    others = {"", column_key(energy_column), column_key(source_column)}
    names = chosen or [name for name in sheet.names if column_key(name) not in others]
    if not chosen and sheet.rows and (remarks := [name for name in names if not sheet.has_numbers(name)]):
        say(f"{path}: left out the columns without numbers: {', '.join(remarks)}")
        names = [name for name in names if name not in remarks]
    if len(names) < (2 if metric == "hellinger" else 1):
        raise ValueError(f"{path} has too few descriptor columns beside {energy_column!r}: {names}")
    return _usable_rows(sheet, names, [energy_column], source_column, metric)


def read_candidates(path: Path, names: list[str], source_column: str, metric: str) -> Rows:
    """Columns are matched by name. Without a source column, a row's source is its number."""
    return _usable_rows(Sheet.read(path, names), names, [], source_column, metric)
