"""Running one trial: its folds and their learning curves."""

import gc
import logging
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import optuna
from optuna.trial import TrialState

from funnel_bo._support import checks
from funnel_bo.stopping import LCModelStopper, Reason
from funnel_bo.tuning.sampler import EXPECTED_VALUE
from funnel_bo.tuning.schema import Fold, read_folds, write_folds
from funnel_bo.tuning.secrets import redacted
from funnel_bo.tuning.signals import is_from_a_signal
from funnel_bo.tuning.stoppers import Stopping, score, steps_in_loss

logger = logging.getLogger(__name__)
Objective = Callable[[int], Any]
_LEADERS = 3
_HOPELESS = (Reason.OUTLIER, Reason.FORECAST)


class _ObjectiveFailed(Exception):
    """Its cause came from the objective, and not from the storage."""


@contextmanager
def _blaming_the_objective() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, optuna.TrialPruned) or is_from_a_signal(error):
            raise
        raise _ObjectiveFailed from error


def _finite_loss(value: Any) -> float:
    return checks.finite("the objective's loss", value)


def _checked(losses: Iterator[Any] | list[Any]) -> Iterator[float]:
    with _blaming_the_objective():
        count = 0
        for loss in losses:
            count += 1
            yield _finite_loss(loss)
        if not count:
            raise ValueError("the objective yielded no loss")


def _close(losses: Any) -> None:
    with _blaming_the_objective():
        getattr(losses, "close", lambda: None)()


def _release_locals(error: BaseException | None) -> None:
    """A traceback holds the variables of each of its frames, and so the trial's model."""
    pending = [error]
    seen = set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            pending += [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]


def _effect_of_later_folds(study: optuna.Study, index: int) -> tuple[float, float]:
    """How far the folds after this one moved the best trials' means, and by how much that varies."""
    complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
    leaders = sorted(complete, key=lambda trial: trial.value or 0)[:_LEADERS]
    runs = [[fold.loss for fold in read_folds(trial)] for trial in leaders]
    shifts = [fmean(losses) - fmean(losses[: index + 1]) for losses in runs if losses]
    if len(shifts) < 2:
        return sum(shifts), abs(sum(shifts))
    return shifts[0], stdev(shifts)


@dataclass
class TrialRunner:
    objective: Objective
    n_folds: int
    stopping: Stopping | None
    last_error: BaseException | None = None  # of the latest trial

    def run(self, trial: optuna.Trial) -> float:
        """Go on from the folds that the trial has, and tell the study. Returns the loss; infinite unless complete."""
        self._forget_error()
        folds = read_folds(trial)
        while len(folds) < self.n_folds and not (folds and folds[-1].stopped_by in _HOPELESS):
            try:
                with chdir("."):  # each fold starts where a run of best.gin would
                    folds.append(self._fold(trial, folds))
            except optuna.TrialPruned:
                tell(trial, state=TrialState.PRUNED)
                return math.inf
            except _ObjectiveFailed as failure:
                self.last_error = error = failure.__cause__
                _release_locals(failure)
                is_exit = isinstance(error, SystemExit)
                fail(trial, f"a call of sys.exit({error})" if is_exit else f"{type(error).__name__}: {error}")
                return math.inf
            write_folds(trial, folds)
        if folds[-1].stopped_by in _HOPELESS:
            tell(trial, state=TrialState.PRUNED)
            return math.inf
        loss = fmean(fold.loss for fold in folds)
        tell(trial, values=loss)
        return loss

    def _forget_error(self) -> None:
        lacked_memory = "memory" in repr(self.last_error).lower()
        self.last_error = None
        if lacked_memory:  # a model with reference cycles would stay, and fail the next trial too
            gc.collect()

    def _fold(self, trial: optuna.Trial, earlier: list[Fold]) -> Fold:
        with _blaming_the_objective():
            losses = self.objective(len(earlier))
            if not isinstance(losses, (Iterator, list)):
                return Fold(_finite_loss(losses))
        # The steps of a list are already paid for.
        is_lazy = isinstance(losses, Iterator)
        stopper = self.stopping.for_fold(trial.study, len(earlier)) if self.stopping and is_lazy else None
        reported = set(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)
        shift, slack = _effect_of_later_folds(trial.study, len(earlier))
        earlier_total = sum(fold.loss for fold in earlier)
        fold = Fold(math.nan)
        with ExitStack() as stack:
            stack.callback(_close, losses)
            for step, loss in enumerate(_checked(losses), 1 + sum(len(fold.curve) for fold in earlier)):
                fold.curve.append(loss)
                if step not in reported:
                    trial.report((earlier_total + loss) / (len(earlier) + 1), step)
                if stopper is not None and self._stops(stopper, earlier, loss, slack):
                    fold.stopped_by = stopper.reason
                    break
        if stopper is not None and stopper.forecast is not None and fold.stopped_by == Reason.FORECAST:
            trial.set_user_attr(EXPECTED_VALUE, shift + slack - stopper.forecast.median)
        fold.loss = self.stopping.loss_of(fold.curve) if self.stopping else fold.curve[-1]
        return fold

    def _stops(self, stopper: LCModelStopper, earlier: list[Fold], loss: float, slack: float) -> bool:
        assert self.stopping is not None
        step = stopper.step + 1
        if self.stopping.learns_length and step >= stopper.max_steps:  # a length that was only inferred cuts nothing
            return False
        # A trial that is only a little behind may make that up on its later folds.
        stopper.observe(step, score(stopper, earlier, loss) + slack / steps_in_loss(stopper))
        return stopper.stop()


def tell(trial: optuna.Trial, **outcome: Any) -> None:
    trial.study.tell(trial, **outcome, skip_if_finished=True)


def fail(trial: optuna.Trial, reason: str) -> None:
    reason = redacted(reason)
    logger.warning("trial %d failed: %s", trial.number, reason)
    trial.set_user_attr("error", reason)
    tell(trial, state=TrialState.FAIL)
