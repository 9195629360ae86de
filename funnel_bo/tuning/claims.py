"""Handing trials to a worker, among others that share the study and may have died."""

import logging
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress

import optuna
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from funnel_bo.tuning.checkpoint import STORAGE_ERRORS, Checkpoint
from funnel_bo.tuning.sampler import Distributions, LogEISampler
from funnel_bo.tuning.schema import read_folds
from funnel_bo.tuning.trials import fail

logger = logging.getLogger(__name__)
_MAX_DEATHS = 3  # in one fold, before a trial counts as their cause


def _next_trial(
    study: optuna.Study, storage: BaseStorage, place: Checkpoint, space: Distributions, n_calls: int
) -> optuna.Trial | None:
    begun = [trial for trial in study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]
    for trial in begun:
        if trial.state == TrialState.RUNNING and place.is_abandoned(trial):
            study_id = storage.get_study_id_from_name(study.study_name)
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
            # A worker also lets go of a trial by finishing it, which it may have done since the list was read.
            if storage.get_trial(trial_id).state == TrialState.RUNNING:
                return optuna.Trial(study, trial_id)
    if len(begun) >= n_calls:
        return None
    if isinstance(study.sampler, LogEISampler) and study.sampler.is_exhausted(study, space):
        logger.info("every point of the search space has been tried")
        return None
    return study.ask()


def claimed_trials(
    study: optuna.Study,
    storage: BaseStorage,
    place: Checkpoint,
    space: Distributions,
    n_calls: int,
    progress: Callable[[optuna.Study, int], None] | None,
) -> Generator[optuna.Trial, None, None]:
    """Abandoned trials first, then new ones. Each is this worker's until the next is asked for."""
    while True:
        if progress is not None:
            progress(study, n_calls)
        with ExitStack() as stack:
            with place.exclusive():
                if (trial := _next_trial(study, storage, place, space, n_calls)) is None:
                    return
                stack.enter_context(place.holding(trial))
                for name, distribution in space.items():
                    trial._suggest(name, distribution)  # as `ask` would; an abandoned trial may lack some
            # The fold at which each unfinished attempt began.
            attempts = trial.user_attrs.get("attempts", [])
            fold = len(read_folds(trial))
            if attempts.count(fold) >= _MAX_DEATHS:
                fail(trial, f"its process died {_MAX_DEATHS} times")
                continue
            try:
                trial.set_user_attr("attempts", [*attempts, fold])
                yield trial
            except (GeneratorExit, KeyboardInterrupt, SystemExit):  # an interruption is no fault of the trial's
                with suppress(*STORAGE_ERRORS, optuna.exceptions.UpdateFinishedTrialError):
                    trial.set_user_attr("attempts", attempts)
                raise
