"""The morphology descriptor that the search shows to the GP."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funnel_bo._support import checks
from funnel_bo.moves.survey import ENVIRONMENTS, SIGNATURES, Survey
from funnel_bo.structure.ptm import ptm_fractions

DESCRIPTORS = ("default", "cna", "ptm")
_PER_BOND = 0.3  # the weight of a bond against an atom
Describe = Callable[[np.ndarray, Survey], np.ndarray]


def describer(descriptor: str | Callable[[np.ndarray], Any], length: float) -> Describe:
    """A function of reduced positions and their survey. A user's function gets positions in real units."""
    if not callable(descriptor):
        if checks.one_of("descriptor", descriptor, DESCRIPTORS) == "cna":
            return lambda _, survey: survey.counts[ENVIRONMENTS]
        if descriptor == "default":  # five shares see only interior atoms, but every bond has a signature
            return lambda _, survey: np.append(survey.counts[ENVIRONMENTS], _PER_BOND * survey.counts[SIGNATURES])
        descriptor = ptm_fractions

    def describe(positions: np.ndarray, _: Survey) -> np.ndarray:
        shares = np.asarray(descriptor(length * positions), dtype=np.float64)
        if shares.ndim != 1 or not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
            raise ValueError(f"descriptor must return a vector of counts or shares, got {shares.tolist()}")
        return shares

    return describe
