"""funnel-bo fit"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.gin_options import BindingsOption, configured, split_gin_files, without_none
from funnel_bo.cli.label_options import LABEL_OPTIONS, as_flags
from funnel_bo.cli.output import JsonFlag, check_outputs, print_json, print_table, printable, progress_bar, say

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 200
_MOST_CALLS = 2_000  # of a run's ledger; successive calls of a relaxation differ little


def _read(source: Any, label_options: dict[str, Any]) -> Any:
    from funnel_bo.rff.labels import read_labels
    from funnel_bo.rff.labels.files import read_frames

    frames = read_frames(source) if isinstance(source, Path) else list(source)
    if isinstance(source, Path) and source.is_dir():
        label_options = {"check_forces": False, **label_options}  # the search has checked its potential
        if (stride := -(-len(frames) // _MOST_CALLS)) > 1:
            say(f"taking one in {stride} of the run's {len(frames):,} calls")
            frames = frames[::stride]
    try:
        return read_labels(frames, skip_unlabelled=True, **label_options)
    except ValueError as error:
        name = source if isinstance(source, Path) else "fit_energy_model.frames"
        raise ValueError(f"{name}: {as_flags(str(error))}") from error


def _split(frames: list[Any], seed: int) -> tuple[list[Any], list[Any]]:
    """The frames to fit to, and those to hold out. No element is held out altogether."""
    import numpy as np

    order = np.random.default_rng(seed).permutation(len(frames)).tolist()
    count = min(max(int(_HELD_OUT_SHARE * len(frames)), 1), _MOST_HELD_OUT)
    known = {number for index in order[count:] for number in frames[index].numbers.tolist()}
    held_out = [index for index in order[:count] if known.issuperset(frames[index].numbers.tolist())]
    if not held_out:
        raise ValueError(f"{len(frames)} frame(s) leave none to measure errors on; give more, or --test")
    return [frames[index] for index in sorted(set(order) - set(held_out))], [frames[index] for index in held_out]


def _choose(frames: list[Any], options: dict[str, Any]) -> tuple[str, str]:
    """The kind of model, and why."""
    from funnel_bo._support import checks
    from funnel_bo.rff.choice import MODELS, why_local

    asked = checks.one_of("model", options.pop("model", "auto"), MODELS)
    obstacle = why_local(frames)
    if asked == "auto":
        kind, reason = ("local", obstacle) if obstacle else ("molecular", "one set of atoms, in one order")
    else:
        kind = asked
        reason = "as asked"
    if kind == "molecular" and obstacle:
        reason += f", though {obstacle}"
    if kind == "local" and {"steps", "wall"} & options.keys():
        say("--steps and --wall have no effect on the local model")
    return kind, reason


def _describe_labels(labelled: Any) -> dict[str, Any]:
    units = labelled.units
    return {
        "energy_key": labelled.energy_key,
        "forces_key": labelled.forces_key,
        "energy_unit": units.energy.name,
        "forces_unit": units.forces.name,
        "length_unit": units.length.name,
        "gradients": labelled.negated,
    }


def _print_labels(labels: dict[str, Any]) -> None:
    arrays = "gradients" if labels["gradients"] else "forces"
    print(f"energies  {printable(labels['energy_key'])}, in {labels['energy_unit']}")
    print(f"{arrays:9} {printable(labels['forces_key'])}, in {labels['forces_unit']}")
    print(f"positions in {labels['length_unit']}")


def _print_errors(errors: dict[str, dict[str, float]]) -> None:
    rows = []
    for title, found in zip(("energy (meV)", "forces (meV/A)"), errors.values(), strict=True):
        coverage = [f"{found['coverage']:.0%}"] if "coverage" in found else []
        rows.append([title, f"{1e3 * found['mae']:.2f}", f"{1e3 * found['rmse']:.2f}", *coverage])
    print_table(["", "MAE", "RMSE", "within 95% interval"][: len(rows[0])], rows)


def fit(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="TRAIN [FILE.gin ...]", help="A file of frames with energies and forces, or a run folder."),
    ] = None,
    out: Annotated[Path, Option(help="Where to save the model.")] = Path("model.pt"),
    test: Annotated[Path | None, Option(help="Frames to measure errors on. [default: a tenth of TRAIN]")] = None,
    figure: Annotated[Path | None, Option(help="The parity plot. [default: beside the model]")] = None,
    model: Annotated[str | None, Option(help="molecular or local. [default: whichever suits the frames]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    n_features: Annotated[int | None, Option(help="[default: 500 for the molecular model]")] = None,
    steps: Annotated[int | None, Option(help="Steps of training the molecular model. [default: 800]")] = None,
    wall: Annotated[bool | None, Option(help="Close the molecular model's holes. [default: wall]")] = None,
    energy_key: Annotated[str | None, Option(help="[default: a usual one]")] = None,
    forces_key: Annotated[str | None, Option(help="[default: the energy's partner]")] = None,
    energy_unit: Annotated[str | None, Option(help="Such as hartree. [default: as declared, or eV]")] = None,
    forces_unit: Annotated[str | None, Option(help="Such as hartree/bohr. [default: energy over length]")] = None,
    length_unit: Annotated[str | None, Option(help="Of the positions. [default: as declared, or angstrom]")] = None,
    gradients: Annotated[bool | None, Option(help="The arrays are dE/dx. [default: as their key says]")] = None,
    check_forces: Annotated[bool | None, Option(help="Refuse forces at odds with energies. [default: check]")] = None,
    device: Annotated[str | None, Option(help="[default: cpu]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output files.")] = False,
    bindings: BindingsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit an energy model to frames with energies and forces."""
    figure = figure or out.with_name(f"{out.stem}-parity.png")
    train, files = split_gin_files(arguments, "file of frames")
    given: dict[str, Any] = {"frames": train, "model": model, "seed": seed, "device": device}
    given |= {"n_features": n_features, "steps": steps, "wall": wall}
    given |= {"energy_key": energy_key, "forces_key": forces_key, "gradients": gradients, "check_forces": check_forces}
    given |= {"energy_unit": energy_unit, "forces_unit": forces_unit, "length_unit": length_unit}
    with redirect_stdout(sys.stderr):
        options = without_none(configured("fit_energy_model", files, bindings)) | without_none(given)
    if (source := options.pop("frames", None)) is None:
        raise ValueError("give a file of frames, as in `funnel-bo fit train.extxyz`, or bind fit_energy_model.frames")
    source = Path(source) if isinstance(source, str) else source

    from funnel_bo._support import checks
    from funnel_bo.cli.parity_figure import draw_parity
    from funnel_bo.rff import RFFModel
    from funnel_bo.rff.choice import compare, fit_model
    from funnel_bo.rff.frames import check_atoms
    from funnel_bo.rff.labels.files import LEDGER

    inputs = [source, source / LEDGER] if isinstance(source, Path) else []
    check_outputs([out, figure], [*inputs, test, *files], overwrite)
    label_options = {name: options.pop(name) for name in LABEL_OPTIONS if name in options}
    labelled = _read(source, label_options)
    if test:
        fitted = labelled.frames
        held_out = _read(test, label_options).frames
    else:
        fitted, held_out = _split(labelled.frames, checks.integer("seed", options.get("seed", 0)))
    kind, reason = _choose(labelled.frames, options)
    if test and kind == "molecular":
        for atoms in held_out:
            check_atoms(atoms, fitted[0].numbers, f"a frame of {test}")
    labels = _describe_labels(labelled)
    if not as_json:
        _print_labels(labels)
        print(f"model     {kind}: {reason}", flush=True)

    with progress_bar("fit") as update:
        options["progress"] = lambda done, total: update(done, total, f"{done:,} of {total:,}")
        result = fit_model(fitted, kind, **options)
    panels = compare(result, held_out)
    errors = {name: panel.errors() for name, panel in panels.items()}
    if not test:
        result.add_frames(held_out, check_forces=False)  # measured, so no longer wasted
    result.save(out)
    draw_parity(figure, panels)

    counts = {"frames": len(labelled.frames), "held_out": len(held_out)}
    if isinstance(result, RFFModel):
        counts["permutations"] = result.n_permutations
    if as_json:
        paths = {"model": str(out), "figure": str(figure)}
        print_json({"kind": kind, "reason": reason, "labels": labels, **counts, **errors, **paths})
        return
    permutations = f", {counts['permutations']} permutations" if kind == "molecular" else ""
    say(f"{len(labelled.frames):,} frames{permutations}; errors on {len(held_out):,} frames held out")
    _print_errors(errors)
    say(f"saved {out} and {figure}")
