"""The schema of a stored local model. The pair curves and radial waves are part of its version."""

from typing import Any

import numpy as np
import torch

from funnel_bo._support import storage
from funnel_bo.rff.local.evidence import Observations
from funnel_bo.rff.local.features import LocalFeatures
from funnel_bo.rff.local.learner import Learner
from funnel_bo.rff.local.units import ModelUnits

FORMAT = storage.Format("LocalRFFModel")


def to_tree(learner: Learner, units: ModelUnits) -> storage.Tree:
    features = learner.features
    seen = learner.observations
    tree = {
        "length_unit": units.length,
        "energy_unit": units.energy,
        "elements": features.elements,
        "radii": features.radii,
        "cutoff": features.cutoff,
        "pair_cutoff": features.pair_cutoff,
        "long_range": features.long_range,
        "has_support": features.has_support,
        "n_radial": features.n_radial,
        "frequencies": features.frequencies,
        "phases": features.phases,
        "bands": features.bands,
        "gradient_gram": seen.gram,
        "n_gradient_rows": seen.n_gradient_rows,
        "energy_rows": seen.rows,
        "compositions": seen.compositions,
        "trust": seen.trust,
        "variances": learner.variances,
        "noise": learner.noise,
    }
    return storage.plain_copy("model", tree)


def with_tensors(tree: storage.Tree) -> storage.Tree:
    """For a ``state_dict``: `torch.load` takes tensors by default, but not arrays."""
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in tree.items()}


def from_tree(tree: storage.Tree, device: torch.device) -> tuple[Learner, ModelUnits]:
    def tensor(name: str) -> torch.Tensor:
        return torch.as_tensor(tree[name]).to(device, copy=True)

    def array(name: str) -> Any:
        return torch.as_tensor(tree[name]).cpu().numpy()

    learner = Learner(
        LocalFeatures(
            elements=array("elements"),
            radii=array("radii"),
            cutoff=tree["cutoff"],
            pair_cutoff=tree["pair_cutoff"],
            long_range=tree["long_range"],
            has_support=tree["has_support"],
            n_radial=tree["n_radial"],
            frequencies=tensor("frequencies"),
            phases=tensor("phases"),
            bands=array("bands"),
        )
    )
    learner.observations = Observations(
        gram=tensor("gradient_gram"),
        n_gradient_rows=tree["n_gradient_rows"],
        rows=tensor("energy_rows"),
        compositions=tensor("compositions"),
        trust=tensor("trust"),
    )
    learner.variances = tensor("variances")
    learner.noise = tree["noise"]
    return learner, ModelUnits(tree["length_unit"], tree["energy_unit"])
