"""What surrounds the steps of any search: its ends, its checkpoints and its result."""

import logging
import math
import time
from collections.abc import Callable

import numpy as np

from funnel_bo.oracle.identity import title
from funnel_bo.oracle.oracle import Oracle, Stopped
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.runs.earlier import Earlier
from funnel_bo.runs.folder import RunFolder
from funnel_bo.runs.report import as_isomer, merged
from funnel_bo.runs.request import Limits
from funnel_bo.runs.result import Progress, RunNotSaved, SearchFailed, SearchInterrupted, SearchResult
from funnel_bo.search.protocol import Found, Problem, Search
from funnel_bo.search.suitability import sized
from funnel_bo.structure.neighbours import neighbour_distance

logger = logging.getLogger(__name__)
_SAME_ENERGY = 1e-4  # of the bond energy: published energies are rounded
_FINISHING_SHARE = 0.1  # of the seconds, for converging the isomers
_LEAST_FINISHING_SECONDS = 1.0


class Run:
    """Call `step` while it returns true, and then `finish`."""

    def __init__(
        self,
        problem: Problem,
        search: Search,
        oracle: Oracle,
        limits: Limits,
        folder: RunFolder | None,
        earlier: Earlier | None,
        on_progress: Callable[[Progress], None] | None,
        started: float,
    ) -> None:
        self.problem = problem
        self.search = search
        self.oracle = oracle
        self.limits = limits
        self.folder = folder
        self._saved = earlier.isomers if earlier else []
        self._started = started
        self._stop: Stopped | None = None
        self._is_torn = False  # a second Ctrl-C got through in mid-step
        self._unsaved: OSError | None = None
        if on_progress is not None:
            oracle.on_progress = lambda: on_progress(self.progress)

    @property
    def progress(self) -> Progress:
        return Progress(self.oracle.total, self.limits.budget, self.search.best_energy, self.search.prediction)

    @property
    def _tolerance(self) -> float:
        return _SAME_ENERGY * (self.search.energy_scale or 0)

    def _deadlines(self) -> tuple[float, float]:
        """For the steps and for the finish. A built-in potential is so quick that it may run a little over."""
        seconds = self.limits.seconds
        if seconds is None:
            return math.inf, math.inf
        end = self._started + seconds
        if self.oracle.ledger is not None:
            return end - _FINISHING_SHARE * seconds, end
        grace = max(_FINISHING_SHARE * seconds, _LEAST_FINISHING_SECONDS)
        return math.inf if self.search.best_energy is None else end, max(end, time.monotonic()) + grace

    def _attempt(self, work: Callable[[], str | None]) -> Stopped | None:
        try:
            reason = work()
        except Stopped as stop:
            return stop
        except KeyboardInterrupt:
            self.oracle.interrupts.note()
            self._is_torn = True
            return Stopped("interrupt")
        return None if reason is None else Stopped(reason)

    def _step(self) -> str | None:
        best = self.search.best_energy
        if self.oracle.interrupts.received is not None:
            return "interrupt"
        if best is not None and self.limits.stop_at is not None and best <= self.limits.stop_at + self._tolerance:
            return "stop_at"
        self.oracle.deadline = self._deadlines()[0]
        if time.monotonic() >= self.oracle.deadline and not self.oracle.is_replaying:
            return "seconds"
        return self.search.step(self.oracle)

    def step(self) -> bool:
        """One round of the search. Returns whether another may follow."""
        self._stop = self._stop or self._attempt(self._step)
        if self._stop is None and self.folder is not None and self.folder.checkpoint_is_due:
            self._save(self.folder)
        return self._stop is None

    def finish(self) -> SearchResult:
        """Converge the isomers, and write the folder. Raises as `find_minimum` does."""
        stop = self._stop or Stopped("caller")
        if stop.reason not in ("interrupt", "failure"):
            self.oracle.deadline = self._deadlines()[1]
            cut = self._attempt(lambda: self.search.finish(self.oracle, only_the_best=stop.reason == "stop_at"))
            stop = cut if cut is not None and cut.reason in ("interrupt", "failure") else stop
        if self.folder is not None and not self._is_torn:
            self._save(self.folder)
        result = self._result(stop.reason)
        try:
            if self.folder is not None and result is not None:
                self.folder.write_result(result)
        except OSError as error:
            self._unsaved = error
        return self._returned_or_raised(result, stop)

    def _save(self, folder: RunFolder) -> None:
        try:
            if self.oracle.ledger is not None:
                self.oracle.ledger.sync()
            if (state := self.search.state()) is not None:
                unrecorded = min(self.oracle.unrecorded, state["calls"])
                folder.write_checkpoint({"method": self.search.method, "unrecorded": unrecorded, "search": state})
            if folder.would_improve(self.search.best_energy):
                folder.write_best(as_isomer(self.search.findings().isomers[0], self.problem.system))
            self._unsaved = None
        except OSError as error:
            # Space may come back, and stopping now would lose what is only in memory.
            if self._unsaved is None:
                logger.warning("cannot write a checkpoint (%s); the search goes on and will try again", error)
            self._unsaved = error

    def _never_worse(self, isomers: list[Found]) -> list[Found]:
        """With the folder's earlier isomers, if those are better."""
        saved = self._saved
        if not saved:
            return isomers
        if isomers:
            gain = saved[0].energy - isomers[0].energy
            if gain > self._tolerance or (gain >= -self._tolerance and isomers[0].converged >= saved[0].converged):
                return isomers
        return merged(isomers, saved, self.problem.system)[: self.problem.options.max_isomers]

    def _result(self, stopped_by: str) -> SearchResult | None:
        findings = self.search.findings()
        isomers = self._never_worse(findings.isomers)
        if not isomers:
            return None
        best = isomers[0]
        earlier_gains = [(call, energy) for call, energy in findings.history if call < best.first_call]
        potential = self.problem.potential
        system = sized(self.problem.system, potential, findings.length_scale or neighbour_distance(best.positions))
        return SearchResult(
            isomers=[as_isomer(found, system) for found in isomers],
            energy=best.energy,
            evaluations=self.oracle.total,
            charged=self.oracle.total + findings.geometric_work,
            relaxations=findings.relaxations,
            failures=max(findings.failures, sum(call.failed for call in self.oracle.calls)),
            seconds=time.monotonic() - self._started,
            stopped_by=stopped_by,
            length_scale=findings.length_scale,
            energy_scale=self.search.energy_scale,
            history=_as_steps([*earlier_gains, (best.first_call, best.energy)]),
            morphologies=findings.morphologies,
            potential=title(potential),
            method=self.search.method,
            energy_unit="eV" if isinstance(potential, CalculatorPotential) else "",
            notes=findings.notes,
            predictions=findings.predictions,
            model=findings.model,
            ledger=list(self.oracle.calls),
            template=self.problem.system.template,
        )

    def _returned_or_raised(self, result: SearchResult | None, stop: Stopped) -> SearchResult:
        ending: RunNotSaved | SearchInterrupted | SearchFailed
        cause: BaseException | None = self.oracle.unsaved or self._unsaved
        failed = self.oracle.last_failure
        if cause is not None and self.folder is not None:
            ending = RunNotSaved(f"cannot write the results to {self.folder.path}: {cause}")
        elif self.oracle.interrupts.received is not None:
            ending = SearchInterrupted()
            ending.signal_number = self.oracle.interrupts.received
        elif stop.reason == "failure":
            ending = SearchFailed(str(stop))
            cause = self.oracle.last_cause
        elif result is None:
            why = f"the potential keeps failing: {failed.error}" if failed else f"the {stop.reason} ran out"
            if not failed and (lost := self.search.findings().failures):
                why += f" after {lost:,} relaxations that collapsed, fell apart or broke a molecule"
            ending = SearchFailed(f"no structure was reached, because {why}")
            cause = self.oracle.last_cause
        else:
            return result
        ending.result = result
        raise ending from cause


def _as_steps(gains: list[tuple[int, float]]) -> np.ndarray:
    """In order of the calls, which in a batch is not the order of the descents."""
    steps = np.array(sorted(gains), float)
    return steps[steps[:, 1] <= np.minimum.accumulate(steps[:, 1])]
