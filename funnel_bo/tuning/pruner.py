"""The learning-curve stopper as an Optuna pruner."""

from typing import Any

from optuna import Study
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from funnel_bo.stopping import LCModelStopper, Reason


def _curve(trial: FrozenTrial, sign: float) -> tuple[list[int], list[float]]:
    """Steps that are counted from 0 are shifted to start at 1."""
    steps = sorted(trial.intermediate_values)
    shift = 0 in trial.intermediate_values
    return [step + shift for step in steps], [sign * trial.intermediate_values[step] for step in steps]


class LCModelPruner(BasePruner):
    """Takes the arguments of `LCModelStopper`. Its history is the study's, so workers share it.

    Optuna never picks a pruned trial, so one that has run out of a given patience is pruned only if another
    has done better.
    """

    def __init__(self, max_steps: int, **options: Any) -> None:
        self.stopper = LCModelStopper(max_steps, **options)

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if not trial.intermediate_values:
            return False
        sign = 1.0 if study.direction == StudyDirection.MAXIMIZE else -1.0

        def curves(state: TrialState) -> list[tuple[list[int], list[float]]]:
            return [_curve(other, sign) for other in study.get_trials(deepcopy=False, states=(state,))]

        stopper = self.stopper.with_history(curves(TrialState.COMPLETE), curves(TrialState.PRUNED))
        rival = stopper.best_finished
        for step, value in zip(*_curve(trial, sign), strict=True):
            stopper.observe(step, value)
        if not stopper.stop() or stopper.reason == Reason.MAX_STEPS:
            return False
        return stopper.reason != Reason.CONVERGED or (rival is not None and max(stopper.observations[1]) < rival)
