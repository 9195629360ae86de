"""What a study stores beside Optuna's own records, as user attributes."""

import hashlib
from dataclasses import dataclass, field
from typing import TypedDict, cast

import optuna
from optuna.trial import FrozenTrial

from funnel_bo._support import storage
from funnel_bo.stopping import Reason

HIDDEN = "sha256:"
_STOPPED_BY = {
    None: None,
    "the objective is not finite": Reason.NOT_FINITE,
    "max_steps reached": Reason.MAX_STEPS,
    "converged: no gain within the patience": Reason.CONVERGED,
    "an outlier among the trials at this step": Reason.OUTLIER,
    "forecast to end below the best trial": Reason.FORECAST,
}


class StoredStudy(TypedDict):
    """Once a trial is complete there is also ``best_bindings``, the text of best.gin."""

    space: dict[str, str]  # each tuned or fixed parameter's spelling, and folds_to_tune_on
    other_bindings: dict[str, str]  # the `fingerprint` of each other value of the program's
    seed: int | None  # None if it is not known
    objective_returned: str | None  # how a curve becomes a loss; None if it is not known
    format_version: int


class StoredFold(TypedDict):
    """A trial's attribute ``folds`` lists these.

    Its others are ``attempts``, the fold at which each attempt began that was not interrupted; ``error``, why it
    failed; ``expected_value``, a pruned trial's forecast; and on a server ``alive_at``, in Unix seconds.
    """

    loss: float
    curve: list[float]  # empty if the objective returned one number
    stopped_by: str | None  # a key of _STOPPED_BY


def fingerprint(spelling: str) -> str:
    """Enough to notice a change. Any text may be a token, so a value that holds some is hashed."""
    if "'" in spelling or '"' in spelling:
        return HIDDEN + hashlib.sha256(spelling.encode()).hexdigest()
    return spelling


def _with_seed_and_fingerprints(study: storage.Tree) -> storage.Tree:
    hashed = {name: fingerprint(value) for name, value in study["other_bindings"].items()}
    return study | {"other_bindings": hashed, "seed": None, "objective_returned": None}


FORMAT = storage.Format("study", (_with_seed_and_fingerprints,))


def read_study(study: optuna.Study) -> StoredStudy | None:
    """In the present version. None for a study that has no trial yet, and so is bound to nothing."""
    is_new = not study.get_trials(deepcopy=False)  # asked first: another worker stores the problem before any trial
    stored = study.user_attrs
    FORMAT.check(stored.get("format_version", 0), "the checkpoint")
    if is_new:
        return None
    if "format_version" not in stored:
        raise ValueError("the checkpoint holds trials that tune_hyperparameters did not make; use a new checkpoint")
    return cast(StoredStudy, FORMAT.upgraded(stored, stored["format_version"], "the checkpoint"))


def write_study(study: optuna.Study, record: StoredStudy) -> None:
    """The version goes last, so a write that is cut off is made again."""
    stored = study.user_attrs
    wanted = {**record, "format_version": FORMAT.version}
    for name in StoredStudy.__annotations__:
        if name not in stored or stored[name] != wanted[name]:
            study.set_user_attr(name, wanted[name])


@dataclass
class Fold:
    loss: float
    curve: list[float] = field(default_factory=list)
    stopped_by: Reason | None = None


def read_folds(trial: FrozenTrial | optuna.Trial) -> list[Fold]:
    stored: list[StoredFold] = trial.user_attrs.get("folds", [])
    return [Fold(fold["loss"], fold["curve"], _STOPPED_BY[fold["stopped_by"]]) for fold in stored]


def write_folds(trial: optuna.Trial, folds: list[Fold]) -> None:
    texts = {reason: text for text, reason in _STOPPED_BY.items()}
    stored = [StoredFold(loss=fold.loss, curve=fold.curve, stopped_by=texts[fold.stopped_by]) for fold in folds]
    trial.set_user_attr("folds", stored)
