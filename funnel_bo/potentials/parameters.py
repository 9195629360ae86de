"""A parameter of a built-in potential: one value, or one for each pair of elements. A value may be a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

from funnel_bo._support import checks
from funnel_bo.potentials.kernels import MAX_POWER

Parameter = Any  # a number or a tensor of one, or a map from pairs such as "Cu-Au" to those


def is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad")  # asked without loading torch


def _checked_value(name: str, value: Any, is_power: bool) -> Any:
    number = checks.positive(name, value)
    if not is_power:
        return value if is_tensor(value) else number
    if is_tensor(value) and value.requires_grad:
        raise ValueError(f"{name} is a whole number, so it cannot carry a gradient")
    return checks.integer(name, number, 1, MAX_POWER)


def _pair_name(first: str, second: str) -> str:
    return "-".join(sorted((first, second)))


def _checked_pair(name: str, key: Any) -> str:
    from ase.data import atomic_numbers

    symbols = [symbol.strip() for symbol in key.split("-")] if isinstance(key, str) else key
    if not (isinstance(symbols, (list, tuple)) and len(symbols) == 2 and all(s in atomic_numbers for s in symbols)):
        raise ValueError(f"the keys of {name} must be pairs of elements such as 'Cu-Au', got {key!r}")
    return _pair_name(*symbols)


def checked(name: str, parameter: Parameter, is_power: bool) -> Parameter:
    """Positive numbers as floats, and pairs in alphabetical order. Tensors are kept, so that changes to them count."""
    if not isinstance(parameter, Mapping):
        return _checked_value(name, parameter, is_power)
    if not parameter:
        raise ValueError(f"{name} has no pairs of elements; give a number, or a map such as {{'Cu-Au': 1.0}}")
    pairs: dict[str, Any] = {}
    for key, given in parameter.items():
        pair = _checked_pair(name, key)
        value = _checked_value(f"{name} of {pair}", given, is_power)
        if (known := pairs.setdefault(pair, value)) is not value and (is_tensor(value) or known != value):
            raise ValueError(f"{name} has two values for {pair}; a pair is the same in either order")
    return dict(sorted(pairs.items()))


def values_of(parameter: Parameter) -> list[Any]:
    return list(parameter.values()) if isinstance(parameter, dict) else [parameter]


def as_numbers(name: str, parameter: Parameter) -> Parameter:
    """With each tensor's present value, which an optimiser may have taken out of range."""
    if isinstance(parameter, dict):
        return {pair: as_numbers(f"{name} of {pair}", value) for pair, value in parameter.items()}
    return checks.positive(name, parameter) if is_tensor(parameter) else parameter


def for_each_pair(name: str, parameter: Parameter, elements: Sequence[str]) -> list[Any]:
    """The k x k values for k elements, row by row. No rule of mixing is assumed for a pair that is missing."""
    pairs = [_pair_name(first, second) for first in elements for second in elements]
    if not isinstance(parameter, dict):
        return [parameter] * len(pairs)
    if missing := sorted(set(pairs) - set(parameter)):
        raise ValueError(f"{name} has no value for {', '.join(missing)}; it has {', '.join(parameter)}")
    return [parameter[pair] for pair in pairs]
