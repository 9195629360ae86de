"""What the value of a ``hyperparameter`` binding means: a fixed value, a range or choices."""

import math
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

_PRIORS = {"log": True, "log-uniform": True, "uniform": False}


@dataclass(frozen=True)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Dimension:
    distribution: BaseDistribution
    choices: dict[Any, Any] = field(default_factory=dict)  # from what Optuna stores to what is bound

    def value(self, stored: Any) -> Any:
        return self.choices[stored] if self.choices else stored


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _range(low: float, high: float, prior: Any = "uniform", base: Any = 10) -> Fixed | Dimension:
    if prior not in _PRIORS:
        raise ValueError(f'{prior!r} is not "log", "log-uniform" or "uniform"; write choices as a list')
    if not (is_number(base) and base > 0):
        raise ValueError(f"the base must be a positive number, got {base!r}")
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("the bounds must be finite")
    if low > high:
        raise ValueError("the lower bound must come first; write choices as a list")
    if _PRIORS[prior] and low <= 0:
        raise ValueError("a log range must lie above zero")
    if isinstance(low, int) and isinstance(high, int):
        return Fixed(low) if low == high else Dimension(IntDistribution(low, high, _PRIORS[prior]))
    return Fixed(float(low)) if low == high else Dimension(FloatDistribution(low, high, _PRIORS[prior]))


def _choices(values: list[Any] | tuple[Any, ...]) -> Fixed | Dimension:
    distinct = list({repr(value): value for value in values}.values())
    if not distinct:
        raise ValueError("there is nothing to choose from")
    if len(distinct) == 1:
        return Fixed(distinct[0])
    # Optuna stores only plain values, and cannot tell 1 from 1.0 or True. Others go by their gin text.
    stored = [value if isinstance(value, (int, float, str, type(None))) else repr(value) for value in distinct]
    if len(set(stored)) < len(stored):
        stored = [repr(value) for value in distinct]
    return Dimension(CategoricalDistribution(stored), dict(zip(stored, distinct, strict=True)))


def meaning(value: Any) -> Fixed | Dimension:
    """For a value whose macros are resolved."""
    if isinstance(value, tuple) and len(value) >= 2 and is_number(value[0]) and is_number(value[1]):
        if len(value) == 2 or (len(value) <= 4 and isinstance(value[2], str)):
            return _range(*value)
        if any(isinstance(item, str) and item in _PRIORS for item in value):
            raise ValueError('a range has two bounds, as in (1, 9, "log")')
    return _choices(value) if isinstance(value, (list, tuple)) else Fixed(value)


def spelling(distribution: BaseDistribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return repr(list(distribution.choices))
    assert isinstance(distribution, (IntDistribution, FloatDistribution))
    return f"({distribution.low!r}, {distribution.high!r}" + (', "log")' if distribution.log else ")")
