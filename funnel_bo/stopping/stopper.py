"""LCModelStopper: the rules that end a trial, in order."""

import copy
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from funnel_bo._support import checks
from funnel_bo.stopping import schema
from funnel_bo.stopping.comeback import evidence_against, log_odds_of_losing
from funnel_bo.stopping.families import FAMILIES
from funnel_bo.stopping.forecast import Forecast, forecast
from funnel_bo.stopping.history import Curve, Others, Status
from funnel_bo.stopping.late_gains import waiting_pays
from funnel_bo.stopping.reasons import Reason

Curves = Iterable[tuple[Iterable[float], Iterable[float]]]  # each one's budgets and objectives
# The log odds by which the forecast alone may fall short of prob_promotion: 0.85 will do for 0.9. With more, curves
# whose early order says little lose their best trial; with none, the published curves need over 30% of their steps.
_FORECAST_LEEWAY = 0.46


def _within(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not low <= (number := checks.finite(name, value)) <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return number


def _patience(value: Any) -> int | float | None:
    if value is None:
        return None
    if isinstance(value, Integral):
        return checks.integer("early_stopping_patience", value, 1)
    if not 0 < (share := checks.real("early_stopping_patience", value)) <= 1:
        raise ValueError(f"early_stopping_patience must be an int of steps or a share above 0 and up to 1, got {value}")
    return share


def _log_odds(probability: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log1p(-probability))


def _seed(random_state: Any) -> int:
    if isinstance(random_state, (np.random.RandomState, np.random.Generator)):
        return int(random_state.random() * 2**32)
    return 0 if random_state is None else checks.integer("random_state", random_state)


class LCModelStopper:
    """Stops a trial whose curve will probably end below the best finished one. Larger objectives are better.

    Args:
        max_steps: the budget at which a trial ends.
        min_steps: no trial stops before this, unless its objective is not finite.
        lc_model: the family of curves.
        min_obs_to_fit_lc_model: nothing is forecast from fewer points than this, or than the family's parameters.
        min_done_for_outlier_detection: the other trials that must have reached a step to judge outliers there.
        iqr_factor_for_outlier_detection: an outlier is this many interquartile ranges below the first quartile.
        prob_promotion: stop when the probability of ending below the best exceeds this.
        early_stopping_patience: stop when a trial's own best is this old: steps, or a share of ``max_steps``.
            With None, a trial that leads always runs on, and one that trails gets the time that a comeback needs.
        reduction_factor: above 1, decide only at the steps ``min_steps - 1 + reduction_factor ** k``.
        objective_returned: what `objective` reports: "last", "max" or "alc", the area under the curve.
        random_state: the seed of the MCMC; None is 0.
        state: the curves that `to_json` stored.
    """

    def __init__(
        self,
        max_steps: int,
        min_steps: int = 1,
        lc_model: str = "mmf4",
        min_obs_to_fit_lc_model: int = 4,
        min_done_for_outlier_detection: int = 10,
        iqr_factor_for_outlier_detection: float = 1.5,
        prob_promotion: float = 0.9,
        early_stopping_patience: int | float | None = None,
        reduction_factor: float = 1,
        objective_returned: str = "last",
        random_state: Any = None,
        *,
        state: dict[str, Any] | None = None,
    ) -> None:
        try:
            self.max_steps = checks.integer("max_steps", max_steps, 1)
            self.min_steps = checks.integer("min_steps", min_steps, 1, self.max_steps)
            self.lc_model = checks.one_of("lc_model", lc_model, FAMILIES)
            self.min_obs_to_fit_lc_model = checks.integer("min_obs_to_fit_lc_model", min_obs_to_fit_lc_model, 1)
            self.min_done_for_outlier_detection = checks.integer(
                "min_done_for_outlier_detection", min_done_for_outlier_detection, 1
            )
            self.iqr_factor_for_outlier_detection = _within(
                "iqr_factor_for_outlier_detection", iqr_factor_for_outlier_detection, 0
            )
            self.prob_promotion = _within("prob_promotion", prob_promotion, 0, 1)
            self.early_stopping_patience = _patience(early_stopping_patience)
            self.reduction_factor = _within("reduction_factor", reduction_factor, 1)
            self.objective_returned = checks.one_of("objective_returned", objective_returned, ("last", "max", "alc"))
            self.random_state = _seed(random_state)
        except TypeError as error:
            raise ValueError(str(error)) from None
        self._begin([])
        if state is not None:
            self._restore(state)

    def _begin(self, history: list[Curve]) -> None:
        self._history = history
        self._curve = Curve()
        self._best = (-math.inf, 0.0)  # this trial's highest value, and its step
        self._has_failed = False
        self.reason: Reason | None = None  # why `stop` said yes
        self.forecast: Forecast | None = None  # of the latest decision, if it came to a fit

    def next_trial(self) -> Self:
        """A fresh stopper that shares this one's history."""
        trial = copy.copy(self)
        trial._begin(self._history)
        return trial

    def with_history(self, curves: Curves, pruned: Curves = ()) -> Self:
        """A fresh stopper whose history is these finished curves, with their objectives as `observe` would keep them.

        ``pruned`` curves show how trials stand at each step, but are never the one to beat.
        """
        history = [
            self._judged(Curve(list(steps), list(values), status=status))
            for group, status in ((curves, Status.FINISHED), (pruned, Status.PRUNED))
            for steps, values in group
        ]
        trial = copy.copy(self)
        trial._begin([curve for curve in history if curve.steps])
        return trial

    def _judged(self, curve: Curve) -> Curve:
        """Extend the values that the rules judge to all that the curve has observed."""
        if self.early_stopping_patience is not None or self.objective_returned == "last":
            curve.values += curve.observed[len(curve.values) :]
            return curve
        # A trial is chosen by its objective, so it is judged by what that would be if it ended at each step.
        for index in range(len(curve.values), len(curve.observed)):
            value = curve.observed[index]
            if self.objective_returned == "max":
                curve.values.append(max([value, *curve.values[-1:]]))
            else:
                change = value - (curve.observed[index - 1] if index else 0)
                curve.values.append(sum(curve.values[-1:]) + change * max(self.max_steps - curve.steps[index], 0))
        return curve

    def transform_objective(self, objective: float) -> float:
        """A hook for subclasses, applied to each observation."""
        return objective

    def observe(self, budget: float, objective: float) -> None:
        """Budgets count from 1, and must increase."""
        step = checks.finite("budget", budget)
        if step <= self.step:
            remedy = "call next_trial() for a new curve" if self.step else "count steps from 1"
            raise ValueError(f"budget must be above {self.step}, got {budget}; {remedy}")
        value = checks.real("objective", self.transform_objective(checks.real("objective", objective)))
        self._append(int(step) if step.is_integer() else step, value)

    def _append(self, step: float, value: float) -> None:
        self._curve.observed.append(value)
        self._curve.steps.append(step)
        self._curve.sampled = None
        self._judged(self._curve)
        if len(self._curve.steps) == 1:
            self._history.append(self._curve)
        if value > self._best[0]:
            self._best = (value, step)
        self._has_failed |= not math.isfinite(value)
        self.reason = self.forecast = None

    @property
    def step(self) -> float:
        """The latest budget; 0 before the first."""
        return self._curve.steps[-1] if self._curve.steps else 0

    @property
    def observations(self) -> list[list[float]]:
        return [list(self._curve.steps), list(self._curve.observed)]

    @property
    def objective(self) -> float:
        return self.summarise(self._curve.steps, self._curve.observed)

    def summarise(self, steps: Sequence[float], values: Sequence[float]) -> float:
        """What ``objective_returned`` makes of any curve."""
        if not values:
            raise ValueError("there is no objective before the first observation")
        if self.objective_returned == "alc":
            return float(np.diff(np.minimum([*steps, self.max_steps], self.max_steps)) @ np.array(values))
        if self.objective_returned == "max":
            return max(filter(math.isfinite, values), default=values[-1])
        return values[-1]

    @property
    def _others(self) -> Others:
        return Others([curve for curve in self._history if curve is not self._curve])

    @property
    def best_finished(self) -> float | None:
        """The value to beat: the highest end among the other finished trials."""
        rival = self._others.rival()
        return None if rival is None else rival.values[-1]

    def stop(self) -> bool:
        """Whether to end this trial now. If so it joins the history as finished, and `reason` says why."""
        if self.reason is None and self._curve.steps:
            self.reason = self._decide()
            if self.reason is not None:
                self._curve.status = Status.FINISHED
        return self.reason is not None

    def _decide(self) -> Reason | None:
        if self._has_failed:
            return Reason.NOT_FINITE
        if self.step >= self.max_steps:
            return Reason.MAX_STEPS
        if self.step < self.min_steps:
            return None
        if self._is_out_of_patience():
            return Reason.CONVERGED
        if not self._is_at_checkpoint():
            return None
        others = self._others
        rival = others.rival()
        is_early = len(self._curve.steps) < max(self.min_obs_to_fit_lc_model, FAMILIES[self.lc_model].n_parameters)
        verdict = Reason.OUTLIER if is_early else Reason.FORECAST
        if rival is None:
            return verdict if is_early and self._is_outlier(others) else None
        if is_early:
            if len(others.values_at(self.step)) < self.min_done_for_outlier_detection:
                return None
        else:
            self.forecast = self.predict()
            if self.forecast is None:
                return None
        with np.errstate(all="ignore"):
            return verdict if self._is_hopeless(rival, others) else None

    def _is_out_of_patience(self) -> bool:
        patience = self.early_stopping_patience
        if isinstance(patience, float):
            patience = max(int(patience * self.max_steps + 1e-9), 1)
        return patience is not None and self.step - self._best[1] >= patience

    def _is_hopeless(self, rival: Curve, others: Others) -> bool:
        is_outlier = self.forecast is None and self._is_outlier(others)
        if self.early_stopping_patience is not None:
            return is_outlier or self._is_forecast_to_lose(rival)
        if self._curve.values[-1] >= min(rival.at(self.step), rival.values[-1]):
            return False
        return (is_outlier or self._cannot_come_back(rival, others)) and not waiting_pays(self.step, rival, others)

    def _is_forecast_to_lose(self, rival: Curve) -> bool:
        return self.forecast is not None and self.forecast.probability_below(rival.values[-1]) > self.prob_promotion

    def _cannot_come_back(self, rival: Curve, others: Others) -> bool:
        threshold = _log_odds(self.prob_promotion)
        below = 1.0 if self.forecast is None else self.forecast.probability_below(rival.values[-1])
        if len(self._curve.steps) < 2 or _log_odds(below) < threshold - _FORECAST_LEEWAY:
            return False
        evidence = evidence_against(self._curve, rival, others, self.forecast, self.max_steps)
        return bool(log_odds_of_losing(evidence) > threshold)

    def _is_at_checkpoint(self) -> bool:
        """Whether one lies after the previous budget and up to the latest."""
        if self.reduction_factor == 1:
            return True

        def passed(step: float) -> int:
            rung = step - self.min_steps + 1
            return math.floor(math.log(rung, self.reduction_factor) + 1e-9) if rung >= 1 else -1

        return passed(self.step) > passed(self._curve.steps[-2] if len(self._curve.steps) > 1 else 0)

    def _is_outlier(self, others: Others) -> bool:
        values = others.values_at(self.step)
        if len(values) < self.min_done_for_outlier_detection:
            return False
        low, high = np.quantile(values, [0.25, 0.75])
        return bool(self._curve.values[-1] < low - self.iqr_factor_for_outlier_detection * (high - low))

    def predict(self) -> Forecast | None:
        """The objective at ``max_steps``, from this curve and the history. None if no fit is possible."""
        if len(self._curve.steps) < 2 or self._has_failed or self.step > self.max_steps:
            return None
        others = self._others
        family = FAMILIES[self.lc_model]
        return forecast(family, self._curve, others.rival(), len(others.ended()), self.max_steps, self.random_state)

    def to_json(self) -> dict[str, Any]:
        """The settings, this curve and the history, for `from_json`."""
        settings = {name: getattr(self, name) for name in schema.SETTINGS}
        return {**settings, "state": schema.encode(self._curve, self.reason, self._others.curves)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(**record)

    def _restore(self, state: dict[str, Any]) -> None:
        own, reason, history = schema.decode(state)
        self._history += map(self._judged, history)
        for step, value in zip(own.steps, own.observed, strict=True):
            self._append(step, value)
        self._curve.status = own.status
        self.reason = reason
