"""funnel-bo suggest"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, check_outputs, print_json, print_table, say

if TYPE_CHECKING:
    from funnel_bo.cli.landings import Rows


def _numbers(value: float | tuple[float, ...]) -> str:
    return " ".join(f"{number:.4g}" for number in (value if isinstance(value, tuple) else [value]))


def _remaining(table: "Rows", kept: Any, reason: str) -> "Rows":
    if not kept.any():
        raise ValueError(f"every candidate is {reason}")
    if not kept.all():
        say(f"left out {int((~kept).sum()):,} of {len(kept):,} candidates: {reason}")
    return table.only(kept)


def suggest(
    landings: Annotated[Path, Argument(help="A CSV file: descriptor columns, energy, and optionally source.")],
    q: Annotated[int, Option("-q", "--q", help="How many morphologies to suggest.")] = 8,
    candidates: Annotated[Path | None, Option(help="Choose among this CSV file's rows, not all compositions.")] = None,
    policy: Annotated[str, Option(help="gibbon, or ei for Monte Carlo q-EI.")] = "gibbon",
    metric: Annotated[str, Option(help="hellinger for counts or shares; euclidean needs --candidates.")] = "hellinger",
    maximize: Annotated[bool, Option("--maximize", help="Seek the highest value, not the lowest.")] = False,
    repeats: Annotated[str, Option(help="Of several values at one descriptor, keep the best, or their mean.")] = "best",
    constraint: Annotated[
        list[str] | None, Option(help="A bound or linear constraint, such as 'fcc + 2*hcp <= 0.5'. May be repeated.")
    ] = None,
    length_scale: Annotated[float | None, Option(help="[default: fitted]")] = None,
    amplitude: Annotated[float | None, Option(help="In energy units. [default: fitted]")] = None,
    noise: Annotated[float | None, Option(help="A standard deviation. [default: fitted]")] = None,
    energy_column: Annotated[str, Option(help="The name of the energy's column.")] = "energy",
    source_column: Annotated[str, Option(help="The name of the ids' column.")] = "source",
    columns: Annotated[str | None, Option(help="The descriptor's columns, as a,b,c. [default: all others]")] = None,
    seed: Annotated[int, Option(help="For the random draws.")] = 0,
    out: Annotated[Path | None, Option(help="Also write the suggestions to this CSV file.")] = None,
    figure: Annotated[Path | None, Option(help="Draw the posterior in this image file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say which morphologies to try next, from a table of landings."""
    from funnel_bo._support import checks
    from funnel_bo.cli.constraints import Constraints
    from funnel_bo.cli.landings import read_candidates, read_landings
    from funnel_bo.cli.sheet import write_sheet

    q = checks.integer("q", q, 1, 1_000)
    seed = checks.integer("seed", seed)
    checks.one_of("policy", policy, ("gibbon", "ei"))
    checks.one_of("repeats", repeats, ("best", "mean", "highest" if maximize else "lowest"))
    if metric == "euclidean" and candidates is None:
        raise ValueError("--metric euclidean needs --candidates, because such descriptors fill no simplex")
    check_outputs([out, figure], [landings, candidates], overwrite=True)  # a loop rewrites these each round
    seen = read_landings(landings, energy_column, source_column, columns, metric)
    table = read_candidates(candidates, seen.names, source_column, metric) if candidates else None
    limits = Constraints.parse(constraint or [], seen.names)
    if table and constraint:
        table = _remaining(table, limits.hold_for(table.descriptors, metric == "hellinger"), "outside the constraints")

    from funnel_bo.surrogate.suggestion import fitted_model, not_yet_observed, suggest_next

    given = {"length_scale": length_scale, "amplitude": amplitude, "noise": noise}
    sign = -1 if maximize else 1
    model = fitted_model(
        seen.descriptors, sign * seen.energies, metric, "mean" if repeats == "mean" else "lowest", given
    )
    used = {name: getattr(model.hyperparameters, name) for name in given}
    if model.power == 1:
        used["power"] = model.power
    say(
        f"{len(model):,} morphologies; "
        + ", ".join(f"{name.replace('_', ' ')} {_numbers(value)}" for name, value in used.items())
    )
    if table and repeats != "mean":
        table = _remaining(table, not_yet_observed(model, table.descriptors), "already measured (see --repeats mean)")
    inequalities = [(list(range(len(row))), row, least) for row, least in zip(limits.matrix, limits.least, strict=True)]
    allowed = limits.hold_for(model.train_inputs[0].numpy(), metric == "hellinger")
    picks = suggest_next(model, q, policy, None if table is None else table.descriptors, seed, inequalities, allowed)
    picks = replace(picks, mean=sign * picks.mean)

    records = [
        {
            **({} if table is None else {"source": table.sources[picks.rows[slot]]}),
            "descriptor": picks.descriptors[slot].tolist(),
            **{name: float(getattr(picks, name)[slot]) for name in ("mean", "std", "score")},
        }
        for slot in range(q)
    ]
    names = [*([] if table is None else ["source"]), *seen.names, "mean", "std", "score"]
    rows = [
        [item for value in record.values() for item in (value if isinstance(value, list) else [value])]
        for record in records
    ]
    if figure is not None:
        from funnel_bo.cli.posterior_figure import draw_posterior

        draw_posterior(figure, model, picks, seen.names, energy_column, sign)
    if out is not None:
        write_sheet(out, names, rows)
    if as_json:
        dropped = seen.dropped + (table.dropped if table else 0)
        counts = {"observations": len(model), "dropped": dropped}
        print_json({"columns": seen.names, "suggestions": records, "hyperparameters": used, **counts})
    else:
        formats = ["" if table else None, *[".4g" if table else ".4f"] * len(seen.names), ".7g", ".4g", ".4g"]
        specs = [spec for spec in formats if spec is not None]
        print_table(names, [[format(cell, spec) for cell, spec in zip(row, specs, strict=True)] for row in rows])
