"""Which candidates deserve a descent, and which moves deserve more candidates.

`Uniform` is the control with no steering, and `ByEstimate` the control with all of it but the GP.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from funnel_bo._support.tensors import one_thread
from funnel_bo.coordination.coordinator import Coordinator
from funnel_bo.moves.survey import COORDINATIONS, Survey, pair_model_energy

# What a bond and the pair model's energy foretell of a candidate's landing. The GP learns the rest.
_PER_BOND = -0.13
_PER_PAIR_ENERGY = 0.35
_LENGTH_SCALE = 0.22  # between the roots of the descriptor's shares
# The GP also sees what sets the energy within one morphology, in so long a length scale that it is nearly linear.
_WEIGHT_OF_ESTIMATE = 0.3
_WEIGHT_OF_COUNTS = 0.05
_WEIGHT_OF_EMBEDDING = 0.3
_WEIGHT_OF_ROUGHNESS = 0.5
_ROOT_COORDINATIONS = np.sqrt(np.arange(3, 13))  # a metal's energy goes with their sum
_NOISE = 0.25
_MODEL_SIZE = 128
_ENERGY_CAP = 4.0
_MEMORY = 0.98  # of the tallies, from one wave to the next
_PRIOR_TRIES = 8.0
_UNSTEERED_SHARE = 0.35  # of the moves, so that none dies out
_DISTURBANCE_PRICE = 4.0  # one costs about as much as four regrowths
_LEAST_DISTURBANCES = 0.1
# Candidates made for each of q. At first nearly any is a gain; later it pays to look harder before each descent.
_FIRST_POOL = 2.0
_POOL_GROWTH = 0.5  # with each wave
_POOL = 3.0
_NARROW_POOL = 5.0
_NARROW_PICKS = 3 / 8


@dataclass(frozen=True)
class Quota:
    made: int  # the most candidates to make
    enough: int  # stop making them once this many are new
    shortlisted: int
    picked: int


@dataclass(frozen=True)
class Preview:
    """What is known of a candidate before any call."""

    descriptor: np.ndarray
    estimate: float
    counts: np.ndarray  # of its `Survey`
    is_rough: bool = False


class Uniform:
    """Relaxes every new candidate, and keeps the moves' shares as they are. The other selectors build on it."""

    def __init__(self, shares: np.ndarray) -> None:
        self.prior_shares = shares

    def quota(self, q: int, wave: int, narrow: bool) -> Quota:
        """A ``narrow`` wave may pick fewer than q: there are no workers to keep busy."""
        return Quota(int(_POOL * q), q, q, q)

    def shares(self) -> np.ndarray:
        return self.prior_shares

    def disturbance_share(self) -> float:
        return 1.0

    def estimate(self, positions: np.ndarray, survey: Survey) -> tuple[float, int]:
        """A guess at where a candidate will land, up to a constant, and the pair terms used."""
        return 0.0, 0

    def choose(self, previews: Sequence[Preview], count: int) -> list[int]:
        """The indices of ``count`` of the previews, of which there are more."""
        return list(range(count))

    def learn(self, preview: Preview, energy: float) -> None:
        """Where a candidate landed."""

    def start_tallying(self, made: Sequence[int]) -> None:
        """Begin on a wave's outcomes. ``made`` is the move of each candidate, picked or not."""

    def tally(self, move: int | None, novelty: float) -> None:
        """One descent, from a candidate of that move or else from a disturbance."""

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


def _rates(tally: np.ndarray) -> np.ndarray:
    """From rows of successes and of tries: each column's rate, drawn towards the overall one."""
    successes, tries = tally
    overall = (successes.sum() + 1) / (tries.sum() + 4)
    return (successes + _PRIOR_TRIES * overall) / (tries + _PRIOR_TRIES)


