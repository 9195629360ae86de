"""The direct search: every step of every relaxation is a call of the potential."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo.moves.survey import SIGNATURES
from funnel_bo.oracle.oracle import Oracle, Stopped
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.potentials.calls import Call
from funnel_bo.relax.requests import Units, is_compiled
from funnel_bo.search import stored, waves
from funnel_bo.search.calibration import measured_scales
from funnel_bo.search.descent import descend
from funnel_bo.search.descriptors import describer
from funnel_bo.search.minimum import LOOSE, TIGHT, UNKNOWN_ANCESTRY, Minimum
from funnel_bo.search.polishing import CALLS_PER_ISOMER, polish
from funnel_bo.search.protocol import Findings, Found, Problem
from funnel_bo.search.recipe import COMPILED_PACE, PAID_PACE, Recipe, with_suitable_moves
from funnel_bo.search.state import State
from funnel_bo.search.terrain import Terrain
from funnel_bo.system.box import check_box
from funnel_bo.system.starts import reduced_start

_WAVE = 8
_LOST_IN_A_ROW = 30  # descents, after which the potential counts as broken
_LEAST_USEFUL_CALLS = 12  # for one descent
_UNLIMITED = 10**9


class DirectSearch:
    """Its first step finds the scales, and each later one is a wave.

    A wave that is stopped midway goes into the result but not the checkpoint, and is replayed on resuming. On a
    built-in potential the same holds for the waves that the budget cuts short, and for the polish, so that a run
    extended to a larger budget equals one that had it from the start. Calls in a ledger are not given up like that.
    """

    method = "direct"
    records_built_in = False
    prediction = None
    units: Units
    recipe: Recipe

    def __init__(self, problem: Problem) -> None:
        self.problem = replace(problem, options=replace(problem.options, q=problem.options.q or _WAVE))
        self._is_compiled = is_compiled(problem.potential)
        self._state: State | None = None
        self._last_whole: dict[str, Any] | None = None
        self._to_adopt: list[Found] = []
        self._stopgap: Call | None = None  # what there is to report until a relaxation has ended

    @property
    def best_energy(self) -> float | None:
        best = self._state.best if self._state else None
        return None if best is None else self.units.real_energy(best.energy)

    @property
    def energy_scale(self) -> float | None:
        return None if self._state is None else self.units.energy

    def _begin(self, units: Units) -> State:
        problem = self.problem
        options = problem.options
        terrain = Terrain.of(problem.system, problem.potential, units, options.window)
        describe = describer(options.descriptor, units.length)
        pace = COMPILED_PACE if self._is_compiled else PAID_PACE
        self.units = units
        recipe = Recipe(terrain, describe, pace, options.policy, options.q or _WAVE, options.seed, options.max_isomers)
        self.recipe = with_suitable_moves(recipe, has_chemistry=isinstance(problem.potential, CalculatorPotential))
        self._state = State(self.recipe)
        return self._state

    def _calibrate(self, oracle: Oracle) -> None:
        problem = self.problem
        spent = oracle.spent
        try:
            calibration = measured_scales(problem, oracle)
        except ValueError as error:
            if oracle.spent > spent and not oracle.has_paid:
                return  # only the ledger's old failures said so; the next step asks the potential
            raise error from oracle.last_cause
        self._stopgap = calibration.lowest
        oracle.raise_if_stopped()
        assert calibration.units is not None
        check_box(problem.system, calibration.units.length, periodic_only=self._is_compiled)
        state = self._begin(calibration.units)
        state.calls = oracle.spent
        state.cost.failures = sum(call.failed for call in oracle.calls[: oracle.spent])
        self.adopt(self._to_adopt)

    def step(self, oracle: Oracle) -> str | None:
        state = self._state
        if state is None:
            self._calibrate(oracle)
            return None
        state.calls = oracle.spent
        if state.lost_in_a_row >= _LOST_IN_A_ROW:
            raise Stopped("failure", f"the potential keeps failing: {state.last_error}")
        calls = self._calls_for_waves(oracle, state)
        if calls < (_LEAST_USEFUL_CALLS if state.best else 2):
            return "budget"
        if not (oracle.is_replaying and state.parents):  # new starts would lead a replay astray
            self._take_new_starts(state)
        wave = waves.plan(self.recipe, state)
        affordable = min(max(calls // _LEAST_USEFUL_CALLS, 1), len(wave.proposals))
        tasks = waves.tasks(self.recipe, state, wave, calls // affordable)[:affordable]
        finished = oracle.relax(self.units, [partial(descend, self.recipe.terrain, task) for task in tasks])
        is_cut_short = affordable < len(wave.proposals) or any(each.result.cut_short for each in finished)
        if oracle.stopped or (is_cut_short and oracle.ledger is None):
            self._last_whole = self.state()
        waves.absorb(self.recipe, state, wave, finished)
        state.calls = oracle.spent
        oracle.raise_if_stopped()
        return None

    def _calls_for_waves(self, oracle: Oracle, state: State) -> int:
        if oracle.budget is None:
            return _UNLIMITED
        left = int(oracle.left)
        for_polish = max(min(oracle.budget // 10, CALLS_PER_ISOMER * self.recipe.max_isomers), CALLS_PER_ISOMER)
        return left - (for_polish if state.best else min(for_polish, left // 5))

    def _take_new_starts(self, state: State) -> None:
        starts = self.problem.starts
        if state.starts_taken < len(starts):
            rng = np.random.default_rng(self.recipe.seed)
            state.starts += [self.reduced(start, rng) for start in starts[state.starts_taken :]]
            state.starts_taken = len(starts)

    def reduced(self, start: Atoms, rng: np.random.Generator) -> np.ndarray:
        if self.problem.system.is_loose:
            return reduced_start(start, self.units.length, self.recipe.terrain.closest, rng)
        return (start.positions - self.units.centre) / self.units.length

    def finish(self, oracle: Oracle, only_the_best: bool) -> None:
        state = self._state
        if state is None:
            return
        state.calls = oracle.spent
        stopped_in_a_wave = self._last_whole
        self._last_whole = self.state()
        polish(self.recipe, state, self.units, oracle, 1 if only_the_best else self.recipe.max_isomers)
        state.calls = oracle.spent
        if oracle.ledger is not None:
            self._last_whole = stopped_in_a_wave

    def findings(self) -> Findings:
        state = self._state
        call = self._stopgap
        stopgap = [Found(call.positions, call.energy, call.gradient, False, call.number)] if call else []
        if state is None:
            return Findings(stopgap)
        entries = state.isomers.entries
        listed = entries[:1] + [entry for entry in entries[1:] if entry.minimum.is_converged]
        isomers = [self.as_found(entry.minimum, entry.first_call, entry.times_found) for entry in listed]
        bonds = np.array([parent.survey.counts[SIGNATURES] for parent in state.parents.values()]).reshape(-1, 9)
        shares = bonds[:, [0, 2]] / bonds.sum(1, keepdims=True).clip(1)
        energies = [self.units.real_energy(parent.energy) for parent in state.parents.values()]
        return Findings(
            isomers=isomers[: self.recipe.max_isomers] or stopgap,
            history=[(call, self.units.real_energy(energy)) for call, energy in state.history],
            relaxations=state.cost.relaxations,
            failures=state.cost.failures,
            geometric_work=state.cost.geometric_work(len(state.species)),
            length_scale=self.units.length,
            morphologies=np.column_stack([shares, energies]) if self.problem.system.is_loose else np.empty((0, 3)),
        )

    def as_found(self, minimum: Minimum, first_call: int, times_found: int = 1) -> Found:
        units = self.units
        return Found(
            units.real(minimum.positions),
            units.real_energy(minimum.energy),
            minimum.gradient * (units.energy / units.length),
            minimum.is_converged,
            first_call,
            times_found,
        )

    def adopt(self, isomers: list[Found]) -> None:
        state = self._state
        if state is None:
            self._to_adopt = isomers
            return
        units = self.units
        for found in isomers:
            minimum = Minimum(
                (found.energy - units.zero) / units.energy,
                (found.positions - units.centre) / units.length,
                found.gradient * (units.length / units.energy),
                TIGHT if found.converged else LOOSE,
                0,
                UNKNOWN_ANCESTRY,
            )
            state.keep(minimum, found.first_call, found.times_found)

    def state(self) -> dict[str, Any] | None:
        if self._last_whole is not None or self._state is None:
            return self._last_whole
        return stored.as_tree(self.units, self._state)

    def restore(self, state: dict[str, Any]) -> None:
        stored.fill(self._begin(stored.units_in(state)), state)
