"""The ledger, the budget and the time."""

import errno
import os
import signal
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest

from funnel_bo.oracle.ledger import Ledger
from funnel_bo.potentials import LennardJones
from funnel_bo.rff import RFFModel
from funnel_bo.runs import folder
from funnel_bo.runs.driver import start_run
from funnel_bo.search import RunNotSaved, find_minimum

from calculators import Troubled
from clusters import ModelCalculator, same_run, true_energy


def direct(calculator, composition, budget, **options):
    return find_minimum(calculator, composition, budget, learn=False, **options)


def paid(log="calls.log"):
    return Path(log).stat().st_size


def test_every_call_is_in_the_ledger_before_the_next_is_made():
    class Checking(ModelCalculator):
        def calculate(self, *arguments):
            ledger = Path("run/calls.extxyz")
            recorded.append(ledger.read_text().count("Properties") if ledger.exists() else 0)
            super().calculate(*arguments)

    recorded = []
    result = direct(Checking(fault="raise"), "Ar5", 120, out="run")
    frames = ase.io.read("run/calls.extxyz", ":")
    assert recorded == list(range(result.evaluations)) and frames == result.calls
    failed = [frame.info["failed"] for frame in frames if frame.calc is None]
    assert len(failed) > 3 and set(failed) == {"RuntimeError: SCF did not converge"}
    for frame, call in zip(frames, result.calls, strict=True):
        if frame.calc is not None:
            assert frame.get_potential_energy() == call.get_potential_energy() == pytest.approx(true_energy(frame))
            assert np.array_equal(frame.get_forces(), call.get_forces())


@pytest.mark.filterwarnings("ignore")
def test_a_model_can_be_fitted_to_a_ledger_with_failures():
    result = direct(ModelCalculator(sigma=2.5, fault="raise"), "Ar3", 60, out="run")
    model = RFFModel.fit(ase.io.read("run/calls.extxyz", ":"), n_features=50, steps=3)
    assert float(model(result.atoms.positions)) == pytest.approx(-3, abs=0.3)


def test_extending_a_run_pays_for_nothing_twice_and_counts_everything():
    energies = []
    for budget in (200, 300, 400, 500):
        calculator = ModelCalculator()
        before = len(ase.io.read("run/calls.extxyz", ":")) if energies else 0
        result = direct(calculator, "Ar19", budget, out="run", resume=True)
        assert budget - 60 < before + calculator.calls == result.evaluations == len(result.calls) <= budget
        energies.append(result.energy)
    assert np.diff(energies).max() < 1e-9
    shapes = {(call.positions - call.positions.mean(0)).round(9).tobytes() for call in result.calls}
    assert len(shapes) == result.evaluations


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_at_random_moments_a_run_ends_as_the_unbroken_one(monkeypatch):
    """The moments are in CPU time, whose timer ends a process as abruptly as SIGKILL."""

    def search(name):
        return direct(Troubled(f"{name}.log"), "Cu3Au3", 250, out=name, resume=True)

    monkeypatch.setattr(folder, "_CHECKPOINT_SECONDS", 0.05)
    search("warming")
    started = time.process_time()
    unbroken = search("unbroken")
    seconds = time.process_time() - started
    kills = 0
    for moment in np.random.default_rng(0).uniform(0, 0.3 * seconds, 20):
        if (child := os.fork()) == 0:
            try:
                signal.setitimer(signal.ITIMER_PROF, moment)
                search("killed")
            finally:
                os._exit(0)
        kills += os.WIFSIGNALED(os.waitpid(child, 0)[1])
    result = search("killed")
    assert kills >= 5 and unbroken.evaluations <= paid("killed.log") <= unbroken.evaluations + kills
    assert [call.positions.tolist() for call in result.calls] == [call.positions.tolist() for call in unbroken.calls]
    assert [each.energy for each in result.isomers] == pytest.approx([each.energy for each in unbroken.isomers], 1e-12)


def test_no_call_is_begun_once_the_time_is_up(monkeypatch):
    """The clock is the number of calls."""
    for seconds in (5, 20, 40, 150):
        calculator = ModelCalculator()
        monkeypatch.setattr(time, "monotonic", lambda calculator=calculator: float(calculator.calls))
        result = direct(calculator, "Ar38", None, seconds=seconds)
        assert result.stopped_by == "seconds" and 0.9 * seconds <= result.evaluations == calculator.calls <= seconds
        assert true_energy(result.atoms) == pytest.approx(result.energy)


def test_a_budget_in_seconds_on_a_built_in_potential():
    result = find_minimum(LennardJones(), 31, seconds=0.2)
    assert result.stopped_by == "seconds" and result.seconds >= 0.2 and result.calls == []


def test_a_ledger_that_cannot_be_written_ends_the_run_at_once(monkeypatch):
    def opened(ledger, path):
        if len(ledger.calls) > 70:
            raise OSError(errno.ENOSPC, "No space left on device")
        return really_opened(ledger, path)

    really_opened = Ledger._opened
    with monkeypatch.context() as patch, pytest.raises(RunNotSaved, match="No space") as failure:
        patch.setattr(Ledger, "_opened", opened)
        direct(calculator := ModelCalculator(), "Ar13", 300, out="run")
    assert calculator.calls == len(failure.value.result.calls) == 71
    result = direct(ModelCalculator(), "Ar13", 300, out="run", resume=True)
    assert [call.info["call"] for call in ase.io.read("run/calls.extxyz", ":")] == list(
        range(1, result.evaluations + 1)
    )


def test_a_caller_can_own_the_loop():
    with start_run(LennardJones(), 20, 600) as run:
        counts = []
        while run.step():
            counts.append(run.progress.evaluations)
        result = run.finish()
    assert len(counts) > 3 and counts == sorted(counts) and same_run(result, find_minimum(LennardJones(), 20, 600))
