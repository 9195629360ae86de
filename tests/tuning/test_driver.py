import math
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import gin
import optuna
import pytest
from optuna.trial import TrialState

from funnel_bo.stopping import LCModelStopper
from funnel_bo.tuning import NoTrialSucceeded, checkpoint, driver, tune_hyperparameters

import tunables
from tunables import BOWL, Model, bowl, descent, send_width


@pytest.fixture(autouse=True)
def configured(in_an_empty_folder):
    gin.parse_config(BOWL)


def facts(study):
    return [(trial.params, trial.value, trial.state, trial.intermediate_values) for trial in study.trials]


def worker(place, calls_until_killed, n_calls):
    return subprocess.Popen([sys.executable, tunables.__file__, place, str(calls_until_killed), str(n_calls)])


def test_the_best_values_stay_bound_and_the_file_reproduces_them():
    gin.finalize()
    study = tune_hyperparameters(bowl, "run", folds_to_tune_on=3)
    assert len(study.trials) == 20 and study.best_value == pytest.approx(bowl(1)) and bowl(1) < 1.001
    gin.clear_config()
    gin.parse_config_file("run/best.gin")
    assert bowl(1) == pytest.approx(study.best_value, abs=1e-12)


@pytest.mark.parametrize("place", ["run", "what? 100%.db", "run.journal", "sqlite:///run.sqlite"])
def test_three_trials_and_then_seven_equal_ten(place):
    tune_hyperparameters(descent, place, n_calls=3)
    resumed = tune_hyperparameters(descent, place, n_calls=10)
    assert facts(resumed) == facts(tune_hyperparameters(descent, n_calls=10))


def test_a_kill_in_the_middle_of_a_trial_loses_nothing():
    assert worker("run", 6, 6).wait() == -9
    folds = []
    resumed = tune_hyperparameters(lambda fold: folds.append(fold) or bowl(fold), "run", n_calls=6, folds_to_tune_on=2)
    assert folds == [1, 0, 1, 0, 1, 0, 1]
    assert facts(resumed) == facts(tune_hyperparameters(bowl, n_calls=6, folds_to_tune_on=2))


def test_interruptions_are_not_held_against_a_trial():
    def interrupted(fold):
        yield 5.0
        raise KeyboardInterrupt

    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            tune_hyperparameters(interrupted, "run")
    assert tune_hyperparameters(descent, "run", n_calls=1).trials[0].state == TrialState.COMPLETE


def test_a_trial_that_keeps_killing_its_process_fails():
    study = tune_hyperparameters(bowl, "run", n_calls=1)
    study.ask(study.trials[0].distributions).set_user_attr("attempts", [0, 0, 0])
    states = [trial.state.name for trial in tune_hyperparameters(bowl, "run", n_calls=3).trials]
    assert states == ["COMPLETE", "FAIL", "COMPLETE"]


def test_four_processes_share_one_study():
    assert [process.wait() for process in [worker("run", -1, 16) for _ in range(4)]] == [0] * 4
    trials = tune_hyperparameters(checkpoint="run", do_tune=False).trials
    assert [trial.state for trial in trials] == [TrialState.COMPLETE] * 16 and len(
        {str(t.params) for t in trials}
    ) == 16
    assert f"Trial {min(trials, key=lambda trial: trial.value).number}," in Path("run/best.gin").read_text()


def test_losing_the_race_to_make_a_servers_tables_is_no_error(monkeypatch):
    def lose_once(url):
        monkeypatch.setattr(checkpoint, "RDBStorage", optuna.storages.RDBStorage)
        raise checkpoint.SQLAlchemyError("the type studydirection already exists")

    monkeypatch.setattr(driver, "checkpoint_at", checkpoint._Server)
    monkeypatch.setattr(checkpoint, "RDBStorage", lose_once)
    assert len(tune_hyperparameters(bowl, "sqlite:///server.db", n_calls=1).trials) == 1


