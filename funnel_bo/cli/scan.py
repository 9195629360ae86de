"""funnel-bo scan"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, print_facts, print_json, print_table, progress_bar, working
from funnel_bo.cli.potentials import ParamOption, PotentialOption, potential_for
from funnel_bo.cli.running import (
    CallTimeoutOption,
    SchedulerOption,
    WorkersOption,
    attempted,
    executor,
    folder_or_new_one,
)
from funnel_bo.cli.systems import ChargeOption, MoleculeOption, SpinOption, SupportOption, named_molecules

if TYPE_CHECKING:
    from funnel_bo.search import ScanProgress, ScanResult


def _print_points(result: "ScanResult", out: Path) -> None:
    name = result.measure[0]
    rows = [
        [
            row["composition"],
            f"{row['energy']:.6f}" + ("" if row["converged"] else " (not converged)"),
            "" if row[name] is None else f"{row[name]:.4f}",
            row["point_group"] or "",
            f"{row['evaluations']:,}",
        ]
        for row in result.summary()["points"]
    ]
    print_table(
        ["composition", f"energy {result.energy_unit}".strip(), name.replace("_", " "), "symmetry", "calls"], rows
    )
    lines = {
        "potential": result.potential,
        "cost": f"{result.evaluations:,} calls, {result.seconds:.1f} s",
        "saved": out,
    }
    print_facts(lines)


def scan(
    series: Annotated[str, Argument(help="A formula with ranges: Cu10..30, 10..30, '(H2O)2..8' or Cu0..13Au13..0.")],
    potential: PotentialOption = None,
    param: ParamOption = None,
    support: SupportOption = None,
    molecule: MoleculeOption = None,
    charge: ChargeOption = None,
    spin: SpinOption = None,
    budget: Annotated[int | None, Option(help="The most calls for each composition. [default: what pays]")] = None,
    learn: Annotated[bool | None, Option(help="Search on a learned model. [default: as for search]")] = None,
    call_timeout: CallTimeoutOption = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    out: Annotated[Path | None, Option(help="A folder for the results and each search. [default: a new one]")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the scan in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Search a range of sizes, or of an alloy's compositions."""
    from funnel_bo import search

    stem = re.sub(r"[^\w()-]", "", series.replace("..", "-"))[:40]
    with (
        working(),
        folder_or_new_one(out, f"{stem}-scan", resume) as folder,
        executor(scheduler, workers) as pool,
        progress_bar(f"scan {series}") as update,
    ):

        def show(step: "ScanProgress") -> None:
            update(step.searches_done, step.searches, f"{step.composition}, {step.evaluations:,} calls")

        options: dict[str, Any] = {
            "support": support,
            "charge": charge,
            "spin": spin,
            "learn": learn,
            "call_timeout": call_timeout,
        }
        ending = attempted(
            lambda: search.scan(
                potential_for(series, potential, param),
                series,
                budget,
                seed,
                folder,
                molecules=named_molecules(molecule),
                workers=pool,
                resume=resume,
                progress=show,
                **options,
            ),
            folder,
        )
    result = ending.result
    if result is not None and as_json:
        print_json({**result.summary(), "structures": str(folder / "lowest.extxyz")})
    elif result is not None:
        _print_points(result, folder)
    raise ending.exit()
