"""The Oracle pays for calls, within the budget and the time, and never twice for one structure.

Resuming is a replay. A search goes back to its checkpoint and asks what it asked before, and the ledger answers.
Until then those calls are *unclaimed*, and do not count as `Oracle.spent`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import numpy as np

from funnel_bo.oracle.compiled import CompiledRunner, Plan
from funnel_bo.oracle.interrupts import Interrupts
from funnel_bo.oracle.ledger import Ledger
from funnel_bo.oracle.pools import UNLIMITED, Pool, PoolBroken
from funnel_bo.potentials.calls import Ask, Call, Chain, Result
from funnel_bo.relax.chains import as_chain
from funnel_bo.relax.requests import Units
from funnel_bo.structure.neighbours import neighbour_distance

_SLOW_SECONDS = 0.1  # a call that took this long is on the disk before it is used
_LONGEST_ERROR = 1_000  # characters
_DOUBTED = "too low to believe without a second opinion"
_BATCH = 8  # what counts as the number of workers where there is no limit


class Stopped(Exception):
    """No more calls can be had. ``reason`` is a `SearchResult.stopped_by`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


@dataclass(frozen=True)
class Finished(Generic[Result]):
    result: Result
    numbers: Sequence[int]  # of its calls


@dataclass
class _Thread:
    """A chain on its way."""

    index: int
    chain: Chain[Any]
    numbers: list[int] = field(default_factory=list)
    ask: Ask | None = None
    asked_at: float = 0.0
    is_warm: bool = False  # the potential in its lane made its last call, and did not fail


