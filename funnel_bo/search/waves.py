"""The two halves of a direct search's step: plan a wave of descents, and take in their outcomes."""

import math
from dataclasses import dataclass, field

import numpy as np

from funnel_bo.moves.disturbances import random_start
from funnel_bo.moves.survey import ENVIRONMENTS
from funnel_bo.oracle.oracle import Finished
from funnel_bo.search import refiners
from funnel_bo.search.descent import Outcome, Refiner, Task
from funnel_bo.search.minimum import LOOSE, Ancestry, Minimum, Morphology, morphology_key
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.screening import Screened, Screening
from funnel_bo.search.selectors import Preview
from funnel_bo.search.state import State

_SHUFFLE_AFTER = 2  # waves without a gain
_SHUFFLE_SHARE = 0.5  # of the waves from then on
_WALKS = 0.25  # among an alloy's orderings, for each of q
_WALK_FOCUS = 0.7  # the chance that a walk starts from the best
_WALK_TEMPERATURE = 0.4  # among an alloy's geometries, each at its best ordering so far
_HOP_FOCUS = 0.35  # the chance that a hop starts from the best
_EARLY_WAVES = 4
_STARTS_PER_WAVE = 32
_MAX_PARENTS = 500
_MOST_SLOTS = 4096  # in a wave; it only serves to number the descents


@dataclass(frozen=True)
class Proposal:
    positions: np.ndarray
    refiner: Refiner
    ancestry: Ancestry = ()  # of its parent
    screening: Screened | None = None
    is_disturbance: bool = False
    geometry: Morphology | None = None  # whose orderings it walks among


@dataclass
class Wave:
    proposals: list[Proposal] = field(default_factory=list)
    moves: list[int] = field(default_factory=list)  # of every screened candidate, picked or not
    described: int = 0
    pair_terms: int = 0


def plan(recipe: Recipe, state: State) -> Wave:
    """Changes nothing that a checkpoint holds, so a wave can be abandoned at any moment."""
    rng = np.random.default_rng([recipe.seed, state.waves])
    only_hops = recipe.hop_share == 1
    if state.starts:
        given: Refiner = refiners.GIVEN_AS_IS if only_hops else refiners.GIVEN
        return Wave([Proposal(positions, given) for positions in state.starts[:_STARTS_PER_WAVE]])
    hops = _hops(recipe, state, rng)
    if only_hops or (hops and not state.parents):
        return Wave(hops)
    if not state.parents:
        return Wave([Proposal(random_start(recipe.terrain, rng), refiners.DISORDERED)])
    wave, shortfall = _screen(recipe, state, max(recipe.q - len(hops), 1), rng)
    # Long descents lead, so that workers finish together.
    wave.proposals.sort(key=lambda proposal: proposal.refiner is not refiners.REARRANGED)
    count = 0 if hops else _count_disturbances(recipe, state, rng)
    # Disturbances also fill the wave when the other moves run out of new structures.
    parents = [state.parents[key] for key in state.draw_parents(count + shortfall, rng)]
    leading = hops + [_disturb(recipe, parent, rng) for parent in parents]
    if not hops:
        leading += _ordering_walks(recipe, state, rng) if recipe.terrain.is_alloy else _shuffles(state, rng)
    wave.proposals[:0] = leading
    return wave


def _hops(recipe: Recipe, state: State, rng: np.random.Generator) -> list[Proposal]:
    if recipe.hopping is None:
        return []
    entries = state.isomers.entries
    if not entries:
        return [Proposal(recipe.hopping.propose(None, rng).positions, refiners.HOPPED)]
    hops = []
    for rank in rng.geometric(_HOP_FOCUS, math.ceil(recipe.hop_share * recipe.q)) - 1:
        parent = entries[rank % len(entries)].minimum
        candidate = recipe.hopping.propose(parent.positions, rng)
        hops.append(Proposal(candidate.positions, refiners.HOPPED, () if candidate.is_independent else parent.ancestry))
    return hops


def _disturb(recipe: Recipe, parent: Minimum, rng: np.random.Generator) -> Proposal:
    candidate = recipe.disturbance.propose(parent, recipe.terrain, rng)
    ancestry = () if candidate.is_independent else parent.ancestry
    return Proposal(candidate.positions, refiners.DISORDERED, ancestry, is_disturbance=True)


def _count_disturbances(recipe: Recipe, state: State, rng: np.random.Generator) -> int:
    pace = recipe.pace
    if state.waves == 1:  # the first parents are so poor that any candidate beats a disturbance of them
        return 0
    if state.waves_without_gain >= pace.all_disturbances_after:
        return pace.most_disturbances
    share = state.selector.disturbance_share()
    return max(int(rng.binomial(pace.most_disturbances, share)), pace.least_disturbances)


def _shuffles(state: State, rng: np.random.Generator) -> list[Proposal]:
    """Among the surfaces of the best isomers."""
    entries = state.isomers.entries
    count = int(state.waves_without_gain >= _SHUFFLE_AFTER and rng.random() < _SHUFFLE_SHARE)
    parents = [entries[rank % len(entries)].minimum for rank in rng.geometric(_WALK_FOCUS, count) - 1]
    return [Proposal(parent.positions, refiners.Shuffle(), parent.ancestry) for parent in parents]


