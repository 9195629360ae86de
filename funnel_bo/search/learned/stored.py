"""The schema of a learned search's checkpoint. The model is not in it: the seed and the calls give it again."""

from typing import Any

import numpy as np

from funnel_bo.rff.local.units import ModelUnits
from funnel_bo.search.learned.basins import Call
from funnel_bo.search.learned.record import Plan, Record
from funnel_bo.search.learned.rounds import Memory


def as_tree(record: Record, memory: Memory, pending: list[Plan]) -> dict[str, Any]:
    calls = record.calls
    units = record.arena.units
    return {
        "length_unit": units.length,
        "energy_unit": units.energy,
        "numbers": np.array([call.number for call in calls], np.int64),
        "basins": np.array([call.basin for call in calls], np.int64),
        "positions": np.array([call.positions for call in calls]),
        "gradients": np.array([call.gradient for call in calls]),
        "energies": np.array([call.energy for call in calls]),
        "predictions": np.array([[call.predicted, call.predicted_std, call.force_error] for call in calls]),
        "bottoms": [None if each.bottom is None else [each.bottom, each.bottom_energy] for each in record.basins],
        "variances": record.learner.variances.cpu().numpy(),
        "noise": record.learner.noise,
        "tally": memory.tally,
        "pool": np.array(memory.pool),
        "relaxations": memory.relaxations,
        "pending": [[plan.positions, plan.basin, np.array([plan.predicted, plan.predicted_std])] for plan in pending],
    }


def units_in(tree: dict[str, Any]) -> ModelUnits:
    return ModelUnits(tree["length_unit"], tree["energy_unit"])


def fill(record: Record, tree: dict[str, Any]) -> tuple[Memory, list[Plan]]:
    """Enter the stored calls in an empty record. Returns the rest."""
    columns = (tree[name] for name in ("positions", "energies", "gradients", "basins", "predictions", "numbers"))
    record.add(
        [
            Call(positions, float(energy), gradient, int(basin), mean, std, number=int(number), force_error=error)
            for positions, energy, gradient, basin, (mean, std, error), number in zip(*columns, strict=True)
        ]
    )
    for basin, bottom in zip(record.basins, tree["bottoms"], strict=True):
        basin.bottom, basin.bottom_energy = bottom or (None, np.inf)
    record.learner.set_hyperparameters(record.arena.tensor(tree["variances"]), tree["noise"])
    pending = [Plan(positions, basin, *prediction.tolist()) for positions, basin, prediction in tree["pending"]]
    return Memory(tree["tally"], list(tree["pool"]), tree["relaxations"]), pending
