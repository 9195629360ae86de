"""The state of a search, and its two steps: plan a wave of descents, and take in their outcomes."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from funnel_bo.coordinator import Coordinator
from funnel_bo.search import moves
from funnel_bo.search.descent import Outcome, Task, Terrain
from funnel_bo.search.descriptors import Describe
from funnel_bo.search.isomers import Isomers
from funnel_bo.search.minimum import Minimum, bond_key, morphology_key
from funnel_bo.search.ordering import SwapEvidence, inherit
from funnel_bo.search.survey import Survey

_PROPOSALS_PER_PICK = 3
_PARENT_TEMPERATURE, _ENERGY_CAP = 2.0, 8.0
_PARENT_FATIGUE = 0.7  # a parent's weight falls as this power of its number of children
_LENGTH_SCALE, _NOISE, _MODEL_SIZE = 0.15, 0.6, 256
_RETRY_SEEN = 0.05  # different structures can share a key, and a second descent can end differently
_WALKS, _WALK_FOCUS = 0.25, 0.7  # alloys: walks for each pick, and the chance of starting from the best
_STARTS_PER_WAVE = 32
_MAX_PARENTS = 500
_UNLIMITED = 10**9


def energy_spread(n: int) -> float:
    """How much wider than at 100 atoms the spread of low energies is: it grows with the surface."""
    return max(n / 100, 1.0) ** (2 / 3)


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


@dataclass(frozen=True)
class Proposal:
    positions: np.ndarray
    kind: str
    descriptor: np.ndarray | None = None  # the rest is for regrown structures only
    key: int | None = None
    parent: tuple[int, ...] | None = None


@dataclass
class Wave:
    proposals: list[Proposal] = field(default_factory=list)
    # Disturbances are planned one wave early. Workers then have them to do while the next wave is planned.
    ahead: list[Task] = field(default_factory=list)
    described: int = 0
    pair_terms: int = 0


class Search:
    """`plan` changes nothing that a checkpoint holds, so a wave can be abandoned at any moment."""

    def __init__(self, terrain: Terrain, describe: Describe, policy: str, q: int, seed: int, max_isomers: int) -> None:
        self.terrain, self.describe, self.policy, self.q, self.seed = terrain, describe, policy, q, seed
        self.n = len(terrain.species)
        cap = _ENERGY_CAP * energy_spread(self.n)
        self.coordinator = Coordinator(_LENGTH_SCALE, _NOISE, energy_cap=cap, max_model_size=_MODEL_SIZE, seed=seed)
        self.isomers = Isomers(terrain.species, terrain.window, 3 * max_isomers)
        self.parents: dict[tuple[int, ...], Minimum] = {}  # the lowest of each morphology
        self.children: Counter[tuple[int, ...]] = Counter()
        self.seen: set[int] = set()
        self.swaps = SwapEvidence.none(terrain.species.max() + 1)
        self.ahead: list[Task] = []
        self.starts: list[np.ndarray] = []
        self.history: list[tuple[int, float]] = []  # each gain: the call and the new best energy
        self.cost = Cost()
        self.waves = self.lost_in_a_row = 0

    @property
    def best(self) -> Minimum | None:
        return self.isomers.entries[0].minimum if self.isomers.entries else None

    def plan(self) -> Wave:
        rng = np.random.default_rng([self.seed, self.waves])
        if self.starts:
            return Wave([Proposal(positions, "given") for positions in self.starts[:_STARTS_PER_WAVE]])
        if not self.parents:
            return Wave([Proposal(moves.random_cluster(self.n, rng), "disturbed") for _ in range(2)])
        steered = self.policy != "uniform" and len(self.coordinator) >= 2
        attempts = _PROPOSALS_PER_PICK * self.q
        parents = self._draw_parents(attempts + self.q + self.terrain.disturbances, rng)
        wave = self._regrow(parents[:attempts], attempts if steered else self.q, rng)
        if len(wave.proposals) > self.q:
            candidates = [(index, proposal.descriptor) for index, proposal in enumerate(wave.proposals)]
            tickets = self.coordinator.ask(candidates, self.q, self.policy, max_family_size=1)
            wave.proposals = [wave.proposals[ticket.source] for ticket in tickets]
            for ticket in tickets:  # the whole wave is told before the next is asked for
                self.coordinator.cancel(ticket)
        # Long descents lead, so that workers finish together: growth without symmetry takes longer.
        wave.proposals.sort(key=lambda proposal: proposal.kind)
        # Disturbances also fill the wave when regrowth runs out of new structures.
        spare = parents[attempts + len(wave.proposals) :]
        disturbed = [Proposal(moves.disturb(self.parents[key].positions, rng), "disturbed") for key in spare]
        count = self.terrain.disturbances
        wave.ahead = self._tasks(disturbed[:count], _UNLIMITED, part=2)
        walks = self._reorderings(rng) if self.terrain.species.any() else []
        carried = [Proposal(task.positions, task.kind) for task in self.ahead]
        wave.proposals[:0] = [*carried, *walks, *disturbed[count:]]
        return wave

    def _reorderings(self, rng: np.random.Generator) -> list[Proposal]:
        """Walks among chemical orderings, from low structures of any kind of ordering."""
        lowest = sorted(self.parents.values(), key=lambda parent: parent.energy)
        ranks = rng.geometric(_WALK_FOCUS, max(int(self.q * _WALKS), 1)) - 1
        return [Proposal(lowest[rank % len(lowest)].positions, "reordered") for rank in ranks]

    def _draw_parents(self, count: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
        keys = list(self.parents)
        energies = np.array([parent.energy for parent in self.parents.values()])
        weights = np.exp((energies.min() - energies) / (_PARENT_TEMPERATURE * energy_spread(self.n)))
        weights /= np.array([1 + self.children[key] for key in keys]) ** _PARENT_FATIGUE
        return [keys[index] for index in rng.choice(len(keys), count, p=weights / weights.sum())]

    def _regrow(self, parents: list[tuple[int, ...]], wanted: int, rng: np.random.Generator) -> Wave:
        wave, species, keys = Wave(), self.terrain.species, set()
        for parent_key in parents:
            parent = self.parents[parent_key]
            child, symmetric, terms = moves.regrow(parent.positions, parent.survey, rng)
            if species.any():
                child = inherit(parent.positions, parent.survey, child)
            survey = Survey.of(child)
            key = bond_key(survey, species)
            wave.described += 1
            wave.pair_terms += terms
            if key not in keys and (key not in self.seen or rng.random() < _RETRY_SEEN):
                keys.add(key)
                kind = "symmetric" if symmetric else "grown"
                wave.proposals.append(Proposal(child, kind, self.describe(child, survey), key, parent_key))
            if len(wave.proposals) == wanted:
                break
        return wave

    def tasks(self, wave: Wave, max_calls: int) -> list[Task]:
        carried = [replace(task, max_calls=max_calls) for task in self.ahead]
        return carried + self._tasks(wave.proposals[len(carried) :], max_calls, part=1)

    def _tasks(self, proposals: list[Proposal], max_calls: int, part: int) -> list[Task]:
        """The best is held fixed within a wave, so that the order of the descents does not matter."""
        entries = self.isomers.entries
        best = (entries[0].minimum.energy, entries[0].key) if entries else (math.inf, -1)
        weights = self.swaps.weights() if self.terrain.species.any() else None
        return [
            Task(proposal.positions, proposal.kind, (self.seed, self.waves, slot, part), max_calls, *best, weights)
            for slot, proposal in enumerate(proposals)
        ]

    def absorb(self, wave: Wave, outcomes: dict[int, Outcome]) -> None:
        self.cost.described += wave.described
        self.cost.pair_terms += wave.pair_terms
        swaps = []
        for slot, outcome in sorted(outcomes.items()):
            proposal = wave.proposals[slot]
            for minimum in outcome.minima:
                self.keep(minimum, self.cost.evaluations + minimum.call)
            self.cost.add(outcome)
            swaps += outcome.swaps
            self.lost_in_a_row = 0 if outcome.minima else self.lost_in_a_row + 1
            if proposal.key is not None and proposal.parent is not None:
                self.seen.add(proposal.key)
                self.children[proposal.parent] += 1
            if outcome.minima and self.policy != "uniform":
                lowest = min(outcome.minima, key=lambda minimum: minimum.energy)
                self.coordinator.tell(self.describe(lowest.positions, lowest.survey), lowest.energy)
                if proposal.descriptor is not None:
                    self.coordinator.tell(proposal.descriptor, lowest.energy)
        self.swaps = self.swaps.updated(swaps)
        if len(self.parents) > 2 * _MAX_PARENTS:
            self.parents = dict(sorted(self.parents.items(), key=lambda item: item[1].energy)[:_MAX_PARENTS])
        del self.starts[:_STARTS_PER_WAVE]
        self.ahead = wave.ahead
        self.waves += 1

    def keep(self, minimum: Minimum, call: int) -> None:
        self.isomers.add(minimum, first_call=call)
        key = morphology_key(minimum.survey, self.terrain.species)
        if key not in self.parents or minimum.energy < self.parents[key].energy - 1e-3:
            self.parents[key] = minimum
        if not self.history or minimum.energy < self.history[-1][1] - 1e-4:
            self.history.append((call, minimum.energy))

    def state(self) -> dict[str, Any]:
        return {
            "coordinator": {**self.coordinator.state(), "pending": []},
            "isomers": self.isomers.state(),
            "parents": {key: parent.state() for key, parent in self.parents.items()},
            "children": dict(self.children),
            "seen": np.fromiter(self.seen, np.int64),
            "swaps": asdict(self.swaps),
            "ahead": [vars(task) for task in self.ahead],
            "starts": list(self.starts),
            "history": list(self.history),
            "cost": asdict(self.cost),
            "waves": self.waves,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.coordinator = Coordinator.from_state(state["coordinator"])
        self.isomers.restore(state["isomers"])
        self.parents = {key: Minimum(*row) for key, row in state["parents"].items()}
        self.children, self.seen = Counter(state["children"]), set(state["seen"].tolist())
        self.swaps, self.cost = SwapEvidence(**state["swaps"]), Cost(**state["cost"])
        self.starts, self.history = state["starts"], state["history"]
        self.waves, self.ahead = state["waves"], [Task(**task) for task in state["ahead"]]
