"""All that a direct search has learned so far."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from funnel_bo.moves.ordering import SwapEvidence
from funnel_bo.search.descent import Outcome
from funnel_bo.search.isomers import Isomers
from funnel_bo.search.minimum import Minimum, Morphology, morphology_key
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.selectors import selector_for
from funnel_bo.search.terrain import energy_spread

_PARENT_TEMPERATURE = 0.8
_PARENT_FATIGUE = 0.7  # a parent's weight falls as this power of its number of children


@dataclass
class Cost:
    """Besides the calls, which the oracle counts."""

    relaxations: int = 0
    failures: int = 0
    described: int = 0
    pair_terms: int = 0

    def add(self, outcome: Outcome) -> None:
        self.relaxations += outcome.relaxations
        self.failures += outcome.failures
        self.pair_terms += outcome.pair_terms

    def geometric_work(self, n: int) -> float:
        """In evaluations of a pair potential."""
        return self.described + self.pair_terms / (n * (n - 1) / 2)


class State:
    def __init__(self, recipe: Recipe) -> None:
        self.species = recipe.terrain.species
        spread = energy_spread(len(self.species))
        self.selector = selector_for(recipe.policy, recipe.screened.shares, spread, recipe.seed)
        self.isomers = Isomers(recipe.terrain, 3 * recipe.max_isomers)
        self.parents: dict[Morphology, Minimum] = {}  # the lowest of each
        self.children: Counter[Morphology] = Counter()
        self.seen: set[int] = set()  # the bond keys of the candidates that were relaxed
        self.swaps = SwapEvidence.none(self.species.max() + 1)
        self.starts: list[np.ndarray] = []  # not yet relaxed
        self.starts_taken = 0  # of the problem's
        self.history: list[tuple[int, float]] = []  # each gain: the call and the new best energy
        self.calls = 0
        self.cost = Cost()
        self.waves = 0
        self.waves_without_gain = 0
        self.lost_in_a_row = 0
        self.last_error = ""

    @property
    def best(self) -> Minimum | None:
        return self.isomers.entries[0].minimum if self.isomers.entries else None

    def draw_parents(self, count: int, rng: np.random.Generator, environment: int | None = None) -> list[Morphology]:
        """Of those that have an atom in the ``environment``; none, if none has."""
        keys = [key for key in self.parents if environment is None or key[environment]]
        if not keys:
            return []
        energies = np.array([self.parents[key].energy for key in keys])
        weights = np.exp((energies.min() - energies) / (_PARENT_TEMPERATURE * energy_spread(len(self.species))))
        weights /= np.array([1 + self.children[key] for key in keys]) ** _PARENT_FATIGUE
        return [keys[index] for index in rng.choice(len(keys), count, p=weights / weights.sum())]

    def keep(self, minimum: Minimum, call: int, times_found: int = 1) -> None:
        self.isomers.add(minimum, call, times_found)
        key = morphology_key(minimum.survey, self.species)
        if key not in self.parents or minimum.energy < self.parents[key].energy - 1e-3:
            self.parents[key] = minimum
        self.note_gain(minimum, call)

    def note_gain(self, minimum: Minimum, call: int) -> None:
        if not self.history or minimum.energy < self.history[-1][1] - 1e-4:
            self.history.append((call, minimum.energy))
