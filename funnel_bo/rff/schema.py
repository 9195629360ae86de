"""What is stored of an RFFModel, in its file and in its ``state_dict``.

Version 2 is one flat dictionary. Lengths are in Angstrom, energies in eV, and reals in float64. There are n atoms,
p pairs (i < j in order, without those of two frozen atoms), d features and k permutations.

    numbers, frozen             (n,)
    permutations                (k, n), the identity first
    frequencies, phases         (d, p), (d,)
    amplitude, constant         of each cosine, and of the constant feature
    weights                     (d,): the cosines' coefficients; a state_dict has them as its parameter instead
    energy_noise_var, gradient_noise_var
    precision, moments          (d + 1, d + 1) lower triangle, and (2, d + 1): the regression's sums
    energy_origin, energy_sum, n_frames
    witnesses, familiar         {positions, energies, gradients} of frames for calibration; familiar may be None
    energy_variance_factor, gradient_variance_factor
    wall                        None, or {lowest, highest, shell: (p,) in log(1/r); floor: an energy, or None}
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.storage import Format, Tree
from funnel_bo.rff.features import Features
from funnel_bo.rff.frames import Frames
from funnel_bo.rff.pairs import pair_images, pair_list
from funnel_bo.rff.regression import Regression
from funnel_bo.rff.state import ModelState
from funnel_bo.rff.wall import Wall


def _permutations_behind(images: np.ndarray, frozen: np.ndarray) -> np.ndarray:
    """An atom becomes the one atom that the images of all its pairs share."""
    if len(frozen) == 2:
        return np.array([[0, 1], [1, 0]])[: len(images)]
    pairs = pair_list(frozen)
    permutations = np.tile(np.arange(len(frozen)), (len(images), 1))
    for permutation, image in zip(permutations, images, strict=True):
        for atom in np.flatnonzero(~frozen):
            permutation[atom] = np.bincount(pairs[image[(pairs == atom).any(1)]].ravel()).argmax()
    return permutations


def _from_version_1(old: Tree) -> Tree:
    """Version 1 nested records, with each tensor wrapped as {"tensor": array}. Its wall had no shell or floor."""
    features = old["features"]
    regression = old["regression"]
    wall = old["wall"]
    if wall is not None:
        lowest, highest = wall["tensor"]
        wall = {"lowest": lowest, "highest": highest, "shell": np.zeros_like(lowest), "floor": None}

    def frames(record: Tree | None) -> Tree | None:
        return record and {name: record[name]["tensor"] for name in ("positions", "energies", "gradients")}

    return {
        "numbers": old["witnesses"]["numbers"],
        "frozen": old["frozen"],
        "permutations": _permutations_behind(features["images"]["tensor"], old["frozen"]),
        "frequencies": features["frequencies"]["tensor"],
        "phases": features["phases"]["tensor"],
        "amplitude": features["amplitude"],
        "constant": features["constant"],
        "weights": None,  # they could not be trained, so they are the posterior mean
        "energy_noise_var": regression["noise_var"],
        "gradient_noise_var": regression["grad_noise_var"],
        "precision": regression["precision"]["tensor"],
        "moments": regression["moments"]["tensor"],
        "energy_origin": regression["origin"],
        "energy_sum": regression["energy_sum"],
        "n_frames": regression["count"],
        "witnesses": frames(old["witnesses"]),
        "familiar": frames(old["familiar"]),
        "energy_variance_factor": old["variance_factors"][0],
        "gradient_variance_factor": old["variance_factors"][1],
        "wall": wall,
    }


FORMAT = Format("RFFModel", (_from_version_1,))


def to_tree(state: ModelState) -> Tree:
    """With tensors and plain numbers only, which is what ``torch.load`` takes by default."""
    features = state.features
    regression = state.regression
    wall = state.wall

    def frames(data: Frames | None) -> Tree | None:
        if data is None:
            return None
        return {"positions": data.positions, "energies": data.energies, "gradients": data.gradients}

    floor = None if wall is None or math.isinf(wall.floor) else wall.floor
    return {
        "numbers": torch.from_numpy(state.witnesses.numbers.copy()),
        "frozen": torch.from_numpy(state.frozen.copy()),
        "permutations": torch.from_numpy(state.permutations.copy()),
        "frequencies": features.frequencies,
        "phases": features.phases,
        "amplitude": float(features.amplitude),
        "constant": float(features.constant),
        "energy_noise_var": float(regression.noise_var),
        "gradient_noise_var": float(regression.grad_noise_var),
        "precision": regression.precision,
        "moments": regression.moments,
        "energy_origin": float(regression.origin),
        "energy_sum": float(regression.energy_sum),
        "n_frames": regression.count,
        "witnesses": frames(state.witnesses),
        "familiar": frames(state.familiar),
        "energy_variance_factor": float(state.variance_factors[0]),
        "gradient_variance_factor": float(state.variance_factors[1]),
        "wall": wall and {"lowest": wall.lowest, "highest": wall.highest, "shell": wall.shell, "floor": floor},
    }


def from_tree(tree: Tree, device: torch.device) -> ModelState:
    """Arrays may be NumPy's or torch's."""

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(values, device=device)

    numbers, frozen, permutations = (
        torch.as_tensor(tree[name], device="cpu").numpy() for name in ("numbers", "frozen", "permutations")
    )

    def frames(node: Tree) -> Frames:
        return Frames(numbers, tensor(node["positions"]), tensor(node["energies"]), tensor(node["gradients"]))

    def wall(node: Tree) -> Wall:
        floor = -math.inf if node["floor"] is None else node["floor"]
        return Wall(tensor(node["lowest"]), tensor(node["highest"]), tensor(node["shell"]), floor)

    return ModelState(
        frozen=frozen,
        permutations=permutations,
        features=Features(
            frequencies=tensor(tree["frequencies"]),
            phases=tensor(tree["phases"]),
            images=tensor(pair_images(frozen, permutations)),
            amplitude=tree["amplitude"],
            constant=tree["constant"],
        ),
        regression=Regression(
            noise_var=tree["energy_noise_var"],
            grad_noise_var=tree["gradient_noise_var"],
            origin=tree["energy_origin"],
            precision=tensor(tree["precision"]),
            moments=tensor(tree["moments"]),
            energy_sum=tree["energy_sum"],
            count=tree["n_frames"],
        ),
        witnesses=frames(tree["witnesses"]),
        wall=tree["wall"] and wall(tree["wall"]),
        familiar=tree["familiar"] and frames(tree["familiar"]),
        variance_factors=(tree["energy_variance_factor"], tree["gradient_variance_factor"]),
    )
