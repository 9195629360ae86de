"""What a model that has learned from other compositions saves: a shorter wait for gains, and free second looks."""

import numpy as np

from funnel_bo._support.tensors import bookkeeping, one_thread
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.search.learned.arena import Arena
from funnel_bo.search.learned.findings import last_gain
from funnel_bo.search.learned.record import Record
from funnel_bo.system.system import System

# All in the model's units, about eV.
_FORETOLD_WITHIN = 0.1
_FORETOLD_CALLS = 6
_LEAST_GAIN = 0.01
_TOLERANCE = 1e-3
_STEPS = 60


def has_settled(record: Record) -> bool:
    """Whether, since the last gain, the model has foretold enough new structures to be believed that none is lower.

    A model that keeps being surprised never gets here, and the search then ends as it would alone.
    """
    opening = [call for call in record.calls[last_gain(record) :] if call is record.basins[call.basin].calls[0]]
    foretold = sum(abs(call.predicted - call.energy) < _FORETOLD_WITHIN for call in opening)
    return foretold >= _FORETOLD_CALLS + (len(opening) - foretold)


def promises_a_gain(model: LocalRFFModel, system: System, best: np.ndarray, seeds: list[np.ndarray]) -> bool:
    """Whether any seed relaxes, on the model, to below where ``best`` does."""
    with bookkeeping(), one_thread():
        arena = Arena.of(system, model.units, model.learner.features)
        landscape = arena.landscape(model.learner.fit.weights)
        walkers = [landscape.relax(start / model.units.length, _TOLERANCE, _STEPS) for start in (best, *seeds)]
        (_, known, _), *others = landscape.run(walkers)
    return any(energy < known - _LEAST_GAIN and arena.validity(positions) for positions, energy, _ in others)
