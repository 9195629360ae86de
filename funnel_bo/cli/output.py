"""What the commands share in printing. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def printable(text: object) -> str:
    """Users' text with control characters made harmless to a terminal."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None], overwrite: bool) -> None:
    """Refuse before the work starts, rather than lose it or an earlier result at the end."""
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"writing {path} would overwrite an input or another output")
        if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists; choose another name, or add --overwrite")
        taken.append(path.resolve())


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record, allow_nan=False))


def print_facts(facts: Mapping[str, object]) -> None:
    """A line for each that is not empty."""
    print("\n".join(f"{name:9} {printable(text)}" for name, text in facts.items() if text))


def print_table(names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (names, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


@contextmanager
def working() -> Iterator[None]:
    """Announce any compilation, and send whatever users' code prints, in any language, to standard error."""
    from funnel_bo._support.compiled import on_first_compilation

    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        announcement = "Compiling for this machine. This happens once, and takes under a minute."
        with redirect_stdout(sys.stderr), on_first_compilation(lambda: say(announcement)):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, float | None, str], None]]:
    """Yield ``update(done, total, note)``. Where no terminal is watching, it prints a line every half minute."""
    from time import monotonic

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    last_line = monotonic()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None, note="")

        def update(done: float, total: float | None, note: str) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total, note=note)
            if not console.is_terminal and monotonic() - last_line > 30:
                say(f"{title}: {note}")
                last_line = monotonic()

        yield update
