"""Where a curve will end: its family's extrapolation, pooled with what the best finished curve did.

Curves of one task share the drops and plateaus that no family foresees. So a second forecast says that the
curve keeps its distance from the best one, its *rival*. Each forecast is weighted by its precision, and the
family's precision falls by the error that it would have made on the rival.
"""

import math
from dataclasses import dataclass

import numpy as np

from funnel_bo.stopping.families import Family
from funnel_bo.stopping.history import Curve
from funnel_bo.stopping.likelihood import without_spikes
from funnel_bo.stopping.posterior import extrapolate, fitted_end

# Chosen for log loss and for the steps and rank of replayed runs, on real and synthetic tasks (docs/results.md).
_GAP_GROWTH = 1.4
_RIVALS_LUCK = 0.07
_TREND_SHARE = 0.08
_GAP_DOUBT = 0.4
_GAIN_DOUBT = 0.17
_NOISE_DOUBT = 0.88
_TREND_DOUBT = 0.2
_FAMILY_DOUBT = 1.8
_MISS_DOUBT = 0.8
_MISS_SHARED = 0.75
_LEAST_RIVAL_POINTS = 2


@dataclass(frozen=True)
class Forecast:
    draws: np.ndarray  # of the objective at the last step

    @property
    def median(self) -> float:
        return float(np.median(self.draws))

    def probability_below(self, value: float) -> float:
        return float(np.mean(self.draws < value))

    def interval(self, probability: float = 0.8) -> tuple[float, float]:
        low, high = np.quantile(self.draws, [(1 - probability) / 2, (1 + probability) / 2])
        return float(low), float(high)


def _recent(values: np.ndarray) -> int:
    return max(math.ceil(len(values) / 3), 2)


def level_of(values: np.ndarray) -> float:
    """The mean of the latest third."""
    return float(without_spikes(values)[-_recent(values) :].mean())


def noise_between(own: np.ndarray, beside: np.ndarray) -> float:
    """How much the distance between two curves has lately changed in a step."""
    return float(np.abs(np.diff(own - beside)[-max(_recent(own), 3) :]).mean())


def _pooled(
    draws: np.ndarray, own: np.ndarray, beside: np.ndarray, end: float, miss: float, ahead: float, n_finished: int
) -> np.ndarray:
    """``own`` and ``beside`` are this curve and the rival at the same steps, and ``ahead`` is in log steps."""
    level = level_of(own)
    rivals_level = level_of(beside)
    noise = noise_between(own, beside)
    low, middle, high = np.quantile(draws, [0.17, 0.5, 0.83])
    gap = level - rivals_level
    gain = abs(end - rivals_level)
    trend = (middle - level) - (end - miss - rivals_level)  # how much more the family expects of this curve
    # The best of many curves owes some of its late gain to luck.
    centre = end + _GAP_GROWTH * gap - _RIVALS_LUCK * math.log1p(n_finished) * gain + _TREND_SHARE * trend
    doubt = math.hypot(_GAP_DOUBT * gap * ahead**0.5, _GAIN_DOUBT * gain, _NOISE_DOUBT * noise, _TREND_DOUBT * trend)
    weight = (doubt / math.hypot(doubt, _FAMILY_DOUBT * (high - low) / 2, _MISS_DOUBT * miss)) ** 2
    levels = (np.arange(len(draws)) + 0.5) / len(draws)
    student_t2 = (2 * levels - 1) / np.sqrt(2 * levels * (1 - levels))
    return weight * (draws + _MISS_SHARED * miss) + (1 - weight) * (centre + doubt * student_t2)


def forecast(
    family: Family, curve: Curve, rival: Curve | None, n_finished: int, max_steps: float, seed: int
) -> Forecast | None:
    """None if the fit fails."""
    steps = np.array(curve.steps, float)
    values = np.array(curve.values)
    with np.errstate(all="ignore"):
        draws = extrapolate(family, steps, values, max_steps, seed)
        seen = 0 if rival is None else int(np.searchsorted(rival.steps, steps[-1], "right"))
        if rival is not None and seen >= _LEAST_RIVAL_POINTS and np.isfinite(draws).all():
            end = rival.values[-1]
            miss = 0.0
            if seen < len(rival.steps):
                early = np.array(rival.steps[:seen], float), np.array(rival.values[:seen])
                miss = end - fitted_end(family, *early, max_steps, seed)
            beside = np.interp(steps, rival.steps, rival.values)
            draws = _pooled(draws, values, beside, end, miss, math.log(max_steps / steps[-1]), n_finished)
    return Forecast(draws) if np.isfinite(draws).all() else None
