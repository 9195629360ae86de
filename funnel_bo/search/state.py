"""All that a direct search has learned so far."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from funnel_bo.moves.ordering import SwapEvidence
from funnel_bo.search.descent import Outcome, Task
from funnel_bo.search.isomers import Isomers
from funnel_bo.search.minimum import Minimum, Morphology, morphology_key
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.refiners import DISORDERED
from funnel_bo.search.selectors import selector_for
from funnel_bo.search.terrain import energy_spread


@dataclass
class Cost:
    evaluations: int = 0
    relaxations: int = 0
    failures: int = 0
    described: int = 0
    pair_terms: int = 0

    def add(self, outcome: Outcome) -> None:
        self.evaluations += outcome.calls
        self.relaxations += outcome.relaxations
        self.failures += outcome.failures
        self.pair_terms += outcome.pair_terms

    def charged(self, n: int) -> float:
        return self.evaluations + self.described + self.pair_terms / (n * (n - 1) / 2)


class State:
    def __init__(self, recipe: Recipe) -> None:
        self.species = recipe.terrain.species
        spread = energy_spread(len(self.species))
        self.selector = selector_for(recipe.policy, recipe.screened.shares, spread, recipe.seed)
        self.isomers = Isomers(self.species, recipe.terrain.window, 3 * recipe.max_isomers)
        self.parents: dict[Morphology, Minimum] = {}  # the lowest of each
        self.children: Counter[Morphology] = Counter()
        self.seen: set[int] = set()  # the bond keys of the candidates that were relaxed
        self.swaps = SwapEvidence.none(self.species.max() + 1)
        self.ahead: list[Task] = []
        self.starts: list[np.ndarray] = []  # not yet relaxed
        self.history: list[tuple[int, float]] = []  # each gain: the call and the new best energy
        self.cost = Cost()
        self.waves = 0
        self.waves_without_gain = 0
        self.lost_in_a_row = 0

    @property
    def best(self) -> Minimum | None:
        return self.isomers.entries[0].minimum if self.isomers.entries else None

    def keep(self, minimum: Minimum, call: int) -> None:
        self.isomers.add(minimum, first_call=call)
        key = morphology_key(minimum.survey, self.species)
        if key not in self.parents or minimum.energy < self.parents[key].energy - 1e-3:
            self.parents[key] = minimum
        if not self.history or minimum.energy < self.history[-1][1] - 1e-4:
            self.history.append((call, minimum.energy))

    def state(self) -> dict[str, Any]:
        return {
            "steering": self.selector.state() or None,
            "isomers": self.isomers.state(),
            "parents": {key: parent.state() for key, parent in self.parents.items()},
            "children": dict(self.children),
            "seen": np.fromiter(self.seen, np.int64),
            "swaps": asdict(self.swaps),
            "ahead": [{**vars(task), "refiner": None} for task in self.ahead],
            "starts": list(self.starts),
            "history": list(self.history),
            "cost": asdict(self.cost),
            "waves": [self.waves, self.waves_without_gain],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.selector.restore(state["steering"])
        self.isomers.restore(state["isomers"])
        self.parents = {key: Minimum(*row) for key, row in state["parents"].items()}
        self.children = Counter(state["children"])
        self.seen = set(state["seen"].tolist())
        self.swaps = SwapEvidence(**state["swaps"])
        self.cost = Cost(**state["cost"])
        self.starts = state["starts"]
        self.history = state["history"]
        self.waves, self.waves_without_gain = state["waves"]
        rest = ("seed", "max_calls", "best", "best_key", "swap_weights")
        self.ahead = [Task(task["positions"], DISORDERED, *(task[name] for name in rest)) for task in state["ahead"]]
