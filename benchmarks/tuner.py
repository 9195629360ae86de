"""The tuner beside random search, TPE and Optuna's GPSampler: 30 trials, of which 5 are initial.

python benchmarks/tuner.py [--seeds 20] [TASK ...]
"""

import argparse
import math
import time
import warnings
from functools import partial
from multiprocessing import Pool

from harness import describe_machine, header, row  # isort: skip

import gin
import numpy as np
import optuna
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from funnel_bo.tuning import search_space, tune_hyperparameters

from networks import EPOCHS, NETWORK_SPACE, NETWORK_TASKS, network_curve

TRIALS = 30
INITIAL = 5
HARTMANN_A = [
    [10, 3, 17, 3.5, 1.7, 8],
    [0.05, 10, 17, 0.1, 8, 14],
    [3, 3.5, 1.7, 10, 17, 8],
    [17, 8, 0.05, 10, 0.1, 14],
]
HARTMANN_P = [
    [1312, 1696, 5569, 124, 8283, 5886],
    [2329, 4135, 8307, 3736, 1004, 9991],
    [2348, 1451, 3522, 2883, 3047, 6650],
    [4047, 8828, 8732, 5743, 1091, 381],
]
DIGITS = load_digits(return_X_y=True)
optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", module="optuna")


def branin(x, y):
    """Like the next two, less its minimum."""
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10 - 0.397887


def hartmann(**x):
    gaps = np.array([x[name] for name in sorted(x)]) - 1e-4 * np.array(HARTMANN_P)
    return 3.32237 - np.array([1, 1.2, 3, 3.2]) @ np.exp(-(HARTMANN_A * gaps**2).sum(1))


def mixed(rate, depth, size, kind, flag):
    offset, best_rate = {"a": (0.6, -2.0), "b": (0.0, -3.0), "c": (0.3, -3.5)}[kind]
    return (
        offset
        + (math.log10(rate) - best_rate) ** 2 / 2
        + (depth - 6) ** 2 / 20
        + abs(math.log2(size / 64)) / 5
        + 0.2 * flag
    )


def valley(rate, momentum):
    """The loss after 30 steps of gradient descent. It diverges at high rates."""
    x = np.ones(2)
    step = np.zeros(2)
    curvature = np.array([1, 20])
    for _ in range(30):
        step = momentum * step - rate * curvature * x
        x = x + step
    return curvature @ x**2


def svm(C, gamma, kernel):
    x, y = DIGITS[0] / 16, DIGITS[1]
    return 1 - SVC(C=C, gamma=gamma, kernel=kernel).fit(x[:300], y[:300]).score(x[300:1000], y[300:1000])


TASKS = {
    "Branin": (branin, {"x": (-5.0, 10.0), "y": (0.0, 15.0)}),
    "Hartmann-6": (hartmann, {f"x{k}": (0.0, 1.0) for k in range(6)}),
    "mixed": (
        mixed,
        {
            "rate": (1e-5, 1.0, "log"),
            "depth": (1, 10),
            "size": [8, 16, 32, 64, 128],
            "kind": [*"abc"],
            "flag": [True, False],
        },
    ),
    "valley": (valley, {"rate": (1e-3, 1.0, "log"), "momentum": (0.0, 0.9)}),
    "SVM": (svm, {"C": (1e-3, 1e3, "log"), "gamma": (1e-5, 10.0, "log"), "kernel": ["rbf", "poly", "sigmoid"]}),
    **{task: (partial(network_curve, task), NETWORK_SPACE) for task in NETWORK_TASKS},
}
PEERS = {
    "random": lambda seed: optuna.samplers.RandomSampler(seed),
    "TPE": lambda seed: optuna.samplers.TPESampler(seed=seed, n_startup_trials=INITIAL),
    "GPSampler": lambda seed: optuna.samplers.GPSampler(seed=seed, n_startup_trials=INITIAL),
}


@gin.configurable
def settings(**values):
    return values


def one_run(task, rule, seed):
    """The best loss, the seconds spent outside the objective, and the training steps."""
    function, spellings = TASKS[task]
    gin.clear_config()
    gin.parse_config([f"task/hyperparameter.{name} = {value!r}" for name, value in spellings.items()])
    gin.parse_config("task/hyperparameter.class_to_tune = @settings")
    inside = steps = 0

    def losses(values):
        nonlocal inside, steps
        started = time.process_time()
        outcome = function(**values)
        for loss in outcome if task in NETWORK_TASKS else [outcome]:
            inside = inside + time.process_time() - started
            steps = steps + 1
            yield loss
            started = time.process_time()

    def last(values):
        return [*losses(values)][-1]

    started = time.process_time()
    if rule in PEERS:
        study = optuna.create_study(sampler=PEERS[rule](seed))
        distributions = search_space().distributions
        for _ in range(TRIALS):
            trial = study.ask(distributions)
            study.tell(trial, last({name.split(".")[-1]: value for name, value in trial.params.items()}))
        best = study.best_value
    elif rule == "ours":
        study = tune_hyperparameters(lambda _: last(settings()), seed=seed, n_calls=TRIALS, n_initial_points=INITIAL)
        best = study.best_value
    else:
        best = within_half_the_steps(lambda _: losses(settings()), seed, lambda: steps)
    return best, time.process_time() - started - inside, steps


def within_half_the_steps(objective, seed, steps_so_far):
    """As many trials as end within half the steps of 30 whole ones."""
    bests = []

    def note(study, _):
        if steps_so_far() > TRIALS * EPOCHS / 2:
            raise InterruptedError
        bests.extend(trial.value for trial in study.trials[-1:] if trial.state == optuna.trial.TrialState.COMPLETE)

    try:
        tune_hyperparameters(objective, seed=seed, n_calls=1000, n_initial_points=INITIAL, progress=note)
    except InterruptedError:
        return min(bests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--rules", nargs="*", default=[*PEERS, "ours", "half"], help="half: the stopper, and half the steps"
    )
    options = parser.parse_args()
    describe_machine("torch", "botorch", "optuna")
    print("Median best loss (quartiles); CPU seconds a run outside the objective.\n")
    header("task", *options.rules)
    for rule in {"GPSampler", "ours"} & set(options.rules):  # imports are not timed
        one_run("Branin", rule, 0)
    with Pool(2) as pool:
        for task in options.tasks:
            cells = []
            for rule in options.rules:
                if rule == "half" and task not in NETWORK_TASKS:
                    cells.append("")
                    continue
                seeds = range(options.first_seed, options.first_seed + options.seeds)
                best, seconds, _ = np.array(pool.starmap(one_run, [(task, rule, seed) for seed in seeds])).T
                low, middle, high = np.quantile(best, [0.25, 0.5, 0.75])
                cells.append(f"{middle:.3g} ({low:.3g}-{high:.3g}); {np.median(seconds):.2f} s")
            row(task, *cells)
