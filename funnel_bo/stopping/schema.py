"""What `LCModelStopper.to_json` writes: the arguments in `SETTINGS`, and under "state" a `StoredState`."""

import math
from typing import Any, Literal, TypedDict

from funnel_bo._support import storage
from funnel_bo.stopping.history import Curve, Status
from funnel_bo.stopping.reasons import Reason

SETTINGS = (
    "max_steps",
    "min_steps",
    "lc_model",
    "min_obs_to_fit_lc_model",
    "min_done_for_outlier_detection",
    "iqr_factor_for_outlier_detection",
    "prob_promotion",
    "early_stopping_patience",
    "reduction_factor",
    "objective_returned",
    "random_state",
)
_STATUSES = {"running": Status.RUNNING, "finished": Status.FINISHED, "pruned": Status.PRUNED}
_REASONS = {
    None: None,
    "NOT_FINITE": Reason.NOT_FINITE,
    "MAX_STEPS": Reason.MAX_STEPS,
    "CONVERGED": Reason.CONVERGED,
    "OUTLIER": Reason.OUTLIER,
    "FORECAST": Reason.FORECAST,
}


class StoredCurve(TypedDict):
    steps: list[float]
    values: list[float | Literal["nan", "inf", "-inf"]]  # as observed; JSON has no numbers for the last three
    status: str  # a key of _STATUSES


class StoredState(TypedDict):
    format_version: int
    curve: StoredCurve
    reason: str | None  # a key of _REASONS
    history: list[StoredCurve]


def _with_statuses(state: storage.Tree) -> storage.Tree:
    """Version 1 knew no pruned curves. It always stored a number for the patience, so its rules stay as they were."""

    def upgraded(curve: storage.Tree) -> storage.Tree:
        status = "finished" if curve["finished"] else "running"
        return {"steps": curve["steps"], "values": curve["values"], "status": status}

    return state | {"curve": upgraded(state["curve"]), "history": [upgraded(curve) for curve in state["history"]]}


FORMAT = storage.Format("stopper", (_with_statuses,))


def _key_of(value: Any, table: dict[Any, Any]) -> Any:
    return next(key for key in table if table[key] is value)


def _stored(curve: Curve) -> StoredCurve:
    values: list[Any] = [float(value) if math.isfinite(value) else str(value) for value in curve.observed]
    steps = [int(step) if step == int(step) else float(step) for step in curve.steps]
    return {"steps": steps, "values": values, "status": _key_of(curve.status, _STATUSES)}


def _restored(stored: StoredCurve) -> Curve:
    if len(stored["steps"]) != len(stored["values"]):
        raise ValueError("a curve has not one value for each step")
    observed = [float(value) for value in stored["values"]]
    return Curve(list(stored["steps"]), observed, status=_STATUSES[stored["status"]])


def encode(curve: Curve, reason: Reason | None, history: list[Curve]) -> StoredState:
    return {
        "format_version": FORMAT.version,
        "curve": _stored(curve),
        "reason": _key_of(reason, _REASONS),
        "history": [_stored(other) for other in history],
    }


def decode(state: storage.Tree) -> tuple[Curve, Reason | None, list[Curve]]:
    """The inverse of `encode`, for any version. The curves hold only what was observed."""
    try:
        state = FORMAT.upgraded(state, state["format_version"], "the stopper")
        return _restored(state["curve"]), _REASONS[state["reason"]], [_restored(other) for other in state["history"]]
    except (KeyError, TypeError) as error:
        raise ValueError(f"state is not what to_json wrote ({type(error).__name__}: {error})") from error
