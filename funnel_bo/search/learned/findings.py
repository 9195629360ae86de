"""What a learned search has found, in true energies and real units, and whether more calls still pay."""

import numpy as np

from funnel_bo.search.learned import descending
from funnel_bo.search.learned.arena import Sites
from funnel_bo.search.learned.basins import CONVERGED, Basin, Call
from funnel_bo.search.learned.record import Record
from funnel_bo.search.learned.settings import Settings
from funnel_bo.search.protocol import Findings, Found

_REACHED = 1e-3  # above an isomer's energy
_GAIN = 0.02
_RECENT = 10
_SMALL_ERROR = 0.1
_SAME_MINIMUM = 0.005


def last_gain(record: Record) -> int:
    """How many calls had been made when the best energy was first come near."""
    best = record.best
    near = (
        k
        for k, call in enumerate(record.calls, 1)
        if best and call in record.good and call.energy < best.energy + _GAIN
    )
    return next(near, len(record.calls))


def _energy_errors(record: Record) -> list[float]:
    """Of the model, on the latest structures that were new to it."""
    errors = [abs(call.energy - call.predicted) for call in record.good if np.isfinite(call.predicted_std)]
    return errors[-_RECENT:]


def patience(record: Record, settings: Settings) -> float:
    """Calls without a gain, after which more have seldom paid."""
    n_new = len(record.arena.system) - record.arena.system.n_support
    # A model that cannot rank the isomers must try many more of them.
    difficulty = float(np.clip(np.median(_energy_errors(record) or [0.0]) / _SMALL_ERROR, 1, 5))
    return settings.patience + settings.patience_per_atom * n_new * difficulty + 0.5 * last_gain(record)


def has_stopped_paying(record: Record, settings: Settings) -> bool:
    return len(record.calls) - last_gain(record) >= patience(record, settings)


def _as_found(record: Record, call: Call, converged: bool) -> Found:
    arena = record.arena
    sites = Sites(record.arena)
    sites.add(call.positions)
    twins = [
        basin
        for basin in record.ranked
        if abs(basin.landing - call.energy) < 4 * _SAME_MINIMUM and _ends_at(basin, sites)
    ]
    calls = [call] + [other for basin in twins for other in basin.usable]
    first_call = min(other.number for other in calls if other.energy <= call.energy + _REACHED)
    units = arena.units
    return Found(
        arena.real(call.positions),
        units.energy * call.energy,
        units.force * call.gradient,
        converged,
        first_call,
        max(len(twins), 1),
    )


def _ends_at(basin: Basin, sites: Sites) -> bool:
    lowest = basin.lowest
    return lowest is not None and bool(sites.count(lowest.positions))


def _isomers(record: Record, window: float, limit: int) -> list[Found]:
    best = record.best
    if best is None:
        return []
    basins = descending.distinct_basins(record, window, len(record.basins))
    minima = [basin.lowest for basin in basins if basin.is_within(CONVERGED)]
    isomers = [
        _as_found(record, call, True) for call in sorted(filter(None, minima), key=lambda call: call.energy)[:limit]
    ]
    if not isomers or best.energy < isomers[0].energy / record.arena.units.energy - _SAME_MINIMUM:
        isomers.insert(0, _as_found(record, best, best.largest_force < CONVERGED))
    return isomers[:limit]


def of(record: Record, window: float, limit: int) -> Findings:
    unit = record.arena.units.energy
    history: list[tuple[int, float]] = []
    for call in record.good:
        if not history or unit * call.energy < history[-1][1]:
            history.append((call.number, unit * call.energy))
    predictions = [
        [call.number, unit * call.predicted, unit * call.energy, unit * call.predicted_std] for call in record.good
    ]
    notes = {}
    if errors := _energy_errors(record):
        since = sum(np.isfinite(call.predicted_std) for call in record.calls[last_gain(record) :])
        notes["tried"] = f"{len(record.basins):,} basins; the last {since:,} gave nothing lower"
        notes["model"] = (
            f"its last {len(errors)} predictions for new structures were off by {unit * np.median(errors):.2g} (median)"
        )
    return Findings(
        isomers=_isomers(record, window, limit),
        history=history,
        failures=sum(not call.is_usable for call in record.calls),
        notes=notes,
        predictions=np.array([row for row in predictions if np.isfinite(row[1])]).reshape(-1, 4),
    )
