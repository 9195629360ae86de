import csv
import errno
import itertools
import json
import os
import signal

import numpy as np
import pytest
from ase.calculators.emt import EMT

from funnel_bo.potentials import LennardJones, Morse
from funnel_bo.runs import folder
from funnel_bo.search import RunNotSaved, SearchInterrupted, find_minimum
from funnel_bo.structure import read_structures

from clusters import ModelCalculator, same_run, true_energy


def search(budget=2000, **options):
    return find_minimum(LennardJones(), 31, budget, seed=3, **options)


def test_the_folder_holds_the_ranked_isomers(tmp_path):
    result = search(out=tmp_path)
    frames = read_structures(tmp_path / "isomers.extxyz")
    rows = list(csv.DictReader((tmp_path / "isomers.csv").read_text().splitlines()))
    energies = [float(row["energy"]) for row in rows]
    assert len(rows) > 5 and energies == sorted(energies) and np.diff(energies).min() > 1e-6
    assert [true_energy(frame) for frame in frames] == pytest.approx(energies, abs=1e-6)
    assert true_energy(read_structures(tmp_path / "best.extxyz")[0]) == pytest.approx(result.energy, abs=1e-6)
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["seed"] == 3
    assert (tmp_path / "figure.png").exists() and same_run(result, search())


@pytest.mark.parametrize("first_budget", [150, 900, 2000])
def test_a_run_resumed_with_more_budget_equals_an_unbroken_one(first_budget, tmp_path):
    search(first_budget, out=tmp_path)
    assert same_run(search(out=tmp_path, resume=True), search())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_wave_stops_cleanly_and_an_alloy_resumes_exactly(number, tmp_path):
    def interrupt(progress):
        if progress.evaluations > 120:
            signal.raise_signal(number)

    def alloy(**options):
        return find_minimum(EMT(), "Cu3Au3", 250, learn=False, **options)

    with pytest.raises(SearchInterrupted) as stop:
        alloy(out=tmp_path, progress=interrupt)
    assert (stop.value.signal_number, stop.value.result.stopped_by) == (number, "interrupt")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert same_run(alloy(out=tmp_path, resume=True), alloy())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_built_in_run_that_is_killed_while_writing_resumes_exactly(tmp_path, monkeypatch):
    unbroken = search()
    monkeypatch.setattr(folder.RunFolder, "checkpoint_is_due", True)
    lowest = np.inf
    for fatal in (1, 2, 3, 5, 8):
        if (child := os.fork()) == 0:
            try:
                renames = itertools.count(1)
                replace = os.replace
                os.replace = lambda *paths: os._exit(9) if next(renames) == fatal else replace(*paths)  # noqa: B023
                search(out=tmp_path, resume=True)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        if (tmp_path / "best.extxyz").exists():
            before = lowest
            lowest = true_energy(read_structures(tmp_path / "best.extxyz")[0])
            assert lowest <= before + 1e-6
    assert same_run(search(out=tmp_path, resume=True), unbroken)


def test_a_truncated_checkpoint_falls_back_on_the_previous_one(tmp_path):
    saved = search(1200, out=tmp_path)
    os.truncate(tmp_path / "checkpoint.zip", 500)
    assert search(100, out=tmp_path, resume=True).energy == pytest.approx(saved.energy, abs=1e-6)
    assert same_run(search(out=tmp_path, resume=True), search())
    for name in ("checkpoint.zip", "checkpoint.previous.zip"):
        os.truncate(tmp_path / name, 500)
    with pytest.raises(ValueError, match="damaged.*start a new run"):
        search(out=tmp_path, resume=True)


def test_a_full_disk_loses_neither_the_saved_run_nor_the_result(tmp_path, monkeypatch):
    search(500, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunNotSaved, match="No space left") as failure:
        find_minimum(
            LennardJones(),
            31,
            2000,
            3,
            out=tmp_path,
            resume=True,
            progress=lambda _: patch.setattr(os, "fsync", full),
        )
    assert same_run(failure.value.result, search())
    assert all(path.read_bytes() == before[path] for path in tmp_path.glob("*.extxyz"))
    assert same_run(search(out=tmp_path, resume=True), search())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"composition": "Ar8"}, "composition is Ar7, not Ar8"),
        ({"potential": Morse()}, "potential is ModelCalculator"),
        ({"potential": ModelCalculator(epsilon=1.01)}, "another potential"),
        ({"seed": 1}, "seed is 0"),
    ],
)
def test_a_run_is_never_overwritten_or_mixed_with_another(change, message, tmp_path):
    arguments = {
        "potential": ModelCalculator(),
        "composition": "Ar7",
        "budget": 150,
        "learn": False,
        "out": tmp_path,
        "resume": True,
    }
    find_minimum(**arguments)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(ValueError, match=message):
        find_minimum(**arguments | change)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with folder.RunFolder(tmp_path), pytest.raises(ValueError, match="another search is running"):
        search(out=tmp_path, resume=True)


def test_earlier_runs_merge_and_are_ranked_by_a_second_potential(tmp_path):
    runs = [find_minimum(LennardJones(), 38, 1500, seed, out=tmp_path / str(seed)) for seed in range(2)]
    starts = [tmp_path / "0", str(tmp_path / "1" / "isomers.extxyz")]
    assert find_minimum(LennardJones(), 38, 700, start=starts).energy <= min(run.energy for run in runs) + 1e-6
    assert find_minimum(Morse(14), 38, 1500, start=starts).energy == pytest.approx(-144.321054, abs=1e-5)
