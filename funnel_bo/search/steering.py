"""What the GP decides: which proposals deserve a descent, and which moves deserve more proposals.

The control, ``uniform``, has none of this.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funnel_bo.coordination.coordinator import Coordinator
from funnel_bo.search.moves import SYMMETRY_SHARES
from funnel_bo.search.survey import Survey, pair_model_energy

_LENGTH_SCALE, _NOISE, _MODEL_SIZE, _ENERGY_CAP = 0.22, 0.45, 128, 4.0
# What a bond and the pair model's energy foretell of a proposal's landing. The GP learns the rest.
_PER_BOND, _PER_PAIR_ENERGY = -0.13, 0.35
_MEMORY = 0.98  # of the tallies, from one wave to the next
_PRIOR_TRIES = 8.0
_UNSTEERED_SHARE = 0.35  # of the moves, so that none dies out
_DISTURBANCE_PRICE, _LEAST_DISTURBANCES = 4.0, 0.1  # one costs about as much as four regrowths


def estimate_landing(positions: np.ndarray, survey: Survey) -> tuple[float, int]:
    """A guess at where a proposal will land, up to a constant, and the pair terms used."""
    energy, terms = pair_model_energy(positions)
    return _PER_BOND * int(survey.coordination.sum()) / 2 + _PER_PAIR_ENERGY * energy, terms


def _rates(tally: np.ndarray) -> np.ndarray:
    """From rows of successes and of tries: each column's rate, drawn towards the overall one."""
    successes, tries = tally
    overall = (successes.sum() + 1) / (tries.sum() + 4)
    return (successes + _PRIOR_TRIES * overall) / (tries + _PRIOR_TRIES)


class Steering:
    def __init__(self, policy: str, energy_spread: float, seed: int) -> None:
        self.policy = policy
        cap = _ENERGY_CAP * energy_spread
        self.coordinator = Coordinator(_LENGTH_SCALE, _NOISE, energy_cap=cap, max_model_size=_MODEL_SIZE, seed=seed)
        self.picked = np.zeros((2, len(SYMMETRY_SHARES)))  # proposals picked and made, under each symmetry
        self.novelty = np.zeros((2, 2))  # low new morphologies and descents, of regrowth and of disturbances

    def symmetry_shares(self) -> np.ndarray:
        """More of the symmetries whose proposals the GP picks."""
        weights = SYMMETRY_SHARES * _rates(self.picked)
        return (1 - _UNSTEERED_SHARE) * weights / weights.sum() + _UNSTEERED_SHARE * SYMMETRY_SHARES

    def disturbance_share(self) -> float:
        """Fewer disturbances while regrowth finds low morphologies more cheaply."""
        regrown, disturbed = _rates(self.novelty)
        return float(np.clip(disturbed / regrown / _DISTURBANCE_PRICE, _LEAST_DISTURBANCES, 1))

    def choose(self, descriptors: Sequence[Any], estimates: Sequence[float], count: int) -> list[int]:
        if len(descriptors) <= count:
            return list(range(len(descriptors)))
        candidates = list(enumerate(descriptors))
        tickets = self.coordinator.ask(candidates, count, self.policy, max_family_size=1, estimates=estimates)
        for ticket in tickets:  # the whole wave is told before the next is asked for
            self.coordinator.cancel(ticket)
        return [ticket.source for ticket in tickets]

    def start_tallying(self, made: Sequence[int]) -> None:
        """Begin on a wave's outcomes. ``made`` is the symmetry of each regrowth, picked or not."""
        self.picked *= _MEMORY
        self.novelty *= _MEMORY
        self.picked[1] += np.bincount(np.array(made, int), minlength=len(SYMMETRY_SHARES))

    def tally(self, symmetry: int | None, novelty: float) -> None:
        """One descent, from a regrowth under that symmetry or else from a disturbance."""
        self.novelty[:, int(symmetry is None)] += novelty, 1
        if symmetry is not None:
            self.picked[0, symmetry] += 1

    def state(self) -> dict[str, Any]:
        coordinator = {**self.coordinator.state(), "pending": []}
        return {"coordinator": coordinator, "picked": self.picked.copy(), "novelty": self.novelty.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        self.coordinator = Coordinator.from_state(state["coordinator"])
        self.picked, self.novelty = state["picked"], state["novelty"]
