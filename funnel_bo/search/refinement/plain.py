"""Refinement by L-BFGS on the potential itself, where calls are cheap."""

from functools import partial
from typing import Any

import numpy as np

from funnel_bo.oracle.oracle import Oracle
from funnel_bo.search.descent import Task, descend
from funnel_bo.search.direct import DirectSearch
from funnel_bo.search.protocol import Findings, Found, Problem
from funnel_bo.search.refinement.ranking import ranked
from funnel_bo.search.refiners import Converge
from funnel_bo.system.sameness import Sameness

_MOST_CALLS = 2_000  # for one isomer
_SAME_ENERGY = 1e-3  # bonds


class PlainRefinement:
    """Its first step finds the scales, and each later one relaxes q isomers. Resuming replays it from the start."""

    method = "refinement"
    records_built_in = False
    prediction = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._scales = DirectSearch(problem)
        self._ends: list[Found | None] = []
        self._failures = 0

    @property
    def best_energy(self) -> float | None:
        return min((end.energy for end in self._ends if end is not None), default=None)

    @property
    def energy_scale(self) -> float | None:
        return self._scales.energy_scale

    def step(self, oracle: Oracle) -> str | None:
        if self.energy_scale is None:
            return self._scales.step(oracle)
        units = self._scales.units
        recipe = self._scales.recipe
        starts = self.problem.starts[len(self._ends) :][: int(min(recipe.q, max(oracle.left // _MOST_CALLS, 1)))]
        if not starts or oracle.left < 2:
            return "budget" if starts else "finished"
        rng = np.random.default_rng([recipe.seed, len(self._ends)])
        refiner = Converge(recipe.pace.isomer_tolerance)
        calls = int(min(oracle.left, _MOST_CALLS))
        tasks = [Task(self._scales.reduced(start, rng), refiner, (recipe.seed,), calls) for start in starts]
        for finished in oracle.relax(units, [partial(descend, recipe.terrain, task) for task in tasks]):
            self._failures += finished.result.failures
            ends = (self._scales.as_found(each, finished.numbers[each.call - 1]) for each in finished.result.minima)
            self._ends.append(next(ends, None))
        oracle.raise_if_stopped()
        return None

    def finish(self, oracle: Oracle, only_the_best: bool) -> None:
        """The steps have converged all that the calls allowed."""

    def findings(self) -> Findings:
        if self.energy_scale is None:
            return Findings([])
        ends = self._ends + [None] * (len(self.problem.starts) - len(self._ends))
        same = Sameness(self._scales.recipe.terrain.system)
        return ranked(ends, same, _SAME_ENERGY * self.energy_scale, self._failures, self._scales.units.length)

    def state(self) -> dict[str, Any] | None:
        return {"calls": 0}

    def restore(self, state: dict[str, Any]) -> None:
        """There is nothing to restore before a replay."""

    def adopt(self, isomers: list[Found]) -> None:
        """The replay reaches them again."""
