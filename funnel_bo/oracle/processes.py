"""Worker processes. Each leads a process group, so that the programs that its calculator starts end with it."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from funnel_bo.oracle.pools import PoolBroken
from funnel_bo.oracle.worker import Job
from funnel_bo.potentials.calls import Ask, Call

_START = """
import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:] = connection.recv()
from funnel_bo.oracle.worker import serve
serve(connection)
"""
# Its input closes only if we die without clearing up. A thread of the worker would not do: a call can hold the GIL.
_GUARD = 'trap "" TERM INT HUP; read _; kill -TERM "-$1"; sleep 1; kill -KILL "-$1"; rm -rf -- "$2"'
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_CLOSING_SECONDS = 5.0  # for an idle worker to close its calculator
_GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL: a launcher such as mpirun must first end its ranks


def thread_limits(workers: int) -> dict[str, str]:
    """The cores that we may use, which can be few of the node's, shared among the workers. The user's limits stand."""
    from loky import cpu_count  # it heeds the affinity mask and the control group

    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    cores = min(cpu_count(), int(allocated)) if allocated.isdecimal() else cpu_count()
    threads = os.environ.get(_THREAD_LIMITS[0], str(max(cores // workers, 1)))
    return {name: os.environ.get(name, threads) for name in _THREAD_LIMITS}


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="funnel-bo-"))
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                start_new_session=True,
            )
        self.guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(self.process.pid), self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.connection.send(sys.path)
        self.has_job = False
        self.is_ready = False
        self.ask: Ask | None = None
        self.deadline = math.inf

    def end(self) -> None:
        self.connection.close()
        if self.is_ready and self.ask is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_CLOSING_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGTERM)
            for _ in range(100):
                time.sleep(_GRACE_SECONDS / 100)
                self.process.poll()
                os.killpg(self.process.pid, 0)
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.guard.kill()
        self.guard.communicate()


class Processes:
    """One worker for each lane, started when first needed, and again after a crash or a call that took too long."""

    def __init__(self, job: Job, lanes: int, timeout: float | None) -> None:
        self.job = job
        self.lanes = lanes
        self.is_in_order = lanes == 1
        self._timeout = timeout or math.inf
        self._environment = thread_limits(lanes)
        self._workers: dict[int, _Worker] = {}

    def submit(self, lane: int, ask: Ask) -> None:
        if lane in self._workers and self._workers[lane].process.poll() is not None:
            self._workers.pop(lane).end()
        if lane not in self._workers:
            self._workers[lane] = _Worker(self._environment)
        worker = self._workers[lane]
        worker.ask = ask
        if worker.is_ready:
            self._begin(worker)

    def _begin(self, worker: _Worker) -> None:
        worker.deadline = time.monotonic() + self._timeout
        with suppress(OSError):  # its death shows when the answer is read
            worker.connection.send(worker.ask)

    def collect(self) -> list[tuple[int, Call]]:
        busy = {lane: worker for lane, worker in self._workers.items() if worker.ask is not None}
        for worker in busy.values():
            if not worker.has_job:  # only now, so that the workers start side by side while a large job is sent
                worker.has_job = True
                with suppress(OSError):
                    worker.connection.send((self.job, worker.scratch))
        while True:
            # Also once a second: the programs of a dead worker can keep its connection open.
            patience = min(min(worker.deadline for worker in busy.values()) - time.monotonic(), 1.0)
            ready = wait([worker.connection for worker in busy.values()], max(patience, 0))
            for lane, worker in busy.items():
                if (call := self._answer_of(lane, worker, worker.connection in ready)) is not None:
                    return [(lane, call)]

    def _answer_of(self, lane: int, worker: _Worker, has_spoken: bool) -> Call | None:
        try:
            message = worker.connection.recv() if has_spoken else None
        except (EOFError, OSError):
            return self._lose(lane, "the worker died")
        if isinstance(message, Call):
            worker.ask = None
            return message
        if message == "":
            worker.is_ready = True
            self._begin(worker)
        elif message is not None:
            raise PoolBroken(f"a worker cannot build the potential: {message}")
        elif worker.connection.poll():
            return None
        elif time.monotonic() >= worker.deadline:
            return self._lose(lane, f"the call took longer than {self._timeout:g} s")
        elif worker.process.poll() is not None:
            return self._lose(lane, "the worker died")
        return None

    def _lose(self, lane: int, reason: str) -> Call:
        worker = self._workers.pop(lane)
        worker.end()
        if worker.ask is None or not worker.is_ready:
            raise PoolBroken(f"a worker died while starting, with status {worker.process.returncode}")
        return Call.failure(worker.ask.positions, reason)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.connection.close()  # so that they all close their calculators at once
        while self._workers:
            self._workers.popitem()[1].end()
