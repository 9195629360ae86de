"""Races, signals, full disks and objectives that misbehave."""

import errno
import os
import signal
import sqlite3
import sys
import weakref
from contextlib import closing
from pathlib import Path

import gin
import numpy as np
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from funnel_bo.tuning import NoTrialSucceeded, checkpoint, read_config, tune_hyperparameters

from tunables import BOWL, bowl, descent

JOURNAL = Path("run.journal")


@pytest.fixture(autouse=True)
def configured(in_an_empty_folder):
    gin.parse_config(BOWL)


def tune(objective=bowl, n_calls=2, **options):
    return tune_hyperparameters(objective, JOURNAL, n_calls=n_calls, n_initial_points=9, **options)


def states(study):
    return [trial.state.name for trial in study.trials]


def test_a_trial_that_ends_just_before_its_lock_is_tested_is_left_alone(monkeypatch):
    other = tune(n_calls=1)
    running = other.ask(other.trials[0].distributions)
    monkeypatch.setattr(checkpoint._File, "is_abandoned", lambda *_: bool(other.tell(running, 7.0)))
    study = tune(n_calls=3)
    assert states(study) == ["COMPLETE"] * 3 and study.trials[1].value == 7


def test_a_trial_that_another_worker_finishes_does_not_end_this_one():
    other = tune(n_calls=1)

    def objective(fold):
        if len(other.trials) == 2:
            other.tell(1, 7.0)
        return bowl(fold)

    assert states(tune(objective, 3)) == ["COMPLETE"] * 3


@pytest.mark.parametrize("missing", [1, 20, 300, 700])
def test_a_journal_with_a_torn_end_goes_on(missing):
    values = [trial.value for trial in tune().trials]
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-missing])
    tune(n_calls=3)
    study = tune(do_tune=False)
    assert [trial.value for trial in study.trials[:2]] == values and states(study) == ["COMPLETE"] * 3


def test_a_journal_that_was_appended_to_after_a_tear_goes_on():
    tune()
    whole = JOURNAL.read_bytes()
    JOURNAL.write_bytes(whole[:-20] + whole.splitlines(keepends=True)[0] * 2)
    assert states(tune(n_calls=3)) == ["COMPLETE"] * 3


@pytest.mark.parametrize("name", ["train.log", "results.db"])
def test_another_programs_file_is_not_written_to(name):
    if name == "train.log":
        Path(name).write_text("epoch 1")
    else:
        with closing(sqlite3.connect(name)) as database:
            database.execute("CREATE TABLE studies (patient)")
    before = Path(name).read_bytes()
    with pytest.raises(ValueError, match="is not a study"):
        tune_hyperparameters(bowl, name)
    assert Path(name).read_bytes() == before


def test_a_full_disk_under_sqlite_is_named_and_fails_no_trial(monkeypatch):
    tune_hyperparameters(bowl, "run", n_calls=1)
    connect = sqlite3.connect

    def without_room(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")  # that is, no more than it has
        return database

    with monkeypatch.context() as patch, pytest.raises(OSError, match="database or disk is full"):
        patch.setattr(sqlite3, "connect", without_room)
        tune_hyperparameters(lambda _: iter(np.linspace(9, 8, 1000)), "run", n_calls=2)
    assert states(tune_hyperparameters(bowl, "run", n_calls=2)) == ["COMPLETE"] * 2


def test_a_failed_write_of_a_step_is_no_fault_of_the_trials(monkeypatch):
    append = JournalFileBackend.append_logs

    def full_at_a_step(journal, logs):
        if "step" in logs[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(journal, logs)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(JournalFileBackend, "append_logs", full_at_a_step)
        tune(descent)
    assert states(tune(descent)) == ["COMPLETE"] * 2


@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, 143), (lambda *_: sys.exit(0), 0)])
def test_a_queue_may_end_one_fold_many_times(handler, status):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        for _ in range(4):
            with pytest.raises(SystemExit) as ending:
                tune(lambda _: signal.raise_signal(signal.SIGTERM))
            assert ending.value.code == status and signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, before)
    assert states(tune()) == ["COMPLETE"] * 2


def test_an_objective_that_exits_fails_its_trial():
    with pytest.raises(NoTrialSucceeded, match=r"all 2 trials failed.*sys.exit\(0\)"):
        tune(lambda _: sys.exit(0))


def test_a_module_that_exits_on_import_is_named(monkeypatch):
    Path("leaves_at_once.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(ValueError, match="sys.exit"):
        read_config(bindings=["import leaves_at_once"])


def test_an_objective_may_change_directory():
    Path("work").mkdir()
    study = tune(lambda fold: os.chdir("work") or bowl(fold), out="results/best.gin")
    assert states(study) == ["COMPLETE"] * 2 and Path("results/best.gin").exists()


def test_a_study_remembers_its_seed():
    tune(seed=5)
    unbroken = tune_hyperparameters(bowl, seed=5, n_calls=4, n_initial_points=9)
    assert [trial.params for trial in tune(n_calls=4).trials] == [trial.params for trial in unbroken.trials]


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_trial_without_memory_leaves_no_array_behind(has_cycle):
    arrays = []
    were_alive = []

    def objective(fold):
        were_alive.append(any(array() is not None for array in arrays))
        model = [np.zeros(9)]
        model.append(model if has_cycle else None)
        arrays.append(weakref.ref(model[0]))
        yield 1.0
        if len(arrays) == 1:
            raise RuntimeError("out of memory")

    assert tune(objective).trials[0].state == TrialState.FAIL and were_alive == [False, False]
