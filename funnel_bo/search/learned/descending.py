"""Which basins deserve another call, while the search goes on and at its end."""

import numpy as np

from funnel_bo.search.learned.arena import Sites, shaken
from funnel_bo.search.learned.basins import CONVERGED, TIGHT, Basin, Verdict
from funnel_bo.search.learned.continuation import step_down
from funnel_bo.search.learned.landscape import Landscape
from funnel_bo.search.learned.record import Plan, Record
from funnel_bo.search.learned.settings import Settings

_STEEP = 3.0  # force, from which the model's guess at a basin's bottom is not worth making
_NEEDS_FLOAT64 = 0.1  # force
_CAUTION = 3.0  # in setbacks, were every step to overshoot
_CHECKING_STEP = 0.15  # short enough for one call's forces to explain the other's energy
_CALLS_PER_ISOMER = 2  # the fewest that it is worth starting on one with


def _bottom(record: Record, basin: Basin) -> tuple[np.ndarray, float] | None:
    arena = record.arena
    features = arena.exact if basin.is_within(_NEEDS_FLOAT64) else arena.fast
    landscape = Landscape(arena.system, features, record.learner.fit.weights, None)
    caution = 0.0 if basin.is_within(_NEEDS_FLOAT64) else _CAUTION * record.overshooting
    positions, energy = step_down(basin, landscape, caution)
    return (positions, energy) if record.arena.validity(positions) else None


def update_bottoms(record: Record, settings: Settings, count: int) -> None:
    """Estimate the bottoms of the lowest unfinished basins, and of those that the latest calls went to."""
    unfinished = [basin for basin in record.ranked if not (basin.is_within(CONVERGED) or basin.is_stuck)]
    latest = [record.basins[call.basin] for call in record.calls[-count:]]
    for rank, basin in enumerate(unfinished):
        lowest = basin.lowest
        is_due = basin in latest or basin is record.ranked[0] or (rank < 3 and (len(record.calls) + rank) % 3 < count)
        if lowest is not None and is_due and lowest.largest_force < _STEEP:
            bottom = _bottom(record, basin)
            is_credible = bottom is not None and basin.energy - bottom[1] < settings.largest_gain
            basin.bottom, basin.bottom_energy = bottom if bottom and is_credible else (None, np.inf)


def step_in(record: Record, basin: Basin, rng: np.random.Generator) -> Plan:
    """The next call of a basin. From a call that no other has borne out, the step is short."""
    lowest = basin.lowest
    assert lowest is not None
    bottom = None if basin.bottom is None else (basin.bottom, basin.bottom_energy)
    bottom = bottom or (_bottom(record, basin) if record.has_model else None)
    positions, energy = bottom or (lowest.positions - 0.01 * lowest.gradient, np.nan)
    step = np.abs(positions - lowest.positions).max()
    if step > _CHECKING_STEP and (lowest.verdict is Verdict.DOUBTED or basin.bottom is None):
        positions = lowest.positions + (positions - lowest.positions) * (_CHECKING_STEP / step)
        energy = np.nan
    # The oracle would answer an exact repeat from its ledger, and a calculator from its cache.
    return Plan(shaken(record.arena.system, positions, 1e-6, rng), lowest.basin, energy)


def in_need_of_a_check(record: Record) -> Basin | None:
    """The basin of the lowest call, if that is doubted, or has led for some calls on its word alone."""
    basin = min(record.ranked, key=lambda basin: basin.energy, default=None)
    if basin is None or basin.is_stuck or (lowest := basin.lowest) is None:
        return None
    has_led = len(record.calls) - record.calls.index(lowest) > 3
    is_unchecked = not lowest.is_confirmed and has_led and lowest.largest_force > 0.5
    return basin if lowest.verdict is Verdict.DOUBTED or is_unchecked else None


def distinct_basins(record: Record, window: float, limit: int) -> list[Basin]:
    """The lowest, without those that lead to the same minimum as one that is further on."""
    ranked = record.ranked
    sites = Sites(record.arena)
    kept = []
    within = [basin for basin in ranked if basin.landing <= ranked[0].landing + window][: 3 * limit]
    for basin in sorted(within, key=lambda basin: (not basin.is_within(TIGHT), not basin.is_within(CONVERGED))):
        lowest = basin.lowest
        assert lowest is not None
        positions = lowest.positions if basin.bottom is None else basin.bottom
        if not sites.count(positions):
            sites.add(positions)
            kept.append(basin)
    return sorted(kept, key=lambda basin: basin.landing)[:limit]


def to_converge(record: Record, window: float, limit: int, count: int, calls_left: float) -> list[Basin]:
    """Up to ``count`` basins for the next round of the finish: the best to a tight force, then the others in turn."""
    basins = distinct_basins(record, window, limit)
    # Noise in the forces may keep the best from ever getting tight.
    is_done = [basin.is_within(CONVERGED) for basin in basins]
    is_done[0] = basins[0].is_within(TIGHT) or (is_done[0] and basins[0].setbacks >= 2)
    waiting = [basin for basin, done in zip(basins, is_done, strict=True) if not (done or basin.is_stuck)]
    return waiting[: int(min(count, max(calls_left // _CALLS_PER_ISOMER, 1)))]
