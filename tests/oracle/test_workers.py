import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np
import psutil
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.cluster import Icosahedron
from dask.distributed import Client, LocalCluster

from funnel_bo.cli import run
from funnel_bo.oracle import executors
from funnel_bo.oracle.opening import open_oracle
from funnel_bo.oracle.processes import thread_limits
from funnel_bo.oracle.scratch import give_own_folders
from funnel_bo.potentials import Factory, LennardJones, Morse, as_potential
from funnel_bo.potentials.nesting import calculators_in
from funnel_bo.search import SearchFailed, find_minimum

from calculators import Troubled, through_files, with_dispersion
from clusters import LJ_MINIMA, ModelCalculator, same_run

ATOMS = Atoms("Cu13")
STRUCTURES = Icosahedron("Cu", 2).positions + np.random.default_rng(0).normal(0, 0.05, (20, 13, 3))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder of the test, which works in another."""
    for name in ("work", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "scratch"


def opened(source, **options):
    return open_oracle(source, as_potential(source, ATOMS), ATOMS, **options)


def soon(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stuck_program():
    """The outside program ignores SIGTERM, notes its process number and waits for ever."""
    Path("morse.sh").write_text(f"#!/bin/sh\ntrap '' TERM; echo $$ >> {Path.cwd()}/pids; exec sleep 3600\n")
    Path("morse.sh").chmod(0o700)
    Path("pids").touch()
    return lambda: list(map(int, Path("pids").read_text().split()))


def test_threads_give_the_same_result():
    assert same_run(*(find_minimum(LennardJones(), 38, 1500, workers=workers) for workers in (1, 3)))


def test_processes_give_the_same_result_and_every_call_is_counted():
    serial = find_minimum(EMT(), "Cu3Au3", 200, learn=False)
    shared = find_minimum(Factory("calculators:Troubled"), "Cu3Au3", 200, workers=2, learn=False)
    assert same_run(serial, shared) and Path("calls.log").stat().st_size == shared.evaluations == len(shared.calls)


def test_nested_programs_get_their_own_folders_and_files_and_leave_none(scratch):
    Path("Cu.upf").touch()
    Path("result.txt").write_text("from an earlier run")
    with opened(SumCalculator([through_files(needs_file="Cu.upf")]), workers=2) as oracle:
        energies = [call.energy for call in oracle.evaluate(STRUCTURES)]
        assert len(list(scratch.rglob("in.txt"))) == 2
    assert energies == pytest.approx(Morse(6, r0=2.5).evaluate(STRUCTURES)[0], abs=1e-9)
    assert not list(scratch.iterdir()) and sorted(os.listdir()) == ["Cu.upf", "morse.sh", "result.txt"]
    assert Path("result.txt").read_text() == "from an earlier run"


def test_a_directory_that_was_set_holds_the_workers_folders(scratch):
    Path("pseudo").mkdir()
    Path("pseudo/Cu.upf").touch()
    calculators = [with_dispersion(through_files("dft", "../pseudo/Cu.upf")) for _ in range(2)]
    for calculator in calculators:
        give_own_folders(calculators_in(calculator), scratch)
        assert calculator.dft.directory.parts[-3] == "dft" and Path(calculator.dftd3.directory).parent == scratch
        assert calculator.dft.get_potential_energy(Atoms("Cu2", [[0, 0, 0], [0, 0, 2.5]])) == -1
    assert calculators[0].dft.directory != calculators[1].dft.directory


def test_a_crash_costs_one_call():
    class Crashing(EMT):
        def calculate(self, *arguments):
            if not os.path.exists("crashed"):
                Path("crashed").touch()
                os._exit(1)
            super().calculate(*arguments)

    with opened(Crashing(), call_timeout=1000) as oracle:
        assert [call.error for call in oracle.evaluate(STRUCTURES[:2])] == ["the worker died", ""]


def test_a_stuck_call_fails_and_its_program_is_ended():
    pids = stuck_program()
    with opened(through_files(), call_timeout=1) as oracle:
        assert oracle.evaluate(STRUCTURES[:1])[0].error == "the call took longer than 1 s"
        soon(lambda: all(map(has_ended, pids())))


KILLED = """
import numpy as np
from ase import Atoms
from calculators import through_files
from funnel_bo.oracle.processes import Processes
from funnel_bo.oracle.worker import Job
from funnel_bo.potentials.calls import Ask
pool = Processes(Job.of(through_files(), Atoms("Cu3"), is_shared=True), 1, None)
pool.submit(0, Ask(np.eye(3)))
pool.collect()
"""


def test_sigkill_of_the_search_ends_its_programs_and_clears_its_scratch(scratch):
    pids = stuck_program()
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}" + KILLED]) as search:
        try:
            soon(pids)
        finally:
            search.kill()
    soon(lambda: has_ended(pids()[0]) and not list(scratch.iterdir()))


@pytest.mark.parametrize(("allowed", "allocated", "threads"), [(16, "", "2"), (256, "8", "1"), (4, "64", "1")])
def test_threads_are_shared_out_of_the_allocation(allowed, allocated, threads, monkeypatch):
    for name in thread_limits(1):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(loky, "cpu_count", lambda: allowed)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", allocated)
    assert set(thread_limits(8).values()) == {threads}


def test_an_unpicklable_calculator_is_explained():
    calculator = ModelCalculator()
    calculator.lock = threading.Lock()
    with pytest.raises(ValueError, match="Factory"):
        find_minimum(calculator, "Ar7", workers=2, learn=False)


class Watched(ThreadPoolExecutor):
    """Counts the jobs that it is sent, and cancels the tasks whose numbers are in ``cancelled``."""

    def __init__(self, cancelled=()):
        super().__init__(2)
        self.cancelled = cancelled
        self.tasks = self.jobs = 0

    def submit(self, function, order):
        self.tasks += 1
        self.jobs += getattr(order, "job", None) is not None
        if self.tasks in self.cancelled:
            future = Future()
            future.cancel()
            future.set_running_or_notify_cancel()
            return future
        return super().submit(function, order)


def test_an_executor_gets_the_calculator_once_and_a_cancelled_call_again(scratch):
    with Watched(cancelled=(40, 90)) as executor:
        result = find_minimum(Troubled(), "Cu6", 150, workers=executor, learn=False)
    assert executor.jobs <= 4 and Path("calls.log").stat().st_size == result.evaluations
    assert same_run(result, find_minimum(EMT(), "Cu6", 150, learn=False))
    assert not list(scratch.iterdir()) and not executors._idle


def test_an_executor_that_cancels_everything_leaves_the_result_so_far():
    with Watched(cancelled=range(80, 999)) as executor, pytest.raises(SearchFailed, match="cancelling") as failure:
        find_minimum(Troubled(), "Cu6", 300, workers=executor, learn=False)
    assert failure.value.result.converged and failure.value.result.failures == 0


def test_dask_survives_a_killed_worker(tmp_path, capfd):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, local_directory=tmp_path) as cluster, Client(cluster) as client:
        executor = client.get_executor(pure=False)
        assert executors.size_of(executor) == 2
        with opened(EMT(), workers=executor) as oracle:
            oracle.evaluate(STRUCTURES[:4])
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            oracle.evaluate(STRUCTURES[4:])
        energies = as_potential(EMT(), ATOMS).evaluate(STRUCTURES)[0]
        assert sorted(call.energy for call in oracle.calls) == pytest.approx(sorted(energies))
        assert run(f"search 13 --budget 200 --json --scheduler {cluster.scheduler_address}".split()) == 0
    assert json.loads(capfd.readouterr().out)["energy"] == pytest.approx(LJ_MINIMA[13], abs=1e-6)
