"""Making more candidates than a wave can relax, and letting the selector pick among them."""

from dataclasses import dataclass, replace

import numpy as np

from funnel_bo.moves.extension import Extend
from funnel_bo.moves.move import Candidate
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.moves.survey import Survey
from funnel_bo.search.minimum import Morphology, bond_key
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.selectors import Preview
from funnel_bo.search.state import State

_RETRY_SEEN = 0.05  # different structures can share a key, and a second descent can end differently


@dataclass(frozen=True)
class Screened:
    candidate: Candidate
    parent: Morphology
    move: int
    keys: tuple[int, ...]  # of its bonds: as it was made, and after any rearrangement
    preview: Preview


class Screening:
    """One wave's. A rough surface hides where a candidate will land, and rearranging it is costly. So the selector
    first makes a shortlist, and picks from that once its surfaces are rearranged."""

    def __init__(self, recipe: Recipe, state: State, q: int, rng: np.random.Generator) -> None:
        self.recipe = recipe
        self.state = state
        self.rng = rng
        self.quota = state.selector.quota(q, state.waves, narrow=state.waves_without_gain < recipe.pace.narrow_until)
        self.moves: list[int] = []  # of every candidate that was made
        self.described = 0
        self.pair_terms = 0
        self._keys: set[int] = set()

    def picks(self) -> tuple[list[Screened], int]:
        """The candidates to relax, and how many the wave lacks because the moves made too few new ones."""
        pool = self._pool()
        shortlist = self._best(pool, self.quota.shortlisted)
        smoothed = [each for each in map(self._smoothed, shortlist) if each is not None]
        picks = self._best(smoothed or shortlist[:1], self.quota.picked)
        return picks, max(self.quota.picked - len(pool), 0)

    def _best(self, screened: list[Screened], count: int) -> list[Screened]:
        if len(screened) <= count:
            return screened
        return [screened[index] for index in self.state.selector.choose([each.preview for each in screened], count)]

    def _pool(self) -> list[Screened]:
        state = self.state
        shares = state.selector.shares()
        parents = state.draw_parents(self.quota.made, self.rng)
        moves = self.rng.choice(len(shares), len(parents), p=shares).tolist()
        pool = []
        for parent, index in zip(parents, moves, strict=True):
            move = self.recipe.screened.moves[index]
            if isinstance(move, Extend):  # one atom is all it takes, however high the rest of its parent is
                if not (suitable := state.draw_parents(1, self.rng, move.around)):
                    continue
                parent = suitable[0]
            candidate = move.propose(state.parents[parent], self.recipe.terrain, self.rng)
            self.moves.append(index)
            self.pair_terms += candidate.pair_terms
            survey, key = self._surveyed(candidate.positions)
            if self._is_new(key):
                pool.append(Screened(candidate, parent, index, (key,), self._preview(candidate, survey)))
            if len(pool) == self.quota.enough:
                break
        return pool

    def _smoothed(self, screened: Screened) -> Screened | None:
        """None if its surface settles into one that has been tried."""
        if not screened.candidate.is_rough:
            return screened
        positions, _, terms = rearrange_surface(screened.candidate.positions, self.rng)
        self.pair_terms += terms
        survey, key = self._surveyed(positions)
        if key not in screened.keys and not self._is_new(key):
            return None
        candidate = replace(screened.candidate, positions=positions)
        preview = self._preview(replace(candidate, is_rough=False), survey)
        return replace(screened, candidate=candidate, keys=(*screened.keys, key), preview=preview)

    def _surveyed(self, positions: np.ndarray) -> tuple[Survey, int]:
        self.described += 1
        survey = Survey.of(positions)
        return survey, bond_key(survey, self.state.species)

    def _is_new(self, key: int) -> bool:
        if key in self._keys or (key in self.state.seen and self.rng.random() >= _RETRY_SEEN):
            return False
        self._keys.add(key)
        return True

    def _preview(self, candidate: Candidate, survey: Survey) -> Preview:
        estimate, terms = self.state.selector.estimate(candidate.positions, survey)
        self.pair_terms += terms
        return Preview(self.recipe.describe(candidate.positions, survey), estimate, survey.counts, candidate.is_rough)
