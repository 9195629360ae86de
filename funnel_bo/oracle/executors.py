"""Calls on a user's executor, such as Dask's. Its workers keep their potentials from one call to the next."""

import queue
import tempfile
import threading
import time
import uuid
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from funnel_bo.oracle.pools import UNLIMITED, PoolBroken
from funnel_bo.oracle.processes import Processes
from funnel_bo.oracle.worker import Instance, Job
from funnel_bo.potentials.calls import Ask, Call

_MOST_CANCELLATIONS = 3  # of one call
_RELEASE_SECONDS = 5.0


class _Resident:
    """A potential that lives in an executor's worker; or in a process of its own, if a call may have to be ended."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self.last_turn: tuple[int, int] | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="funnel-bo-")
        self._inner = Processes(job, 1, timeout) if timeout else Instance(job, Path(self._scratch.name))

    def answer(self, ask: Ask) -> Call:
        if isinstance(self._inner, Instance):
            return self._inner.answer(ask)
        self._inner.submit(0, ask)
        return self._inner.collect()[0][1]

    def close(self) -> None:
        self._inner.close()
        self._scratch.cleanup()


_idle: dict[str, list[_Resident]] = {}  # in this process, for each run
_lock = threading.Lock()


@dataclass(frozen=True)
class _Order:
    run: str
    lane: int
    turn: int  # among the calls of its lane
    ask: Ask
    timeout: float | None
    job: Job | None = None  # it can be large, so it goes only to a worker that asks for it


def _fulfil(order: _Order) -> Call | None:
    """``None`` asks for the job."""
    previous = (order.lane, order.turn - 1)
    with _lock:
        idle = _idle.setdefault(order.run, [])
        idle.sort(key=lambda each: each.last_turn == previous)
        resident = idle.pop() if idle else None
    if resident is None:
        if order.job is None:
            return None
        try:
            resident = _Resident(order.job, order.timeout)
        except Exception as error:
            raise PoolBroken(f"a worker cannot build the potential: {type(error).__name__}: {error}") from None
    try:
        return resident.answer(order.ask if resident.last_turn == previous else replace(order.ask, afresh=True))
    finally:
        resident.last_turn = (order.lane, order.turn)
        with _lock:
            is_wanted = order.run in _idle
            idle.append(resident)
        if not is_wanted:
            resident.close()


def _release(run: str) -> None:
    with _lock:
        residents = _idle.pop(run, [])
    for resident in residents:
        resident.close()
    time.sleep(0.05)  # so that the next of these goes to another worker


def size_of(executor: Executor) -> int | None:
    """How many tasks it runs at once, if that can be found. The interface has no public way to ask."""
    if hasattr(executor, "_client"):  # Dask's
        with suppress(Exception):  # a closed client shows when a call is submitted
            return sum(executor._client.nthreads().values()) or None
    return getattr(executor, "_max_workers", None)


class OnExecutor:
    """With no more lanes than workers, a relaxation tends to stay on one worker, which reuses its wave functions."""

    is_in_order = False

    def __init__(self, executor: Executor, job: Job, timeout: float | None) -> None:
        self.executor = executor
        self.job = job
        self._timeout = timeout
        self._run = uuid.uuid4().hex
        self._turns: dict[int, int] = {}
        self._pending: dict[Future[Call | None], tuple[_Order, int]] = {}  # with how often it was cancelled
        self._done: queue.SimpleQueue[Future[Call | None]] = queue.SimpleQueue()

    @property
    def lanes(self) -> int:
        return size_of(self.executor) or UNLIMITED

    def submit(self, lane: int, ask: Ask) -> None:
        self._turns[lane] = self._turns.get(lane, 0) + 1
        self._send(_Order(self._run, lane, self._turns[lane], ask, self._timeout), 0)

    def _send(self, order: _Order, cancellations: int) -> None:
        try:
            future = self.executor.submit(_fulfil, order)
        except Exception as error:
            raise PoolBroken(f"the executor takes no more work ({type(error).__name__}: {error})") from error
        self._pending[future] = (order, cancellations)
        future.add_done_callback(self._done.put)

    def collect(self) -> list[tuple[int, Call]]:
        while True:
            future = self._done.get()
            order, cancellations = self._pending.pop(future)
            try:
                call = future.result()
            except CancelledError:
                if cancellations + 1 == _MOST_CANCELLATIONS:
                    raise PoolBroken("the executor keeps cancelling its work") from None
                self._send(order, cancellations + 1)
                continue
            except (BrokenExecutor, PoolBroken) as error:
                raise PoolBroken(str(error)) from error
            except Exception as error:  # such as a call that killed every worker that tried it
                call = Call.failure(order.ask.positions, error)
            if call is not None:
                return [(order.lane, call)]
            self._send(replace(order, job=self.job), cancellations)

    def close(self) -> None:
        """The executor is the caller's, and stays open."""
        while self._pending:
            self._pending.popitem()[0].cancel()
        if self._turns:
            with suppress(Exception):  # it may be broken or shut down, and its workers' folders gone with it
                releases = [self.executor.submit(_release, self._run) for _ in range(2 * len(self._turns))]
                wait(releases, _RELEASE_SECONDS)
