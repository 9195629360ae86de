"""funnel-bo sample"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.gin_options import without_none
from funnel_bo.cli.output import JsonFlag, check_outputs, progress_bar, working
from funnel_bo.cli.potentials import ParamOption

_MAX_FRAMES = 2_000_000
_CHAINS = 16
_SAMPLES_A_CHAIN = 500


def sample(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="[MODEL] START",
            help="A model from `funnel-bo fit`; and structures to start from, or a search's folder for its isomers.",
        ),
    ],
    out: Annotated[Path, Option(help="The trajectory, chain after chain.")] = Path("chain.extxyz"),
    figure: Annotated[Path | None, Option(help="The trace, or the curves. [default: beside the trajectory]")] = None,
    temperature: Annotated[str | None, Option(help="In kelvin, or a range such as 300..900. [default: 300]")] = None,
    kt: Annotated[str | None, Option("--kT", "--kt", help="The same in the potential's unit of energy.")] = None,
    potential: Annotated[str | None, Option(help="Instead of a model: as for `funnel-bo search`.")] = None,
    param: ParamOption = None,
    n_samples: Annotated[int | None, Option(help="For each chain or rung. [default: 500; 2000 for a range]")] = None,
    chains: Annotated[
        int | None, Option("--chains", "--rungs", help="A range has one on each rung. [default: 16, or by the range]")
    ] = None,
    thin: Annotated[int | None, Option(help="Over a range: trajectories for each sample. [default: 1]")] = None,
    warmup: Annotated[int | None, Option(help="Trajectories. [default: 200; for a range, a third of the run]")] = None,
    max_steps: Annotated[int | None, Option(help="In a trajectory. [default: 24; 48 for a range]")] = None,
    confine: Annotated[float | None, Option(help="The radius that holds a cluster, or inf. [default: by size]")] = None,
    seed: int = 0,
    device: str = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output files.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Sample at one temperature, or find the heat capacity over a range."""
    from funnel_bo import hmc
    from funnel_bo._support import checks
    from funnel_bo.cli.heat_curve import HeatCurve
    from funnel_bo.cli.sample_inputs import Sources, Temperatures, chosen_starts, load_subject
    from funnel_bo.cli.sample_reports import Outputs, report_chains, report_ladder
    from funnel_bo.rff import RFFModel
    from funnel_bo.structure.files import read_structures

    heat = Temperatures.parse(temperature, kt)
    if not heat.is_range and thin is not None:
        raise ValueError("--thin needs a range, such as --temperature 300..900")
    sources = Sources.find(paths, bool(potential or param))
    figure = figure or out.with_name(f"{out.stem}-{'heat' if heat.is_range else 'trace'}.png")
    outputs = Outputs(out, figure, out.with_name(f"{out.stem}-heat.csv") if heat.is_range else None, as_json)
    check_outputs([out, figure, outputs.table], [sources.model, sources.structures], overwrite)

    frames = read_structures(sources.structures)
    options: dict[str, Any] = {"n_samples": n_samples, "n_warmup": warmup, "max_steps": max_steps, "thin": thin}
    options = without_none(options) | {"seed": seed, "confine": confine}
    if heat.is_range:
        kTs = heat.ladder(chains, len(frames[0]))
        starts = chosen_starts(frames, len(kTs), favour_first=True)
    else:
        count = checks.integer("chains", _CHAINS if chains is None else chains, 1)
        checks.integer("chains times n_samples", count * options.get("n_samples", _SAMPLES_A_CHAIN), 1, _MAX_FRAMES)
        starts = chosen_starts(frames, count, favour_first=False)

    with working(), progress_bar("sample") as update:
        subject = load_subject(sources, potential, param, starts, device)
        options["progress"] = lambda done, total: update(done, total, f"{done:,} of {total:,} trajectories")
        if heat.is_range:
            ladder = hmc.temper(subject.potential, subject.starts, kTs, **options)
            curve = HeatCurve.of(ladder, is_cluster=not isinstance(subject.model, RFFModel))
        else:
            result = hmc.sample(subject.potential, subject.starts, heat.lowest, **options)
    if heat.is_range:
        report_ladder(ladder, curve, subject, heat, outputs)
    else:
        report_chains(result, subject, outputs)
