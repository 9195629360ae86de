"""What `funnel-bo sample` writes and prints, at one temperature and over a range."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from funnel_bo.cli.heat_curve import HeatCurve, write_table
from funnel_bo.cli.output import print_json, say
from funnel_bo.cli.sample_figures import draw_curves, draw_trace
from funnel_bo.cli.sample_inputs import Subject, Temperatures
from funnel_bo.hmc import Chains, Ladder
from funnel_bo.hmc.ensemble import Ensemble
from funnel_bo.structure.writing import write_structures

_FRAMES_PER_RUNG = 200
_LEAST_ROUND_TRIPS = 10


@dataclass(frozen=True)
class Outputs:
    trajectory: Path
    figure: Path
    table: Path | None
    as_json: bool

    def finish(self, facts: dict[str, Any], lines: list[str]) -> None:
        paths = {name: str(path) for name, path in vars(self).items() if isinstance(path, Path)}
        if self.as_json:
            print_json(_finite(facts) | paths)
        else:
            print("\n".join(lines))
            say(f"saved {', '.join(paths.values())}")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_trajectory(path: Path, template: Atoms, result: Ensemble, infos: list[dict[str, Any]], stride: int) -> None:
    positions = result.positions.cpu().numpy()
    energy = result.energy.cpu().numpy()
    frames = []
    for chain, info in enumerate(infos):
        for index in range(0, len(positions), stride):
            atoms = Atoms(template.numbers, positions[index, chain], cell=template.cell, pbc=template.pbc)
            atoms.constraints = template.constraints
            atoms.info = {**info, "sample": index}
            atoms.calc = SinglePointCalculator(atoms, energy=energy[index, chain])
            frames.append(atoms)
    write_structures(path, frames)


def _common(result: Ensemble, subject: Subject) -> tuple[dict[str, Any], list[str]]:
    acceptance = float(result.acceptance.mean())
    divergences = int(result.divergences.sum())
    facts: dict[str, Any] = {"acceptance": acceptance, "divergences": divergences}
    facts |= {"wall_share": result.wall_share, "radius": result.radius, "evaluations": result.evaluations}
    lines = [f"acceptance   {acceptance:.2f}, with {divergences:,} divergences"]
    if result.radius < math.inf:
        lines.append(f"confined     within {result.radius:.3g} of the centroid")
    if result.wall_share:
        lines.append(f"wall         touched by {result.wall_share:.1%} of the samples")
    # On a ladder the last chain is the hottest, and so the farthest from what the model has seen.
    facts["model_error"] = subject.model_error(result.positions[:, -1].cpu().numpy())
    if facts["model_error"] is not None:
        lines.append(f"model        errs by {facts['model_error']:.2g} or more on these samples, by its own estimate")
    return facts, lines


def _warn_of_extrapolation(facts: dict[str, Any], kT: float) -> None:
    if facts["wall_share"] > 0.05 or (facts["model_error"] or 0) > kT:
        say("The samples often leave the range of the training frames: lower the temperature, or add hotter frames.")


def report_chains(chains: Chains, subject: Subject, outputs: Outputs) -> None:
    n_samples, n_chains = chains.energy.shape
    _write_trajectory(outputs.trajectory, subject.starts[0], chains, [{"chain": chain} for chain in range(n_chains)], 1)
    draw_trace(outputs.figure, chains.energy)
    facts, shared = _common(chains, subject)
    facts |= {"kT": chains.kT, "mean_energy": float(chains.energy.mean())}
    facts |= {"ess": chains.ess, "r_hat": chains.r_hat, "structure_r_hat": chains.structure_r_hat}
    lines = [
        f"samples      {n_chains} chains of {n_samples:,}; {chains.ess:,.0f} effective for the energy",
        f"energy       {facts['mean_energy']:.4f} on average, at kT = {chains.kT:.4g}",
        f"split R-hat  {chains.r_hat:.3f} for the energy; at most {chains.structure_r_hat:.3f} for distances",
    ]
    outputs.finish(facts, lines + shared)
    if max(chains.r_hat, chains.structure_r_hat) > 1.1:
        say("The chains disagree, so a slow motion is unsampled: raise --n-samples, or give a range of temperatures.")
    _warn_of_extrapolation(facts, float(chains.kT))


def report_ladder(ladder: Ladder, curve: HeatCurve, subject: Subject, heat: Temperatures, outputs: Outputs) -> None:
    n_samples = len(ladder.energy)
    rungs = ladder.kTs.cpu().numpy()
    infos = [{"rung": rung, "kT": kT} for rung, kT in enumerate(rungs.tolist())]
    _write_trajectory(outputs.trajectory, subject.starts[0], ladder, infos, math.ceil(n_samples / _FRAMES_PER_RUNG))
    draw_curves(outputs.figure, curve, rungs, heat)
    columns = ({"temperature": heat.shown(curve.kT)} if heat.in_kelvin else {}) | curve.columns()
    assert outputs.table is not None
    write_table(outputs.table, columns)

    exchanges = ladder.exchange_acceptance.cpu().numpy()
    peak = None if curve.peak is None else float(curve.kT[curve.peak])
    facts, shared = _common(ladder, subject)
    facts |= {"kTs": rungs.tolist(), "exchange_acceptance": exchanges.tolist(), "peak_kT": peak}
    facts |= {"round_trips": ladder.round_trips, "unmixed": ladder.unmixed}
    facts["curve"] = {name: column.tolist() for name, column in columns.items()}
    span = f"{heat.named(rungs[0])} to {heat.named(rungs[-1])}"
    summit = f"peaks at {heat.named(peak)}" if peak else "has no clear peak in this range"
    lines = [
        f"samples      {len(rungs)} rungs of {n_samples:,}, from {span}",
        f"heat         the heat capacity {summit}",
        f"exchanges    {np.nanmin(exchanges):.2f} accepted at the least; {ladder.round_trips:,} round trips",
    ]
    outputs.finish(facts, lines + shared)
    if curve.has_gaps or np.nanmin(exchanges) < 0.1:
        say("Some rungs barely overlap, so the curves between them cannot be trusted: raise --rungs.")
    if ladder.unmixed or ladder.round_trips < _LEAST_ROUND_TRIPS:
        say(
            f"{ladder.unmixed} of {len(rungs)} replicas never reached the hottest rung, and {ladder.round_trips} round "
            "trips were made. The cold end may reflect the starts, despite its error bars: raise --n-samples or --thin."
        )
    _warn_of_extrapolation(facts, rungs[-1])
