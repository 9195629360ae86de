"""Holding a resumed study to the problem that it began with."""

import logging

from funnel_bo.tuning import schema, statements
from funnel_bo.tuning.schema import StoredStudy
from funnel_bo.tuning.secrets import names_a_secret, redacted
from funnel_bo.tuning.space import Space

logger = logging.getLogger(__name__)


def described(space: Space, n_folds: int, seed: int, objective_returned: str) -> StoredStudy:
    """The problem that the present bindings set."""
    ranges = space.description() | {"folds_to_tune_on": str(n_folds)}
    bindings = {statements.name_of(key): repr(value) for key, value in statements.programs_bindings().items()}
    return {
        "space": ranges,
        "other_bindings": {name: schema.fingerprint(value) for name, value in bindings.items() if name not in ranges},
        "seed": seed,
        "objective_returned": objective_returned,
        "format_version": schema.FORMAT.version,
    }


def _change(name: str, then: str, now: str) -> str:
    if names_a_secret(name) or then.startswith(schema.HIDDEN) or now.startswith(schema.HIDDEN):
        return f"{name} has changed"
    return f"{name} was {redacted(then)} and is {redacted(now)}"


def _changes(then: dict[str, str], now: dict[str, str]) -> str:
    changed = [name for name in then | now if then.get(name) != now.get(name)]
    return "; ".join(_change(name, then.get(name, "not set"), now.get(name, "not set")) for name in changed)


def check_same_ranges(then: StoredStudy, now: dict[str, str]) -> None:
    if changes := _changes(then["space"], now):
        raise ValueError(f"the checkpoint has another search space: {changes}. Undo that, or use a new checkpoint")


def continued(then: StoredStudy, now: StoredStudy) -> StoredStudy:
    """What the study stores from here on. Refuses a change after which old and new losses cannot be compared."""
    check_same_ranges(then, now["space"])
    if then["objective_returned"] not in (None, now["objective_returned"]):
        raise ValueError(
            f"the checkpoint's losses have LCModelStopper.objective_returned = {then['objective_returned']!r}, "
            f"not {now['objective_returned']!r}. Undo that, or use a new checkpoint"
        )
    if changes := _changes(then["other_bindings"], now["other_bindings"]):
        logger.warning("earlier trials ran with other bindings: %s", changes)
    seed = now["seed"] if then["seed"] is None else then["seed"]
    return {**now, "other_bindings": then["other_bindings"], "seed": seed}
