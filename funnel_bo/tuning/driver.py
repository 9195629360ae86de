"""tune_hyperparameters: check the configuration, open the study, and run its trials."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import gin
import optuna
from optuna.trial import TrialState

from funnel_bo._support import checks, storage
from funnel_bo.tuning import problem, schema, statements
from funnel_bo.tuning.best import keep_best
from funnel_bo.tuning.checkpoint import checkpoint_at
from funnel_bo.tuning.children import bindings_inherited
from funnel_bo.tuning.claims import claimed_trials
from funnel_bo.tuning.sampler import LogEISampler
from funnel_bo.tuning.signals import signals_unwind
from funnel_bo.tuning.space import Space, search_space
from funnel_bo.tuning.statements import STOPPER, TUNER
from funnel_bo.tuning.stoppers import StopperChoice, chosen_stopping
from funnel_bo.tuning.trials import Objective, TrialRunner

logger = logging.getLogger(__name__)
STUDY_NAME = "funnel-bo"
MAX_TRIALS = 10_000


class NoTrialSucceeded(RuntimeError):
    pass


@gin.configurable(module="funnel_bo")
def tune_hyperparameters(
    objective: Objective | None = None,
    checkpoint: storage.PathLike | None = None,
    seed: int | None = None,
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
        seed: by default that with which the checkpoint's study began, or else 0.
        scopes: those whose ``hyperparameter`` bindings count; by default all.
        n_calls: all trials, with those that the checkpoint holds.
        stopper: "auto" takes gin's bindings of `LCModelStopper`, and learns the curves' length unless they give
            ``max_steps``. None stops nothing.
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
        sampler = LogEISampler(n_initial_points, 0 if seed is None else seed, space.distributions)
    with _naming("stopper"), _naming(*gin.get_bindings(STOPPER, resolve_references=False), owner=STOPPER):
        stopping = chosen_stopping(stopper)
    n_calls = n_calls if do_tune else 0
    if n_calls and not callable(objective):
        raise TypeError(f"tune_hyperparameters.objective must be a function, as in `= @train`, got {objective!r}")
    place = checkpoint_at(checkpoint)
    best_file = place.best_file if n_calls else None
    if out is not None:
        best_file = Path(out).absolute()
        best_file.parent.mkdir(parents=True, exist_ok=True)
    now = problem.described(space, n_folds, sampler.seed, stopping.settings.objective_returned if stopping else "last")

    def write_best() -> None:
        with place.exclusive(), _quiet_optuna():
            keep_best(study, space, best_file, or_any=not n_calls)

    with place.explaining_errors(), signals_unwind():
        with place.exclusive(), _quiet_optuna():
            trials = place.open()
            study = optuna.create_study(storage=trials, sampler=sampler, study_name=STUDY_NAME, load_if_exists=True)
            if (then := schema.read_study(study)) is None:
                schema.write_study(study, now)
            elif n_calls:
                schema.write_study(study, problem.continued(then, now))
            else:  # the best values may be used with other fixed ones
                problem.check_same_ranges(
                    then, then["space"] | {name: now["space"][name] for name in space.distributions}
                )
            if seed is None and then is not None:
                sampler.seed = then["seed"] or 0
        try:
            if objective is not None and n_calls:
                runner = TrialRunner(objective, n_folds, stopping)
                claims = claimed_trials(study, trials, place, space.distributions, n_calls, progress)
                with bindings_inherited(objective), closing(claims):
                    _run_trials(claims, runner, space, write_best)
                _check_some_succeeded(study, runner.last_error)
        finally:
            write_best()
    return study


def _run_trials(trials: Iterator[optuna.Trial], runner: TrialRunner, space: Space, on_gain: Callable[[], None]) -> None:
    lowest = math.inf
    for trial in trials:
        space.bind(trial.params)
        try:
            loss = runner.run(trial)
        except optuna.exceptions.UpdateFinishedTrialError:
            logger.warning("trial %d was finished by another worker, which took this one for dead", trial.number)
            continue
        if loss < lowest:
            lowest = loss
            on_gain()


@contextmanager
def _naming(*parameters: str, owner: str = TUNER) -> Iterator[None]:
    """Add to a complaint about a parameter the place where it was bound."""
    try:
        yield
    except (ValueError, TypeError) as error:
        message = str(error).splitlines()[0]
        named = [name for name in parameters if message.startswith(name) or f"unknown {name}" in message]
        if said := [statement for name in named for statement in statements.statements_of(("", owner, name))]:
            raise ValueError(f"{said[-1]}: {message}") from None
        raise


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _check_some_succeeded(study: optuna.Study, cause: BaseException | None) -> None:
    trials = study.get_trials(deepcopy=False)
    if all(trial.state == TrialState.FAIL for trial in trials):
        reason = trials[-1].user_attrs.get("error")
        raise NoTrialSucceeded(f"all {len(trials)} trials failed; the last with {reason}") from cause
