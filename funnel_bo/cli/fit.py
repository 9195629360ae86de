"""funnel-bo fit"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.gin_options import BindingsOption, configured, split_gin_files, without_none
from funnel_bo.cli.output import JsonFlag, check_outputs, print_json, print_table, progress_bar, say

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200


def _errors(truth: Any, predicted: Any, variance: Any) -> dict[str, float]:
    error = (predicted - truth).abs()
    return {
        "mae": float(error.mean()),
        "rmse": float(error.square().mean().sqrt()),
        "coverage": float((error <= 1.96 * variance.sqrt()).double().mean()),
    }


def _draw_parity(path: Path, panels: dict[str, tuple[Any, Any, Any]]) -> None:
    from matplotlib.figure import Figure

    from funnel_bo._support.storage import save_figure

    figure = Figure(figsize=(9, 5.6), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", height_ratios=[2, 1])
    for (top, bottom), (name, (truth, predicted, _)) in zip(grid.T, panels.items(), strict=True):
        shift, unit = (truth.min(), "eV above the lowest") if name == "energy" else (0, "eV/\u00c5")
        x, y = ((values - shift).flatten().cpu() for values in (truth, predicted))
        top.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        top.plot(x, y, ".", markersize=3)
        top.set(title=f"Held-out {name}", ylabel=f"model ({unit})")
        bottom.axhline(0, color="grey", linewidth=0.8)
        bottom.plot(x, 1e3 * (y - x), ".", markersize=2)
        bottom.set(xlabel=f"reference ({unit})", ylabel=f"error (m{unit.split()[0]})")
    save_figure(figure, path)


def fit(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="TRAIN [FILE.gin ...]", help="Frames of one molecule with energies and forces, in eV and Angstrom."
        ),
    ] = None,
    out: Annotated[Path, Option(help="Where to save the model.")] = Path("model.pt"),
    test: Annotated[Path | None, Option(help="Frames to measure errors on. [default: a tenth of TRAIN]")] = None,
    figure: Annotated[Path | None, Option(help="The parity plot. [default: beside the model]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    n_features: Annotated[int | None, Option(help="[default: 500]")] = None,
    steps: Annotated[int | None, Option(help="Steps of training. [default: 800]")] = None,
    wall: Annotated[bool | None, Option(help="Keep distances near their training range. [default: wall]")] = None,
    energy_key: Annotated[str | None, Option(help="[default: a usual one]")] = None,
    forces_key: Annotated[str | None, Option(help="[default: a usual one]")] = None,
    device: Annotated[str | None, Option(help="[default: cpu]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output files.")] = False,
    bindings: BindingsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit an energy model to frames with energies and forces."""
    figure = figure or out.with_name(f"{out.stem}-parity.png")
    train, files = split_gin_files(arguments, "file of frames")
    given = {"frames": train, "seed": seed, "n_features": n_features, "steps": steps, "wall": wall, "device": device}
    given |= {"energy_key": energy_key, "forces_key": forces_key}
    with redirect_stdout(sys.stderr):
        options = without_none(configured("fit_energy_model", files, bindings)) | without_none(given)
    if (source := options.pop("frames", None)) is None:
        raise ValueError("give a file of frames, as in `funnel-bo fit train.extxyz`, or bind fit_energy_model.frames")
    source = Path(source) if isinstance(source, str) else source
    check_outputs([out, figure], [source if isinstance(source, Path) else None, test, *files], overwrite)

    import numpy as np

    from funnel_bo._support import checks
    from funnel_bo._support.tensors import resolve_device
    from funnel_bo.rff import RFFModel
    from funnel_bo.rff.frames import Frames
    from funnel_bo.structure import read_structures

    keys: dict[str, Any] = {name: options.get(name) for name in ("energy_key", "forces_key")}

    def checked(path: Any, numbers: Any = None) -> tuple[list[Any], Frames]:
        structures = read_structures(path) if isinstance(path, Path) else list(path)
        try:
            return structures, Frames.read(structures, resolve_device(options.get("device", "cpu")), numbers, **keys)
        except ValueError as error:
            message = (
                str(error)
                .replace("with energy_key", "with --energy-key")
                .replace("with forces_key", "with --forces-key")
            )
            raise ValueError(f"{path if isinstance(path, Path) else 'fit_energy_model.frames'}: {message}") from error

    frames, data = checked(source)
    order = np.random.default_rng(checks.integer("seed", options.get("seed", 0))).permutation(len(frames)).tolist()
    count = 0 if test else min(max(int(_HELD_OUT_SHARE * len(frames)), 1), _MOST_HELD_OUT)
    held_out = checked(test, data.numbers)[1] if test else data[order[:count]]
    with progress_bar("fit") as update:
        model = RFFModel.fit(
            [frames[index] for index in sorted(order[count:])],
            progress=lambda done, total: update(done, total, f"step {done} of {total}"),
            **options,
        )
    (energy, gradient), variances = model.energy_and_gradient(held_out.positions), model.variance(held_out.positions)
    moving = ~model.frozen
    panels = {
        "energy": (held_out.energies, energy, variances[0]),
        "forces": (-held_out.gradients[:, moving], -gradient[:, moving], variances[1][:, moving]),
    }
    errors = {name: _errors(*panel) for name, panel in panels.items()}
    if count:
        model.add_frames([frames[index] for index in order[:count]], **keys)  # measured, so no longer wasted
    model.save(out)
    _draw_parity(figure, panels)
    if as_json:
        counts = {"frames": len(frames), "held_out": len(held_out), "permutations": model.n_permutations}
        print_json({**counts, **errors, "model": str(out), "figure": str(figure)})
        return
    say(f"{len(frames):,} frames, {model.n_permutations} permutations; errors on {len(held_out):,} frames held out")
    rows = [
        [name, f"{1e3 * e['mae']:.2f}", f"{1e3 * e['rmse']:.2f}", f"{e['coverage']:.0%}"]
        for name, e in zip(("energy (meV)", "forces (meV/A)"), errors.values(), strict=True)
    ]
    print_table(["", "MAE", "RMSE", "within 95% interval"], rows)
    say(f"saved {out} and {figure}")
