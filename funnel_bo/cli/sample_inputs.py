"""What `funnel-bo sample` samples, from where, and how hot."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.units import kB

from funnel_bo._support import checks
from funnel_bo.cli.output import say
from funnel_bo.cli.potentials import build_potential
from funnel_bo.hmc.tempering import MAX_RUNGS
from funnel_bo.rff import RFFModel
from funnel_bo.rff.choice import EnergyModel, load_model
from funnel_bo.rff.labels.boxes import out_of_its_box

_RUNS_MODEL = "model.zip"
_RUNS_ISOMERS = "isomers.extxyz"
_LEAST_RUNGS = 6  # by default
_MOST_RUNGS = 64
_JUDGED_SAMPLES = 30


@dataclass(frozen=True)
class Temperatures:
    lowest: float  # kT, in the potential's unit of energy
    highest: float
    in_kelvin: bool  # as the user gave them, and so as they are shown

    @staticmethod
    def parse(temperature: str | None, kT: str | None) -> "Temperatures":
        if kT is not None and temperature is not None:
            raise ValueError("give --temperature or --kT, not both")
        name, text, unit = ("--temperature", temperature or "300", kB) if kT is None else ("--kT", kT, 1.0)
        try:
            ends = [float(end) for end in text.split("..")]
        except ValueError:
            ends = []
        if len(ends) not in (1, 2) or "..." in text or ends != sorted(set(ends)):
            raise ValueError(f"{name} must be a number, or a rising range such as 300..900, got {text!r}")
        return Temperatures(unit * checks.positive(name, ends[0]), unit * checks.positive(name, ends[-1]), kT is None)

    @property
    def is_range(self) -> bool:
        return self.highest > self.lowest

    def ladder(self, n_rungs: int | None, n_atoms: int) -> np.ndarray:
        if n_rungs is None:
            # Neighbours overlap while their ratio is within 1 / sqrt(heat capacity), which melting quadruples.
            needed = 1 + math.ceil(math.log(self.highest / self.lowest) * math.sqrt(16 * n_atoms))
            n_rungs = min(max(needed, _LEAST_RUNGS), _MOST_RUNGS)
        return np.geomspace(self.lowest, self.highest, checks.integer("rungs", n_rungs, 2, MAX_RUNGS))

    def shown(self, kT: Any) -> Any:
        return kT / kB if self.in_kelvin else kT

    def named(self, kT: float) -> str:
        return f"{kT / kB:.0f} K" if self.in_kelvin else f"kT = {kT:.3g}"


@dataclass(frozen=True)
class Sources:
    model: Path | None
    structures: Path
    run: Path | None

    @staticmethod
    def find(paths: list[Path], has_potential: bool) -> "Sources":
        if len(paths) > 2:
            raise ValueError(f"expected [MODEL] START, got {len(paths)} paths")
        if len(paths) == 2 and has_potential:
            raise ValueError(f"give the model {paths[0]} or --potential, not both")
        run = paths[-1] if paths[-1].is_dir() else None
        if run and not (run / _RUNS_ISOMERS).is_file():
            raise ValueError(f"the folder {run} has no {_RUNS_ISOMERS}: it is not a finished search")
        model = paths[0] if len(paths) == 2 else None
        if model and model.is_dir():
            model = model / _RUNS_MODEL
        if not (run or model or has_potential):
            raise ValueError("give a model and a start, as in `funnel-bo sample model.pt start.xyz`, or a --potential")
        if run and not model and not has_potential and (run / _RUNS_MODEL).is_file():
            model = run / _RUNS_MODEL
        return Sources(model, run / _RUNS_ISOMERS if run else paths[-1], run)


def _runs_own_potential(run: Path) -> Any:
    """A folder names its potential but cannot rebuild it, unless it is the default."""
    from funnel_bo.runs.folder import stored_settings

    default = build_potential(None, None)
    if (name := (stored_settings(run) or {}).get("potential", "unknown")) != default.name:
        raise ValueError(f"{run} holds no model; give one before it, or give its --potential ({name})")
    return default


def chosen_starts(frames: list[Atoms], count: int, favour_first: bool) -> list[Atoms]:
    """A search lists its lowest isomer first, and the cold rungs of a ladder should start from it."""
    shares = (np.arange(count) / count) ** (2 if favour_first else 1)
    return [frames[int(share * len(frames))] for share in shares]


@dataclass(frozen=True)
class Subject:
    potential: Any
    starts: list[Atoms]  # as the potential needs them
    model: EnergyModel | None = None

    def model_error(self, positions: np.ndarray) -> float | None:
        """The model's own estimate of its error in the energy: the median over some of ``(k, n, 3)`` samples."""
        if self.model is None:
            return None
        atoms = self.starts[0].copy()
        variances = []
        for atoms.positions in positions[:: len(positions) // _JUDGED_SAMPLES + 1]:
            variance = self.model.variance(atoms)
            variances.append(float(variance[0] if isinstance(variance, tuple) else variance))
        return math.sqrt(np.median(variances))


def load_subject(
    sources: Sources, name: str | None, parameters: list[str] | None, starts: list[Atoms], device: str
) -> Subject:
    if sources.model is None:
        if device != "cpu":
            raise ValueError("--device is for models; a --potential stays on its own device")
        if sources.run and not (name or parameters):
            return Subject(_runs_own_potential(sources.run), starts)
        return Subject(build_potential(name, parameters), starts)
    model = load_model(sources.model, device).requires_grad_(False)
    starts = [out_of_its_box(atoms) for atoms in starts]
    if not isinstance(model, RFFModel):
        return Subject(model.potential(starts[0]), starts, model)
    ordered = [model.reordered(atoms) for atoms in starts]
    if ordered != starts:
        say(f"{sources.structures} lists its atoms in another order than the model; the samples follow the model's")
    return Subject(model, ordered, model)
