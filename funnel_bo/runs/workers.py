"""Where descents run: here, in threads, in processes, or on any executor."""

import logging
import os
import pickle
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
from ase import Atoms

from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.relax import requests
from funnel_bo.search.descent import Outcome, Task, descend
from funnel_bo.search.terrain import Terrain

logger = logging.getLogger(__name__)
_MAX_CRASHES = 3  # in one wave, before its unfinished descents count as lost
_worker = threading.local()


@dataclass(frozen=True)
class Job:
    """All that a worker needs besides its task."""

    potential: bytes  # pickled before its first use
    template: Atoms
    units: requests.Units
    terrain: Terrain
    identity: str


def pickled(source: Any) -> bytes:
    try:
        return cloudpickle.dumps(source)
    except Exception as error:
        raise ValueError(
            f"the potential cannot be sent to workers ({error}); pass Factory('module:function') instead, "
            "so that each worker builds its own"
        ) from error


def _own_potential(job: Job) -> Potential:
    """This worker's instance, with a scratch folder of its own if it is a calculator."""
    if getattr(_worker, "identity", None) != job.identity:
        potential = as_potential(pickle.loads(job.potential), job.template)
        if isinstance(potential, CalculatorPotential) and hasattr(potential.calculator, "directory"):
            calculator = potential.calculator
            if Path(calculator.directory) == Path():
                _worker.scratch = tempfile.TemporaryDirectory(prefix="funnel-bo-")
                folder = Path(_worker.scratch.name)
            else:
                folder = Path(calculator.directory, f"worker-{uuid.uuid4().hex[:8]}")
                folder.mkdir(parents=True)
            calculator.directory = folder
        _worker.potential, _worker.identity = potential, job.identity
    return _worker.potential


def _run_remotely(job: Job, task: Task) -> Outcome:
    _, outcome = next(requests.run(_own_potential(job), job.units, [descend(job.terrain, task)]))
    return replace(outcome, cause=None)  # an exception may not survive pickling; its text is in the outcome


def _is_within(outcome: Outcome, task: Task) -> bool:
    """Whether the outcome is the one that the task's own limit on calls gives."""
    return outcome.limit == task.max_calls or outcome.calls <= task.max_calls - 2


def _start_process(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Workers:
    def __init__(self, workers: int | Executor, potential: Potential, job: Job) -> None:
        self.potential, self.job, self.requested = potential, job, workers
        self._started_early: dict[tuple[int, ...], Future[Outcome]] = {}
        self.executor = self._new_pool(workers) if isinstance(workers, int) else workers

    def _new_pool(self, count: int) -> Executor | None:
        if count == 1:
            return None
        if requests.is_compiled(self.potential):
            return ThreadPoolExecutor(count)
        if not isinstance(self.potential, HostPotential):
            logger.info("a torch potential gets each wave as one batch, so no workers are started")
            return None
        # Unlike the standard pool, loky's needs no `if __name__ == "__main__"` in the user's script.
        from loky import ProcessPoolExecutor

        threads = str(max((os.cpu_count() or 1) // count, 1))
        limits = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        environment = {name: os.environ.get(name, threads) for name in limits}
        return ProcessPoolExecutor(count, initializer=_start_process, initargs=(os.getpid(),), env=environment)

    def run(self, tasks: dict[int, Task], early: Sequence[Task] = ()) -> Iterator[tuple[int, Outcome]]:
        """Yield each task's slot and outcome as it finishes. Idle workers may start on ``early``, which
        are tasks that the next call will ask for."""
        if self.executor is None:
            slots, procedures = list(tasks), [descend(self.job.terrain, task) for task in tasks.values()]
            for index, outcome in requests.run(self.potential, self.job.units, procedures):
                yield slots[index], outcome
            return
        unfinished, crash = dict(tasks), None
        started, self._started_early = self._started_early, {}
        for _ in range(_MAX_CRASHES):
            futures: dict[Future[Outcome], int] = {}
            try:
                for slot, task in unfinished.items():
                    under_way = started.pop(task.seed, None)
                    futures[under_way or self.executor.submit(_run_remotely, self.job, task)] = slot
                self._started_early |= {
                    task.seed: self.executor.submit(_run_remotely, self.job, task) for task in early
                }
                for future in as_completed(futures):
                    slot, crash = futures[future], future.exception() or crash
                    # One that started early did not know its limit, and is repeated if it overran.
                    if future.exception() is None and _is_within(future.result(), tasks[slot]):
                        del unfinished[slot]
                        yield slot, future.result()
            except BrokenExecutor as error:
                crash = error
            finally:
                early = ()
                for future in futures:
                    future.cancel()
            if not unfinished:
                return
            if crash is None:
                continue
            logger.warning("a worker failed (%s); repeating its descents", type(crash).__name__)
            if isinstance(self.requested, int) and isinstance(crash, BrokenExecutor):
                self.close()
                self.executor = self._new_pool(self.requested)
                assert self.executor is not None
        for slot in unfinished:
            yield slot, Outcome(failures=1, error=f"{type(crash).__name__}: {crash}")

    def close(self) -> None:
        """Stop the pool if it is ours. A caller's executor stays open."""
        while self._started_early:
            self._started_early.popitem()[1].cancel()
        if self.executor is not None and isinstance(self.requested, int):
            pool: Any = self.executor
            pool.shutdown(**{"cancel_futures" if isinstance(pool, ThreadPoolExecutor) else "kill_workers": True})
