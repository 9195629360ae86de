import json
import signal
import sys
from itertools import pairwise
from pathlib import Path

import gin
import optuna
import pytest
from optuna.distributions import FloatDistribution

from funnel_bo.cli.tuning_figure import draw_trials

from tunables import BOWL


@gin.configurable
def terminated_objective(fold):
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def tune(command, monkeypatch):
    def in_a_fresh_configuration(options):
        gin.clear_config()
        return command(f"tune a.gin {options}")

    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("wanders.py").write_text(
        "import os, gin, tunables\nos.makedirs('elsewhere', exist_ok=True)\nos.chdir('elsewhere')\n"
        "wander = gin.configurable('wander')(lambda fold: os.chdir('..') or tunables.bowl(fold))"
    )
    Path("a.gin").write_text(BOWL + "tune_hyperparameters.n_calls = 1")
    yield in_a_fresh_configuration
    gin.clear_config()


def test_results_go_where_they_were_asked_for_wherever_the_program_goes(tune):
    status, out, _ = tune("--out run --json -hp 'import wanders' tune_hyperparameters.objective=@wander")
    assert status == 0 and Path(json.loads(out)["bindings"]).exists() and len(list(Path("run").glob("[bst]*"))) == 3


def test_a_queues_signal_says_how_to_go_on(tune):
    status, _, error = tune("--out run --checkpoint a.journal -hp tune_hyperparameters.objective=@terminated_objective")
    assert status == 143 and "--resume" in error


@pytest.mark.parametrize(("file", "options"), [("best.gin", "--resume"), ("study.db", "--checkpoint other.db")])
def test_another_studys_results_are_not_overwritten(tune, file, options):
    Path("run").mkdir()
    Path("run", file).write_text("kept")
    status, _, error = tune(f"--out run {options}")
    assert status == 2 and "another study" in error and Path("run", file).read_text() == "kept"


@pytest.mark.parametrize(("low", "high"), [(16, 128), (1e-9, 1.0), (100, 140)])
def test_the_figure_has_legible_labels_and_marks_stopped_trials(low, high):
    study = optuna.create_study()
    space = {"width": FloatDistribution(low, high, log=True)}
    for width, state in (low, "COMPLETE"), (high, "PRUNED"):
        facts = {"params": {"width": width}, "distributions": space, "intermediate_values": {1: 2.0, 2: 1.0}}
        study.add_trial(optuna.create_trial(state=optuna.trial.TrialState[state], value=1.0, **facts))
    figure = draw_trials(study)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[2].get_xticklabels(which="both") if label.get_text()]
    assert len(boxes) >= 3 and all(left.x1 < right.x0 for left, right in pairwise(boxes))
    complete, stopped, _ = figure.axes[0].lines
    assert complete.get_marker() != stopped.get_marker() and "when stopped" in stopped.get_label()
