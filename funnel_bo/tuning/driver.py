"""tune_hyperparameters: check the configuration, open the study, and run its trials."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gin
import optuna
from optuna.trial import TrialState

from funnel_bo._support import checks, storage
from funnel_bo.stopping import LCModelStopper
from funnel_bo.tuning import statements
from funnel_bo.tuning.checkpoint import Checkpoint, checkpoint_at
from funnel_bo.tuning.children import bindings_inherited
from funnel_bo.tuning.claims import claimed_trials
from funnel_bo.tuning.sampler import LogEISampler
from funnel_bo.tuning.space import HYPERPARAMETER, Space, search_space
from funnel_bo.tuning.trials import Objective, StopperChoice, TrialRunner

logger = logging.getLogger(__name__)
_FORMAT = storage.Format("study")
STUDY_NAME = "funnel-bo"
MAX_TRIALS = 10_000
_TUNER, _STOPPER = "funnel_bo.tune_hyperparameters", "funnel_bo.LCModelStopper"
_configured_stopper = gin.external_configurable(LCModelStopper, module="funnel_bo")


class NoTrialSucceeded(RuntimeError):
    pass


@gin.configurable(module="funnel_bo")
def tune_hyperparameters(
    objective: Objective | None = None,
    checkpoint: storage.PathLike | None = None,
    seed: int = 0,
    *,
    scopes: Sequence[str] | None = None,
    n_initial_points: int = 3,
    n_calls: int = 20,
    folds_to_tune_on: int = 1,
    stopper: StopperChoice = "auto",
    do_tune: bool = True,
    out: storage.PathLike | None = None,
    progress: Callable[[optuna.Study, int], None] | None = None,
) -> optuna.Study:
    """Minimise ``objective(fold)`` over the ranges in the gin configuration, and leave the best values bound.

    Args:
        objective: returns a loss, or yields one for each step.
        checkpoint: a folder, an SQLite or journal file, or a database URL. A study that is there goes on.
        scopes: those whose ``hyperparameter`` bindings count; by default all.
        n_calls: all trials, with those that the checkpoint holds.
        stopper: "auto" takes gin's bindings of `LCModelStopper`, or learns the curves' length. None stops nothing.
        do_tune: if false, only bind the checkpoint's best values, or else one seeded point.
        out: the gin file for the best bindings; by default beside the checkpoint. The study's user attribute
            ``best_bindings`` holds the same text.
        progress: called with the study and ``n_calls`` before each trial and at the end.
    """
    with _naming("n_calls"):
        n_calls = checks.integer("n_calls", n_calls, 0, MAX_TRIALS)
    with _naming("folds_to_tune_on"):
        n_folds = checks.integer("folds_to_tune_on", folds_to_tune_on, 1)
    space = search_space(scopes)
    with _naming("n_initial_points", "seed"):
        sampler = LogEISampler(n_initial_points, seed, space.distributions)
    with _naming("stopper"):
        stopper = _chosen_stopper(stopper)
    n_calls = n_calls if do_tune else 0
    if n_calls and not callable(objective):
        raise TypeError(f"tune_hyperparameters.objective must be a function, as in `= @train`, got {objective!r}")
    place = checkpoint_at(checkpoint)
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
    with place.exclusive(), _quiet_optuna():
        trials = place.open()
        study = optuna.create_study(storage=trials, sampler=sampler, study_name=STUDY_NAME, load_if_exists=True)
        problem = space.description() | {"folds_to_tune_on": str(n_folds)}
        if not n_calls:  # the best values may be used with other fixed ones
            problem = study.user_attrs.get("space", {}) | {name: problem[name] for name in space.distributions}
        _check_same_problem(study, problem)
    try:
        if objective is not None and n_calls:
            runner, lowest = TrialRunner(objective, n_folds, stopper), math.inf
            claims = claimed_trials(study, trials, place, space.distributions, n_calls, progress)
            with bindings_inherited(objective), closing(claims):
                for trial in claims:
                    space.bind(trial.params)
                    if (loss := runner.run(trial)) < lowest:
                        lowest = loss
                        _keep_best(study, space, place, out or place.best_file)
            _check_some_succeeded(study, runner.last_error)
    finally:
        _keep_best(study, space, place, out or (place.best_file if n_calls else None), or_any=not n_calls)
    return study


@contextmanager
def _naming(*parameters: str, owner: str = _TUNER) -> Iterator[None]:
    """Add to a complaint about a parameter the place where it was bound."""
    try:
        yield
    except (ValueError, TypeError) as error:
        message = str(error).splitlines()[0]
        named = [name for name in parameters if message.startswith(name) or f"unknown {name}" in message]
        if said := [statement for name in named for statement in statements.statements_of(("", owner, name))]:
            raise ValueError(f"{said[-1]}: {message}") from None
        raise


def _chosen_stopper(stopper: Any) -> StopperChoice:
    bindings = gin.get_bindings(_STOPPER, resolve_references=False)
    if stopper is _configured_stopper or (stopper == "auto" and bindings):
        with _naming(*bindings, owner=_STOPPER):
            return _configured_stopper()
    if not (stopper is None or stopper == "auto" or isinstance(stopper, LCModelStopper)):
        raise TypeError(f'stopper must be an LCModelStopper, "auto" or None, got {stopper!r}')
    return stopper


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _check_same_problem(study: optuna.Study, now: dict[str, str]) -> None:
    """Losses from another space or another number of folds cannot be compared with new ones."""
    is_new = not study.get_trials(deepcopy=False)  # asked first: another worker stores the problem before any trial
    stored = study.user_attrs
    _FORMAT.check(stored.get("format_version", 0), "the checkpoint")
    rest = {statements.name_of(key): repr(value) for key, value in statements.bound().items() if _is_the_programs(key)}
    rest = {name: value for name, value in rest.items() if name not in now}
    if is_new:
        for name, value in {"format_version": _FORMAT.version, "space": now, "other_bindings": rest}.items():
            study.set_user_attr(name, value)
    elif changes := _changes(stored.get("space", {}), now):
        raise ValueError(f"the checkpoint has another search space: {changes}. Undo that, or use a new checkpoint")
    elif changes := _changes(stored["other_bindings"], rest):
        logger.warning("earlier trials ran with other bindings: %s", changes)


def _is_the_programs(key: statements.Key) -> bool:
    return key[1] not in (HYPERPARAMETER, _TUNER, _STOPPER)


def _changes(then: dict[str, str], now: dict[str, str]) -> str:
    changed = [name for name in then | now if then.get(name) != now.get(name)]
    return "; ".join(f"{name} was {then.get(name, 'not set')} and is {now.get(name, 'not set')}" for name in changed)


def _check_some_succeeded(study: optuna.Study, cause: Exception | None) -> None:
    trials = study.get_trials(deepcopy=False)
    if all(trial.state == TrialState.FAIL for trial in trials):
        reason = trials[-1].user_attrs.get("error")
        raise NoTrialSucceeded(f"all {len(trials)} trials failed; the last with {reason}") from cause


def _keep_best(
    study: optuna.Study, space: Space, place: Checkpoint, out: storage.PathLike | None, or_any: bool = False
) -> None:
    """Bind the best values, and write them down."""
    with place.exclusive():
        if study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
            best = study.best_trial
            params, title = best.params, f"Trial {best.number}, with the loss {best.value!r}."
        elif or_any:
            with _quiet_optuna():
                params = optuna.create_study(sampler=study.sampler).ask(space.distributions).params
            title = "A seeded point of the search space: nothing has been tuned."
        else:
            return
        space.bind(params)
        text = f"# {title}\n" + statements.config_text(leave_out=(HYPERPARAMETER, _TUNER, _STOPPER))
        if text != study.user_attrs.get("best_bindings"):
            study.set_user_attr("best_bindings", text)
        if out is not None:
            with storage.replacing(out) as scratch:
                scratch.write_text(text, encoding="utf-8")
