"""The general moves that suit a system, and their shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from funnel_bo.moves import crystal, general, molecular, symmetric
from funnel_bo.moves.placing import Bodies
from funnel_bo.system.elements import IS_METAL


@dataclass(frozen=True)
class Hop:
    propose: Callable[[np.ndarray, np.random.Generator], np.ndarray]  # in the system's own units
    share: float
    is_leap: bool = False  # it owes nothing to the parent


def _swap_some(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for _ in range(rng.geometric(0.7)):
        positions = general.swap(bodies, positions, rng)
    return positions


def general_hops(bodies: Bodies) -> list[Hop]:
    """The first builds a structure from nothing."""
    system = bodies.system
    loose = system.numbers[system.loose]
    is_metallic = bool(IS_METAL[loose].all())
    hops = [
        Hop(lambda _, rng: general.assemble(bodies, rng), 0.5, is_leap=True),
        Hop(partial(general.relocate, bodies), 2.0),
        Hop(partial(general.rebuild_side, bodies), 1.0),
        Hop(partial(general.rattle, bodies), 1.0),
        Hop(partial(general.twist, bodies), 0.7),
    ]
    if system.molecules:
        hops.append(Hop(partial(molecular.reorient, bodies), 3.0))
    if len(set(loose)) > 1:
        hops.append(Hop(partial(_swap_some, bodies), 3.0 if is_metallic else 0.7))
    if len(loose) > 3 and not is_metallic:
        hops.append(Hop(partial(general.turn_bond, bodies), 0.7))
    if len(loose) == len(system) > 2:
        hops.append(Hop(lambda _, rng: symmetric.symmetric(bodies, rng), 3.0, is_leap=True))
        hops.append(Hop(partial(symmetric.symmetrise, bodies), 1.5))
    if len(loose) == len(system) > 11:
        share = 2.0 if bodies.is_salt else 0.2
        hops.append(Hop(lambda _, rng: crystal.cut_crystal(bodies, rng), share, is_leap=True))
    return hops
