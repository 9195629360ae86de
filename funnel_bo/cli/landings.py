"""The two tables that `funnel-bo suggest` reads."""

import re
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from funnel_bo.cli.output import say
from funnel_bo.cli.sheet import Sheet, column_key

_COUNTER_NAME = re.compile(
    r"(step|iter|iteration|index|idx|id|row|run|trial|frame|cycle|round|epoch|generation|seed|sample|experiment|"
    r"replica)(_?(id|no|nr|num|number))?\.?"
)
_MARKER = re.compile(r"0|9{3,}(\.9+)?|.*e\+[2-9]\d|.*e\+\d{3}")  # of a failure: -9999, 1e30
_FAR = 100  # times the range of the other energies
_SAME_TOTAL = 0.02  # shares are often rounded to two places
_FEWEST_ROWS = 5  # below this, any pattern may be chance


@dataclass(frozen=True)
class Rows:
    names: list[str]  # of the descriptor's columns
    descriptors: np.ndarray
    energies: np.ndarray
    sources: list[str]
    dropped: int

    def only(self, kept: np.ndarray) -> "Rows":
        sources = list(compress(self.sources, kept))
        return Rows(self.names, self.descriptors[kept], self.energies[kept], sources, self.dropped)


def _failure_markers(energies: np.ndarray) -> np.ndarray:
    """Marks values such as -99999, where they lie far from all the others."""
    suspect = np.array([bool(_MARKER.fullmatch(f"{abs(value):.15g}")) for value in energies.tolist()])
    others = energies[~suspect & np.isfinite(energies)]
    if len(others) < 3 or np.ptp(others) == 0:
        return np.zeros_like(suspect)
    is_far = np.abs(energies - np.median(others)) > _FAR * np.ptp(others)
    return suspect & is_far


def _usable_rows(sheet: Sheet, names: list[str], energy: list[str], source_column: str, metric: str) -> Rows:
    if not sheet.rows:
        raise ValueError(f"{sheet.path} has no row below its header")
    values = np.array(sheet.numbers([*names, *energy])).T.reshape(len(sheet.rows), len(names) + len(energy))
    usable = np.isfinite(values).all(1)
    lines = np.array([line for line, _ in sheet.rows])
    if not usable.any():
        worst = [*names, *energy][np.isfinite(values).sum(0).argmin()]
        raise ValueError(f"{sheet.path} has no row in which every value is a finite number; see the column {worst!r}")
    if dropped := int((~usable).sum()):
        listed = ", ".join(map(str, lines[~usable][:8])) + (", ..." if dropped > 8 else "")
        say(
            f"{sheet.path}: dropped {dropped:,} of {len(usable):,} rows "
            f"with an empty or non-finite cell (line {listed})"
        )
    if energy and (failed := usable & _failure_markers(values[:, -1])).any():
        say(
            f"{sheet.path}: dropped {int(failed.sum()):,} of {len(usable):,} rows whose {energy[0]} marks a failure "
            f"({values[failed, -1][0]:g} on line {lines[failed][0]})"
        )
        usable &= ~failed
        dropped += int(failed.sum())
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


def _has_one_total(values: np.ndarray) -> bool:
    totals = values.sum(1)
    return values.shape[1] > 1 and np.ptp(totals) < _SAME_TOTAL * totals.min()


def _not_components(sheet: Sheet, names: list[str], metric: str) -> list[str]:
    """The numeric columns that count rows, or that stand beside a whole composition."""
    values = np.array(sheet.numbers(names)).T
    values = values[np.isfinite(values).all(1)]
    is_whole = (values % 1 == 0).all(0)
    left_out = is_whole & np.array([bool(_COUNTER_NAME.fullmatch(column_key(name))) for name in names])
    if metric == "hellinger" and len(values) >= _FEWEST_ROWS:
        is_share = ((values >= 0) & (values <= 1)).all(0)
        rest = values[:, ~left_out]
        steps = np.diff(values, axis=0)
        is_counter = is_whole & (steps == steps[0]).all(0) & (steps[0] > 0) & ~left_out
        if _has_one_total(values[:, is_share]) and abs(values[0, is_share].sum() - 1) < _SAME_TOTAL:
            left_out = ~is_share
        elif not _has_one_total(rest):
            is_rising = (steps > 0).all(0) & ~left_out
            for column in np.flatnonzero(is_rising):
                if _has_one_total(values[:, ~left_out & (np.arange(len(names)) != column)]):
                    left_out[column] = True
                    break
            else:
                if is_counter.any():
                    raise ValueError(
                        f"{sheet.path}: the column {names[is_counter.argmax()]!r} rises in equal steps, so it may "
                        "count rows and be no component; name the descriptor's columns with --columns"
                    )
    return [name for name, is_left_out in zip(names, left_out, strict=True) if is_left_out]


def read_landings(path: Path, energy_column: str, source_column: str, columns: str | None, metric: str) -> Rows:
    chosen = [name.strip() for name in columns.split(",")] if columns else []
    sheet = Sheet.read(path, [energy_column, *chosen])
    # A column with no name is an index that a data frame wrote, or a spreadsheet's margin.
    others = {"", column_key(energy_column), column_key(source_column)}
    names = chosen or [name for name in sheet.names if column_key(name) not in others]
    if not chosen and sheet.rows and (remarks := [name for name in names if not sheet.has_numbers(name)]):
        say(f"{path}: left out the columns without numbers: {', '.join(remarks)}")
        names = [name for name in names if name not in remarks]
    if not chosen and sheet.rows and names and (extras := _not_components(sheet, names, metric)):
        say(f"{path}: left out {', '.join(extras)} as no part of the descriptor; --columns overrides this")
        names = [name for name in names if name not in extras]
    if len(names) < (2 if metric == "hellinger" else 1):
        raise ValueError(f"{path} has too few descriptor columns beside {energy_column!r}: {names}")
    return _usable_rows(sheet, names, [energy_column], source_column, metric)


def read_candidates(path: Path, names: list[str], source_column: str, metric: str) -> Rows:
    """Columns are matched by name. Without a source column, a row's source is its number."""
    return _usable_rows(Sheet.read(path, names), names, [], source_column, metric)
