"""Fit the weights of the stopper's default patience, on half of the tasks.

    python benchmarks/fit_patience.py --curves FOLDER [--orders 50] [--cache FILE]

Runs are replayed with the present weights, and each trial's evidence is recorded well past its stop. Other weights
are scored on that record, whose histories are those of the present ones. So paste the result in, and run it again.
"""

import argparse
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import harness  # noqa: F401  # isort: skip

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from funnel_bo.stopping import LCModelStopper
from funnel_bo.stopping.comeback import WEIGHTS, Evidence, Weights, log_odds_of_losing
from funnel_bo.stopping.late_gains import waiting_pays

from curves import FITTED_ON, ends_of, network_tasks, one_run, published_tasks, remembered_fits

THRESHOLD = logit(0.9)
MARGIN = 2.5  # the log odds beyond the threshold up to which a trial is followed
SOFTNESS = 0.15  # of the threshold, in log odds, so that the score has a slope
ANCHOR = 0.02  # the price of moving a weight by a factor of e, which keeps it where the record is valid
# The places in rank that all the steps of a run are worth. The networks have more steps to spare.
PRICE = {"published": 10.0, "networks": 3.0}


def follow(trial, curve):
    """The evidence at each step where it can stop the trial, and the step at which the trial is let go."""
    seen = []

    def recorded(evidence):
        if not waiting_pays(trial.step, trial._others.rival(), trial._others):
            seen.append(evidence)
        return log_odds_of_losing(evidence) - MARGIN

    with patch("funnel_bo.stopping.stopper.log_odds_of_losing", recorded):
        for step, value in enumerate(curve, 1):
            trial.observe(step, value)
            if trial.stop():
                break
    return seen, trial.step


class Record:
    """The decisions of one task's runs."""

    def __init__(self, values, orders):
        self.n_steps = values.shape[1]
        runs = [one_run(values, 1, order) for order in range(orders)]
        self.best_first = np.array([np.argsort(-ends_of(curves)) for curves in runs])
        rows = []
        trials = []
        lengths = []
        for curves in runs:
            history = []
            for curve in curves:
                seen, length = follow(LCModelStopper(self.n_steps).with_history(history), curve)
                rows += seen
                trials += [len(lengths)] * len(seen)
                lengths.append(length)
                stops = (each.progress * self.n_steps for each in seen if log_odds_of_losing(each) > THRESHOLD)
                spent = round(next(stops, length))
                history.append((range(1, spent + 1), curve[:spent].tolist()))
        self.evidence = Evidence(*np.array(rows).T)
        self.trials = np.array(trials)
        self.is_followed = np.arange(self.n_steps) < np.array(lengths)[:, None]

    def score(self, weights):
        """The share of the steps that is spent, and the rank of the best curve that reaches its end."""
        stops = np.zeros(self.is_followed.shape)
        steps = np.rint(self.evidence.progress * self.n_steps).astype(int)
        stops[self.trials, steps] = expit((log_odds_of_losing(self.evidence, weights) - THRESHOLD) / SOFTNESS)
        alive = np.cumprod(1 - stops, 1) * self.is_followed
        lost = 1 - np.take_along_axis(alive[:, -1].reshape(self.best_first.shape), self.best_first, 1)
        return alive.mean(), 1 + np.cumprod(lost, 1).sum(1).mean()


def fit(records, prices):
    start = asdict(WEIGHTS)

    def weights(logs):
        return Weights(
            **{name: round(float(start[name] * np.exp(log)), 6) for name, log in zip(start, logs, strict=True)}
        )

    def cost(logs):
        scores = np.array([record.score(weights(logs)) for record in records])
        return np.mean(prices * scores[:, 0] + scores[:, 1]) + ANCHOR * logs @ logs

    return weights(minimize(cost, np.zeros(len(start)), method="L-BFGS-B", options={"eps": 1e-2, "maxiter": 25}).x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, required=True)
    parser.add_argument("--orders", type=int, default=50)
    parser.add_argument("--cache", type=Path, help="a file that keeps trained curves and fits for the next run")
    options = parser.parse_args()
    with remembered_fits(options.cache) as cache:
        groups = {"published": published_tasks(options.curves), "networks": network_tasks(cache)}
        chosen = [(group, task) for group in groups for task in groups[group] if task in FITTED_ON]
        records = [Record(groups[group][task], options.orders) for group, task in chosen]
    fitted = fit(records, np.array([PRICE[group] for group, _ in chosen]))
    for (_, task), record in zip(chosen, records, strict=True):
        print("{}: {:.1%}, {:.2f} -> {:.1%}, {:.2f}".format(task, *record.score(WEIGHTS), *record.score(fitted)))
    print(fitted)
