"""The state of a search, and its two steps: plan a wave of descents, and take in their outcomes."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from funnel_bo.search import moves
from funnel_bo.search.descent import LOOSE, Outcome, Task, Terrain
from funnel_bo.search.descriptors import Describe
from funnel_bo.search.isomers import Isomers
from funnel_bo.search.minimum import Minimum, bond_key, morphology_key
from funnel_bo.search.ordering import SwapEvidence, inherit
from funnel_bo.search.steering import Steering, estimate_landing
from funnel_bo.search.survey import Survey

# Proposals made for each of q: the fewest, the growth with each wave, and the most on compiled and other potentials.
_FIRST_POOL, _POOL_GROWTH, _COMPILED_POOL, _POOL = 2.0, 0.5, 5.0, 3.0
# Of q, on a compiled potential. Others get all q, which keeps workers or a device busy.
_COMPILED_PICKS = 3 / 8
_STALLED_AFTER = 80  # waves without a gain; the GP's favourites are then in doubt, and all q are picked
# Real materials are less like the pair model. They get more than one disturbance, and all of them once gains stop.
_DISTURBANCES, _ALL_DISTURBANCES_AFTER = 3, 8
_PARENT_TEMPERATURE = 0.8
_PARENT_FATIGUE = 0.7  # a parent's weight falls as this power of its number of children
_SHUFFLE_AFTER, _SHUFFLE_SHARE = 2, 0.5  # waves without a gain, and the share of waves from then on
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
class Regrowth:
    parent: tuple[int, ...]
    symmetry: int
    key: int
    descriptor: np.ndarray
    estimate: float


@dataclass(frozen=True)
class Proposal:
    positions: np.ndarray
    kind: str
    regrowth: Regrowth | None = None


@dataclass
class Wave:
    proposals: list[Proposal] = field(default_factory=list)
    # Disturbances are planned one wave early. Workers then have them to do while the next wave is planned.
    ahead: list[Task] = field(default_factory=list)
    symmetries: list[int] = field(default_factory=list)  # of every regrowth, picked or not
    pair_terms: int = 0


class Search:
    """`plan` changes nothing that a checkpoint holds, so a wave can be abandoned at any moment."""

    def __init__(self, terrain: Terrain, describe: Describe, policy: str, q: int, seed: int, max_isomers: int) -> None:
        self.terrain, self.describe, self.policy, self.q, self.seed = terrain, describe, policy, q, seed
        self.n = len(terrain.species)
        self.steering = None if policy == "uniform" else Steering(policy, energy_spread(self.n), seed)
        self.isomers = Isomers(terrain.species, terrain.window, 3 * max_isomers)
        self.parents: dict[tuple[int, ...], Minimum] = {}  # the lowest of each morphology
        self.children: Counter[tuple[int, ...]] = Counter()
        self.seen: set[int] = set()
        self.swaps = SwapEvidence.none(terrain.species.max() + 1)
        self.ahead: list[Task] = []
        self.starts: list[np.ndarray] = []
        self.history: list[tuple[int, float]] = []  # each gain: the call and the new best energy
        self.cost = Cost()
        self.waves = self.waves_without_gain = self.lost_in_a_row = 0

    @property
    def best(self) -> Minimum | None:
        return self.isomers.entries[0].minimum if self.isomers.entries else None

    def plan(self) -> Wave:
        rng = np.random.default_rng([self.seed, self.waves])
        if self.starts:
            return Wave([Proposal(positions, "given") for positions in self.starts[:_STARTS_PER_WAVE]])
        if not self.parents:
            return Wave([Proposal(moves.random_cluster(self.n, rng), "disturbed")])
        wave, shortfall = self._regrow(rng)
        # Long descents lead, so that workers finish together: growth without symmetry takes longer.
        wave.proposals.sort(key=lambda proposal: proposal.kind)
        count = self._count_disturbances(rng)
        # Disturbances also fill the wave when regrowth runs out of new structures.
        parents = self._draw_parents(count + shortfall, rng)
        disturbed = [Proposal(moves.disturb(self.parents[key].positions, rng), "disturbed") for key in parents]
        wave.ahead = self._tasks(disturbed[:count], _UNLIMITED, part=2)
        carried = [Proposal(task.positions, task.kind) for task in self.ahead]
        wave.proposals[:0] = [*carried, *self._walks(rng), *disturbed[count:]]
        return wave

    def _count_disturbances(self, rng: np.random.Generator) -> int:
        share = 1.0 if self.steering is None else self.steering.disturbance_share()
        if self.terrain.is_compiled:
            return int(rng.random() < share)
        if self.waves_without_gain >= _ALL_DISTURBANCES_AFTER:
            return _DISTURBANCES
        return max(int(rng.binomial(_DISTURBANCES, share)), 1)

    def _walks(self, rng: np.random.Generator) -> list[Proposal]:
        """Among the chemical orderings of an alloy, or else among the surfaces of the best isomers."""
        if self.terrain.species.any():
            lowest = sorted(self.parents.values(), key=lambda parent: parent.energy)
            kind, count = "reordered", max(int(self.q * _WALKS), 1)
        else:
            lowest = [entry.minimum for entry in self.isomers.entries]
            kind, count = "shuffled", int(self.waves_without_gain >= _SHUFFLE_AFTER and rng.random() < _SHUFFLE_SHARE)
        return [Proposal(lowest[rank % len(lowest)].positions, kind) for rank in rng.geometric(_WALK_FOCUS, count) - 1]

    def _draw_parents(self, count: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
        keys = list(self.parents)
        energies = np.array([parent.energy for parent in self.parents.values()])
        weights = np.exp((energies.min() - energies) / (_PARENT_TEMPERATURE * energy_spread(self.n)))
        weights /= np.array([1 + self.children[key] for key in keys]) ** _PARENT_FATIGUE
        return [keys[index] for index in rng.choice(len(keys), count, p=weights / weights.sum())]

    def _regrow(self, rng: np.random.Generator) -> tuple[Wave, int]:
        """A wave of regrown proposals, and how many it lacks for want of new ones."""
        wave, steering, compiled = Wave(), self.steering, self.terrain.is_compiled
        pool, wanted, shares = _POOL, self.q, moves.SYMMETRY_SHARES
        if steering is not None:
            # At first nearly any proposal is a gain. Later it pays to look harder before each descent.
            pool = min(_FIRST_POOL + _POOL_GROWTH * (self.waves - 1), _COMPILED_POOL)
            shares = steering.symmetry_shares()
            if compiled and self.waves_without_gain < _STALLED_AFTER:
                wanted = math.ceil(_COMPILED_PICKS * self.q)
            else:
                pool = min(pool, _POOL)
        parents, new = self._draw_parents(int(pool * self.q), rng), {}
        for parent, symmetry in zip(parents, rng.choice(len(shares), len(parents), p=shares).tolist(), strict=True):
            child, kind, regrowth = self._child(parent, symmetry, wave, rng)
            if regrowth.key not in new and (regrowth.key not in self.seen or rng.random() < _RETRY_SEEN):
                new[regrowth.key] = (Proposal(child, kind, regrowth), regrowth)
            if steering is None and len(new) == wanted:
                break
        wave.proposals = [proposal for proposal, _ in new.values()]
        if steering is not None:
            made = [regrowth for _, regrowth in new.values()]
            picks = steering.choose([each.descriptor for each in made], [each.estimate for each in made], wanted)
            wave.proposals = [wave.proposals[index] for index in picks]
        return wave, wanted - len(wave.proposals)

    def _child(
        self, parent_key: tuple[int, ...], symmetry: int, wave: Wave, rng: np.random.Generator
    ) -> tuple[np.ndarray, str, Regrowth]:
        """One regrowth, which is charged to the wave."""
        parent, species = self.parents[parent_key], self.terrain.species
        child, is_symmetric, growth_terms = moves.regrow(parent.positions, parent.survey, symmetry, rng)
        if species.any():
            child = inherit(parent.positions, parent.survey, child)
        survey = Survey.of(child)
        estimate, terms = (0.0, 0) if self.steering is None else estimate_landing(child, survey)
        wave.symmetries.append(symmetry)
        wave.pair_terms += growth_terms + terms
        regrowth = Regrowth(parent_key, symmetry, bond_key(survey, species), self.describe(child, survey), estimate)
        return child, "symmetric" if is_symmetric else "grown", regrowth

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
        self.cost.described += len(wave.symmetries)
        self.cost.pair_terms += wave.pair_terms
        if self.steering is not None:
            self._teach(self.steering, wave, outcomes)
        swaps, gains = [], len(self.history)
        for slot, outcome in sorted(outcomes.items()):
            for minimum in outcome.minima:
                self.keep(minimum, self.cost.evaluations + minimum.call)
            self.cost.add(outcome)
            swaps += outcome.swaps
            self.lost_in_a_row = 0 if outcome.minima else self.lost_in_a_row + bool(outcome.failures)
            if (regrowth := wave.proposals[slot].regrowth) is not None:
                self.seen.add(regrowth.key)
                self.children[regrowth.parent] += 1
        self.waves_without_gain = 0 if len(self.history) > gains else self.waves_without_gain + 1
        self.swaps = self.swaps.updated(swaps)
        if len(self.parents) > 2 * _MAX_PARENTS:
            self.parents = dict(sorted(self.parents.items(), key=lambda item: item[1].energy)[:_MAX_PARENTS])
        del self.starts[:_STARTS_PER_WAVE]
        self.ahead = wave.ahead
        self.waves += 1

    def _teach(self, steering: Steering, wave: Wave, outcomes: dict[int, Outcome]) -> None:
        """The GP learns where each proposal landed, under the descriptor that it had before its descent."""
        steering.start_tallying(wave.symmetries)
        for slot, outcome in sorted(outcomes.items()):
            proposal, regrowth = wave.proposals[slot], wave.proposals[slot].regrowth
            if not outcome.minima:
                continue
            lowest = min(outcome.minima, key=lambda minimum: minimum.energy)
            if regrowth is not None:
                steering.coordinator.tell(regrowth.descriptor, lowest.energy, estimate=regrowth.estimate)
            if self.best is None:  # the starting structures are all that there is to go on
                estimate, terms = estimate_landing(lowest.positions, lowest.survey)
                self.cost.pair_terms += terms
                steering.coordinator.tell(
                    self.describe(lowest.positions, lowest.survey), lowest.energy, estimate=estimate
                )
            elif regrowth is not None or proposal.kind == "disturbed":
                known = self.parents.get(morphology_key(lowest.survey, self.terrain.species))
                is_new = known is None or lowest.energy < known.energy - LOOSE
                novelty = is_new * math.exp(min(self.best.energy - lowest.energy, 0))
                steering.tally(None if regrowth is None else regrowth.symmetry, novelty)

    def keep(self, minimum: Minimum, call: int) -> None:
        self.isomers.add(minimum, first_call=call)
        key = morphology_key(minimum.survey, self.terrain.species)
        if key not in self.parents or minimum.energy < self.parents[key].energy - 1e-3:
            self.parents[key] = minimum
        if not self.history or minimum.energy < self.history[-1][1] - 1e-4:
            self.history.append((call, minimum.energy))

    def state(self) -> dict[str, Any]:
        return {
            "steering": self.steering and self.steering.state(),
            "isomers": self.isomers.state(),
            "parents": {key: parent.state() for key, parent in self.parents.items()},
            "children": dict(self.children),
            "seen": np.fromiter(self.seen, np.int64),
            "swaps": asdict(self.swaps),
            "ahead": [vars(task) for task in self.ahead],
            "starts": list(self.starts),
            "history": list(self.history),
            "cost": asdict(self.cost),
            "waves": [self.waves, self.waves_without_gain],
        }

    def restore(self, state: dict[str, Any]) -> None:
        if self.steering is not None:
            self.steering.restore(state["steering"])
        self.isomers.restore(state["isomers"])
        self.parents = {key: Minimum(*row) for key, row in state["parents"].items()}
        self.children, self.seen = Counter(state["children"]), set(state["seen"].tolist())
        self.swaps, self.cost = SwapEvidence(**state["swaps"]), Cost(**state["cost"])
        self.starts, self.history = state["starts"], state["history"]
        self.waves, self.waves_without_gain = state["waves"]
        self.ahead = [Task(**task) for task in state["ahead"]]
