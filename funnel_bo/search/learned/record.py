"""What the search knows: its calls, their basins, and the model that has learned from those it believes."""

from dataclasses import dataclass

import numpy as np

from funnel_bo.rff.local.evidence import trust_in
from funnel_bo.rff.local.learner import Learner
from funnel_bo.search.learned import guards
from funnel_bo.search.learned.arena import Arena
from funnel_bo.search.learned.basins import Basin, Call, Verdict

_RECENT = 10  # new structures, over which the model's errors are taken
_CLEAR_FALL = 0.05
# A structure that the potential cannot do counts, loosely, as this high for each atom.
_FAILURE_HEIGHT = 0.3
_FAILURE_TRUST = 1 / 30


@dataclass(frozen=True)
class Plan:
    """A call to be made. ``basin`` is the one that it goes on down, if it opens none."""

    positions: np.ndarray
    basin: int | None = None
    predicted: float = np.nan
    predicted_std: float = np.nan


class Record:
    def __init__(self, arena: Arena, prior: Learner) -> None:
        """``prior`` has not seen any of the calls to come, and is left as it is."""
        self.arena = arena
        self.prior = prior
        self.learner = prior.copy()
        self.calls: list[Call] = []
        self.basins: list[Basin] = []
        self._taught: list[Verdict] = []

    @property
    def good(self) -> list[Call]:
        return [call for call in self.calls if call.verdict is Verdict.GOOD]

    @property
    def best(self) -> Call | None:
        return min(self.good, key=lambda call: call.energy, default=None)

    @property
    def ranked(self) -> list[Basin]:
        return sorted((basin for basin in self.basins if basin.usable), key=lambda basin: basin.landing)

    @property
    def lost_in_a_row(self) -> int:
        return next((k for k, call in enumerate(reversed(self.calls)) if call.is_usable), len(self.calls))

    @property
    def overshooting(self) -> float:
        """The share of the latest steps down a basin that promised a clear fall and went uphill."""
        uphill = [
            step.energy > start.energy
            for start, step, *_ in (basin.calls for basin in self.basins if len(basin.calls) > 1)
            if step.predicted < start.energy - _CLEAR_FALL
        ][-_RECENT:]
        return sum(uphill) / (len(uphill) + 2)

    @property
    def has_model(self) -> bool:
        return len(self.learner.observations.rows) > 0

    @property
    def force_error(self) -> float:
        """How far the model's forces have lately been off on new structures."""
        errors = [call.force_error for call in self.good if np.isfinite(call.force_error)]
        return float(np.median(errors[-_RECENT:])) if errors else 0.0

    def new_call(self, plan: Plan, number: int, energy: float, gradient: np.ndarray, basin: int) -> Call:
        """The answer to a plan, with the error that the model has before it learns from it."""
        arena = self.arena
        moving = ~arena.system.fixed
        gradient = gradient * moving[:, None]
        call = Call(plan.positions, energy, gradient, basin, plan.predicted, plan.predicted_std, number=number)
        if np.isfinite(energy) and np.isfinite(plan.predicted_std):
            expected = arena.landscape(self.learner.fit.weights).at(plan.positions[None])[1][0]
            error = np.sqrt(((expected - gradient)[moving] ** 2).mean())
            call.force_error = float(error * trust_in(arena.tensor(gradient[moving])))
        return call

    def add(self, calls: list[Call]) -> None:
        for call in calls:
            guards.measure(self.arena, call)
            self.basins += [Basin() for _ in range(call.basin + 1 - len(self.basins))]
            basin = self.basins[call.basin]
            basin.calls.append(call)
            basin.bottom = None
            basin.bottom_energy = np.inf
        self.calls += calls
        guards.judge(self.arena, self.calls, self.basins)
        for basin in self.basins:
            if any(call.verdict is Verdict.ABSURD for call in basin.calls):
                basin.bottom = None
                basin.bottom_energy = np.inf
        self._teach()

    def _teach(self) -> None:
        """Calls enter the model in their order, so it is the same however they were grouped. A verdict that
        changes means starting again."""
        verdicts = [call.verdict for call in self.calls]
        if verdicts[: len(self._taught)] != self._taught:
            self.learner = self.learner.with_observations(self.prior.observations)
            self._taught = []
        for index in range(len(self._taught), len(self.calls)):
            self._teach_one(self.calls[index], self.calls[:index])
        self._taught = verdicts

    def _teach_one(self, call: Call, earlier: list[Call]) -> None:
        arena = self.arena
        learner = self.learner
        positions = arena.tensor(call.positions)
        if call.is_usable:
            trust = learner.observe_gradient(arena.exact, positions, arena.tensor(call.gradient))
            if call.verdict is Verdict.GOOD:
                learner.observe_energy(arena.exact, positions, call.energy, trust)
            return
        energies = [other.energy for other in earlier if other.verdict is Verdict.GOOD]
        if len(energies) > 1 and call is self.basins[call.basin].calls[0]:
            high = max(float(np.median(energies)), min(energies) + _FAILURE_HEIGHT * arena.n_moving)
            learner.observe_energy(arena.exact, positions, high, _FAILURE_TRUST)
