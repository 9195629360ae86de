"""Basin hopping on the model: a batch of walkers that share one ranked list of minima."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from funnel_bo.relax.requests import Procedure
from funnel_bo.search.learned.arena import Arena, shaken
from funnel_bo.search.learned.guards import is_too_close
from funnel_bo.search.learned.landscape import Landscape
from funnel_bo.search.learned.morphology import morphology, niche_of
from funnel_bo.search.learned.repertoire import shares_of

_TOLERANCE = 0.01
_STEPS = 60
_RESTART_STEPS = 20
_SAME_ENERGY = 0.03
_SAME_EXTENTS = 0.1
_FOCUS = 0.25  # the chance of the lowest minimum as parent, and so on down the list
_WINDOW = 1.0  # above the lowest, beyond which a relaxation is dropped
_LEAP_WINDOW = 3.0
_JITTER = 0.01
_GOOD_RANK = 8  # a new minimum this high on the list is a find
_ENERGY = attrgetter("energy")


@dataclass(frozen=True, eq=False)
class Found:
    arena: Arena
    energy: float
    positions: np.ndarray

    @cached_property
    def niche(self) -> tuple[int, ...]:
        return niche_of(morphology(self.arena.bodies, self.positions))

    @cached_property
    def extents(self) -> np.ndarray:
        """The roots of the principal moments, with the heavier atoms counting for more."""
        system = self.arena.system
        new = self.positions[system.n_support :]
        weighted = np.sqrt(system.numbers[system.n_support :, None].clip(1)) * (new - new.mean(0))
        return np.sqrt(np.linalg.eigvalsh(weighted.T @ weighted).clip(0))

    def is_like(self, other: "Found") -> bool:
        n_new = len(self.positions) - self.arena.system.n_support
        return bool(np.abs(self.extents - other.extents).max() < _SAME_EXTENTS * self.extents[-1] / (10 + n_new))


class Walk:
    def __init__(
        self,
        arena: Arena,
        landscape: Landscape,
        tally: np.ndarray,
        niche_share: float,
        forbidden: float,
        rng: np.random.Generator,
    ) -> None:
        self.arena = arena
        self.landscape = landscape
        self.niche_share = niche_share
        self.forbidden = forbidden  # the closeness at which minima are holes
        self.rng = rng
        self.tally = tally.copy()
        self.minima: list[Found] = []  # distinct, lowest first
        self.relaxations = 0
        self._thresholds = shares_of(arena.moves, tally).cumsum()[:-1]
        self._work_left = 0

    def run(self, starts: list[np.ndarray], n_walkers: int, work: int) -> None:
        """Relax ``starts``, and hop until about ``work`` evaluations are spent."""
        self._work_left = work
        waiting = starts[::-1]
        self.landscape.run([self._walker(waiting) for _ in range(n_walkers)])

    def elites(self) -> list[Found]:
        """The lowest of each niche, lowest first."""
        lowest: dict[tuple[int, ...], Found] = {}
        for found in self.minima:
            lowest.setdefault(found.niche, found)
        return list(lowest.values())

    def _walker(self, starts: list[np.ndarray]) -> Procedure[None]:
        arena = self.arena
        rng = self.rng
        first = starts[-1] if starts else None
        while starts:
            self._keep(*(yield from self.landscape.relax(starts.pop(), _TOLERANCE, _RESTART_STEPS)))
        while self._work_left > 0:
            parent, level = self._parent(first)
            index = 0 if parent is None else int(np.searchsorted(self._thresholds, rng.random()))
            move = arena.moves[index]
            start = move.propose(arena.system.template.positions if parent is None else parent, rng)
            if not move.is_leap:
                start = shaken(arena.system, start, _JITTER, rng)
            ceiling = level + (_LEAP_WINDOW if move.is_leap else _WINDOW)
            positions, energy, used = yield from self.landscape.relax(start, _TOLERANCE, _STEPS, ceiling)
            self.tally[:, index] += self._keep(positions, energy, used), used

    def _parent(self, stopgap: np.ndarray | None) -> tuple[np.ndarray | None, float]:
        """A structure to change, and the energy that its child should rival."""
        rng = self.rng
        if not self.minima:
            return stopgap, np.inf
        if rng.random() < self.niche_share:
            elites = self.elites()
            elite = elites[rng.geometric(0.3) % len(elites)]
            return elite.positions, elite.energy
        return self.minima[(rng.geometric(_FOCUS) - 1) % len(self.minima)].positions, self.minima[0].energy

    def _keep(self, positions: np.ndarray, energy: float, used: int) -> bool:
        """Enter the end of a relaxation. Returns whether it is a find."""
        self._work_left -= used
        self.relaxations += 1
        if not (np.isfinite(energy) and self.arena.is_valid(positions)):
            return False
        if is_too_close(self.arena, positions, self.forbidden):
            return False
        found = Found(self.arena, energy, positions)
        minima = self.minima
        low, high = (bisect.bisect(minima, energy + side * _SAME_ENERGY, key=_ENERGY) for side in (-1, 1))
        twin = next(filter(found.is_like, minima[low:high]), None)
        if twin is not None:
            if twin.energy <= energy:
                return False
            minima.remove(twin)
        rank = bisect.bisect(minima, energy, key=_ENERGY)
        minima.insert(rank, found)
        return twin is None and rank < _GOOD_RANK
