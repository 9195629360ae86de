"""funnel-bo search"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from funnel_bo._support.policies import SEARCH_POLICIES
from funnel_bo.cli.gin_options import BindingsOption, configured, split_gin_files, without_none
from funnel_bo.cli.output import JsonFlag, print_facts, print_json, progress_bar, say, working
from funnel_bo.cli.potentials import ParamOption, PotentialOption, potential_for
from funnel_bo.cli.running import (
    CallTimeoutOption,
    SchedulerOption,
    WorkersOption,
    attempted,
    executor,
    folder_or_new_one,
    unused_name,
)
from funnel_bo.cli.systems import ChargeOption, MoleculeOption, SpinOption, SupportOption, named_molecules

if TYPE_CHECKING:
    from funnel_bo.search import SearchResult

_METHODS = {"learned": "on a model learned from the calls", "direct": "by descents on the potential itself"}
_ENDINGS = {
    "budget": "the budget of calls is spent",
    "seconds": "the time is up",
    "stop_at": "the --stop-at energy was reached",
    "stalled": "more calls had stopped paying; give a --budget to go on",
    "interrupt": "interrupted",
    "failure": "the calls kept failing",
}


def _with_stored_settings(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A resumed run keeps the settings that are not given anew."""
    from funnel_bo.runs.folder import stored_settings

    stored = (stored_settings(options["out"]) if options.get("resume") and options.get("out") else None) or {}
    if "budget" in options or "seconds" in options:
        stored.update(budget=None, seconds=None)
    return without_none({name: stored.get(name) for name in names}) | options


def _save_beside_earlier_ones(result: "SearchResult") -> Path:
    from funnel_bo.structure.writing import write_structures

    atoms = result.atoms
    stem = f"{atoms.get_chemical_formula() if atoms.numbers.any() else len(atoms)}-best"
    path = unused_name(stem, ".extxyz", lambda path: path.touch(exist_ok=False))
    write_structures(path, [atoms])
    return path


@contextmanager
def _folder(options: dict[str, Any]) -> Iterator[Path | None]:
    """The one that was asked for; or a new one, since the calls of a potential that is not built in must be kept."""
    from funnel_bo.relax.requests import is_compiled

    if options.get("out") or options.get("resume") or is_compiled(options["potential"]):
        yield options.get("out") and Path(options["out"])
        return
    stem = re.sub(r"[^\w()]", "", str(getattr(options["composition"], "symbols", options["composition"])))[:40]
    with folder_or_new_one(None, f"{stem}-run", resume=False) as path:
        yield path


def _choose_potential(options: dict[str, Any], name: str | None, param: list[str] | None) -> Any:
    if name is None and "potential" in options:
        if param:
            raise ValueError("--param needs --potential; change the gin file's potential with -hp, as in Morse.rho=14")
        return options["potential"]
    return potential_for(options["composition"], name, param)


def _print_summary(result: "SearchResult", saved: Path | None) -> None:
    from funnel_bo.system.naming import reading

    best = result.isomers[0]
    system = best.system
    count = len(system) - system.n_support
    pieces = [f"{times} {name}" for name, times in best.fragments.items()]
    unit = f" {result.energy_unit}".rstrip()
    shares = [f"{round(share * count)} {name.replace('_', '-')}" for name, share in best.morphology.items() if share]
    times = "once" if result.times_found == 1 else f"{result.times_found:,} times independently"
    verdict = "putative minimum" if result.converged else f"not converged: forces up to {best.largest_force:.2g}"
    has_scales = result.length_scale is not None and result.energy_scale is not None
    charged = f" ({result.charged:,.0f} charged)" if result.charged > result.evaluations else ""
    relaxations = f"{result.relaxations:,} relaxations" + ("" if result.model is None else " on the model")
    lines = {
        "energy": f"{result.energy:{'.6f' if abs(result.energy) > 0.1 else '.6e'}}{unit} ({verdict})",
        "potential": result.potential,
        "search": _METHODS.get(result.method),
        "read as": system.numbers.any() and reading(system),
        "evidence": f"found {times}, first at call {best.first_call:,}; "
        f"nothing lower in {result.calls_since_gain:,} calls since",
        "atoms": not system.molecules and ", ".join(shares),
        "fragments": sum(best.fragments.values()) > 1 and ", ".join(pieces),
        "symmetry": best.point_group,
        "next": f"{result.isomers[1].energy - result.energy:.6g}{unit} higher" if len(result.isomers) > 1 else "",
        "cost": f"{result.evaluations:,} calls{charged}, {relaxations}, {result.seconds:.1f} s",
        "failures": f"{result.failures:,} calls or relaxations" if result.failures else "",
        "scales": has_scales and f"neighbour distance {result.length_scale:.4g}, bond energy {result.energy_scale:.3g}",
        **result.notes,
        "stopped": _ENDINGS.get(result.stopped_by, result.stopped_by),
        "saved": saved,
    }
    print_facts(lines)


