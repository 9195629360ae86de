"""The stopper beside Optuna's pruners and DeepHyper.

    python benchmarks/stopper.py replay [--curves FOLDER] [--orders 20] [--cache FILE]
    python benchmarks/stopper.py speed

FOLDER holds _tasks.csv and one CSV a task, with the columns config, step and value. Without it, the curves come
from small networks that are trained here. DeepHyper is timed if `deephyper[core]` is installed.
"""

import argparse
import importlib.util
import resource
from pathlib import Path

from harness import describe_machine, header, measure, row, spread  # isort: skip

import numpy as np
import optuna

from funnel_bo.stopping import LCModelStopper, Reason

from curves import FITTED_ON, ends_of, network_tasks, one_run, published_tasks, remembered_fits

PRUNERS = {
    "median": lambda steps: optuna.pruners.MedianPruner(),
    "Hyperband": lambda steps: optuna.pruners.HyperbandPruner(1, steps),
}
optuna.logging.set_verbosity(optuna.logging.ERROR)


def replay_ours(curves, patience=None):
    """The steps spent, the curve chosen, and each forecast's (P(below best), was below, is a stop, in interval)."""
    stopper = LCModelStopper(curves.shape[1], early_stopping_patience=patience)
    steps = 0
    reported = []
    forecasts = []
    for curve in curves:
        trial = stopper.next_trial()
        best = trial.best_finished
        for step, value in enumerate(curve, 1):
            trial.observe(step, value)
            stopped = trial.stop()
            if trial.forecast is not None:
                low, high = trial.forecast.interval(0.8)
                outcome = (not curve[-1] >= best, trial.reason == Reason.FORECAST, low <= curve[-1] <= high)
                forecasts.append((trial.forecast.probability_below(best), *outcome))
            if stopped:
                break
        steps += trial.step
        reported.append(trial.objective if np.isfinite(trial.objective) else -np.inf)
    return steps, int(np.argmax(reported)), forecasts


def replay_pruner(curves, pruner, name):
    sampler = optuna.samplers.RandomSampler(0)
    steps = 0
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=sampler, study_name=name)

    def objective(trial):
        nonlocal steps
        for step, value in enumerate(curves[trial.number], 1):
            steps += 1
            trial.report(value, step)
            if not np.isfinite(value) or (step < curves.shape[1] and trial.should_prune()):
                raise optuna.TrialPruned
        return value

    study.optimize(objective, len(curves))
    return steps, study.best_trial.number


def compare(curves, name):
    """Each rule's share of the steps and the rank of its choice, and our forecasts."""
    *ours, forecasts = replay_ours(curves)
    results = [ours, replay_ours(curves, patience=0.25)[:2]]
    results += [replay_pruner(curves, make(curves.shape[1]), name) for make in PRUNERS.values()]
    ends = ends_of(curves)
    return [(steps / curves.size, 1 + (ends > ends[chosen]).sum()) for steps, chosen in results], forecasts


def summary(name, scores):
    """``scores`` is (tasks, orders, rules, 2)."""
    by_order = np.mean(scores, 0)
    pairs = zip(by_order.mean(0), by_order.std(0, ddof=1) / np.sqrt(len(by_order)), strict=True)
    row(name, *(f"{m[0]:.1%} ±{e[0]:.1%}, {m[1]:.2f} ±{e[1]:.2f}" for m, e in pairs))


def replay(tasks, orders):
    print("Cells are the share of the steps, and the rank of the chosen curve's end. * marks tasks that were fitted.\n")
    header("task", "ours", "ours, patience 0.25", *PRUNERS)
    scores = {}
    forecasts = []
    for task, values in tasks.items():
        runs = [compare(one_run(values, 7, order), str(order)) for order in range(orders)]
        scores[task] = [results for results, _ in runs]
        forecasts += [forecast for _, made in runs for forecast in made]
        row(task + " *" * (task in FITTED_ON), *("{:.0%}, {:.2f}".format(*mean) for mean in np.mean(scores[task], 0)))
    summary("all", list(scores.values()))
    summary("held out", [scores[task] for task in scores if task not in FITTED_ON])
    probability, below, stopped, inside = np.array(forecasts).T
    print()
    header("forecast P(ends below the best)", "decisions", "mean forecast", "share that did")
    for low, high in (0, 0.1), (0.1, 0.3), (0.3, 0.5), (0.5, 0.7), (0.7, 0.9), (0.9, 1):
        these = ((probability > low) | (low == 0)) & (probability <= high)
        row(f"{low}-{high}", f"{these.sum():,}", f"{probability[these].mean():.2f}", f"{below[these].mean():.2f}")
    wrong = 1 - below[stopped > 0].mean()
    print(f"\n80% intervals hold {inside.mean():.0%} of the ends; {wrong:.1%} of stopped curves would have led.")


def noisy_curve(top, steps, seed):
    z = np.arange(1, steps + 1)
    return top * z / (z + steps / 10) + np.random.default_rng(seed).normal(0, 0.005, steps)


def our_decision(points, steps, family="mmf4"):
    stopper = LCModelStopper(
        steps,
        lc_model=family,
    )
    # A trial that trails 30 curves with a late gain meets every rule.
    z = np.arange(1, steps + 1)
    history = [(z.tolist(), (noisy_curve(0.9, steps, seed) + 0.3 * (z > 0.8 * steps)).tolist()) for seed in range(30)]
    trial = stopper.with_history(history)
    for step, value in enumerate(noisy_curve(0.5, steps, 30)[:points], 1):
        trial.observe(step, value)
    return trial._decide


def deephyper_decision(points, steps):
    from deephyper.evaluator import RunningJob
    from deephyper.stopper import LCModelStopper as Theirs

    stopper = Theirs(steps, early_stopping_patience=steps)
    stopper.job = RunningJob(stopper=stopper)
    for step, value in enumerate(noisy_curve(0.92, steps, 1)[:points], 1):
        stopper.observe(step, float(value))

    def decide():
        stopper._rung = 0
        stopper.stop()

    decide()  # JAX compiles here
    return decide


def speed():
    has_peer = importlib.util.find_spec("deephyper") is not None
    header("points of max_steps", "ours, ms", "DeepHyper, ms")
    for points, steps in (4, 50), (25, 50), (100, 140), (5000, 10_000):
        theirs = spread(measure(deephyper_decision(points, steps))) if has_peer and steps < 1000 else "not run"
        row(f"{points:,} of {steps:,}", spread(measure(our_decision(points, steps))), theirs)
    peaks = []
    for decision in range(1000):
        our_decision(4 + decision % 40, 50)()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(f"\nFrom decision 50 to 1,000, peak memory grew by {peaks[-1] - peaks[50]:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["replay", "speed"])
    parser.add_argument("--curves", type=Path)
    parser.add_argument("--orders", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the small networks' settings")
    parser.add_argument("--cache", type=Path, help="a file that keeps trained curves and fits for the next run")
    options = parser.parse_args()
    describe_machine("torch", "optuna")
    if options.part == "speed":
        speed()
    else:
        with remembered_fits(options.cache) as cache:
            tasks = published_tasks(options.curves) if options.curves else network_tasks(cache, options.seed)
            replay(tasks, options.orders)
