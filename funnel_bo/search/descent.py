"""One descent: relax, rearrange the surface, and repeat while the energy falls.

A descent depends only on its task and the terrain, so any worker gives the same outcome.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from funnel_bo.relax import lbfgs
from funnel_bo.relax.requests import Procedure, Relax, Relaxed
from funnel_bo.search.minimum import Minimum, bond_key
from funnel_bo.search.ordering import reorder
from funnel_bo.search.surface import rearrange_surface
from funnel_bo.search.survey import is_whole

LOOSE, TIGHT, FINAL = 0.05, 1e-6, 1e-11  # tolerances on the energy
_TIGHTEN_WITHIN = 0.25
_ROUNDS = 10
# Windows above the best, beyond which a surface is not worth rearranging: once more, or for the first time.
_REARRANGE_AGAIN_WITHIN, _REARRANGE_WITHIN = 1.3, 2.8
_SHUFFLES, _SHUFFLE_TOLERANCE = 2, 1e-3
_JITTER = 0.004  # breaks exact symmetry, which could hold a relaxation on a saddle
# Alloys: swaps are tried this near the best, and orderings differ too little for the loose tolerance.
_SWAPS_WITHIN, _SWAP_TOLERANCE, _SWAP_NOISE = 0.25, 0.01, 0.02
_FRUITLESS_SWAPS, _WALK_SWAPS, _WALK_TEMPERATURE = 3, 8, 0.015


@dataclass(frozen=True)
class Terrain:
    """What is the same for every descent of a run."""

    species: np.ndarray  # (n,), from 0; all 0 unless the potential tells species apart
    window: float  # above the best, beyond which a relaxation is not worth finishing
    is_compiled: bool  # then a descent takes less time than planning it does
    closest: float  # atoms nearer than this have collapsed
    farthest: float  # atoms not joined by links this short are in fragments


@dataclass(frozen=True)
class Task:
    positions: np.ndarray
    kind: str  # "grown", "symmetric", "disturbed", "shuffled", "reordered", "given" or "polish"
    seed: tuple[int, ...]
    max_calls: int
    best: float = math.inf
    best_key: int = -1
    swap_weights: np.ndarray | None = None


@dataclass
class Outcome:
    minima: list[Minimum] = field(default_factory=list)  # calls are counted from the start of the descent
    swaps: list[tuple[np.ndarray, float]] = field(default_factory=list)
    calls: int = 0
    relaxations: int = 0
    pair_terms: int = 0
    failures: int = 0
    limit: int = 0  # on the calls
    cut_short: bool = False  # by that limit
    error: str = ""  # the last reason for a failure
    cause: Exception | None = None

    def state(self) -> dict[str, Any]:
        return {**vars(self), "minima": [minimum.state() for minimum in self.minima], "cause": None}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Outcome":
        return Outcome(**{**state, "minima": [Minimum(*row) for row in state["minima"]]})


class _Descent:
    def __init__(self, terrain: Terrain, task: Task) -> None:
        self.terrain, self.task = terrain, task
        self.rng = np.random.default_rng(task.seed)
        self.outcome = Outcome(limit=task.max_calls)
        self.ceiling = math.inf if task.kind == "given" else task.best + terrain.window

    def relax(
        self, positions: np.ndarray, tolerance: float, ceiling: float = math.inf
    ) -> Generator[Relax, Relaxed, Minimum | None]:
        outcome, terrain = self.outcome, self.terrain
        remaining = self.task.max_calls - outcome.calls
        if remaining < 2:
            outcome.cut_short = True
            return None
        patience = round((45 if self.task.kind == "disturbed" else 15) * max(len(positions) / 100, 1) ** (1 / 3))
        relaxed = yield Relax(positions - positions.mean(0), tolerance, remaining, ceiling, patience)
        outcome.calls += relaxed.calls
        outcome.relaxations += tolerance > TIGHT
        outcome.pair_terms += relaxed.pair_terms
        outcome.failures += relaxed.failures
        outcome.cut_short |= relaxed.status == lbfgs.OUT_OF_CALLS
        if relaxed.error is not None:
            outcome.error, outcome.cause = f"{type(relaxed.error).__name__}: {relaxed.error}", relaxed.error
        if math.isnan(relaxed.energy):
            outcome.error = outcome.error or "the energy is not finite, or does not match the gradient"
            return None
        if not is_whole(relaxed.positions, terrain.closest, terrain.farthest):
            outcome.failures += 1
            outcome.error = outcome.error or "the cluster collapsed or fell apart"
            return None
        settled = relaxed.status in (lbfgs.CONVERGED, lbfgs.STALLED)
        return Minimum(
            relaxed.energy,
            relaxed.positions,
            relaxed.gradient,
            tolerance if settled else math.inf,
            outcome.calls,
        )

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
        within = _REARRANGE_AGAIN_WITHIN if self.task.kind == "grown" else _REARRANGE_WITHIN
        if self.task.kind != "given" and current.energy > self.task.best + within * self.terrain.window:
            return current
        for _ in range(_ROUNDS):
            positions, gain = self.rearranged(current.positions)
            if gain < 0.02 or current.energy - gain > self.task.best + 1.5 * self.terrain.window:
                break
            trial = yield from self.land(positions, current.energy)
            if trial is None or trial.energy > current.energy - 1e-3:
                break
            current = trial
        return current

    def shuffle_surface(self) -> Generator[Relax, Relaxed, None]:
        """Try arrangements of the surface that the pair model cannot tell apart."""
        for _ in range(_SHUFFLES):
            positions = self.rearranged(self.task.positions, shuffle=True)[0]
            if not np.array_equal(positions, self.task.positions):
                yield from self.land(positions, self.task.best, _SHUFFLE_TOLERANCE)

    def improve_ordering(self, current: Minimum, weights: np.ndarray) -> Generator[Relax, Relaxed, None]:
        """Swap atoms until that stops paying. A task meant for this goes on longer, and may step uphill."""
        is_walk = self.task.kind == "reordered"
        patience, temperature = (_WALK_SWAPS, _WALK_TEMPERATURE) if is_walk else (_FRUITLESS_SWAPS, 0.0)
        lowest, fruitless = current.energy, 0
        while fruitless < patience and lowest < self.task.best + _SWAPS_WITHIN:
            noise = _SWAP_NOISE * self.rng.exponential()
            positions, change = reorder(
                current.positions, current.survey, self.terrain.species, weights, noise, self.rng
            )
            trial = yield from self.land(positions, current.energy, _SWAP_TOLERANCE)
            fruitless += 1
            if trial is not None:
                self.outcome.swaps.append((change, trial.energy - current.energy))
                if trial.energy < current.energy + temperature * self.rng.exponential():
                    current = trial
                if trial.energy < lowest - _SWAP_TOLERANCE:
                    lowest, fruitless = trial.energy, 0

    def tighten(self) -> Generator[Relax, Relaxed, None]:
        """Converge the lowest minimum if it may be the best. This also confirms its energy with new calls."""
        task, minima = self.task, self.outcome.minima
        while minima and not self.outcome.cut_short:
            lowest = min(minima, key=lambda minimum: minimum.energy)
            if lowest.tolerance <= TIGHT or lowest.energy > task.best + _TIGHTEN_WITHIN:
                return
            is_the_best_again = bond_key(lowest.survey, self.terrain.species) == task.best_key
            if is_the_best_again and 0 < lowest.energy - task.best < 2 * LOOSE and self.rng.random() < 0.8:
                return
            tight = yield from self.relax(lowest.positions, TIGHT)
            if tight is not None or not self.outcome.cut_short:
                minima.remove(lowest)
            minima.extend([tight] if tight else [])

    def run(self) -> Procedure[Outcome]:
        task = self.task
        if task.kind == "polish":
            for _ in range(3):  # the result rests on this one, so a faulty call must not lose it
                if (polished := (yield from self.relax(task.positions, FINAL))) is not None:
                    self.outcome.minima.append(polished)
                    break
            return self.outcome
        if task.kind == "shuffled":
            yield from self.shuffle_surface()
            yield from self.tighten()
            return self.outcome
        # The pair model knows nothing of strain, and would undo a symmetric or given structure's advantage.
        current = yield from self.land(self.rearranged(task.positions)[0] if task.kind == "grown" else task.positions)
        if current is not None:
            current = yield from self.improve_surface(current)
            if task.swap_weights is not None:
                yield from self.improve_ordering(current, task.swap_weights)
            yield from self.tighten()
        return self.outcome


def descend(terrain: Terrain, task: Task) -> Procedure[Outcome]:
    return _Descent(terrain, task).run()