def search(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="COMPOSITION [FILE.gin ...]",
            help="A number of atoms, from 2 to 2,000, or a formula such as Cu19Au19 or '(H2O)6'.",
        ),
    ] = None,
    potential: PotentialOption = None,
    param: ParamOption = None,
    support: SupportOption = None,
    molecule: MoleculeOption = None,
    charge: ChargeOption = None,
    spin: SpinOption = None,
    budget: Annotated[int | None, Option(help="The most calls of the potential. [default: by size]")] = None,
    learn: Annotated[
        bool | None,
        Option(help="Search on a model learned from the calls. [default: for a calculator with a budget under 1,000]"),
    ] = None,
    seconds: Annotated[float | None, Option(help="A limit on the time.")] = None,
    call_timeout: CallTimeoutOption = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    policy: Annotated[str | None, Option(help=f"{', '.join(SEARCH_POLICIES)}. [default: gibbon]")] = None,
    stop_at: Annotated[float | None, Option(help="End the run on reaching this energy.")] = None,
    q: Annotated[
        int | None, Option("-q", "--q", help="Calls in a round, or the size of a direct wave. [default: workers; 8]")
    ] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    start: Annotated[
        list[Path] | None, Option(help="A structure file or run folder to start from; repeatable.")
    ] = None,
    out: Annotated[Path | None, Option(help="A folder for isomers, a figure, every call and checkpoints.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, with its settings.")] = False,
    descriptor: Annotated[str | None, Option(help="default, cna or ptm.")] = None,
    length_scale: Annotated[float | None, Option(help="The neighbour distance. [default: found]")] = None,
    energy_scale: Annotated[float | None, Option(help="One bond's energy. [default: found]")] = None,
    window: Annotated[float | None, Option(help="List isomers this far above the best. [default: 2 bonds]")] = None,
    max_isomers: Annotated[int | None, Option(help="[default: 20]")] = None,
    device: Annotated[str | None, Option(help="Where the learned model computes. [default: cpu]")] = None,
    bindings: BindingsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the lowest structure of a cluster."""
    composition, files = split_gin_files(arguments, "composition")
    given: dict[str, Any] = {
        "composition": composition,
        "support": support,
        "molecules": named_molecules(molecule),
        "charge": charge,
        "spin": spin,
        "budget": budget,
        "learn": learn,
        "device": device,
        "seconds": seconds,
        "call_timeout": call_timeout,
        "seed": seed,
        "policy": policy,
        "stop_at": stop_at,
        "q": q,
        "workers": workers,
        "start": start,
        "out": out,
        "resume": resume or None,
        "descriptor": descriptor,
        "length_scale": length_scale,
        "energy_scale": energy_scale,
        "window": window,
        "max_isomers": max_isomers,
    }
    from funnel_bo.search import find_minimum

    with working():
        options = configured("find_minimum", files, bindings) | without_none(given)
        if "composition" not in options:
            raise ValueError("give a composition, as in `funnel-bo search 75`, or bind find_minimum.composition")
        options["potential"] = _choose_potential(options, potential, param)
    options = _with_stored_settings(options, given)
    with (
        working(),
        _folder(options) as out,
        executor(scheduler, options.pop("workers", 1)) as pool,
        progress_bar(f"search {options['composition']}") as update,
    ):

        def show(step: Any) -> None:
            best = "" if step.energy is None else f", best {step.energy:.6f}"
            latest = "" if step.prediction is None else ", predicted {:.3f} and got {:.3f}".format(*step.prediction)
            update(step.evaluations, step.budget, f"{step.evaluations:,} calls{best}{latest}")

        options["out"] = out
        ending = attempted(lambda: find_minimum(workers=pool, progress=show, **options), out)
    if (result := ending.result) is not None:
        saved = out / "best.extxyz" if out and ending.is_saved else None
        try:
            saved = saved or _save_beside_earlier_ones(result)
        except OSError as error:
            complaint = ending.complaint or f"error: cannot write the best structure: {error}"
            ending = replace(ending, status=1, complaint=complaint)
            say("The best structure could not be saved, so here it is:")
            result.atoms.write(sys.stderr, format="extxyz")
        if as_json:
            print_json({**result.summary(), "structure": saved and str(saved)})
        else:
            _print_summary(result, saved)
    raise ending.exit()
