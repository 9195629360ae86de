"""The ways to descend from a candidate on the potential itself."""

import math
from dataclasses import dataclass, replace

import numpy as np

from funnel_bo.relax.requests import Procedure
from funnel_bo.search.descent import Descent
from funnel_bo.search.minimum import Minimum


@dataclass(frozen=True)
class Settle:
    """Relax, improve the surface and the ordering while that pays, and tighten the lowest minimum."""

    patience: int = 15
    rearranges_within: float = 2.8  # windows above the best, beyond which a surface is not worth the work
    may_give_up: bool = True  # on a relaxation that is not heading into the window
    fruitless_swaps: int = 3
    swap_temperature: float = 0.0
    swaps_within: float = 0.25  # of the best

    def refine(self, descent: Descent) -> Procedure[None]:
        task = descent.task
        if not self.may_give_up:
            descent.ceiling = math.inf
        current = yield from descent.land(task.positions)
        if current is None:
            return
        if current.energy <= task.best + self.rearranges_within * descent.terrain.window:
            current = yield from descent.improve_surface(current)
        yield from descent.improve_ordering(current, self.fruitless_swaps, self.swap_temperature, self.swaps_within)
        yield from descent.tighten()


@dataclass(frozen=True)
class Land:
    """Only relax and tighten, where the pair model knows nothing of the surface."""

    patience: int = 25
    may_give_up: bool = True

    def refine(self, descent: Descent) -> Procedure[None]:
        if not self.may_give_up:
            descent.ceiling = math.inf
        yield from descent.land(descent.task.positions)
        yield from descent.tighten()


@dataclass(frozen=True)
class Converge:
    """Take a given structure to its own minimum, however high that is."""

    tolerance: float
    patience: int = 15

    def refine(self, descent: Descent) -> Procedure[None]:
        yield from descent.land(descent.task.positions, tolerance=self.tolerance)


@dataclass(frozen=True)
class Shuffle:
    """Try arrangements of a minimum's surface that the pair model cannot tell apart."""

    patience: int = 15
    tries: int = 2
    tolerance: float = 1e-3

    def refine(self, descent: Descent) -> Procedure[None]:
        task = descent.task
        for _ in range(self.tries):
            positions = descent.rearranged(task.positions, shuffle=True)[0]
            if not np.array_equal(positions, task.positions):
                yield from descent.land(positions, task.best, self.tolerance)
        yield from descent.tighten()


@dataclass(frozen=True)
class Polish:
    """Converge a minimum for the result."""

    minimum: Minimum
    tolerance: float
    patience: int = 15
    tries: int = 3  # a faulty call must not lose it

    def refine(self, descent: Descent) -> Procedure[None]:
        polished = yield from descent.converge(replace(self.minimum, call=0), self.tolerance, self.tries)
        if polished is not None:
            descent.outcome.minima.append(polished)


SMOOTH = Settle()
REARRANGED = Settle(rearranges_within=1.3)
DISORDERED = Settle(patience=45)
GIVEN = Settle(rearranges_within=math.inf, may_give_up=False)
ORDERING_WALK = Settle(fruitless_swaps=5, swap_temperature=0.015, swaps_within=math.inf)
HOPPED = Land()
GIVEN_AS_IS = Land(may_give_up=False)
