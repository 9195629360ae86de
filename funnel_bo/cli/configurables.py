"""The search and the energy model as gin configurables, with an objective for tuning each."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
import numpy as np
from ase import Atoms

from funnel_bo import potentials, search
from funnel_bo._support import checks
from funnel_bo.cli.label_options import LABEL_OPTIONS
from funnel_bo.rff.choice import EnergyModel, compare, fit_model
from funnel_bo.rff.labels import read_labels
from funnel_bo.rff.labels.files import read_frames
from funnel_bo.runs.driver import start_run

find_minimum = gin.external_configurable(search.find_minimum, module="funnel_bo")
for _name in ("LennardJones", "Morse", "SuttonChen", "Gupta", "Factory"):
    gin.external_configurable(getattr(potentials, _name), module="funnel_bo")


@gin.configurable(module="funnel_bo")
def fit_energy_model(
    frames: Any = gin.REQUIRED,
    seed: int = 0,
    n_features: int | None = None,
    steps: int | None = None,
    wall: bool = True,
    device: str = "cpu",
    energy_key: str | None = None,
    forces_key: str | None = None,
    model: str = "auto",
    energy_unit: str | None = None,
    forces_unit: str | None = None,
    length_unit: str | None = None,
    gradients: bool | None = None,
    check_forces: bool = True,
) -> EnergyModel:
    """What `funnel-bo fit` fits, to a file or a list of frames."""
    labelled = _labelled(frames, locals())
    return fit_model(labelled, model, n_features=n_features, steps=steps, wall=wall, seed=seed, device=device)


def _labelled(frames: Any, settings: dict[str, Any]) -> list[Atoms]:
    options = {name: settings[name] for name in LABEL_OPTIONS if name in settings}
    frames = read_frames(frames) if isinstance(frames, (str, Path)) else frames
    return read_labels(frames, skip_unlabelled=True, **options).frames


@gin.configurable(module="funnel_bo")
def held_out_force_error(fold: int, n_folds: int = 5) -> float:
    """The mean absolute force error of `fit_energy_model` on one of ``n_folds`` parts, fitted to the others."""
    checks.integer("held_out_force_error.n_folds", n_folds, max(fold + 1, 2))
    settings = gin.get_bindings(fit_energy_model)
    if "frames" not in settings:
        raise ValueError('fit_energy_model.frames is not bound; set it to a file, such as "train.extxyz"')
    frames = _labelled(settings["frames"], settings)
    parts = np.random.default_rng(0).permutation(len(frames)) % n_folds
    options = {name: value for name, value in settings.items() if name not in ("frames", *LABEL_OPTIONS)}
    model = fit_model([frame for frame, part in zip(frames, parts, strict=True) if part != fold], **options)
    return compare(model, [frames[index] for index in np.flatnonzero(parts == fold)])["forces"].errors()["mae"]


@gin.configurable(module="funnel_bo")
def best_energy_curve(fold: int, steps: int = 20) -> Iterator[float]:
    """The best energy of `find_minimum` after each of ``steps`` equal parts of its budget. Each fold has its seed."""
    steps = checks.integer("best_energy_curve.steps", steps, 1)
    given = gin.get_bindings(find_minimum)
    reported = 0
    with start_run(**given | {"seed": given.get("seed", 0) + fold, "out": None, "resume": False}) as run:
        while run.step():
            progress = run.progress
            due = min(steps * progress.evaluations // (progress.budget or math.inf), steps - 1)
            while progress.energy is not None and reported < due:
                reported += 1
                yield progress.energy
        energy = run.finish().energy
    yield from [energy] * (steps - reported)
