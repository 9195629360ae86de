"""A relaxed structure, in reduced units, with the keys that tell it from others."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from funnel_bo.moves.ordering import ordering_counts
from funnel_bo.moves.survey import ENVIRONMENTS, Survey

# Tolerances on the energy: for a landing, for what may be the best, and for the result.
LOOSE = 0.05
TIGHT = 1e-6
FINAL = 1e-11
Morphology = tuple[int, ...]
Ancestry = tuple[int, ...]  # the numbers of the descents that led to a structure from a random or a given one
UNKNOWN_ANCESTRY = (-1,)


def are_related(first: Ancestry, second: Ancestry) -> bool:
    """Whether one descent is the other, or stems from it or from its parent. Then they are not independent."""
    shared = max(min(len(first), len(second)) - 2, 0)
    return first[shared] == second[shared]


def bond_key(survey: Survey, species: np.ndarray) -> int:
    """A checksum of the bonding. Equal structures share it; different ones rarely do."""
    key = zlib.crc32(survey.counts.tobytes())
    return zlib.crc32(ordering_counts(survey, species).tobytes(), key) if species.any() else key


def morphology_key(survey: Survey, species: np.ndarray) -> Morphology:
    """Coarser than `bond_key`: the counts of environments, and in an alloy the kind of ordering."""
    key = survey.counts[ENVIRONMENTS].astype(int).tolist()
    if species.any():
        mixed, *buried = ordering_counts(survey, species).tolist()
        key += [mixed // 4, *buried]
    return tuple(key)


@dataclass(frozen=True, eq=False)
class Minimum:
    energy: float
    positions: np.ndarray
    gradient: np.ndarray
    tolerance: float  # to which the energy has converged; infinite if the relaxation was cut short
    call: int  # of its descent, at which its energy was reached; 0 if that was before
    ancestry: Ancestry

    @property
    def is_converged(self) -> bool:
        return self.tolerance <= TIGHT

    @cached_property
    def survey(self) -> Survey:
        return Survey.of(self.positions)
