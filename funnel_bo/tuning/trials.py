"""Running one trial: its folds, their learning curves, and the stopper."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from statistics import fmean, stdev
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from funnel_bo._support import checks
from funnel_bo.stopping import LCModelStopper, Reason
from funnel_bo.tuning.sampler import EXPECTED_VALUE

logger = logging.getLogger(__name__)
Objective = Callable[[int], Any]
StopperChoice = LCModelStopper | Literal["auto"] | None
_LEADERS = 3
_HOPELESS = (Reason.OUTLIER, Reason.FORECAST)


@dataclass
class Fold:
    """Kept in the trial's user attribute ``folds``."""

    loss: float
    curve: list[float] = field(default_factory=list)
    stopped_by: str | None = None


def folds_of(trial: FrozenTrial | optuna.Trial) -> list[Fold]:
    return [Fold(**fold) for fold in trial.user_attrs.get("folds", [])]


def _running_mean(earlier: list[Fold], loss: float) -> float:
    """Trials are compared on the mean of their folds so far, so that a lead on one fold counts on the next."""
    return (sum(fold.loss for fold in earlier) + loss) / (len(earlier) + 1)


def _stopper_for(choice: StopperChoice, study: optuna.Study, index: int) -> LCModelStopper | None:
    finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
    runs = [folds for folds in map(folds_of, finished) if len(folds) > index and folds[index].curve]
    if isinstance(choice, str):
        # The curves' length is known once two trials have run to the same end, and none to another.
        lengths = [len(folds[index].curve) for folds in runs if folds[index].stopped_by is None]
        choice = LCModelStopper(lengths[0]) if len(lengths) >= 2 and len(set(lengths)) == 1 else None
    if choice is None:
        return None
    curves = ([-_running_mean(folds[:index], loss) for loss in folds[index].curve] for folds in runs)
    return choice.with_history((range(1, len(curve) + 1), curve) for curve in curves)


def _finite_loss(value: Any) -> float:
    return checks.finite("the objective's loss", value)


@dataclass
class TrialRunner:
    objective: Objective
    n_folds: int
    stopper: StopperChoice
    last_error: Exception | None = None

    def run(self, trial: optuna.Trial) -> float:
        """Go on from the folds that the trial has, and tell the study. Returns the loss; infinite unless complete."""
        study, folds = trial.study, folds_of(trial)
        while len(folds) < self.n_folds and not (folds and folds[-1].stopped_by in _HOPELESS):
            try:
                folds.append(self._fold(trial, folds))
            except optuna.TrialPruned:
                study.tell(trial, state=TrialState.PRUNED)
                return math.inf
            except optuna.exceptions.OptunaError:  # the storage is at fault, not this point
                raise
            except Exception as error:
                self.last_error = error
                fail(trial, f"{type(error).__name__}: {error}")
                return math.inf
            trial.set_user_attr("folds", [asdict(fold) for fold in folds])
        if folds[-1].stopped_by in _HOPELESS:
            study.tell(trial, state=TrialState.PRUNED)
            return math.inf
        loss = fmean(fold.loss for fold in folds)
        study.tell(trial, loss)
        return loss

    def _fold(self, trial: optuna.Trial, earlier: list[Fold]) -> Fold:
        losses = self.objective(len(earlier))
        if not isinstance(losses, (Iterator, list)):
            return Fold(_finite_loss(losses))
        stopper = _stopper_for(self.stopper, trial.study, len(earlier))
        fold, first_step = Fold(math.nan), 1 + sum(len(fold.curve) for fold in earlier)
        reported = set(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)
        shift, slack = self._effect_of_later_folds(trial.study, len(earlier))
        with ExitStack() as stack:
            stack.callback(getattr(losses, "close", lambda: None))
            for step, loss in enumerate(map(_finite_loss, losses), first_step):
                fold.curve.append(loss)
                if step not in reported:
                    trial.report(_running_mean(earlier, loss), step)
                if stopper is not None and self._stops(stopper, len(fold.curve), -_running_mean(earlier, loss), slack):
                    fold.stopped_by = stopper.reason
                    break
        if not fold.curve:
            raise ValueError("the objective yielded no loss")
        fold.loss = fold.curve[-1]
        if stopper is not None:
            if fold.stopped_by == Reason.FORECAST and stopper.forecast is not None:
                trial.set_user_attr(EXPECTED_VALUE, shift - stopper.forecast.median)
            fold.loss = -stopper.summarise(range(1, len(fold.curve) + 1), [-loss for loss in fold.curve])
        return fold

    def _effect_of_later_folds(self, study: optuna.Study, index: int) -> tuple[float, float]:
        """How far the folds after this one moved the best trials' means, and by how much that varies."""
        complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        leaders = [
            [fold.loss for fold in folds_of(trial)] for trial in sorted(complete, key=lambda t: t.value or 0)[:_LEADERS]
        ]
        shifts = [fmean(losses) - fmean(losses[: index + 1]) for losses in leaders if losses]
        if len(shifts) < 2:
            return sum(shifts), abs(sum(shifts))
        return shifts[0], stdev(shifts)

    def _stops(self, stopper: LCModelStopper, step: int, value: float, slack: float) -> bool:
        if self.stopper == "auto" and step >= stopper.max_steps:  # a length that was only inferred cuts nothing off
            return False
        stopper.observe(step, value)
        if not stopper.stop():
            return False
        forecast, best = stopper.forecast, stopper.best_finished
        # A trial that is only a little behind may make that up on its later folds.
        return forecast is None or best is None or forecast.probability_below(best - slack) > stopper.prob_promotion


def fail(trial: optuna.Trial, reason: str) -> None:
    logger.warning("trial %d failed: %s", trial.number, reason)
    trial.set_user_attr("error", reason)
    trial.study.tell(trial, state=TrialState.FAIL)
