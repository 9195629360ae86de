"""Which of the two energy models suits a set of frames, and either of them behind one interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ase import Atoms
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device
from funnel_bo.rff.bonds import BONDED, is_cluster, stretches
from funnel_bo.rff.frames import MAX_ATOMS
from funnel_bo.rff.local import stored
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.rff.model import RFFModel
from funnel_bo.rff.symmetry import has_too_many_orders
from funnel_bo.structure.constraints import fixed_atoms

MODELS = ("auto", "molecular", "local")
EnergyModel = RFFModel | LocalRFFModel
_FRAMES_INSPECTED = 200
_BROKEN = 2.0  # times the sum of covalent radii; a proton that hops along its hydrogen bond stays within it
_MOST_REBONDED = 0.05  # the share of frames
_MOST_MOLECULES = 2


def why_local(frames: Sequence[Atoms]) -> str | None:
    """What keeps these frames from being one molecule in one order, if anything does."""
    first = frames[0]
    if any(atoms.pbc.any() for atoms in frames):
        return "the frames are periodic"
    if any(not np.array_equal(atoms.numbers, first.numbers) for atoms in frames):
        return "the frames differ in their atoms or in their order"
    if len(first) > MAX_ATOMS:
        return f"the frames have more than {MAX_ATOMS} atoms"
    frozen = fixed_atoms(first)
    if has_too_many_orders(first.numbers, frozen):
        return f"the like atoms of {first.get_chemical_formula()} can trade places"
    if is_cluster(first.numbers, frozen):
        return None  # so small that the molecular model sums over all its orders
    inspected = frames[:: len(frames) // _FRAMES_INSPECTED + 1]
    lengths = np.array([stretches(first.numbers, atoms.positions) for atoms in inspected])
    bonded = (lengths < BONDED).mean(0) > 0.5
    if (lengths[:, bonded] > _BROKEN).any(1).mean() > _MOST_REBONDED:
        return "the bonds change from frame to frame"
    if connected_components(bonded[np.ix_(~frozen, ~frozen)])[0] > _MOST_MOLECULES:
        return "the frames hold several molecules, which can trade places"
    return None


def fit_model(
    frames: Sequence[Atoms],
    model: str = "auto",
    *,
    steps: int | None = None,
    wall: bool | None = None,
    n_features: int | None = None,
    seed: int = 0,
    device: Device | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> EnergyModel:
    """Fit to frames that `read_labels` has checked. ``steps`` and ``wall`` concern the molecular model alone."""
    shared: dict[str, Any] = {"seed": seed, "device": device, "progress": progress, "check_forces": False}
    if checks.one_of("model", model, MODELS) == "local" or (model == "auto" and why_local(frames)):
        return LocalRFFModel.fit(frames, n_features=n_features, **shared)
    given = {"n_features": n_features, "steps": steps, "wall": wall}
    shared |= {name: value for name, value in given.items() if value is not None}
    return RFFModel.fit(frames, fixed_order=True, **shared)


def load_model(path: storage.PathLike, device: Device | None = None) -> EnergyModel:
    kind = LocalRFFModel if storage.kind_of(path) == stored.FORMAT.kind else RFFModel
    return kind.load(path, device)


@dataclass(frozen=True)
class Comparison:
    """A model's predictions of one quantity, beside the truth."""

    truth: Tensor
    predicted: Tensor
    variance: Tensor | None  # calibrated, where the model has that

    def errors(self) -> dict[str, float]:
        error = (self.predicted - self.truth).abs()
        errors = {"mae": float(error.mean()), "rmse": float(error.square().mean().sqrt())}
        if self.variance is not None:
            errors["coverage"] = float((error <= 1.96 * self.variance.sqrt()).double().mean())
        return errors


def compare(model: EnergyModel, frames: Sequence[Atoms]) -> dict[str, Comparison]:
    """The energies, and the forces on the atoms that move, of frames from `read_labels`."""
    is_molecular = isinstance(model, RFFModel)
    held = [model.frozen if isinstance(model, RFFModel) else fixed_atoms(atoms) for atoms in frames]

    def joined(pairs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        energies = torch.stack([energy.cpu() for energy, _ in pairs])
        return energies, torch.cat([rows.cpu()[~mask] for (_, rows), mask in zip(pairs, held, strict=True)])

    labels = ((np.array(atoms.get_potential_energy()), atoms.get_forces(apply_constraint=False)) for atoms in frames)
    energies, forces = joined([tuple(map(torch.from_numpy, pair)) for pair in labels])
    predicted, gradients = joined([model.energy_and_gradient(atoms) for atoms in frames])
    variances = joined([model.variance(atoms) for atoms in frames]) if is_molecular else (None, None)
    return {
        "energy": Comparison(energies, predicted, variances[0]),
        "forces": Comparison(forces, -gradients, variances[1]),
    }