class ByEstimate(Uniform):
    """Picks the lowest estimates from a larger pool, and learns the moves' shares."""

    def __init__(self, shares: np.ndarray) -> None:
        super().__init__(shares)
        self.picked = np.zeros((2, len(shares)))  # candidates picked and made, for each move
        self.novelty = np.zeros((2, 2))  # low new morphologies and descents, of candidates and of disturbances

    def quota(self, q: int, wave: int, narrow: bool) -> Quota:
        pool = min(_FIRST_POOL + _POOL_GROWTH * (wave - 1), _NARROW_POOL if narrow else _POOL)
        made = int(pool * q)
        picked = math.ceil(_NARROW_PICKS * q) if narrow else q
        return Quota(made, made, 2 * picked + 1, picked)

    def shares(self) -> np.ndarray:
        """More of the moves whose candidates are picked."""
        weights = self.prior_shares * _rates(self.picked)
        return (1 - _UNSTEERED_SHARE) * weights / weights.sum() + _UNSTEERED_SHARE * self.prior_shares

    def disturbance_share(self) -> float:
        """Fewer disturbances while the other moves find low morphologies more cheaply."""
        screened, disturbed = _rates(self.novelty)
        return float(np.clip(disturbed / screened / _DISTURBANCE_PRICE, _LEAST_DISTURBANCES, 1))

    def estimate(self, positions: np.ndarray, survey: Survey) -> tuple[float, int]:
        energy, terms = pair_model_energy(positions)
        return _PER_BOND * int(survey.coordination.sum()) / 2 + _PER_PAIR_ENERGY * energy, terms

    def choose(self, previews: Sequence[Preview], count: int) -> list[int]:
        return np.argsort([preview.estimate for preview in previews], kind="stable")[:count].tolist()

    def start_tallying(self, made: Sequence[int]) -> None:
        self.picked *= _MEMORY
        self.novelty *= _MEMORY
        self.picked[1] += np.bincount(np.array(made, int), minlength=len(self.prior_shares))

    def tally(self, move: int | None, novelty: float) -> None:
        self.novelty[:, int(move is None)] += novelty, 1
        if move is not None:
            self.picked[0, move] += 1

    def state(self) -> dict[str, Any]:
        return {"picked": self.picked.copy(), "novelty": self.novelty.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        self.picked[:, : state["picked"].shape[1]] = state["picked"]  # moves added since have no tallies yet
        self.novelty = state["novelty"]


class ByGP(ByEstimate):
    """A GP learns how the estimate errs at each morphology, and the policy ranks their sum."""

    def __init__(self, shares: np.ndarray, policy: str, energy_spread: float, seed: int) -> None:
        super().__init__(shares)
        self.policy = policy
        cap = _ENERGY_CAP * energy_spread
        self.energy_spread = energy_spread
        self.coordinator = Coordinator(
            1.0, _NOISE, metric="euclidean", energy_cap=cap, max_model_size=_MODEL_SIZE, seed=seed
        )

    def _point(self, preview: Preview) -> np.ndarray:
        """In length scales."""
        roots = np.sqrt(preview.descriptor / preview.descriptor.sum())
        coordinations = preview.counts[COORDINATIONS]
        embedding = _WEIGHT_OF_EMBEDDING * (coordinations @ _ROOT_COORDINATIONS)
        sums = np.array([_WEIGHT_OF_ESTIMATE * preview.estimate, embedding, *(_WEIGHT_OF_COUNTS * coordinations)])
        return np.concatenate(
            [roots / _LENGTH_SCALE, sums / self.energy_spread, [_WEIGHT_OF_ROUGHNESS * preview.is_rough]]
        )

    def choose(self, previews: Sequence[Preview], count: int) -> list[int]:
        table = [(index, self._point(preview)) for index, preview in enumerate(previews)]
        estimates = [preview.estimate for preview in previews]
        with one_thread():
            tickets = self.coordinator.ask(table, count, self.policy, max_family_size=1, estimates=estimates)
        for ticket in tickets:  # the whole wave is told before the next is asked for
            self.coordinator.cancel(ticket)
        return [ticket.source for ticket in tickets]

    def learn(self, preview: Preview, energy: float) -> None:
        self.coordinator.tell(self._point(preview), energy, estimate=preview.estimate)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "coordinator": self.coordinator.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        # A GP that was stored with the descriptor alone cannot place its landings, so this one learns afresh.
        if state["coordinator"]["settings"]["metric"] == "euclidean":
            self.coordinator = Coordinator.from_state(state["coordinator"])


def selector_for(policy: str, shares: np.ndarray, energy_spread: float, seed: int) -> Uniform:
    control = {"uniform": Uniform, "estimate": ByEstimate}.get(policy)
    return control(shares) if control else ByGP(shares, policy, energy_spread, seed)
