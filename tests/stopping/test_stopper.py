import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from funnel_bo.stopping import LCModelStopper, Reason
from funnel_bo.stopping.families import FAMILIES

Z = np.arange(1.0, 41)


def curve(top, knee=4.0, seed=0):
    return top * Z / (Z + knee) + np.random.default_rng(seed).normal(0, 0.001, len(Z))


def run(stopper, values):
    trial = stopper.next_trial()
    for step, value in enumerate(values, 1):
        trial.observe(step, value)
        if trial.stop():
            break
    return trial


def after_one(values, **options):
    stopper = LCModelStopper(40, **options)
    assert run(stopper, values).reason == Reason.MAX_STEPS
    return stopper


def test_a_worse_curve_stops_and_a_better_one_goes_on():
    stopper = after_one(curve(0.8))
    worse = run(stopper, curve(0.5, seed=1))
    assert worse.stop() is True and (worse.step, worse.reason) == (4, Reason.FORECAST)
    assert run(stopper, curve(0.85, seed=2)).step == 40


def test_a_slow_starter_that_will_win_goes_on():
    assert run(after_one(curve(0.7, knee=2)), curve(1.1, knee=10, seed=1)).step == 40


def test_a_jump_that_the_best_trial_made_is_expected_of_others():
    jump = 0.2 * (Z > 25)
    assert run(after_one(curve(0.6) + jump), curve(0.62, seed=1) + jump).step == 40


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"min_steps": 9}, 9),
        ({"min_obs_to_fit_lc_model": 7}, 7),
        ({"min_obs_to_fit_lc_model": 1}, 4),
        ({"reduction_factor": 3}, 9),
        ({"reduction_factor": 2, "min_steps": 2}, 5),
        ({"prob_promotion": 1.0}, 40),
    ],
)
def test_the_first_step_that_can_stop(options, step):
    assert run(after_one(curve(0.8), **options), curve(0.3)).step == step


def test_a_checkpoint_between_two_budgets_counts():
    trial = after_one(curve(0.8), reduction_factor=3).next_trial()
    stops = [trial.observe(step, curve(0.3)[step - 1]) or trial.stop() for step in (2, 4, 6, 8, 10)]
    assert stops == [False] * 4 + [True]


@pytest.mark.parametrize(("patience", "step"), [(3, 5), (0.25, 12), (0.001, 3), (1, 3), (1.0, 40)])
def test_patience(patience, step):
    trial = run(LCModelStopper(40, early_stopping_patience=patience), [0.1] + [0.5] * 39)
    assert (trial.step, trial.reason) == (step, Reason.CONVERGED if step < 40 else Reason.MAX_STEPS)


def test_a_converged_trial_may_be_the_best():
    stopper = LCModelStopper(40, early_stopping_patience=0.25)
    assert run(stopper, np.minimum(curve(1.2), 0.7)).reason == Reason.CONVERGED
    assert stopper.best_finished == 0.7 and run(stopper, curve(0.3)).reason == Reason.FORECAST


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_objective_stops_at_once_and_is_never_the_best(value):
    stopper = LCModelStopper(40, min_steps=10)
    assert (run(stopper, [0.9, value, 1.0]).step, stopper.best_finished) == (2, None)


@pytest.mark.parametrize(("others", "value", "stops"), [(9, -9.0, False), (10, -0.46, True), (10, -0.44, False)])
def test_outliers(others, value, stops):
    stopper = LCModelStopper(40)
    for index in range(others):  # quartiles 0.225 and 0.675, so the fence is at -0.45
        stopper.next_trial().observe(1, index / 10)
    assert run(stopper, [value]).stop() is stops


@pytest.mark.parametrize(("kind", "expected"), [("last", 0.3), ("max", 0.5), ("alc", 0.2 + 2 * 0.5 + 6 * 0.3)])
def test_objective_returned(kind, expected):
    stopper = LCModelStopper(10, objective_returned=kind)
    for step, value in (1, 0.2), (2, 0.5), (4, 0.3):
        stopper.observe(step, value)
    stopper.observations[1].clear()
    assert stopper.objective == pytest.approx(expected) and stopper.observations == [[1, 2, 4], [0.2, 0.5, 0.3]]


def test_a_subclass_transforms_what_is_observed():
    class Losses(LCModelStopper):
        def transform_objective(self, objective):
            return -objective

    assert run(Losses(40), [3.0, 2.0]).observations[1] == [-3.0, -2.0]


def test_json_restores_the_decisions():
    stopper = after_one(curve(0.8), lc_model="pow3", random_state=np.random.default_rng(3))
    run(stopper, [math.nan])
    trial = run(stopper, curve(0.79, seed=1)[:3])
    copy = LCModelStopper.from_json(json.loads(json.dumps(trial.to_json(), allow_nan=False)))
    for each in trial, copy:
        each.observe(4, curve(0.79, seed=1)[3])
        each.stop()
    assert copy.to_json() == trial.to_json() and np.array_equal(copy.forecast.draws, trial.forecast.draws)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_steps", 0),
        ("max_steps", "many"),
        ("min_steps", 41),
        ("lc_model", "mmf5"),
        ("min_obs_to_fit_lc_model", 0),
        ("min_done_for_outlier_detection", -1),
        ("iqr_factor_for_outlier_detection", -1),
        ("prob_promotion", 1.5),
        ("early_stopping_patience", 0),
        ("early_stopping_patience", 2.5),
        ("reduction_factor", 0.5),
        ("objective_returned", "min"),
        ("random_state", -1),
    ],
)
def test_bad_parameters(name, value):
    with pytest.raises(ValueError, match=name):
        LCModelStopper(**{"max_steps": 40, name: value})


def test_a_bad_observation_changes_nothing():
    trial = run(LCModelStopper(40), [0.1, 0.2])
    with pytest.raises(ValueError, match="next_trial"):
        trial.observe(1, 0.3)
    with pytest.raises(TypeError, match="objective"):
        trial.observe(3, "high")
    assert trial.observations == [[1, 2], [0.1, 0.2]]


@pytest.mark.filterwarnings("error")
@given(
    st.lists(st.lists(st.floats(), min_size=6, max_size=6), min_size=3, max_size=3),
    st.sampled_from(list(FAMILIES)),
    st.sampled_from([6, None]),
)
def test_any_numbers_give_a_decision(curves, family, patience):
    stopper = LCModelStopper(6, lc_model=family, early_stopping_patience=patience, min_done_for_outlier_detection=1)
    assert all(run(stopper, values).stop() is True for values in curves)
