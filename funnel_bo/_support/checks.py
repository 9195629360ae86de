"""Checks of scalar arguments, with messages that name the argument and what arrived."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any


def real(name: str, value: Any) -> float:
    """Any single number, NaN and infinities included."""
    try:
        if not isinstance(value, (str, bytes, bool)):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name} must be a number, got {value!r}")


def finite(name: str, value: Any) -> float:
    number = real(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def positive(name: str, value: Any) -> float:
    number = real(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {number:g}")
    return number


def integer(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """A whole number from ``low`` to ``high``; ``5e4`` counts as one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    number = operator.index(value)
    if number < low:
        raise ValueError(f"{name} must be at least {low:,}, got {number:,}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high:,}, got {number:,}")
    return number


def optional(check: Callable[[str, Any], float], name: str, value: Any) -> float | None:
    return None if value is None else check(name, value)


def one_of(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(options)}")
    return value
