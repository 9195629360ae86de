"""The Coordinator's policies in closed loops, by regret.

    python benchmarks/policies.py [--q 8 48 256 4096] [--seeds 10] [--first-seed 0] [--policies thompson ei ...]

Each run starts from 16 random landings. Each round offers a new table, half at random and half around the ten lowest
landings, and tells the q picks. Regret is the lowest noiseless energy picked, above the true minimum. A cell is its
geometric mean over seeds and problems, with a 95% interval by bootstrap, and then the CPU seconds of one run.
`:fixed` after a policy holds the length scale at 0.1 and the noise at 0.6.
"""

import harness  # isort: skip

import argparse
import time
from dataclasses import dataclass

import numpy as np
import torch
from botorch.test_functions import Hartmann

from funnel_bo import Coordinator

ROUNDS = {8: 12, 48: 6, 256: 4, 4096: 2}
LEAST_REGRET = 1e-4  # so that no lucky run rules the mean
WIDE = np.sqrt([0.05, 0.15, 0.05, 0.25, 0.5])
NARROW = np.sqrt([0.6, 0.2, 0.0, 0.0, 0.2])


@dataclass(frozen=True)
class Problem:
    excess: object  # the energy above its minimum, in units of about its range
    width: int
    metric: str = "hellinger"
    noise: float = 0.0

    def random(self, count, rng):
        return (
            rng.dirichlet(np.ones(self.width), count) if self.metric == "hellinger" else rng.random((count, self.width))
        )

    def around(self, centres, count, rng):
        centres = centres[rng.integers(len(centres), size=count)]
        steps = rng.normal(size=centres.shape) * rng.uniform(0.02, 0.3, (count, 1))
        if self.metric == "euclidean":
            return (centres + steps).clip(0, 1)
        squares = (np.sqrt(centres) + steps) ** 2
        return squares / squares.sum(1, keepdims=True)


def funnels(x):
    wide, narrow = (((np.sqrt(x) - centre) ** 2).sum(1) for centre in (WIDE, NARROW))
    return 1 - np.maximum(0.75 * np.exp(-wide / 0.4), np.exp(-narrow / 0.1))


def mixture(x):
    return np.sin(4 * np.sqrt(((x[:, :3] - [0.35, 0.1, 0.25]) ** 2).sum(1)) ** 2) ** 2 + 0.3 * np.abs(x[:, 0] - 0.35)


PROBLEMS = {
    "two funnels": Problem(funnels, 5),
    "two funnels, noisy": Problem(funnels, 5, noise=0.05),
    "3 of 10 components": Problem(mixture, 10),
    "Hartmann-6": Problem(lambda x: 1 + Hartmann(6)(torch.from_numpy(x)).numpy() / 3.32237, 6, "euclidean"),
}


def regret(problem, policy, q, seed):
    given = (0.1, 0.6) if policy.endswith(":fixed") else ()
    policy = policy.removesuffix(":fixed")
    rng = np.random.default_rng(seed)
    coordinator = Coordinator(*given, metric=problem.metric, seed=seed)
    picked = problem.random(16, rng)
    lowest = np.inf
    size = max(512, 2 * q if q < 1000 else q)
    for turn in range(ROUNDS[q] + 1):
        if turn:
            best = sorted(coordinator.landings, key=lambda landing: landing.energy)[:10]
            centres = np.array([landing.descriptor for landing in best])
            table = np.vstack([problem.random(size, rng), problem.around(centres, size, rng)])
            tickets = coordinator.ask(list(enumerate(table)), q, policy)
            picked = table[[ticket.source for ticket in tickets]]
            for ticket in tickets:
                coordinator.cancel(ticket)
        excess = problem.excess(picked)
        lowest = min(lowest, excess.min())
        for point, energy in zip(picked, excess + problem.noise * rng.normal(size=len(excess)), strict=True):
            coordinator.tell(point, energy)
    return max(lowest, LEAST_REGRET)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--q", type=int, nargs="*", default=list(ROUNDS), choices=list(ROUNDS))
    parser.add_argument("--policies", nargs="*", default=["thompson", "ei", "gibbon", "gibbon:fixed", "uniform"])
    parser.add_argument("--problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    harness.header("q", "policy", *options.problems, "all", "CPU s")
    for q in options.q:
        for policy in options.policies:
            started = time.process_time()
            logs = np.log([[regret(PROBLEMS[name], policy, q, seed) for seed in seeds] for name in options.problems])
            seconds = (time.process_time() - started) / logs.size
            resampled = logs.mean(0)[np.random.default_rng(0).integers(len(seeds), size=(2000, len(seeds)))].mean(1)
            low, high = np.exp(np.quantile(resampled, [0.025, 0.975]))
            overall = f"{np.exp(logs.mean()):.2g} ({low:.2g} to {high:.2g})"
            harness.row(q, policy, *(f"{value:.2g}" for value in np.exp(logs.mean(1))), overall, f"{seconds:.2g}")


if __name__ == "__main__":
    main()
