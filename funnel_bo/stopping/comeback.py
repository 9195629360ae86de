"""The default patience: the odds that a trial which trails the best finished curve, its *rival*, will not come back."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from funnel_bo.stopping.forecast import Forecast, level_of, noise_between
from funnel_bo.stopping.history import Curve, Others
from funnel_bo.stopping.likelihood import without_spikes

_SUREST = 0.995  # the forecast's draws resolve no smaller chance
_USUAL_STEPS = 8  # the number of points at which the noise has its plain weight
_USUAL_PROGRESS = 0.15  # a stop much earlier than this saves little more, and so needs more evidence


class Evidence(NamedTuple):
    """Each field is a float, or an array with one for each decision. The first five have the objective's unit."""

    deficit: Any  # how far the trial's level lies below the rival's
    noise: Any  # of that difference
    pace: Any  # what the trial would still gain at its present slope in log steps
    gain: Any  # what the rival still gained from here
    decline: Any  # what the rival lost after its peak: where curves overfit, an early lead means little
    forecast: Any  # the forecast's log odds of ending below the rival; NaN before the first fit
    n_ahead: Any  # the other trials that were higher at this step
    n_others: Any
    progress: Any  # the share of max_steps that is spent
    rise_to_come: Any  # the share of the rival's rise that lay beyond this step


@dataclass(frozen=True)
class Weights:
    """Fitted by benchmarks/fit_patience.py, for the steps and the rank of replayed runs."""

    noise: float = 1.08
    pace: float = 0.88
    gain: float = 0.051
    decline: float = 4.35
    bias: float = 2.52
    forecast: float = 0.55
    early_bias: float = 1.07  # stands in for the forecast's term before the first fit
    standing: float = 5.16
    few_others: float = 1.83  # a standing among this many trials counts half
    progress: float = 1.01
    rise_to_come: float = 2.87


WEIGHTS = Weights()


def _slope(steps: np.ndarray, values: np.ndarray) -> float:
    """In log steps, over the later half of the points."""
    recent = max(math.ceil(len(values) / 2), 2)
    x = np.log(steps[-recent:])
    x -= x.mean()
    return float(x @ (without_spikes(values)[-recent:] - values[-1]) / (x @ x))


def evidence_against(
    curve: Curve, rival: Curve, others: Others, forecast: Forecast | None, max_steps: float
) -> Evidence:
    """For a curve of two points or more."""
    steps = np.array(curve.steps, float)
    own = np.array(curve.values)
    beside = np.interp(steps, rival.steps, rival.values)
    best = rival.values[-1]
    rivals_level = level_of(beside)
    gain = abs(best - rivals_level)
    below = math.nan if forecast is None else min(max(forecast.probability_below(best), 1 - _SUREST), _SUREST)
    return Evidence(
        # A rival that overfits need only be matched at its end.
        deficit=min(rivals_level, best) - level_of(own),
        # A level is a mean, so its noise falls with the points, though slowly: neighbours are correlated.
        noise=noise_between(own, beside) * (len(own) / _USUAL_STEPS) ** -0.3,
        pace=max(_slope(steps, own), 0) * math.log(max_steps / steps[-1]),
        gain=gain,
        decline=max(rival.values) - best,
        forecast=math.log(below / (1 - below)),
        n_ahead=int((others.values_at(steps[-1]) > own[-1]).sum()),
        n_others=len(others.curves),
        progress=steps[-1] / max_steps,
        rise_to_come=gain and gain / (gain + abs(rivals_level - rival.values[0])),
    )


def log_odds_of_losing(evidence: Evidence, weights: Weights = WEIGHTS) -> Any:
    """Minus infinity for a trial that is level with the rival."""
    with np.errstate(all="ignore"):
        reach = np.hypot(weights.noise * evidence.noise, weights.pace * evidence.pace)
        reach = np.hypot(reach, np.hypot(weights.gain * evidence.gain, weights.decline * evidence.decline))
        standing = (evidence.n_ahead - evidence.n_others / 2) / (evidence.n_others + weights.few_others)
        log_odds = (
            np.log(evidence.deficit / reach)
            + weights.bias
            + np.where(np.isnan(evidence.forecast), weights.early_bias, weights.forecast * evidence.forecast)
            + weights.standing * standing
            + weights.progress * np.log(evidence.progress / _USUAL_PROGRESS)
            + weights.rise_to_come * (evidence.rise_to_come - 0.5)
        )
    return np.where(evidence.deficit > 0, log_odds, -np.inf)