def _ordering_walks(recipe: Recipe, state: State, rng: np.random.Generator) -> list[Proposal]:
    """A geometry may be high only for want of its best ordering, so each gets walks until they stop paying."""
    orderings: dict[Morphology, list[Minimum]] = {}
    for morphology, parent in sorted(state.parents.items(), key=lambda item: item[1].energy):
        orderings.setdefault(morphology[ENVIRONMENTS], []).append(parent)
    geometries = list(orderings)
    energies = np.array([orderings[geometry][0].energy for geometry in geometries])
    weights = np.exp((energies[0] - energies) / _WALK_TEMPERATURE)
    weights /= [1 + state.children[geometry] for geometry in geometries]
    walks = []
    for index in rng.choice(len(geometries), max(int(recipe.q * _WALKS), 1), p=weights / weights.sum()):
        geometry = geometries[index]
        parent = orderings[geometry][(rng.geometric(_WALK_FOCUS) - 1) % len(orderings[geometry])]
        walks.append(Proposal(parent.positions, refiners.ORDERING_WALK, parent.ancestry, geometry=geometry))
    return walks


def _screen(recipe: Recipe, state: State, q: int, rng: np.random.Generator) -> tuple[Wave, int]:
    """A wave of the candidates that the selector picks, and how many it lacks for want of new ones."""
    screening = Screening(recipe, state, q, rng)
    picks, shortfall = screening.picks()
    wave = Wave([], screening.moves, screening.described, screening.pair_terms)
    for pick in picks:
        candidate = pick.candidate
        refiner = refiners.REARRANGED if candidate.is_rough else refiners.SMOOTH
        ancestry = () if candidate.is_independent else state.parents[pick.parent].ancestry
        wave.proposals.append(Proposal(candidate.positions, refiner, ancestry, pick))
    return wave, shortfall


def tasks(recipe: Recipe, state: State, wave: Wave, max_calls: int) -> list[Task]:
    """The best is held fixed within a wave, so that the order of the descents does not matter."""
    entries = state.isomers.entries
    best = (entries[0].minimum.energy, entries[0].key) if entries else (math.inf, -1)
    weights = state.swaps.weights() if recipe.terrain.is_alloy and recipe.hop_share < 1 else None
    is_early = state.waves < _EARLY_WAVES and not (state.starts or recipe.hopping)
    return [
        Task(
            proposal.positions,
            proposal.refiner,
            (recipe.seed, state.waves, slot),
            max_calls,
            (*proposal.ancestry, state.waves * _MOST_SLOTS + slot),
            *best,
            weights,
            is_early,
        )
        for slot, proposal in enumerate(wave.proposals)
    ]


def absorb(recipe: Recipe, state: State, wave: Wave, finished: list[Finished[Outcome]]) -> None:
    """Take in the descents of the wave's first proposals, or of all."""
    descents = list(zip(wave.proposals, finished, strict=False))
    state.cost.described += wave.described
    state.cost.pair_terms += wave.pair_terms
    state.selector.start_tallying(wave.moves)
    for proposal, each in descents:
        if each.result.minima and recipe.hop_share < 1:
            _teach(recipe, state, proposal, each.result)
    gains = len(state.history)
    for proposal, each in descents:
        outcome = each.result
        for minimum in outcome.minima:
            state.keep(minimum, each.numbers[minimum.call - 1])
        state.cost.add(outcome)
        state.lost_in_a_row = 0 if outcome.minima else state.lost_in_a_row + bool(outcome.failures)
        state.last_error = outcome.error or state.last_error
        if proposal.screening is not None:
            state.seen.update(proposal.screening.keys)
            state.children[proposal.screening.parent] += 1
        if proposal.geometry is not None:
            state.children[proposal.geometry] += 1
    state.waves_without_gain = 0 if len(state.history) > gains else state.waves_without_gain + 1
    state.swaps = state.swaps.updated([swap for each in finished for swap in each.result.swaps])
    if len(state.parents) > 2 * _MAX_PARENTS:
        state.parents = dict(sorted(state.parents.items(), key=lambda item: item[1].energy)[:_MAX_PARENTS])
    del state.starts[: len(finished)]
    state.waves += 1


def _teach(recipe: Recipe, state: State, proposal: Proposal, outcome: Outcome) -> None:
    """The selector learns where a proposal landed, under the descriptor that it had before its descent."""
    selector = state.selector
    screening = proposal.screening
    lowest = outcome.lowest
    if screening is not None:
        selector.learn(screening.preview, lowest.energy)
    if state.best is None:  # the starting structures are all that there is to go on
        estimate, terms = selector.estimate(lowest.positions, lowest.survey)
        state.cost.pair_terms += terms
        descriptor = recipe.describe(lowest.positions, lowest.survey)
        selector.learn(Preview(descriptor, estimate, lowest.survey.counts), lowest.energy)
    elif screening is not None or proposal.is_disturbance:
        known = state.parents.get(morphology_key(lowest.survey, state.species))
        is_new = known is None or lowest.energy < known.energy - LOOSE
        novelty = is_new * math.exp(min(state.best.energy - lowest.energy, 0))
        selector.tally(None if screening is None else screening.move, novelty)