class Oracle:
    """It has either a ledger, or a runner for the relaxations on a built-in potential, which are only counted."""

    def __init__(
        self,
        pool: Pool,
        ledger: Ledger | None,
        runner: CompiledRunner | None = None,
        budget: int | None = None,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.pool = pool
        self.ledger = ledger
        self.budget = budget
        self.deadline = math.inf  # on `time.monotonic`
        self.interrupts = Interrupts()
        self.on_progress: Callable[[], None] | None = None
        self.stopped: Stopped | None = None  # why the latest chains were cut short, if they were
        self.has_paid = False  # for any call, since it was opened
        self.last_failure: Call | None = None
        self.unsaved: OSError | None = None
        self._runner = runner
        self.redact = redact
        self._broken: Stopped | None = None
        self._unrecorded = 0
        self._answers: dict[int, Call] = {}
        self._unclaimed: dict[int, deque[Call]] = {}
        self._n_unclaimed = 0
        self.rewind(0, 0)

    @property
    def calls(self) -> list[Call]:
        return [] if self.ledger is None else self.ledger.calls

    @property
    def total(self) -> int:
        """Every call that the run has paid for."""
        return self._unrecorded + len(self.calls)

    @property
    def unrecorded(self) -> int:
        return self._unrecorded

    @property
    def spent(self) -> int:
        """The calls that the search knows of. In a replay it rises as it did the first time."""
        return self.total - self._n_unclaimed

    @property
    def left(self) -> float:
        return math.inf if self.budget is None else max(self.budget - self.spent, 0)

    @property
    def workers(self) -> int:
        lanes = self.pool.lanes
        return _BATCH if lanes == UNLIMITED else lanes

    @property
    def last_cause(self) -> Exception | None:
        return self.last_failure.cause if self.last_failure else None

    @property
    def is_replaying(self) -> bool:
        return self._n_unclaimed > 0

    def rewind(self, spent: int, unrecorded: int) -> None:
        """Go back to when `spent` and `unrecorded` had these values."""
        claimed = min(max(spent - unrecorded, 0), len(self.calls))
        self._unrecorded = spent - claimed
        self._answers = {_key(call.positions): call for call in self.calls[:claimed] if not call.failed}
        self._unclaimed = {}
        self._n_unclaimed = 0
        for call in self.calls[claimed:]:
            self._set_aside(call)

    def _set_aside(self, call: Call) -> None:
        self._unclaimed.setdefault(_key(call.positions), deque()).append(call)
        self._n_unclaimed += 1

    def record_aside(self, call: Call) -> None:
        """Enter a call that the search did not ask for, without disturbing a replay."""
        self._set_aside(self._record(call, was_slow=True))

    def evaluate(self, structures: Sequence[np.ndarray] | np.ndarray, again: bool = False) -> list[Call]:
        """One call for each ``(n, 3)`` structure, each from a potential that has forgotten the others.

        An energy that is too good is asked for once more. ``again`` pays even for a structure that has an answer.
        Raises `Stopped` if any is left unanswered; the other answers are then in the ledger.
        """
        structures = [np.array(structure, np.float64) for structure in structures]
        distinct = {_key(structure): structure for structure in structures}
        floor = self._floor()
        finished = self.drive([_confirmed(Ask(each, True, again, floor)) for each in distinct.values()])
        self.raise_if_stopped()
        calls = {key: each.result for key, each in zip(distinct, finished, strict=True)}
        return [calls[_key(structure)] for structure in structures]

    def _floor(self) -> float:
        """Below the lowest energy by what typical forces would gain over a whole bond length on every atom."""
        known = list(self._answers.values())
        if not known:
            return -math.inf
        lowest = min(known, key=lambda call: call.energy)
        force = np.median([np.linalg.norm(call.gradient, axis=1).sum() for call in known])
        spread = np.median([call.energy for call in known]) - lowest.energy
        return float(lowest.energy - max(force * neighbour_distance(lowest.positions), 3 * spread))

    def relax(self, units: Units, plans: Sequence[Plan[Result]]) -> list[Finished[Result]]:
        """Carry out procedures of relaxations, which between them must ask for no more calls than are `left`."""
        if self._runner is None:
            return self.drive([as_chain(units, plan()) for plan in plans])
        self.stopped = None
        finished = []
        for result, calls in self._runner.run(units, plans, lambda: not self._may_pay(0)):
            finished.append(Finished(result, range(self.total + 1, self.total + 1 + calls)))
            self._unrecorded += calls
            self.report_progress()
        return finished

    def drive(self, chains: Sequence[Chain[Result]]) -> list[Finished[Result]]:
        """Run the chains side by side, each in one lane. All come to an end, if need be by being refused."""
        self.stopped = None
        spent = self.spent
        total = self.total
        threads = [_Thread(index, chain) for index, chain in enumerate(chains)]
        waiting = deque(threads)
        free = list(range(min(self.pool.lanes, len(threads))))[::-1]
        busy: dict[int, _Thread] = {}
        results: dict[int, Result] = {}

        def go_on(lane: int, thread: _Thread, call: Call | None) -> None:
            try:
                self._advance(thread, call, lane, len(busy))
                busy[lane] = thread
            except StopIteration as end:
                results[thread.index] = end.value
                free.append(lane)
                self.report_progress()

        while waiting or busy:
            while waiting and free:
                go_on(free.pop(), waiting.popleft(), None)
            answers = self._collect(busy) if busy else []
            for lane, thread, call in [(lane, busy.pop(lane), call) for lane, call in answers]:
                go_on(lane, thread, call)
        if self.total > total:
            self.end_replay()
        return self._numbered([results[thread.index] for thread in threads], threads, spent)

    def _advance(self, thread: _Thread, call: Call | None, lane: int, in_flight: int) -> None:
        """Take a chain to the next call that must be paid for, and submit that."""
        while True:
            if call is not None:
                thread.numbers.append(call.number)
                self.last_failure = call if call.failed else self.last_failure
            ask = thread.chain.send(call)
            call = self._recalled(ask)
            if call is None and self._may_pay(in_flight + 1):
                thread.ask = ask if thread.is_warm or ask.afresh else replace(ask, afresh=True)
                thread.asked_at = time.monotonic()
                try:
                    self.pool.submit(lane, thread.ask)
                    return
                except PoolBroken as error:
                    self._break(error)
            thread.is_warm = False

    def _recalled(self, ask: Ask) -> Call | None:
        if self.ledger is None:
            return None
        key = _key(ask.positions)
        if not self._unclaimed.get(key):
            return None if ask.again else self._answers.get(key)
        call = self._unclaimed[key].popleft()
        self._n_unclaimed -= 1
        if not call.failed:
            self._answers[key] = call
        return call

    def _may_pay(self, calls: int) -> bool:
        if self.interrupts.received is not None:
            self.stopped = Stopped("interrupt")
        elif self._broken is not None:
            self.stopped = self._broken
        elif self.budget is not None and self.total + calls > self.budget:
            self.stopped = Stopped("budget")
        elif time.monotonic() >= self.deadline:
            self.stopped = Stopped("seconds")
        else:
            return True
        return False

    def _break(self, error: Exception) -> None:
        self.stopped = self._broken = Stopped("failure", self.redact(str(error)))

    def _collect(self, busy: dict[int, _Thread]) -> list[tuple[int, Call | None]]:
        """Answers, each in the ledger by now; or else refusals for all the calls in flight, which are lost."""
        answers = None
        try:
            with self.interrupts.allowed():
                answers = self.pool.collect()
        except KeyboardInterrupt:
            self.interrupts.note()
            self.stopped = Stopped("interrupt")
        except PoolBroken as error:
            self._break(error)
        if answers is None:
            self.pool.close()
            return [(lane, None) for lane in busy]
        recorded: list[tuple[int, Call | None]] = []
        for lane, call in answers:
            thread = busy[lane]
            assert thread.ask is not None
            if call.energy < thread.ask.floor:
                call = Call.failure(call.positions, f"{call.energy!r} is {_DOUBTED}")
            call = self._record(call, time.monotonic() - thread.asked_at > _SLOW_SECONDS)
            if self.ledger is not None and not call.failed:
                self._answers[_key(call.positions)] = call
            thread.is_warm = not call.failed
            recorded.append((lane, call))
        self.has_paid = True
        return recorded

    def _record(self, call: Call, was_slow: bool) -> Call:
        error = call.error and " ".join(self.redact(call.error).split())[:_LONGEST_ERROR]
        call = Call(call.positions, call.energy, call.gradient, error, self.total + 1, call.cause)
        if self.ledger is None:
            self._unrecorded += 1
            return call
        try:
            # A cause holds the frames of its traceback, and all their memory.
            self.ledger.append(replace(call, cause=None) if call.cause else call, was_slow)
        except OSError as failure:  # to go on would be to pay for calls that a kill would lose
            self.unsaved = failure
            self._break(failure)
        return call

    def end_replay(self) -> None:
        """Calls that the search has not claimed lie off its path, but were paid for."""
        for key, calls in self._unclaimed.items():
            self._answers.update((key, call) for call in calls if not call.failed)
        self._unclaimed = {}
        self._n_unclaimed = 0

    def _numbered(self, results: list[Result], threads: list[_Thread], spent: int) -> list[Finished[Result]]:
        """Where workers race, calls are numbered as one worker would have made them, so that the result is the same."""
        finished = []
        for result, thread in zip(results, threads, strict=True):
            in_turn = [min(spent + k, self.total) for k in range(1, len(thread.numbers) + 1)]
            finished.append(Finished(result, thread.numbers if self.pool.is_in_order else in_turn))
            spent += len(thread.numbers)
        return finished

    def report_progress(self) -> None:
        if self.on_progress is not None:
            try:
                self.on_progress()
            except KeyboardInterrupt:
                self.interrupts.note()

    def raise_if_stopped(self) -> None:
        if self.stopped is not None:
            raise self.stopped

    def close(self) -> None:
        self.pool.close()
        if self._runner is not None:
            self._runner.close()
        if self.ledger is not None:
            self.ledger.close()


def _key(positions: np.ndarray) -> int:
    return hash(positions.tobytes())


def _confirmed(ask: Ask) -> Chain[Any]:
    call = yield ask
    if call is not None and call.error.endswith(_DOUBTED):
        call = yield Ask(ask.positions, afresh=True, again=True)
    return call
