"""Default models beside a stock SingleTaskGP: held-out accuracy, and regret in closed loops.

    python benchmarks/defaults.py accuracy [--seeds 5]
    python benchmarks/defaults.py loops [--seeds 20] [--steps 20] [--first-seed 0] [--only WORD ...]

A loop starts from 10 random points. Stock fits a new SingleTaskGP at each step, as BoTorch's tutorials do, and
maximises log EI with `optimize_acqf`. Ours observes, and maximises log EI with `optimize_acqf` in the box and with
`optimize_on_simplex` for the mixture. All use 10 restarts from 512 samples.
"""

import harness  # isort: skip

import argparse
import sys
import time
import warnings
from collections import defaultdict

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement as StockLogEI
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

from funnel_bo import Coordinator, FunnelModel
from funnel_bo.acquisition import LogExpectedImprovement, optimize_on_simplex

RESTARTS = 10
SAMPLES = 512


def draw(metric, count, width, rng):
    return torch.from_numpy(
        rng.random((count, width)) if metric == "euclidean" else rng.dirichlet(np.ones(width), count)
    )


def stock_model(x, y):
    model = SingleTaskGP(x, y[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def our_model(x, y, metric):
    model = FunnelModel(metric=metric)
    model.observe(x, y)
    return model


def coordinator_of(x, y, metric):
    coordinator = Coordinator(metric=metric)
    for row, energy in zip(x, y, strict=True):
        coordinator.tell(row, energy)
    return coordinator


def three_matter(x):
    return torch.sin(7 * x[:, 0]) * (1 + x[:, 1]) + 3 * (x[:, 2] - 0.4) ** 2


def all_matter(x):
    return (x - 0.3).square().sum(1)


def accuracy(options):
    contenders = {
        "FunnelModel": lambda x, y, metric, at: our_model(x, y, metric).predict(at)[0],
        "Coordinator": lambda x, y, metric, at: coordinator_of(x, y, metric).predict(at)[0],
        "SingleTaskGP": lambda x, y, metric, at: stock_model(x, y).posterior(at).mean[:, 0].detach(),
    }
    harness.header("held-out R², 100 points: mean (lowest); CPU ms", *contenders)
    rows = [("euclidean", width, three_matter) for width in (6, 20, 50)]
    for metric, width, function in [*rows, ("hellinger", 20, three_matter), ("euclidean", 20, all_matter)]:
        cells = []
        for predict in contenders.values():
            scores = []
            started = time.process_time()
            for seed in range(options.first_seed, options.first_seed + (options.seeds or 5)):
                x = draw(metric, 600, width, np.random.default_rng(seed))
                y = function(x)
                scores.append(
                    1 - float((predict(x[:100], y[:100], metric, x[100:]) - y[100:]).square().mean() / y[100:].var())
                )
            milliseconds = 1e3 * (time.process_time() - started) / len(scores)
            cells.append(f"{np.mean(scores):.2f} ({min(scores):.2f}); {harness.figure(milliseconds)}")
        space = "box" if metric == "euclidean" else "simplex"
        harness.row(f"{space}, {width} inputs, {function.__name__.replace('_', ' ')}", *cells)


def mixture(x):
    """Zero where the first three shares are 0.3, 0.15 and 0.25, with ripples around that."""
    offsets = x[:, :3] - x.new_tensor([0.3, 0.15, 0.25])
    return (10 * offsets.square() + 0.2 * (1 - torch.cos(12 * offsets))).sum(1)


PROBLEMS = {
    "Hartmann-6": (lambda x: Hartmann(6)(x) + 3.32237, "euclidean", 6),
    "mixture, 3 of 10 matter": (mixture, "hellinger", 10),
}


def with_optimize_acqf(acquisition, metric, width):
    box = torch.stack([torch.zeros(width), torch.ones(width)]).double()
    total = [(torch.arange(width), box[1], 1.0)] if metric == "hellinger" else None
    return optimize_acqf(acquisition, box, 1, RESTARTS, SAMPLES, equality_constraints=total)[0].clamp(0, 1)


def stock_loop(function, metric, x, steps):
    for _ in range(steps):
        y = function(x)
        x = torch.cat([x, with_optimize_acqf(StockLogEI(stock_model(x, -y), -y.min()), metric, x.shape[1])])
    return function(x).min().item()


def our_loop(function, metric, x, steps):
    model = our_model(x, function(x), metric)
    width = x.shape[1]
    for step in range(steps):
        acquisition = LogExpectedImprovement(model)
        if metric == "euclidean":
            point = with_optimize_acqf(acquisition, metric, width)
        else:
            point = optimize_on_simplex(acquisition, width, n_restarts=RESTARTS, n_samples=SAMPLES, seed=step)[0]
        model.observe(point, function(point))
    return model.incumbent


def loops(options):
    """Each seed's runs are neighbours in time, and go to standard error as they end."""
    runs = defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + (options.seeds or 20)):
        for name, (function, metric, width) in PROBLEMS.items():
            for who, loop in (("ours", our_loop), ("stock", stock_loop)):
                if any(word in f"{name} {who}" for word in options.only):
                    torch.manual_seed(seed)
                    x = draw(metric, 10, width, np.random.default_rng(seed))
                    started = time.process_time()
                    runs[name, who].append((loop(function, metric, x, options.steps), time.process_time() - started))
                    print(seed, name, who, *runs[name, who][-1], sep=" | ", file=sys.stderr, flush=True)
    harness.header("problem", "loop", "median regret", "quartiles", "median CPU s")
    for names, outcomes in runs.items():
        regrets, seconds = np.transpose(outcomes)
        low, median, high = np.quantile(regrets, [0.25, 0.5, 0.75])
        harness.row(*names, f"{median:.2g}", f"{low:.2g} to {high:.2g}", harness.figure(np.median(seconds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "loops"])
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--only", nargs="*", default=[""])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.describe_machine("torch", "botorch")
    {"accuracy": accuracy, "loops": loops}[options.part](options)


if __name__ == "__main__":
    main()