def test_on_a_server_only_a_silent_trial_is_taken_over(monkeypatch):
    monkeypatch.setattr(driver, "checkpoint_at", checkpoint._Server)
    study = tune_hyperparameters(bowl, "sqlite:///server.db", n_calls=1)
    for silence in 1, 1000:
        study.ask(study.trials[0].distributions).set_user_attr("alive_at", time.time() - silence)
    states = [trial.state.name for trial in tune_hyperparameters(bowl, "sqlite:///server.db", n_calls=3).trials]
    assert states == ["COMPLETE", "RUNNING", "COMPLETE"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model/hyperparameter.width = (1, 20)", r"Model.width was \(1, 9\) and is \(1, 20\)"),
        ("model/hyperparameter.kind = 'new'", "Model.kind was not set and is 'new'"),
        ("Model.width = 2", r"Model.width was \(1, 9\) and is 2"),
        ("tune_hyperparameters.folds_to_tune_on = 2", "folds_to_tune_on was 1 and is 2"),
    ],
)
def test_a_changed_space_is_explained_before_training(change, message):
    tune_hyperparameters(bowl, "run", n_calls=2)
    gin.parse_config(change)
    with pytest.raises(ValueError, match=message):
        tune_hyperparameters(lambda _: pytest.fail("trained"), "run")


def test_a_file_that_is_no_study_is_left_alone():
    Path("notes.db").write_text("my notes " * 100)
    with pytest.raises(ValueError, match="notes.db is damaged or is not a study"):
        tune_hyperparameters(bowl, "notes.db")
    assert Path("notes.db").read_text() == "my notes " * 100


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: math.nan, lambda: None, lambda: iter([1.0, math.inf])])
def test_a_failing_trial_does_not_end_the_study_or_come_back(fault):
    gin.parse_config("Model.h = 0.5")
    study = tune_hyperparameters(lambda fold: fault() if Model().width > 5 else bowl(fold))
    assert sorted(trial.params["Model.width"] for trial in study.trials) == list(range(1, 10))
    assert [trial.state for trial in study.trials].count(TrialState.FAIL) == 4 and Model().width == 3


def test_when_every_trial_fails_the_cause_is_raised():
    with pytest.raises(NoTrialSucceeded, match="ZeroDivisionError"):
        tune_hyperparameters(lambda _: 1 / 0, n_calls=4)


def test_a_second_run_tunes_again():
    tune_hyperparameters(bowl, n_calls=4)
    tune_hyperparameters(lambda _: abs(Model().width - 8), n_calls=10)
    assert Model().width == 8


def test_without_tuning_it_binds_the_checkpoints_best_or_a_seeded_point():
    points = [tune_hyperparameters(seed=seed, do_tune=False) and Model().h for seed in (0, 1, 0)]
    assert points[0] == points[2] != points[1]
    best = tune_hyperparameters(bowl, "run", n_calls=5).best_params
    gin.clear_config()
    gin.parse_config(BOWL + "Model.width = 77")
    assert len(tune_hyperparameters(checkpoint="run", do_tune=False).trials) == 5
    assert (Model().h, Model().width) == (best["Model.h"], 77) and "77" not in Path("run/best.gin").read_text().split()


@pytest.mark.parametrize("stopper", ["auto", LCModelStopper(20), None])
def test_the_stopper_saves_steps_on_two_folds(stopper):
    study = tune_hyperparameters(descent, n_calls=12, folds_to_tune_on=2, stopper=stopper)
    steps = sum(len(trial.intermediate_values) for trial in study.trials)
    assert steps < 0.7 * 480 if stopper else steps == 480
    assert len(study.best_trial.intermediate_values) == 40 and study.best_value == pytest.approx(bowl(0.5) + 1 / 20)


def test_a_trial_that_is_slightly_behind_on_one_fold_may_win_on_the_next():
    ends = iter([1.0, 2.0, 1.0, 2.4, 1.01, 1.0])

    def objective(fold):
        end = next(ends)
        return (end + 1 / step for step in range(1, 21))

    assert tune_hyperparameters(objective, n_calls=3, folds_to_tune_on=2).best_trial.number == 2


def test_an_inferred_length_cuts_no_curve_short():
    lengths = iter([10, 10, 15])
    study = tune_hyperparameters(lambda _: iter([-step for step in range(next(lengths))]), n_calls=3)
    assert study.best_value == -14


def test_the_objective_may_prune_itself():
    def objective(fold):
        if Model().h < 0:
            raise optuna.TrialPruned
        return bowl(fold)

    assert TrialState.PRUNED in [trial.state for trial in tune_hyperparameters(objective, n_calls=5).trials]


def test_a_spawned_worker_sees_the_trials_bindings():
    def objective(fold):
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=send_width, args=(theirs,))
        process.start()
        process.join()
        return ours.recv() if ours.poll() else math.nan

    gin.parse_config("model/hyperparameter.width = (50, 90)")
    study = tune_hyperparameters(objective, n_calls=1)
    assert study.best_value == study.best_params["Model.width"]
