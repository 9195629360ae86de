"""All that defines some models, apart from their factors, and the schema in which it is stored."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from funnel_bo._support.storage import Tree
from funnel_bo._support.tensors import CPU
from funnel_bo.gp.hyperparameters import NAMES, MemberHyperparameters
from funnel_bo.gp.kernels import ROOTS
from funnel_bo.gp.observations import TALLY, Observations
from funnel_bo.gp.schedule import Schedule


@dataclass(frozen=True)
class Contents:
    """Every part has a leading axis of models; one model is a batch of one."""

    seen: Observations
    settings: MemberHyperparameters
    schedule: Schedule

    def members(self, index: list[int]) -> "Contents":
        rows = torch.tensor(index, dtype=torch.long, device=self.seen.energies.device)
        return Contents(self.seen.members(rows), self.settings.members(rows), self.schedule.members(index))

    def to(self, device: torch.device) -> "Contents":
        return Contents(self.seen.to(device), self.settings.to(device), self.schedule)

    def tree(self) -> Tree:
        seen = self.seen.to(CPU)
        settings = self.settings.to(CPU)
        tallies = (
            None if seen.tallies is None else dict(zip(TALLY, np.moveaxis(seen.tallies.numpy(), -1, 0), strict=True))
        )
        return {
            "descriptors": seen.descriptors.numpy(),  # (n_models, n, d)
            "energies": seen.energies.numpy(),  # (n_models, n); NaN where a model has fewer
            "tallies": tallies,  # each (n_models, n)
            "length_scale": settings.length_scale.numpy(),  # (n_models, d or 1)
            "amplitude": settings.amplitude.numpy(),  # (n_models, 1), as are the next three
            "noise": settings.noise.numpy(),
            "prior_mean": settings.prior_mean.numpy(),  # NaN: the mean of the energies
            "power": settings.power.numpy(),
            "is_fitted": dict(zip(NAMES, self.schedule.free.T, strict=True)),  # each (n_models,), as are the rest
            "changes": self.schedule.changes,
            "next_fit_at_sites": self.schedule.next_sites,
            "next_fit_at_changes": self.schedule.next_changes,
        }

    @staticmethod
    def from_tree(tree: Tree) -> "Contents":
        def tensors(*names: str) -> list[torch.Tensor]:
            return [torch.from_numpy(np.array(tree[name], np.float64)) for name in names]

        tallies = None
        if tree["tallies"] is not None:
            tallies = torch.from_numpy(np.stack([tree["tallies"][name] for name in TALLY], -1))
        tree = {"power": np.full_like(tree["noise"], ROOTS), **tree}  # a file without it compares roots
        descriptors, energies = tensors("descriptors", "energies")
        free = np.stack([tree["is_fitted"][name] for name in NAMES], -1)
        return Contents(
            Observations(descriptors, energies, tallies),
            MemberHyperparameters(*tensors("length_scale", "amplitude", "noise", "prior_mean", "power")),
            Schedule(free, tree["changes"], tree["next_fit_at_sites"], tree["next_fit_at_changes"]),
        )


def from_version_1(tree: Tree) -> Tree:
    """Version 1 had one set of given hyperparameters, no tallies, and no leading axis for one model."""
    energies = np.atleast_2d(tree["energies"])
    settings = {name: math.nan if value is None else value for name, value in tree["hyperparameters"].items()}
    return {
        "metric": tree["metric"],
        "repeats": "lowest",
        "version": tree["version"],
        "descriptors": tree["descriptors"].reshape(*energies.shape, tree["descriptors"].shape[-1]),
        "energies": energies,
        "tallies": None,
        **{name: np.full((len(energies), 1), value) for name, value in settings.items()},
        "is_fitted": dict.fromkeys(NAMES, np.zeros(len(energies), bool)),
        **dict.fromkeys(("changes", "next_fit_at_sites", "next_fit_at_changes"), np.zeros(len(energies))),
    }
