import json
import os
import signal
import threading
from pathlib import Path

import pytest
from ase.calculators.emt import EMT
from dask.distributed import Client, LocalCluster

from funnel_bo.cli import run
from funnel_bo.potentials import Factory, LennardJones
from funnel_bo.search import find_minimum

from clusters import LJ_MINIMA, ModelCalculator, same_run


def test_threads_give_the_same_result():
    assert same_run(*(find_minimum(LennardJones(), 38, 4000, workers=workers) for workers in (1, 3)))


def test_processes_give_the_same_result():
    serial = find_minimum(EMT(), "Cu4Au4", 600)
    assert same_run(serial, find_minimum(Factory("ase.calculators.emt:EMT"), "Cu4Au4", 600, workers=2))


def test_each_process_has_its_own_folder_and_a_crash_costs_one_call(tmp_path):
    class Crashing(EMT):
        def calculate(self, *arguments):
            Path(self.directory, "pid").write_text(str(os.getpid()))
            if "worker" in str(self.directory) and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)
            super().calculate(*arguments)

    result = find_minimum(Crashing(directory=tmp_path), "Cu7", 400, workers=2)
    pids = [path.read_text() for path in tmp_path.glob("worker-*/pid")]
    assert len(pids) == len(set(pids)) == 3 and result.energy == pytest.approx(find_minimum(EMT(), "Cu7", 400).energy)
    assert [call.info["failed"] for call in result.calls if call.calc is None] == ["the worker died"]


def test_an_unpicklable_calculator_is_explained():
    calculator = ModelCalculator()
    calculator.lock = threading.Lock()
    with pytest.raises(ValueError, match="Factory"):
        find_minimum(calculator, "Ar7", workers=2)


def test_dask_survives_a_killed_worker(tmp_path, capfd):
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options, local_directory=tmp_path) as cluster, Client(cluster) as client:
        victims = list(client.run(os.getpid).values())[:1]

        def kill_one(progress):
            if progress.evaluations > 50 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        result = find_minimum(EMT(), "Cu9", 150, workers=client.get_executor(pure=False), progress=kill_one)
        assert not victims and same_run(result, find_minimum(EMT(), "Cu9", 150))
        command = f"search 13 --budget 500 --json --scheduler {cluster.scheduler_address} --out {tmp_path}/run"
        assert run(command.split()) == 0
    assert json.loads(capfd.readouterr().out)["energy"] == pytest.approx(LJ_MINIMA[13], abs=1e-6)
