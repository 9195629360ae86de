"""Caps on energies, so that a failed structure does not set a model's scale. Each is a height above the best."""

import numpy as np

_MEDIAN_GAPS = 4.0
_FEWEST_BELOW_A_BREAK = 3


def _gaps(energies: np.ndarray) -> np.ndarray:
    best = energies.min()
    return np.sort(energies[energies > best]) - best


def typical_cap(energies: np.ndarray) -> float:
    """A few median gaps above the best."""
    gaps = _gaps(energies)
    return _MEDIAN_GAPS * gaps[(len(gaps) - 1) // 2] if len(gaps) else 0.0


def cap_below_failures(energies: np.ndarray, jump: float) -> float:
    """The last gap, in the upper half, before one that is ``jump`` times as large; infinite if there is none.

    A fit would take a tight cap for a feature of the landscape, so this one spares any unbroken tail.
    """
    gaps = _gaps(energies)
    upper = gaps[max((len(gaps) - 1) // 2, _FEWEST_BELOW_A_BREAK - 1) :]
    breaks = np.flatnonzero(upper[1:] > jump * upper[:-1])
    return upper[breaks[0]] if len(breaks) else np.inf
