"""The reported loss is the one that best.gin gives, and stopping does not lose it."""

import math
import random
from pathlib import Path

import gin
import pytest

from funnel_bo.tuning import tune_hyperparameters

from tunables import BOWL, Model, bowl

RANGE = "model/hyperparameter.class_to_tune = @Model\nmodel/hyperparameter.h = (0.0, 1.0)\n"


def late_drop(fold):
    drop = Model().h
    noise = random.Random(drop)
    for epoch in range(1, 41):
        yield 0.5 + 0.2 * drop + math.exp(-epoch) + noise.gauss(0, 0.003) - (0.6 * drop if epoch > 30 else 0)


def overfit(fold):
    """The lowest loss is at h = 1, and the lowest last one at h = 0."""
    rate = Model().h
    for epoch in range(1, 21):
        yield 0.6 - 0.2 * rate + math.exp(-epoch) + 0.03 * rate * max(epoch - 6, 0)


def rerun(objective):
    gin.clear_config()
    gin.parse_config_file("run-best.gin")
    return objective(0)


@pytest.mark.parametrize("binding", ["", "LCModelStopper.max_steps = 40"])
def test_a_late_drop_is_not_lost(binding):
    gin.parse_config(RANGE + "LCModelStopper.lc_model = 'ilog2'\n" + binding)
    study = tune_hyperparameters(late_drop, "run.journal", n_calls=7)
    assert study.best_value < 0.115 and study.best_value == list(rerun(late_drop))[-1]


@pytest.mark.parametrize(("kind", "summary", "best"), [("last", lambda curve: curve[-1], 0.6), ("max", min, 0.4)])
def test_the_file_gives_the_loss_of_a_curve_that_rises_again(kind, summary, best):
    gin.parse_config(RANGE + f"LCModelStopper.objective_returned = '{kind}'")
    study = tune_hyperparameters(overfit, "run.journal", n_calls=7)
    assert study.best_value == summary(list(rerun(overfit))) == pytest.approx(best, abs=0.02)


def test_a_given_patience_ends_the_best_trial_and_the_file_says_where():
    gin.parse_config(RANGE + "LCModelStopper.max_steps = 20\nLCModelStopper.early_stopping_patience = 3")
    study = tune_hyperparameters(overfit, "run.journal", n_calls=1)
    assert len(study.best_trial.intermediate_values) == 9 and "step 9 of fold 0" in Path("run-best.gin").read_text()


@pytest.mark.parametrize("options", [{"n_calls": 4}, {"do_tune": False, "out": "run-best.gin"}])
def test_the_file_keeps_the_other_bindings_that_the_best_trial_had(options):
    def objective(fold):
        return bowl(fold) + Model().kind

    gin.parse_config(BOWL + "Model.kind = 0")
    tune_hyperparameters(objective, "run.journal", n_calls=2)
    gin.parse_config("Model.kind = 100")
    assert tune_hyperparameters(objective, "run.journal", **options).best_value == rerun(objective)


def test_losses_of_two_kinds_are_not_mixed():
    gin.parse_config(RANGE)
    tune_hyperparameters(overfit, "run.journal", n_calls=1)
    gin.parse_config("LCModelStopper.objective_returned = 'max'")
    with pytest.raises(ValueError, match="objective_returned = 'last'"):
        tune_hyperparameters(overfit, "run.journal")


def test_a_list_of_losses_is_not_cut():
    gin.parse_config(RANGE)
    ends = iter([1.0, 1.0, -9.0])
    assert tune_hyperparameters(lambda _: [3 - (end := next(ends))] * 19 + [end], n_calls=3).best_value == -9
