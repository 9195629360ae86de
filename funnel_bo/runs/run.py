"""The loop around the waves: budgets, checkpoints, interruptions and the final polish."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ase import Atoms

from funnel_bo.runs.folder import RunFolder
from funnel_bo.runs.interrupts import Interrupts
from funnel_bo.runs.report import as_isomer, as_result
from funnel_bo.runs.result import Progress, RunNotSaved, SearchFailed, SearchInterrupted, SearchResult
from funnel_bo.runs.workers import Workers
from funnel_bo.search import waves
from funnel_bo.search.descent import Outcome, Task
from funnel_bo.search.isomers import Entry, Isomers
from funnel_bo.search.minimum import FINAL, LOOSE, TIGHT, Minimum
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.refiners import Polish
from funnel_bo.search.state import State
from funnel_bo.search.waves import Wave

logger = logging.getLogger(__name__)
_LOST_IN_A_ROW = 30
_STOP_TOLERANCE = 1e-4  # of the bond energy: published energies are rounded
_POLISH_CALLS, _CALLS_PER_ISOMER = 300, 30
_AMPLE_CALLS = 200  # for one descent
_LEAST_USEFUL_CALLS = 12  # for one descent


@dataclass(frozen=True)
class Limits:
    budget: int | None
    seconds: float | None
    stop_at: float | None
    max_isomers: int


class Run:
    """A checkpoint holds the state before a wave, and those descents of the wave that ran to their end.

    The last waves, which the budget cuts short, and the polish go into the result but not the checkpoint.
    So a run resumed with a larger budget equals one that had that budget from the start.
    """

    def __init__(
        self,
        recipe: Recipe,
        search: State,
        workers: Workers,
        limits: Limits,
        folder: RunFolder | None,
        progress: Callable[[Progress], None] | None,
        started: float,
    ) -> None:
        self.search, self.workers, self.limits, self.folder = search, workers, limits, folder
        self.recipe = recipe
        self.progress, self.started = progress, started
        self.units, self.template = workers.job.units, workers.job.template
        self.wave: Wave | None = None
        self.outcomes: dict[int, Outcome] = {}
        self.last_failure = Outcome()
        self.saved: Minimum | None = None  # the folder's best structure when the run resumed
        self.unsaved: OSError | None = None
        self.last_whole_state: dict[str, Any] | None = None  # set once the budget has cut a wave short

    def restore(self, state: dict[str, Any], saved: Atoms | None) -> None:
        self.search.restore(state["search"])
        self.outcomes = {slot: Outcome.from_state(outcome) for slot, outcome in state["outcomes"].items()}
        if saved is not None:
            units = self.units
            energy = (saved.get_potential_energy() - units.zero) / units.energy
            positions = (saved.positions - units.centre) / units.length
            gradient = -saved.get_forces() * (units.length / units.energy)
            self.saved = Minimum(energy, positions, gradient, TIGHT, int(saved.info.get("first_call", 0)))

    def to_the_end(self) -> SearchResult:
        with Interrupts() as interrupts:
            try:
                self._checkpoint()
                stopped_by = self._waves(interrupts)
            except KeyboardInterrupt:
                stopped_by = "interrupt"
            self._checkpoint()
            if self.wave is not None:
                waves.absorb(self.recipe, self.search, self.wave, self.outcomes)
            best = self.search.best
            if self.saved is not None and (best is None or self.saved.energy < best.energy - _STOP_TOLERANCE):
                self.search.keep(self.saved, self.saved.call)
            if stopped_by not in ("interrupt", "failure"):
                try:
                    self._polish(interrupts, everything=stopped_by != "stop_at")
                except KeyboardInterrupt:
                    stopped_by = "interrupt"
            return self._conclude(stopped_by, interrupts.received)

    def _waves(self, interrupts: Interrupts) -> str:
        search, limits = self.search, self.limits
        while True:
            best, calls = search.best, self._calls_for_waves()
            if best is not None and limits.stop_at is not None and self._reaches(best, limits.stop_at):
                return "stop_at"
            if search.lost_in_a_row >= _LOST_IN_A_ROW:
                return "failure"
            if best is not None and calls < _LEAST_USEFUL_CALLS:
                return "budget"
            with interrupts.allowed():
                self.wave = wave = waves.plan(self.recipe, search)
            # Until there is one structure to report, the budget does not bind.
            share = calls // len(wave.proposals) if best is not None else max(calls // len(wave.proposals), 1000)
            tasks = dict(enumerate(waves.tasks(self.recipe, search, wave, max(share, _LEAST_USEFUL_CALLS))))
            affordable = len(tasks) if share >= _LEAST_USEFUL_CALLS else calls // _LEAST_USEFUL_CALLS
            # Work done early would go uncounted if the run ended first, so none is started near an end.
            early = wave.ahead if share >= _AMPLE_CALLS and limits.stop_at is None else []
            if not self._descend({slot: tasks[slot] for slot in range(affordable)}, early, interrupts):
                return "seconds"
            if affordable < len(tasks) or any(outcome.cut_short for outcome in self.outcomes.values()):
                self.last_whole_state = self._state()
            waves.absorb(self.recipe, search, wave, self.outcomes)
            self.wave, self.outcomes = None, {}

    def _calls_for_waves(self) -> int:
        budget = self.limits.budget
        if budget is None:
            return 10**9
        for_polish = max(min(budget // 10, _CALLS_PER_ISOMER * self.limits.max_isomers), _CALLS_PER_ISOMER)
        return budget - for_polish - self.search.cost.evaluations

    def _reaches(self, best: Minimum, target: float) -> bool:
        return best.energy <= (target - self.units.zero) / self.units.energy + _STOP_TOLERANCE

    def _descend(self, tasks: dict[int, Task], early: list[Task], interrupts: Interrupts) -> bool:
        """Run the tasks that have no outcome yet. Returns false if the time ran out."""
        running = self.workers.run({slot: task for slot, task in tasks.items() if slot not in self.outcomes}, early)
        while True:
            with interrupts.allowed():
                if (finished := next(running, None)) is None:
                    return True
                slot, outcome = finished
                self.outcomes[slot] = outcome
                self.last_failure = outcome if outcome.error else self.last_failure
                self._report_progress()
            if self.folder is not None and self.folder.checkpoint_is_due:
                self._checkpoint()
            if self.search.best is not None and time.monotonic() - self.started > (self.limits.seconds or math.inf):
                return False

    def _report_progress(self) -> None:
        if self.progress is not None:
            best = self.search.best
            energy = None if best is None else self.units.zero + self.units.energy * best.energy
            calls = self.search.cost.evaluations + sum(outcome.calls for outcome in self.outcomes.values())
            self.progress(Progress(calls, self.limits.budget, energy))

    def _state(self) -> dict[str, Any]:
        whole = {slot: done.state() for slot, done in self.outcomes.items() if done.minima and not done.cut_short}
        return self.last_whole_state or {
            "units": asdict(self.units),
            "search": self.search.state(),
            "outcomes": whole,
        }

    def _checkpoint(self) -> None:
        if self.folder is None:
            return
        try:
            self.folder.write_checkpoint(self._state())
            if self.search.best is not None:
                self.folder.write_best(as_isomer(self.search.isomers.entries[0], self.template, self.units))
            self.unsaved = None
        except OSError as error:
            # Space may come back, and stopping now would lose what is only in memory.
            if self.unsaved is None:
                logger.warning("cannot write a checkpoint (%s); the search goes on and will try again", error)
            self.unsaved = error

    def _polish(self, interrupts: Interrupts, everything: bool) -> None:
        """Converge the lowest isomers as far as the budget allows, and the best whatever it costs."""
        search, limits, rough = self.search, self.limits, self.search.isomers
        polished = Isomers(rough.species, rough.window, rough.room)
        waiting = list(rough.entries)
        try:
            while waiting and (not polished.entries or (everything and len(polished.entries) < limits.max_isomers)):
                left = math.inf if limits.budget is None else limits.budget - search.cost.evaluations
                count = (
                    int(min(self.recipe.q, len(waiting), left // (2 * _CALLS_PER_ISOMER))) if polished.entries else 1
                )
                if count < 1:
                    break
                calls = int(min(_POLISH_CALLS, left // count)) if polished.entries else 10 * _POLISH_CALLS
                tasks = {k: Task(waiting[k].minimum.positions, Polish(), (0,), calls) for k in range(count)}
                with interrupts.allowed():
                    outcomes = dict(self.workers.run(tasks))
                for slot in range(count):
                    search.cost.add(outcomes[slot])
                    self._keep_polished(waiting.pop(0), outcomes[slot], polished)
        finally:
            if len(polished.entries) < limits.max_isomers:
                for entry in waiting:
                    polished.add(entry.minimum, entry.times_found, entry.first_call)
            search.isomers = polished

    @staticmethod
    def _keep_polished(entry: Entry, outcome: Outcome, polished: Isomers) -> None:
        minimum = outcome.minima[0] if outcome.minima else entry.minimum
        if minimum.tolerance > FINAL and entry.minimum.tolerance <= LOOSE:
            minimum = Minimum(minimum.energy, minimum.positions, minimum.gradient, entry.minimum.tolerance, 0)
        polished.add(minimum, entry.times_found, entry.first_call)

    def _conclude(self, stopped_by: str, signal_number: int | None) -> SearchResult:
        entries, result = self.search.isomers.entries, None
        entries = entries[:1] + [entry for entry in entries[1:] if entry.minimum.tolerance <= LOOSE]
        if entries:
            isomers = [as_isomer(entry, self.template, self.units) for entry in entries[: self.limits.max_isomers]]
            result = as_result(self.search, isomers, self.units, time.monotonic() - self.started, stopped_by)
            try:
                if self.folder is not None:
                    self.folder.write_result(result)
            except OSError as error:
                self.unsaved = error
        ending: RunNotSaved | SearchInterrupted | SearchFailed
        cause: BaseException | None = self.unsaved
        if self.unsaved is not None and self.folder is not None:
            ending = RunNotSaved(f"cannot write the results to {self.folder.path}: {self.unsaved}")
        elif stopped_by == "interrupt" or signal_number is not None:
            ending = SearchInterrupted()
            ending.signal_number = signal_number or ending.signal_number
        elif stopped_by == "failure" or result is None:
            ending = SearchFailed(f"the potential keeps failing: {self.last_failure.error}")
            cause = self.last_failure.cause
        else:
            return result
        ending.result = result
        raise ending from cause
