import numpy as np
import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

from funnel_bo.tuning import LCModelPruner, LogEISampler, gp
from funnel_bo.tuning.cube import Cube

RNG = np.random.default_rng(0)
X = RNG.random((25, 3))
Y = np.sin(6 * X[:, 0]) + X[:, 1] + RNG.normal(0, 0.05, 25)


def sklearn_gp(lengths, variance, noise_var):
    kernel = ConstantKernel(variance) * Matern(lengths, nu=2.5) + ConstantKernel(1.0)
    return GaussianProcessRegressor(kernel, alpha=noise_var, optimizer=None).fit(X, Y)


def test_the_gp_and_its_fit_agree_with_scikit_learn():
    data = torch.from_numpy(X), torch.from_numpy(Y), torch.zeros(25, dtype=torch.float64)
    kernel = gp.fit_kernel(*data, torch.ones(3, dtype=torch.bool))
    points = RNG.random((4, 3))
    posterior = gp.CubeGP(kernel, *data).posterior(torch.from_numpy(points))
    fitted = np.log([*kernel.lengths, kernel.variance, kernel.noise_var])
    mean, covariance = sklearn_gp(kernel.lengths.numpy(), kernel.variance, kernel.noise_var).predict(
        points, return_cov=True
    )
    assert np.allclose(posterior.mean[:, 0], mean) and np.allclose(posterior.covariance_matrix, covariance)
    centre = np.log([gp._LENGTH * 3**0.5] * 3 + [1, gp._NOISE_VAR])
    width = np.array([gp._LENGTH_WIDTH] * 3 + [gp._VARIANCE_WIDTH, gp._NOISE_WIDTH])

    def loss(logs):
        evidence = sklearn_gp(np.exp(logs[:3]), *np.exp(logs[3:])).log_marginal_likelihood_value_
        return 0.5 * (((logs - centre) / width) ** 2).sum() - evidence

    assert loss(fitted) < minimize(loss, centre).fun + 0.01 and kernel.lengths.argsort().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "distribution",
    [
        IntDistribution(-3, 9, step=4),
        IntDistribution(1, 12, log=True),
        FloatDistribution(0, 1, step=0.1),
        CategoricalDistribution([10, 0.5, 3]),
        CategoricalDistribution(["a", None, 2]),
    ],
)
def test_a_discrete_axis_holds_exactly_its_values(distribution):
    cube = Cube.of({"x": distribution})
    values = [cube.decode(row) for row in cube.all_points()]
    assert len({value["x"] for value in values}) == cube.size and np.allclose(cube.encode(values), cube.all_points())
    assert {cube.decode(row)["x"] for row in np.linspace(0, 1, 200)[:, None]} == {value["x"] for value in values}


@pytest.mark.parametrize("sign", [1, -1])
def test_it_finds_the_optimum_of_a_mixed_space(sign):
    def objective(trial):
        rate = trial.suggest_float("rate", 1e-5, 1, log=True)
        kind = trial.suggest_categorical("kind", [*"abc"])
        extra = trial.suggest_float("extra", 0, 0.01) if kind == "a" else 0
        return sign * ((np.log10(rate) + 3) ** 2 + abs(trial.suggest_int("depth", 1, 8) - 6) + (kind != "b") + extra)

    study = optuna.create_study(sampler=LogEISampler(), direction="minimize" if sign > 0 else "maximize")
    study.optimize(objective, 30)
    assert abs(study.best_value) < 0.01


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_no_discrete_point_is_repeated(n_jobs):
    space = {"a": IntDistribution(1, 4), "b": CategoricalDistribution(["x", "y", "z"])}
    study = optuna.create_study(sampler=LogEISampler(search_space=space))
    study.optimize(
        lambda t: t.suggest_int("a", 1, 4) + len(t.suggest_categorical("b", [*"xyz"])), 12 * (4 - n_jobs), n_jobs=n_jobs
    )
    assert len({str(trial.params) for trial in study.trials}) == len(study.trials) == 12


def asked_after(outcomes, count=1):
    space = {"x": FloatDistribution(0, 1)}
    study = optuna.create_study(sampler=LogEISampler(0))
    for x, outcome in outcomes.items():
        study.add_trial(optuna.create_trial(params={"x": x}, distributions=space, **outcome))
    return [study.ask(space).params["x"] for _ in range(count)]


SLOPE = {x: {"value": 1 - x, "intermediate_values": {1: 2 - x, 2: 1 - x}} for x in (0.0, 0.2, 0.4, 0.5)}


@pytest.mark.parametrize(
    "outcome", [{"state": TrialState.FAIL}, {"state": TrialState.PRUNED, "intermediate_values": {1: 3}}]
)
def test_it_learns_from_failed_and_stopped_trials(outcome):
    assert asked_after(SLOPE)[0] > 0.6 > asked_after(SLOPE | dict.fromkeys((0.6, 0.7, 0.85, 1.0), outcome))[0]


def test_running_trials_are_not_crowded():
    assert np.diff(sorted(asked_after(SLOPE, 3))).min() > 0.02


@pytest.mark.parametrize(("sign", "first"), [(1, 0), (-1, 1)])
@pytest.mark.parametrize(("patience", "last"), [(0.25, 4), (None, 5)])  # the default gives a steep riser a step more
def test_the_pruner_alone(sign, first, patience, last):
    tops = [0.8, 0.4, 0.9, 2.0, 0.91]

    def objective(trial):
        for step in range(30):
            value = sign * min(tops[trial.number] * (step + 1) / (step + 4), 1.0)
            trial.report(value, step + first)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    pruner = LCModelPruner(30, early_stopping_patience=patience)
    study = optuna.create_study(direction="maximize" if sign > 0 else "minimize", pruner=pruner)
    study.optimize(objective, len(tops))
    # The fourth converges at once, but is the best; the fifth is then hopeless.
    assert [len(trial.intermediate_values) for trial in study.trials] == [30, 4, 30, 30, last]
    assert study.best_trial.number == 3


def test_a_study_too_long_to_model_whole_still_homes_in():
    space = dict.fromkeys("abc", FloatDistribution(0, 1))
    study = optuna.create_study(sampler=LogEISampler())
    for x in np.random.default_rng(1).random((900, 3)):
        params = dict(zip(space, x, strict=True))
        study.add_trial(optuna.create_trial(params=params, distributions=space, value=((x - 0.3) ** 2).sum()))
    assert sum((value - 0.3) ** 2 for value in study.ask(space).params.values()) < study.best_value


def test_diverged_trials_do_not_hide_the_minimum():
    def objective(trial):
        x, y = (trial.suggest_float(name, 0, 1) for name in "xy")
        return 1e30 if x > 0.7 else (x - 0.3) ** 2 + (y - 0.6) ** 2

    studies = [optuna.create_study(sampler=LogEISampler(seed=seed)) for seed in range(3)]
    for study in studies:
        study.optimize(objective, 20)
    assert np.median([study.best_value for study in studies]) < 1e-5
