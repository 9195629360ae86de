"""The moves that suit a system, each tried more as it finds more."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from funnel_bo.moves.hops import Hop, general_hops
from funnel_bo.moves.move import Mixture, Space
from funnel_bo.moves.placing import Bodies
from funnel_bo.moves.regrowth import ALLOY_REGROWTHS, REGROWTHS
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.moves.survey import Survey
from funnel_bo.structure.neighbours import neighbour_distance
from funnel_bo.system.elements import IS_METAL
from funnel_bo.system.system import System

_PRIOR_WORK = 300.0  # evaluations: until a move has had this many, it counts as average
_FIXED_SHARE = 0.4  # of the tries follow the first shares, so that no move dies out


@dataclass(frozen=True)
class _Packing:
    positions: np.ndarray
    survey: Survey


def _regrow(system: System, regrowth: Mixture, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    space = Space(system, neighbour_distance(positions), np.zeros(3), np.unique(system.numbers, return_inverse=True)[1])
    reduced = (positions - positions.mean(0)) / space.length
    child = regrowth.propose(_Packing(reduced, Survey.of(reduced)), space, rng)
    return space.length * (rearrange_surface(child.positions, rng)[0] if child.is_rough else child.positions)


def _resurface(positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    length = neighbour_distance(positions)
    return length * rearrange_surface((positions - positions.mean(0)) / length, rng, rng.random() < 0.3)[0]


def moves_for(bodies: Bodies) -> list[Hop]:
    """The first needs no parent."""
    system = bodies.system
    loose = system.numbers[system.loose]
    is_mixed = len(set(loose)) > 1
    is_metallic = bool((IS_METAL[loose] | (loose == 0)).all())
    moves = general_hops(bodies)
    if len(loose) == len(system) > 6 and (is_metallic or not is_mixed):
        size = min(len(loose) / 10, 5.0) * (1.0 if is_metallic else 0.3)
        regrowth = ALLOY_REGROWTHS if is_mixed else REGROWTHS
        moves += [Hop(partial(_regrow, system, regrowth), 2 * size), Hop(_resurface, 0.5 * size)]
    return moves


def shares_of(moves: list[Hop], tally: np.ndarray) -> np.ndarray:
    """``tally`` has a row of each move's finds, and a row of the evaluations that it took."""
    finds, work = tally
    overall = (finds.sum() + 1) / (work.sum() + _PRIOR_WORK)
    first = np.array([move.share for move in moves])
    earned = first * (finds + _PRIOR_WORK * overall) / (work + _PRIOR_WORK)
    return _FIXED_SHARE * first / first.sum() + (1 - _FIXED_SHARE) * earned / earned.sum()
