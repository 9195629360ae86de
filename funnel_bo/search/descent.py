"""The steps from which a descent is made: relax, rearrange the surface, reorder an alloy, tighten.

A descent depends only on its task and the terrain, so any worker gives the same outcome.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from funnel_bo.moves.ordering import reorder
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.relax import lbfgs
from funnel_bo.relax.chains import FELL_INTO_A_HOLE
from funnel_bo.relax.requests import Procedure, Relax, Relaxed
from funnel_bo.search.minimum import LOOSE, TIGHT, UNKNOWN_ANCESTRY, Ancestry, Minimum, bond_key
from funnel_bo.search.terrain import Terrain

_TIGHTEN_WITHIN = 0.25
_SOFT_AFTER = 20  # calls; a structure that needed these is disordered, and would need a hundred more to converge
_STALLED_FORCE = 0.05
_NUDGE = 1e-4
_ROUNDS = 10
_JITTER = 0.004  # breaks exact symmetry, which could hold a relaxation on a saddle
# From farther above the best than a refiner's own limit, an alloy gets one try with all the swaps that look good,
# if those might take it near the best. The model of orderings foretells about half of such a gain.
_FAR_SWAPS_WITHIN = 1.5  # windows
_FAR_SWAPS_AIM = 0.5
_FAR_SWAPS_OPTIMISM = 2.0
_SWAP_TOLERANCE = 0.01  # orderings differ too little for the loose tolerance
_SWAP_NOISE = 0.02


class Refiner(Protocol):
    """A way to descend from a candidate."""

    @property
    def patience(self) -> int:
        """The steps after which a relaxation of 100 atoms must be below its ceiling."""

    def refine(self, descent: "Descent") -> Procedure[None]: ...


@dataclass(frozen=True)
class Task:
    positions: np.ndarray
    refiner: Refiner
    seed: tuple[int, ...]
    max_calls: int
    ancestry: Ancestry = UNKNOWN_ANCESTRY
    best: float = math.inf
    best_key: int = -1
    swap_weights: np.ndarray | None = None
    is_early: bool = False  # in the run, so that its landing will probably be beaten


@dataclass
class Outcome:
    minima: list[Minimum] = field(default_factory=list)  # calls are counted from the start of the descent
    swaps: list[tuple[np.ndarray, float]] = field(default_factory=list)
    calls: int = 0
    relaxations: int = 0
    pair_terms: int = 0
    failures: int = 0
    cut_short: bool = False  # for want of calls
    has_collapsed: bool = False  # or fallen apart, in any relaxation
    error: str = ""  # the last reason for a failure

    @property
    def lowest(self) -> Minimum:
        return min(self.minima, key=lambda minimum: minimum.energy)


class Descent:
    def __init__(self, terrain: Terrain, task: Task) -> None:
        self.terrain = terrain
        self.task = task
        self.rng = np.random.default_rng(task.seed)
        self.outcome = Outcome()
        self.ceiling = task.best + terrain.window

    def relax(
        self, start: np.ndarray | Minimum, tolerance: float, ceiling: float = math.inf
    ) -> Generator[Relax, Relaxed, Minimum | None]:
        """Going on from a `Minimum` does not pay for its energy again."""
        outcome = self.outcome
        remaining = self.task.max_calls - outcome.calls
        if remaining < (1 if isinstance(start, Minimum) else 2) or outcome.cut_short:
            outcome.cut_short = True
            return None
        patience = round(self.task.refiner.patience * max(len(self.terrain.species) / 100, 1) ** (1 / 3))
        fixed = self.terrain.fixed
        if isinstance(start, Minimum):
            known = (start.energy, start.gradient)
            relaxed = yield Relax(start.positions, tolerance, remaining, ceiling, patience, known, fixed)
            call = outcome.calls + relaxed.reached_at if relaxed.reached_at else start.call
        else:
            relaxed = yield Relax(self.terrain.placed(start), tolerance, remaining, ceiling, patience, fixed=fixed)
            call = outcome.calls + relaxed.reached_at
        outcome.calls += relaxed.calls
        outcome.relaxations += tolerance > TIGHT and relaxed.calls > 0
        outcome.pair_terms += relaxed.pair_terms
        outcome.failures += relaxed.failures
        outcome.cut_short |= relaxed.status == lbfgs.OUT_OF_CALLS
        outcome.error = relaxed.error or outcome.error
        outcome.has_collapsed |= relaxed.error == FELL_INTO_A_HOLE
        if math.isnan(relaxed.energy):
            outcome.error = outcome.error or "the energy does not match the gradient"
            return None
        if not self.terrain.is_valid(relaxed.positions) or relaxed.energy < self.terrain.deepest:
            outcome.failures += 1
            outcome.has_collapsed = True
            outcome.error = outcome.error or "the cluster collapsed or fell apart"
            return None
        reached = _reached(relaxed, tolerance, self.terrain)
        return Minimum(relaxed.energy, relaxed.positions, relaxed.gradient, reached, call, self.task.ancestry)

    def converge(self, minimum: Minimum, tolerance: float, tries: int) -> Generator[Relax, Relaxed, Minimum | None]:
        """A start whose own energy may be faulty, being too good or having led to a failure, is asked for afresh."""
        is_doubtful = minimum.energy < self.task.best - self.terrain.window < math.inf
        for attempt in range(tries):
            if attempt or is_doubtful:
                nudged = minimum.positions + self.rng.normal(0, _NUDGE, minimum.positions.shape)
                converged = yield from self.relax(nudged, tolerance)
            else:
                converged = yield from self.relax(minimum, tolerance)
            if converged is not None:
                return converged
        return None

    def land(
        self, positions: np.ndarray, below: float = math.inf, tolerance: float = LOOSE
    ) -> Generator[Relax, Relaxed, Minimum | None]:
        jittered = positions + self.rng.normal(0, _JITTER, positions.shape)
        minimum = yield from self.relax(jittered, tolerance, min(below, self.ceiling))
        if minimum is not None:
            self.outcome.minima.append(minimum)
        return minimum

    def rearranged(self, positions: np.ndarray, shuffle: bool = False) -> tuple[np.ndarray, float]:
        positions, gain, terms = rearrange_surface(positions, self.rng, shuffle)
        self.outcome.pair_terms += terms
        return positions, gain

    def improve_surface(self, current: Minimum) -> Generator[Relax, Relaxed, Minimum]:
        for _ in range(_ROUNDS):
            positions, gain = self.rearranged(current.positions)
            if gain < 0.02 or current.energy - gain > self.task.best + 1.5 * self.terrain.window:
                break
            trial = yield from self.land(positions, current.energy)
            if trial is None or trial.energy > current.energy - 1e-3:
                break
            current = trial
        return current

    def improve_ordering(self, current: Minimum, patience: int, temperature: float, within: float) -> Procedure[None]:
        """Swap an alloy's atoms until ``patience`` swaps in a row have not paid, if it is ``within`` of the best."""
        weights = self.task.swap_weights
        if weights is None:
            return
        lowest = current.energy
        fruitless = 0
        while fruitless < patience:
            gap = lowest - self.task.best
            is_far = gap > within
            if is_far and (fruitless or gap > _FAR_SWAPS_WITHIN * self.terrain.window):
                return
            noise = 0.0 if is_far else _SWAP_NOISE * self.rng.exponential()
            positions, change = reorder(
                current.positions, current.survey, self.terrain.species, weights, noise, self.rng, all_at_once=is_far
            )
            if is_far and gap + _FAR_SWAPS_OPTIMISM * (weights @ change) > _FAR_SWAPS_AIM:
                return
            trial = yield from self.land(positions, current.energy, _SWAP_TOLERANCE)
            fruitless += 1
            if trial is None:
                continue
            self.outcome.swaps.append((change, trial.energy - current.energy))
            if trial.energy < current.energy + temperature * self.rng.exponential():
                current = trial
            if trial.energy < lowest - _SWAP_TOLERANCE:
                lowest = trial.energy
                fruitless = 0

    def tighten(self) -> Procedure[None]:
        """Converge the lowest minimum if it may be the best. This also confirms its energy with new calls."""
        task = self.task
        outcome = self.outcome
        if task.is_early and outcome.calls > _SOFT_AFTER:
            return
        while outcome.minima and not outcome.cut_short:
            lowest = outcome.lowest
            if lowest.tolerance <= TIGHT or lowest.energy > task.best + _TIGHTEN_WITHIN:
                return
            is_the_best_again = bond_key(lowest.survey, self.terrain.species) == task.best_key
            if is_the_best_again and 0 < lowest.energy - task.best < 2 * LOOSE and self.rng.random() < 0.8:
                return
            tight = yield from self.converge(lowest, TIGHT, tries=2)
            if tight is not None or not outcome.cut_short:
                outcome.minima.remove(lowest)
            if tight is not None:
                outcome.minima.append(tight)
                if not tight.is_converged:
                    return


def _reached(relaxed: Relaxed, tolerance: float, terrain: Terrain) -> float:
    """Noise can stall a relaxation at its minimum, but a rough potential can also stall it far from one."""
    if relaxed.status == lbfgs.STALLED and np.abs(relaxed.gradient[~terrain.system.fixed]).max() > _STALLED_FORCE:
        return max(tolerance, LOOSE)
    return tolerance if relaxed.status in (lbfgs.CONVERGED, lbfgs.STALLED) else math.inf


def descend(terrain: Terrain, task: Task) -> Procedure[Outcome]:
    descent = Descent(terrain, task)
    yield from task.refiner.refine(descent)
    return descent.outcome
