"""What the commands that call a potential share: workers, a folder for the calls, and the ways to end early."""

import itertools
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from funnel_bo.cli.output import say

WorkersOption = Annotated[int | None, Option(help="Threads, or processes for a calculator. [default: 1]")]
SchedulerOption = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask scheduler's workers.")]
CallTimeoutOption = Annotated[
    float | None, Option(help="Seconds after which a call counts as failed, and its programs are ended.")
]


@contextmanager
def executor(scheduler: str | None, workers: int | None) -> Iterator[Any]:
    if scheduler is None:
        yield 1 if workers is None else workers
        return
    try:
        from dask.distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask: install funnel-bo with its [dask] extra") from None
    with Client(scheduler, timeout=15, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def unused_name(stem: str, suffix: str, create: Callable[[Path], None]) -> Path:
    """Claim a name. ``create`` must raise if it is taken."""
    for attempt in itertools.count(1):
        path = Path(f"{stem}{suffix}" if attempt == 1 else f"{stem}-{attempt}{suffix}")
        with suppress(FileExistsError):
            create(path)
            break
    return path


@contextmanager
def folder_or_new_one(out: Path | None, stem: str, resume: bool) -> Iterator[Path]:
    """The folder that was asked for; or else a new one in the working folder, which goes again if it stays empty."""
    if out is not None:
        yield out
        return
    if resume:
        raise ValueError("--resume needs --out, the folder to go on with")
    path = unused_name(stem, "", Path.mkdir)
    try:
        yield path
    finally:
        if all(file.name == ".lock" for file in path.iterdir()):  # the request was refused
            shutil.rmtree(path)


@dataclass(frozen=True)
class Ending:
    result: Any  # what there is to report, if anything
    status: int = 0
    complaint: str = ""
    is_saved: bool = True

    def exit(self) -> typer.Exit:
        if self.complaint:
            say(self.complaint)
        return typer.Exit(self.status)


def attempted(work: Callable[[], Any], out: Path | None) -> Ending:
    from funnel_bo.search import RunNotSaved, SearchFailed, SearchInterrupted

    try:
        return Ending(work())
    except SearchInterrupted as stop:
        advice = f"; add --out {shlex.quote(str(out))} --resume to go on" if out else ""
        return Ending(stop.result, 128 + stop.signal_number, "interrupted" + advice)
    except (SearchFailed, RunNotSaved) as failure:
        return Ending(failure.result, 1, f"error: {failure}", is_saved=not isinstance(failure, RunNotSaved))
