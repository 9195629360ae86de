"""Making each fold's stopper from the gin bindings and the study's curves."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import gin
import optuna
from optuna.trial import TrialState

from funnel_bo.stopping import LCModelStopper
from funnel_bo.tuning.schema import Fold, read_folds
from funnel_bo.tuning.statements import STOPPER

StopperChoice = LCModelStopper | Literal["auto"] | None
_ANY_LENGTH = 2**53
_configured_stopper = gin.external_configurable(LCModelStopper, module="funnel_bo")


@dataclass(frozen=True)
class Stopping:
    settings: LCModelStopper
    learns_length: bool = False  # if so, the settings' max_steps means nothing

    def _of_length(self, length: int) -> LCModelStopper:
        stopper = copy.copy(self.settings)
        if self.learns_length:
            stopper.max_steps = length
        return stopper

    def loss_of(self, curve: list[float]) -> float:
        return -self._of_length(len(curve)).summarise(range(1, len(curve) + 1), [-loss for loss in curve])

    def for_fold(self, study: optuna.Study, index: int) -> LCModelStopper | None:
        """None while the curves' length is unknown."""
        runs: dict[TrialState, list[list[Fold]]] = {TrialState.COMPLETE: [], TrialState.PRUNED: []}
        for trial in study.get_trials(deepcopy=False, states=tuple(runs)):
            if len(folds := read_folds(trial)) > index and folds[index].curve:
                runs[trial.state].append(folds[: index + 1])
        # The length is known once two trials have run to the same end, and none to another.
        lengths = [len(folds[-1].curve) for group in runs.values() for folds in group if folds[-1].stopped_by is None]
        if self.learns_length and (len(lengths) < 2 or len(set(lengths)) > 1):
            return None
        stopper = self._of_length(max(lengths, default=0))

        def curve(folds: list[Fold]) -> tuple[range, list[float]]:
            values = [stopper.transform_objective(score(stopper, folds[:-1], loss)) for loss in folds[-1].curve]
            return range(1, len(values) + 1), values

        return stopper.with_history(map(curve, runs[TrialState.COMPLETE]), map(curve, runs[TrialState.PRUNED]))


def steps_in_loss(stopper: LCModelStopper) -> int:
    """By how much a fold's loss rises when its whole curve rises by one."""
    return max(stopper.max_steps - 1, 1) if stopper.objective_returned == "alc" else 1


def score(stopper: LCModelStopper, earlier: list[Fold], loss: float) -> float:
    """What the stopper sees: minus the mean of the folds so far, so that a lead on one fold counts on the next."""
    return -(sum(fold.loss for fold in earlier) / steps_in_loss(stopper) + loss) / (len(earlier) + 1)


def chosen_stopping(choice: Any) -> Stopping | None:
    if choice is _configured_stopper or choice == "auto":
        if "max_steps" in gin.get_bindings(STOPPER, resolve_references=False):
            return Stopping(_configured_stopper())
        return Stopping(_configured_stopper(max_steps=_ANY_LENGTH), learns_length=True)
    if not (choice is None or isinstance(choice, LCModelStopper)):
        raise TypeError(f'stopper must be an LCModelStopper, "auto" or None, got {choice!r}')
    return None if choice is None else Stopping(choice)
