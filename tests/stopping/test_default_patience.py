import json

import numpy as np
import pytest

from funnel_bo.stopping import LCModelStopper, Reason
from funnel_bo.stopping.history import Curve

Z = np.arange(1, 41)


def replay(curves, **options):
    stopper = LCModelStopper(len(curves[0]), **options)
    trials = []
    for curve in curves:
        trials.append(trial := stopper.next_trial())
        for step, value in enumerate(curve, 1):
            trial.observe(step, value)
            if trial.stop():
                break
    return trials


def noisy(values, seed=0):
    return values + np.random.default_rng(seed).normal(0, 0.003, np.shape(values))


def test_a_dip_ends_a_lone_trial_only_under_a_given_patience():
    dip = [0.05, 0.12, 0.22, 0.17, 0.14, 0.15, 0.18, 0.19, 0.2, *np.linspace(0.27, 0.46, 16)]
    assert replay([dip])[0].objective == 0.46
    (old,) = replay([dip], early_stopping_patience=0.25)
    assert (old.step, old.reason) == (9, Reason.CONVERGED)


@pytest.mark.parametrize("kind", ["last", "max", "alc"])
def test_the_chosen_trial_ran_to_its_end(kind):
    rng = np.random.default_rng(1)
    walks = rng.normal(0, 1, (24, 8)).cumsum(1) + rng.normal(0, 2, (24, 1))
    trials = replay(walks, objective_returned=kind, min_done_for_outlier_detection=3, lc_model="lin2")
    assert max(trials, key=lambda trial: trial.objective).step == 8
    assert sum(trial.step for trial in trials) < 0.75 * walks.size


@pytest.mark.parametrize("schedule", [Z > 30, Z > 22, Z > 36, (Z / 40) ** 4], ids=["30", "22", "36", "smooth"])
@pytest.mark.parametrize("drops", [(0.4, 0.9, 1.0), (0.6, 0.2, 1.0)])
def test_the_slowest_start_wins_after_a_late_drop(schedule, drops):
    curves = noisy(np.array([drop * (0.6 * schedule - 0.2) - np.exp(-Z) for drop in drops]))
    assert replay(curves, lc_model="ilog2")[-1].step == 40


def test_a_late_drop_that_keeps_the_order_is_not_waited_for():
    curves = noisy(np.array([level + 0.3 * (Z > 30) - np.exp(-Z) for level in (0.5, 0.45, 0.3)]))
    assert [trial.step for trial in replay(curves)] == [40, 40, 4]


def test_late_drops_of_unlike_sizes_are_waited_for():
    curves = [level + drop * (Z > 30) - np.exp(-Z) for level, drop in [(0.5, 0.3), (0.45, 0.1), (0.3, 0.6)]]
    assert replay(noisy(np.array(curves)), lc_model="ilog2")[-1].step == 40


def test_with_max_a_high_peak_beats_a_high_end():
    steady = 0.7 * Z / (Z + 2)
    peaked = 0.9 * Z / (Z + 2) - 0.0006 * Z**2
    trials = replay([steady, peaked, 0.4 * steady], objective_returned="max")
    assert [trial.step for trial in trials] == [40, 40, 4] and trials[2].best_finished == peaked.max()


def test_with_alc_the_value_to_beat_is_the_area():
    first, second = replay([np.sqrt(Z), -Z], objective_returned="alc")
    assert second.best_finished == pytest.approx(np.sqrt(Z[:-1]).sum()) == first.objective


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e3, -5e3)])
def test_decisions_depend_on_neither_unit_nor_offset(scale, shift):
    rng = np.random.default_rng(2)
    curves = noisy(rng.random((14, 1)) * Z[:10] / (Z[:10] + rng.uniform(1, 4, (14, 1))))
    steps = [[trial.step for trial in replay(each, lc_model="ilog2")] for each in (curves, scale * curves + shift)]
    assert steps[0] == steps[1] and min(steps[0]) < 10


def test_among_many_trials_a_flat_laggard_stops_before_the_first_fit():
    history = [(Z, top * Z / (Z + 2)) for top in np.linspace(0.1, 1, 10)]
    for options, reason in [({}, Reason.OUTLIER), ({"early_stopping_patience": 0.25}, None), ({"min_steps": 3}, None)]:
        trial = LCModelStopper(40, **options).with_history(history)
        trial.observe(1, 0.04)
        trial.observe(2, 0.04)
        trial.stop()
        assert trial.reason == reason


def test_a_pruned_curve_is_never_the_one_to_beat_even_after_json():
    stopper = LCModelStopper(40).with_history([(Z, 0.01 * Z)], pruned=[([1, 2], [8.0, 9.0])])
    restored = LCModelStopper.from_json(json.loads(json.dumps(stopper.to_json())))
    assert stopper.best_finished == restored.best_finished == 0.4 and restored.early_stopping_patience is None


@pytest.mark.parametrize(("state", "message"), [({"format_version": 9}, "upgrade"), ({"format_version": 2}, "curve")])
def test_a_state_that_cannot_be_read_is_named(state, message):
    with pytest.raises(ValueError, match=message):
        LCModelStopper(40, state=state)


def test_a_curve_interpolates_as_numpy_does():
    steps = [2, 3, 7]
    values = [1.0, -2.0, 5.0]
    points = np.linspace(0, 9, 19)
    assert [Curve(steps, values, values).at(x) for x in points] == pytest.approx(np.interp(points, steps, values))
