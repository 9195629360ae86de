"""The learned search as a run sees it: each step pays for one batch of calls, and plans the next."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo._support.tensors import Device, bookkeeping, one_thread, resolve_device
from funnel_bo.moves.survey import Survey
from funnel_bo.oracle.oracle import Oracle, Stopped
from funnel_bo.potentials import calls as true_calls
from funnel_bo.rff.local.learner import Learner
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.rff.local.units import ModelUnits
from funnel_bo.search.descriptors import describer
from funnel_bo.search.learned import descending, findings, scales, stored
from funnel_bo.search.learned.arena import Arena, draw_features, reduced_system, shaken
from funnel_bo.search.learned.morphology import morphology
from funnel_bo.search.learned.record import Plan, Record
from funnel_bo.search.learned.rounds import Memory, Strategy, plan_round
from funnel_bo.search.learned.settings import MAX_MOVING_ATOMS, Settings
from funnel_bo.search.protocol import Findings, Found, Problem
from funnel_bo.structure.neighbours import neighbour_distance
from funnel_bo.system.starts import reduced_start

# After these, the potential counts as broken.
_FIRST_FAILURES = 8
_FAILURES_IN_A_ROW = 25
_FINISHING_SHARE = 0.2
_CALLS_PER_ISOMER = 3
_ISOMERS_WITH_NO_BUDGET = 5
_STARTS_SHARE = 0.25  # of the budget; further starts are only walked from
_WINDOW = 1.0  # the default, above the best
_SAME_STRUCTURE = 1e-3


@contextmanager
def _thinking() -> Iterator[None]:
    """The model's operations are too small to share, and one thread rounds alike on any number of cores. The
    potential, which may be torch too, is never called in here."""
    with bookkeeping(), one_thread():
        yield


class LearnedSearch:
    """The planned batch is part of the state, so a resumed run asks for the very structures that were in flight."""

    method = "learned"
    records_built_in = True

    def __init__(
        self, problem: Problem, ends_itself: bool, model: LocalRFFModel | None = None, device: Device | None = None
    ) -> None:
        """With ``ends_itself`` there is neither a budget nor a limit in seconds. ``model`` is gone on from."""
        if (moving := int((~problem.system.fixed).sum())) > MAX_MOVING_ATOMS:
            raise ValueError(
                f"the learned search moves at most {MAX_MOVING_ATOMS} atoms, got {moving:,}; use learn=False"
            )
        if not isinstance(model, (LocalRFFModel, type(None))):
            raise TypeError(f"model must be a LocalRFFModel, got {type(model).__name__}")
        self.problem = problem
        self.ends_itself = ends_itself
        self.prior = model
        self.settings = Settings()
        self.device = resolve_device(device)
        self._pending: list[Plan] = []
        self._to_adopt: list[Found] = []
        self._starts_taken = 0
        self._spent = 0
        self._is_calibrated = model is not None or scales.are_given(problem.options)
        self._begin(scales.first_units(problem) if model is None else model.units)

    def _begin(self, units: ModelUnits) -> None:
        problem = self.problem
        rng = np.random.default_rng([problem.options.seed])
        with _thinking():
            if self.prior is None:
                system = reduced_system(problem.system, units)
                learner = Learner(draw_features(system, self.settings.n_cosines, rng, self.device))
            else:
                learner = self.prior.learner
            self.record = Record(Arena.of(problem.system, units, learner.features), learner)
        self._memory = Memory(np.zeros((2, len(self.record.arena.moves))))

    @property
    def best_energy(self) -> float | None:
        best = self.record.best
        return None if best is None else best.energy * self.record.arena.units.energy

    @property
    def energy_scale(self) -> float:
        return scales.BOND_ENERGY * self.record.arena.units.energy

    @property
    def prediction(self) -> tuple[float, float] | None:
        unit = self.record.arena.units.energy
        calls = self.record.calls
        if not (calls and np.isfinite(calls[-1].predicted + calls[-1].energy)):
            return None
        return unit * calls[-1].predicted, unit * calls[-1].energy

    @property
    def model(self) -> LocalRFFModel | None:
        with _thinking():
            return (
                LocalRFFModel.of(self.record.learner.copy(), self.record.arena.units) if self.record.has_model else None
            )

    # Calls

    def _absorb(self, plans: list[Plan], answers: list[true_calls.Call]) -> None:
        record = self.record
        units = record.arena.units
        calls = []
        n_basins = len(record.basins)
        for plan, answer in zip(plans, answers, strict=True):
            basin = n_basins if plan.basin is None else plan.basin
            n_basins += plan.basin is None
            energy = answer.energy / units.energy
            gradient = np.nan_to_num(answer.gradient) / units.force
            calls.append(record.new_call(plan, answer.number, energy, gradient, basin))
        record.add(calls)

    def _pay(self, oracle: Oracle, plans: list[Plan]) -> None:
        answers = oracle.evaluate([self.record.arena.real(plan.positions) for plan in plans])
        with _thinking():
            self._absorb(plans, answers)
        self._spent = oracle.spent
        oracle.report_progress()

    def _absorb_strays(self, oracle: Oracle) -> None:
        """Learn from what was paid for off the search's path: to find the scales, or before a checkpoint was lost."""
        self._spent = oracle.spent
        if oracle.is_replaying:
            return
        record = self.record
        known = {call.number for call in record.calls}
        adopted = [
            true_calls.Call(each.positions, each.energy, each.gradient, "", each.first_call) for each in self._to_adopt
        ]
        self._to_adopt = []
        for stray in [call for call in oracle.calls if call.number not in known and not call.failed] + adopted:
            positions = stray.positions / record.arena.units.length
            if all(np.abs(call.positions - positions).max() > _SAME_STRUCTURE for call in record.calls):
                planned = (plan for plan in self._pending if np.abs(plan.positions - positions).max() < 1e-9)
                self._absorb([next(planned, Plan(positions))], [stray])

    def _check_health(self, oracle: Oracle) -> None:
        calls = self.record.calls
        lost = self.record.lost_in_a_row
        if not (lost and oracle.has_paid):  # a resumed run tries again
            return
        failure = oracle.last_failure
        reason = "its energies or forces are absurd" if failure is None else failure.error
        if lost == len(calls) >= _FIRST_FAILURES:
            raise ValueError(
                f"the first {lost} calls of {self.problem.potential.name} failed: {reason}"
            ) from oracle.last_cause
        if lost >= _FAILURES_IN_A_ROW:
            raise Stopped("failure", f"the potential keeps failing: {reason}")

    # Planning

    def _calls_left(self, oracle: Oracle) -> float:
        return max(self.settings.most_calls - oracle.spent, 0) if self.ends_itself else oracle.left

    def _calls_for_rounds(self, oracle: Oracle) -> float:
        """The rest of the budget is for converging the isomers."""
        budget = self.settings.most_calls if self.ends_itself else oracle.budget
        if budget is None:
            return math.inf
        for_isomers = min(_FINISHING_SHARE * budget, _CALLS_PER_ISOMER * (self._n_isomers + 1))
        return self._calls_left(oracle) - (int(max(for_isomers, min(3, budget / 2))) if self.record.good else 0)

    @property
    def _n_isomers(self) -> int:
        wanted = self.problem.options.max_isomers
        return min(wanted, _ISOMERS_WITH_NO_BUDGET) if self.ends_itself else wanted

    @property
    def _window(self) -> float:
        window = self.problem.options.window
        return _WINDOW if window is None else window / self.record.arena.units.energy

    def _batch_size(self, oracle: Oracle) -> int:
        return self.problem.options.q or oracle.workers

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.problem.options.seed, 1 + len(self.record.calls)])

    def _strategy(self) -> Strategy:
        options = self.problem.options
        arena = self.record.arena
        if options.descriptor == "default":
            return Strategy(self.settings, options.policy, partial(morphology, arena.bodies))

        def describe(positions: np.ndarray) -> np.ndarray:
            length = neighbour_distance(positions)
            counts = describer(options.descriptor, length * arena.units.length)(
                positions / length, Survey.of(positions / length)
            )
            return 4 * np.sqrt(counts / counts.sum())  # a Hellinger distance of 0.25 is then one length scale

        return Strategy(self.settings, options.policy, describe)

    def _take_starts(self, count: int, calls: float, rng: np.random.Generator) -> list[Plan]:
        """Plans for the next starts. A model that is gone on from can judge them without a call."""
        waiting = [self._placed(start, rng) for start in self.problem.starts[self._starts_taken :]]
        is_affordable = self._starts_taken < _STARTS_SHARE * (calls + self._starts_taken)
        if self.prior is None and is_affordable:
            self._starts_taken += len(waiting[:count])
            return [Plan(positions) for positions in waiting[:count]]
        self._starts_taken += len(waiting)
        self._memory = replace(self._memory, pool=waiting + self._memory.pool)
        return []

    def _placed(self, start: Atoms, rng: np.random.Generator) -> np.ndarray:
        arena = self.record.arena
        if arena.system.n_support or arena.system.molecules:
            positions = start.positions / arena.units.length
        else:
            bond = arena.bodies.bond
            closest = arena.system.radii.min() / arena.bodies.bond
            positions = bond * reduced_start(start, bond * arena.units.length, closest, rng)
        return arena.centred(shaken(arena.system, positions, 0.002, rng))

    def _plan(self, oracle: Oracle) -> str | None:
        calls = self._calls_for_rounds(oracle)
        if calls < 1:
            return "budget"
        if self.ends_itself and findings.has_stopped_paying(self.record, self.settings):
            return "stalled"
        count = int(min(self._batch_size(oracle), calls))
        rng = self._rng()
        plans = self._take_starts(count, calls, rng)
        if len(plans) < count:
            more, self._memory = plan_round(self.record, self._memory, self._strategy(), count - len(plans), rng)
            plans += more
        self._pending = plans
        return None

    def step(self, oracle: Oracle) -> str | None:
        if self._pending and self._calls_left(oracle) >= len(self._pending):
            self._pay(oracle, self._pending)
        self._pending = []
        if not self._is_calibrated and scales.are_in_doubt(self.problem.system, self.record):
            units = scales.calibrated_units(self.problem, oracle)
            if units != self.record.arena.units:
                self._begin(units)
                self._starts_taken = 0
            self._is_calibrated = True
        with _thinking():
            self._absorb_strays(oracle)
            self._check_health(oracle)
            return self._plan(oracle)

    def finish(self, oracle: Oracle, only_the_best: bool) -> None:
        with _thinking():
            self._absorb_strays(oracle)
        self._pending = []
        while plans := self._finishing_round(oracle, 1 if only_the_best else self._n_isomers):
            self._pay(oracle, plans)

    def _finishing_round(self, oracle: Oracle, n_isomers: int) -> list[Plan]:
        record = self.record
        left = self._calls_left(oracle)
        rng = self._rng()
        if not record.ranked or left < 1:
            return []
        with _thinking():
            basins = descending.to_converge(record, self._window, n_isomers, self._batch_size(oracle), left)
            return [descending.step_in(record, basin, rng) for basin in basins]

    # Results and checkpoints

    def findings(self) -> Findings:
        found = findings.of(self.record, self._window, self.problem.options.max_isomers)
        return replace(found, relaxations=self._memory.relaxations, model=self.model)

    def state(self) -> dict[str, Any]:
        progress = {"calls": self._spent, "starts_taken": self._starts_taken, "is_calibrated": self._is_calibrated}
        return stored.as_tree(self.record, self._memory, self._pending) | progress

    def restore(self, state: dict[str, Any]) -> None:
        self._begin(stored.units_in(state))
        with _thinking():
            self._memory, self._pending = stored.fill(self.record, state)
        self._spent = state["calls"]
        self._starts_taken = state["starts_taken"]
        self._is_calibrated = state["is_calibrated"]

    def adopt(self, isomers: list[Found]) -> None:
        self._to_adopt = isomers
