"""funnel-bo sample"""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, check_outputs, print_json, progress_bar, say

_BOLTZMANN = 8.617333262e-5  # eV/K
_MAX_FRAMES = 2_000_000


def _draw_trace(path: Path, energy: Any) -> None:
    from matplotlib.figure import Figure

    from funnel_bo._support.storage import save_figure

    above = (energy - energy.min()).cpu().numpy()
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    trace, histogram = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    trace.plot(above[:, :4], linewidth=0.5, alpha=0.7)
    trace.plot(above.mean(1), color="black", linewidth=1, label=f"mean of {above.shape[1]} chains")
    trace.set(xlabel="sample", ylabel="energy above the lowest (eV)", title="The first chains after warm-up")
    trace.legend(frameon=False, loc="upper right")
    histogram.hist(above.ravel(), 50, orientation="horizontal", color="grey")
    histogram.set(xlabel="samples", title="All chains")
    save_figure(figure, path)


def _trajectory(template: Any, chains: Any) -> list[Any]:
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    frames = []
    for chain, (path, energies) in enumerate(
        zip(chains.positions.transpose(0, 1).cpu(), chains.energy.T.tolist(), strict=True)
    ):
        for index, (positions, energy) in enumerate(zip(path.numpy(), energies, strict=True)):
            atoms = Atoms(template.numbers, positions, cell=template.cell, info={"chain": chain, "sample": index})
            atoms.calc = SinglePointCalculator(atoms, energy=energy)
            frames.append(atoms)
    return frames


def sample(
    model: Annotated[Path, Argument(help="A model saved by `funnel-bo fit`.")],
    start: Annotated[Path, Argument(help="Structures to start from; the chains share out its frames.")],
    out: Annotated[Path, Option(help="The trajectory, chain after chain.")] = Path("chain.extxyz"),
    figure: Annotated[Path | None, Option(help="The trace plot. [default: beside the trajectory]")] = None,
    temperature: Annotated[float | None, Option(help="In kelvin. [default: 300]")] = None,
    kt: Annotated[float | None, Option("--kT", "--kt", help="The temperature in eV instead.")] = None,
    n_samples: Annotated[int, Option(help="For each chain.")] = 500,
    chains: int = 16,
    warmup: int = 200,
    max_steps: Annotated[int, Option(help="The most leapfrog steps in a trajectory.")] = 24,
    confine: Annotated[float | None, Option(help="A radius that keeps a hot cluster together.")] = None,
    seed: int = 0,
    device: str = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output files.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Sample a fitted model at a temperature, by Hamiltonian Monte Carlo."""
    figure = figure or out.with_name(f"{out.stem}-trace.png")
    check_outputs([out, figure], [model, start], overwrite)

    from funnel_bo import hmc
    from funnel_bo._support import checks
    from funnel_bo.rff import RFFModel
    from funnel_bo.structure.files import read_structures
    from funnel_bo.structure.writing import write_structures

    if kt is not None and temperature is not None:
        raise ValueError("give --temperature or --kT, not both")
    kt = _BOLTZMANN * checks.positive("temperature", 300 if temperature is None else temperature) if kt is None else kt
    checks.integer("chains times n_samples", checks.integer("chains", chains, 1) * n_samples, 1, _MAX_FRAMES)
    rff, frames = RFFModel.load(model, device), read_structures(start)
    starts = [frames[chain * len(frames) // chains] for chain in range(chains)]
    with progress_bar("sample") as update:
        result = hmc.sample(
            rff,
            starts,
            kt,
            n_samples,
            seed,
            n_warmup=warmup,
            max_steps=max_steps,
            confine=confine,
            progress=lambda done, total: update(
                done, total, "warming up" if done <= warmup else f"{done - warmup:,} samples"
            ),
        )
    write_structures(out, _trajectory(starts[0], result))
    _draw_trace(figure, result.energy)
    facts = {
        "mean_energy": float(result.energy.mean()),
        "acceptance": float(result.acceptance.mean()),
        "divergences": int(result.divergences.sum()),
        **{name: getattr(result, name) for name in ("ess", "r_hat", "structure_r_hat", "wall_share", "evaluations")},
    }
    if as_json:
        finite = {name: value if math.isfinite(value) else None for name, value in facts.items()}
        print_json({**finite, "kT": kt, "trajectory": str(out), "figure": str(figure)})
    else:
        print(f"samples      {chains} chains of {n_samples:,}; {facts['ess']:,.0f} effective for the energy")
        print(f"energy       {facts['mean_energy']:.4f} eV on average, at kT = {kt:.4g} eV")
        print(f"acceptance   {facts['acceptance']:.2f}, with {facts['divergences']:,} divergences")
        print(f"split R-hat  {facts['r_hat']:.3f} for the energy; at most {facts['structure_r_hat']:.3f} for distances")
        print(f"wall         touched by {facts['wall_share']:.1%} of the samples")
        say(f"saved {out} and {figure}")
    if max(facts["r_hat"], facts["structure_r_hat"]) > 1.1:
        say("The chains disagree, so some slow motion is not yet sampled: raise --n-samples or --max-steps.")
    if facts["wall_share"] > 0.05:
        say("The chains often leave the range of the training frames: lower the temperature, or add hotter frames.")
