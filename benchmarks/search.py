"""The cost of reaching published minima from random starts.

    python benchmarks/search.py hits lj38 lj75 lj98 [--seeds 256] [--policies gibbon estimate uniform]
    python benchmarks/search.py published DATA_FOLDER

A published energy only ends a run. Cost per hit is the total over all seeds, misses included, over the
hits; intervals are 95% by bootstrap. `published` runs one seed on every row of the CSV files in a folder.
"""

import harness  # isort: skip

import argparse
import csv
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT

from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen
from funnel_bo.search import find_minimum

# Energies from the Cambridge Cluster Database, and the lowest that other methods reached for EMT:
# potential, composition, a hit.
PROBLEMS = {
    "lj38": (LennardJones(), 38, -173.928427 + 1e-3),
    "lj75": (LennardJones(), 75, -397.492331 + 1e-3),
    "lj98": (LennardJones(), 98, -543.665361 + 1e-3),
    "lj104": (LennardJones(), 104, -582.086642 + 1e-3),
    "lj135": (LennardJones(), 135, -790.278120 + 1e-3),
    "lj136": (LennardJones(), 136, -797.453259 + 1e-3),
    "morse80": (Morse(14), 80, -340.811371 + 1e-3),
    "gupta55": (Gupta(0.2061, 1.79, 10.229, 4.036, 2.884), "Au55", -191.030853 + 1e-3),
    "Cu38": (EMT(), "Cu38", 20.0599 + 0.005),
    "Pt55": (EMT(), "Pt55", 23.4294 + 0.005),
    "Cu19Au19": (EMT(), "Cu19Au19", 14.7336 + 0.005),
    "Au20": (EMT(), "Au20", 8.7952 + 0.005),
}


def attempt(problem, policy, seed, budget):
    """Whether it hit, then the charged and plain evaluations, CPU seconds and energy."""
    potential, composition, target = problem
    started = time.process_time()
    result = find_minimum(potential, composition, budget, seed, policy, stop_at=target, learn=False)
    hit = result.energy <= target
    return hit, result.charged, result.evaluations, time.process_time() - started, result.energy


def warm_up():
    find_minimum(LennardJones(), 20, 500)


def resampled_cost(runs, rng):
    draws = runs[rng.integers(len(runs), size=(2000, len(runs)))].sum(1)
    return draws[:, 1] / draws[:, 0].clip(1)


def interval(value, draws):
    low, high = np.quantile(draws, [0.025, 0.975])
    return f"{harness.figure(value)} ({harness.figure(low)} to {harness.figure(high)})"


def hits(options, pool):
    rng = np.random.default_rng(0)
    harness.header("problem", "policy", "hits", "charged", "evaluations", "CPU s", "cost over the first policy's")
    gains = {policy: [] for policy in options.policies[1:]}
    for name, _, count in (name.partition(":") for name in options.names):
        baseline = None
        seeds = range(options.first_seed, options.first_seed + int(count or options.seeds))
        for policy in options.policies:
            futures = [pool.submit(attempt, PROBLEMS[name], policy, seed, options.budget) for seed in seeds]
            runs = np.array([future.result() for future in futures])
            n_hits = int(runs[:, 0].sum())
            charged, evaluations, seconds = runs[:, 1:4].sum(0) / max(n_hits, 1)
            draws = resampled_cost(runs, rng)
            ratio = interval(charged / baseline[0], draws / baseline[1]) if baseline else ""
            if baseline:
                gains[policy].append((charged / baseline[0], draws / baseline[1]))
            baseline = baseline or (charged, draws)
            costs = (interval(charged, draws), harness.figure(evaluations), f"{seconds:.2g}")
            harness.row(name, policy, f"{n_hits}/{len(runs)}", *costs, ratio)
    for policy, ratios in gains.items():
        mean, draws = (np.exp(np.log(column).mean(0)) for column in zip(*ratios, strict=True))
        harness.row("geometric mean", policy, *[""] * 4, interval(mean, draws))


def published_rows(folder):
    builders = {
        "lj": lambda row: LennardJones(),
        "morse": lambda row: Morse(row["rho"]),
        "sutton_chen": lambda row: SuttonChen(row["n_exp"], row["m_exp"], row["c"]),
        "gupta": lambda row: Gupta(*(row[key] for key in ("A", "xi", "p", "q", "r0"))),
    }
    for family, build in builders.items():
        with Path(folder, f"{family}_energies.csv").open() as file:
            rows = [{k: float(v) for k, v in row.items() if not v[0].isalpha()} for row in csv.DictReader(file)]
        yield family, [(build(row), int(row["n"]), row["energy"] + 1e-3) for row in rows]


def published(options, pool):
    harness.header("potential", "reached", "median charged", "most charged", "CPU s in all")
    notes = []
    for family, problems in published_rows(options.names[0]):
        futures = [pool.submit(attempt, problem, "gibbon", options.first_seed, options.budget) for problem in problems]
        runs = np.array([future.result() for future in futures])
        reached = (runs[:, 0] > 0) & (runs[:, 1] <= 500_000)
        costs = (np.median(runs[:, 1]), runs[reached, 1].max(), runs[:, 3].sum())
        harness.row(family, f"{reached.sum()}/{len(runs)}", *map(harness.figure, costs))
        for (potential, n, target), run in zip(problems, runs, strict=True):
            if not run[0] or run[4] < target - 2e-3 or run[1] > 30_000:
                notes.append(
                    f"{potential}, {n} atoms: {run[4]:.6f}, published {target - 1e-3:.6f}, {run[1]:,.0f} charged"
                )
    print("\nMissed, beaten or costly:", *notes, sep="\n- ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["hits", "published"])
    parser.add_argument("names", nargs="+", help="problems, each with its own number of seeds if written lj135:64")
    parser.add_argument("--policies", nargs="+", default=["gibbon", "estimate", "uniform"])
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--budget", type=int, default=150_000)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    harness.describe_machine("torch", "numba", "ase")
    with ProcessPoolExecutor(options.processes, initializer=warm_up) as pool:
        {"hits": hits, "published": published}[options.mode](options, pool)


if __name__ == "__main__":
    main()
