"""funnel-bo refine"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, print_facts, print_json, print_table, progress_bar, working
from funnel_bo.cli.potentials import ParamOption, build_potential
from funnel_bo.cli.running import (
    CallTimeoutOption,
    SchedulerOption,
    WorkersOption,
    attempted,
    executor,
    folder_or_new_one,
)
from funnel_bo.cli.systems import ChargeOption, SpinOption

if TYPE_CHECKING:
    from funnel_bo.search import SearchResult


def _rows(result: "SearchResult") -> list[dict[str, Any]]:
    return [
        {
            "rank": rank,
            "energy": isomer.energy,
            "gap": isomer.energy - result.energy,
            "point_group": isomer.point_group,
            "converged": isomer.converged,
            "origins": list(isomer.origins),
        }
        for rank, isomer in enumerate(result.isomers, 1)
    ]


def _print_ranking(result: "SearchResult", out: Path) -> None:
    rows = [
        [
            row["rank"],
            f"{row['energy']:.6f}" + ("" if row["converged"] else " (not converged)"),
            f"{row['gap']:.4g}",
            row["point_group"] or "",
            ", ".join(map(str, row["origins"])),
        ]
        for row in _rows(result)
    ]
    print_table(["rank", f"energy {result.energy_unit}".strip(), "gap", "symmetry", "was rank"], rows)
    lines = {
        "potential": result.potential,
        "left out": result.notes.get("left_out"),
        "cost": f"{result.evaluations:,} calls, {result.seconds:.1f} s",
        "saved": out,
    }
    print_facts(lines)


def refine(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a search. It is only read.")],
    potential: Annotated[
        str, Option(help="The other potential: lj, morse, sutton-chen, gupta, emt or module:factory.")
    ],
    param: ParamOption = None,
    budget: Annotated[int | None, Option(help="The most calls of the potential. [default: what it takes]")] = None,
    seconds: Annotated[float | None, Option(help="A limit on the time.")] = None,
    call_timeout: CallTimeoutOption = None,
    max_isomers: Annotated[int | None, Option(help="Refine only this many of the lowest. [default: all]")] = None,
    charge: ChargeOption = None,
    spin: SpinOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    out: Annotated[Path | None, Option(help="A folder for the results. [default: RUN-refined]")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the refinement in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Relax a run's isomers under another potential, and rank them again."""
    from funnel_bo import search

    with (
        working(),
        folder_or_new_one(out, f"{run.resolve().name}-refined", resume) as folder,
        executor(scheduler, workers) as pool,
        progress_bar(f"refine {run}") as update,
    ):
        options: dict[str, Any] = {
            "max_isomers": max_isomers,
            "charge": charge,
            "spin": spin,
            "call_timeout": call_timeout,
        }
        ending = attempted(
            lambda: search.refine(
                run,
                build_potential(potential, param),
                budget,
                folder,
                workers=pool,
                resume=resume,
                seconds=seconds,
                progress=lambda step: update(step.evaluations, step.budget, f"{step.evaluations:,} calls"),
                **options,
            ),
            folder,
        )
    result = ending.result
    if result is not None and as_json:
        print_json({**result.summary(), "ranking": _rows(result), "structure": str(folder / "best.extxyz")})
    elif result is not None:
        _print_ranking(result, folder)
    raise ending.exit()
