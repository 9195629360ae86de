"""funnel-bo tune"""

import itertools
import os
from contextlib import chdir, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from funnel_bo.cli.gin_options import BindingsOption, read_gin
from funnel_bo.cli.output import JsonFlag, print_json, print_table, printable, progress_bar, say, working

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial

_STATES = {"COMPLETE": "complete", "PRUNED": "stopped", "FAIL": "failed", "RUNNING": "running", "WAITING": "waiting"}
_MOST_ROWS = 50


def _holds_another_study(folder: Path, checkpoint: str | None) -> bool:
    """Whether its best.gin belongs to a study other than the one that is to go on."""
    own = folder / "study.db"
    if checkpoint is None:
        return (folder / "best.gin").exists() and not own.exists()
    given = Path(str(checkpoint).removeprefix("sqlite:///")).expanduser().resolve()
    return own.exists() and given not in (own.resolve(), folder.resolve())


def _new_folder(name: str, goes_on: bool, checkpoint: str | None) -> Path:
    """The first name that is free, or the one before it for a study that goes on."""
    latest = None
    for attempt in itertools.count(1):
        folder = Path(f"{name}-tuning" + (f"-{attempt}" if attempt > 1 else ""))
        if not folder.exists():
            break
        latest = folder
    return latest if goes_on and latest and not _holds_another_study(latest, checkpoint) else folder


def _check_folder(out: Path, goes_on: bool, checkpoint: str | None) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, and {out} is a file")
    if not goes_on and any((out / name).exists() for name in ("study.db", "best.gin", "trials.png")):
        raise ValueError(f"{out} holds a study; add --resume to go on with it, or choose another folder")
    if _holds_another_study(out, checkpoint):
        remedy = "leave out the checkpoint" if checkpoint else "give that study's --checkpoint"
        raise ValueError(f"{out} holds the results of another study; {remedy}, or choose another folder")


def _record(trial: "FrozenTrial") -> dict[str, Any]:
    return {
        "number": trial.number,
        "state": _STATES[trial.state.name],
        "loss": trial.value,
        "steps": len(trial.intermediate_values),
        "params": trial.params,
        "error": trial.user_attrs.get("error"),
    }


def _print_trials(records: list[dict[str, Any]], best: dict[str, Any] | None) -> None:
    def cell(value: Any, digits: int = 4) -> str:
        return f"{value:.{digits}g}" if isinstance(value, float) else str(value)

    names = list(records[0]["params"])
    if len(records) > _MOST_ROWS:
        say(f"the best {_MOST_ROWS} of {len(records):,} trials; --json lists all")
        records = sorted(records, key=lambda record: (record["state"] != "complete", record["loss"] or 0))[:_MOST_ROWS]
    rows = [
        [
            record["number"],
            "best" if record is best else record["state"],
            "" if record["loss"] is None else cell(record["loss"], 7),
            record["steps"] or "",
            *(cell(record["params"].get(name, "")) for name in names),
        ]
        for record in records
    ]
    print_table(["trial", "state", "loss", "steps", *names], rows)


def _report(study: "Study", folder: Path, as_json: bool) -> None:
    from funnel_bo._support import storage
    from funnel_bo.cli.tuning_figure import draw_trials
    from funnel_bo.stopping import Reason
    from funnel_bo.tuning.schema import read_folds

    records = [_record(trial) for trial in study.trials]
    best = min((r for r in records if r["state"] == "complete"), key=lambda record: record["loss"], default=None)
    files = {"bindings": str(folder / "best.gin") if "best_bindings" in study.user_attrs else None, "figure": None}
    if best is not None:
        storage.save_figure(draw_trials(study), figure := folder / "trials.png")
        files["figure"] = str(figure)
        if cuts := [fold for fold in read_folds(study.best_trial) if fold.stopped_by == Reason.CONVERGED]:
            say(f"a patience ended the best trial at step {len(cuts[0].curve)}; a longer run gives another loss")
    if as_json:
        print_json(
            {"best_loss": best and best["loss"], "best_params": best and best["params"], "trials": records, **files}
        )
        return
    if records:
        _print_trials(records, best)
    if any(files.values()):
        print(printable("saved " + " and ".join(filter(None, files.values()))))


def tune(
    files: Annotated[list[Path] | None, Argument(help="Gin files; a later one beats an earlier one.")] = None,
    bindings: BindingsOption = None,
    out: Annotated[
        Path | None, Option(help="A folder for the study, best.gin and a figure. [default: a new one]")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the study in --out, or share it as a worker.")] = False,
    checkpoint: Annotated[
        str | None, Option(help="Keep the study in this SQLite file, journal file or database URL, and go on with it.")
    ] = None,
    seed: Annotated[int | None, Option(help="[default: that of the study, or 0]")] = None,
    do_tune: Annotated[bool, Option("--tune/--no-tune", help="Without tuning, only write the best so far.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Tune the hyperparameters of a gin-configured program."""
    if not (files or bindings):
        raise ValueError("give a gin file, such as configs/tune_network.gin")
    import gin

    from funnel_bo.tuning import NoTrialSucceeded, tune_hyperparameters
    from funnel_bo.tuning.checkpoint import anchored
    from funnel_bo.tuning.signals import Terminated
    from funnel_bo.tuning.statements import resolved

    studies: list[Study] = []
    status = 0
    complaint = ""
    home = Path.cwd()
    with working(), progress_bar("tune") as update, chdir(home):
        read_gin(files or [], bindings)
        programs_folder = Path.cwd()  # a module may change it on import, and the command's paths must not follow
        os.chdir(home)
        with suppress(ValueError):  # gin's answer for a parameter that is not bound
            checkpoint = checkpoint or resolved(gin.query_parameter("funnel_bo.tune_hyperparameters.checkpoint"))
        goes_on = resume or not do_tune or bool(checkpoint)
        folder = out or _new_folder(files[-1].stem if files else "funnel-bo", goes_on, checkpoint)
        _check_folder(folder, goes_on, checkpoint)
        places = {"checkpoint": anchored(checkpoint or folder / "study.db"), "out": home / folder / "best.gin"}
        os.chdir(programs_folder)

        def show(study: "Study", total: int) -> None:
            studies[:] = [study]
            trials = [trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished()]
            losses = [trial.value for trial in trials if trial.state.name == "COMPLETE" and trial.value is not None]
            update(
                len(trials), total, f"{len(trials)} of {total} trials" + (f", best {min(losses):.6g}" if losses else "")
            )

        given: dict[str, Any] = ({} if seed is None else {"seed": seed}) | ({} if do_tune else {"do_tune": False})
        try:
            studies[:] = [tune_hyperparameters(progress=show, **places, **given)]
        except (KeyboardInterrupt, Terminated) as interruption:
            status = getattr(interruption, "code", 130)
            complaint = f"interrupted; add --out {folder} --resume to go on"
        except NoTrialSucceeded as error:
            status = 1
            complaint = f"error: {str(error).splitlines()[0]}"
    if studies:
        _report(studies[0], folder, as_json)
    if complaint:
        say(complaint)
    raise typer.Exit(status)
