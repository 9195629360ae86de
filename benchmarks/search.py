"""The cost of reaching published minima from random starts.

    python benchmarks/search.py hits lj38 lj75 lj98 [--seeds 256] [--policies gibbon estimate uniform]
    python benchmarks/search.py hits held-out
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
    "lj200": (LennardJones(), 200, -1229.184776 + 1e-3),
    "lj309": (LennardJones(), 309, -2007.218985 + 1e-3),
    "lj500": (LennardJones(), 500, -3382.693487 + 1e-3),
    "lj561": (LennardJones(), 561, -3842.393626 + 1e-3),
    "lj1000": (LennardJones(), 1000, -7128.821829 + 1e-3),  # the lowest that we know
    "morse80": (Morse(14), 80, -340.811371 + 1e-3),
    "gupta55": (Gupta(0.2061, 1.79, 10.229, 4.036, 2.884), "Au55", -191.030853 + 1e-3),
    "Cu38": (EMT(), "Cu38", 20.0599 + 0.005),
    "Pt55": (EMT(), "Pt55", 23.4294 + 0.005),
    "Cu19Au19": (EMT(), "Cu19Au19", 14.6450 + 0.005),
    "Au20": (EMT(), "Au20", 8.7952 + 0.005),
}
SUTTON_CHEN = {"Ag": SuttonChen(12, 6, 144.41), "Ni": SuttonChen(9, 6, 39.432), "Au": SuttonChen(10, 8, 34.408)}
GUPTA = {
    "Cu": Gupta(0.0855, 1.224, 10.96, 2.278, 2.556),
    "Ag": Gupta(0.1028, 1.178, 10.928, 3.139, 2.889),
    "Au": Gupta(0.2061, 1.79, 10.229, 4.036, 2.884),
    "Ni": Gupta(0.0376, 1.07, 16.999, 1.189, 2.491),
    "Pd": Gupta(0.1746, 1.718, 10.867, 3.742, 2.749),
}
# No setting was chosen on these. Each energy is the lowest of two to five runs of 5,000 to 10,000 calls.
HELD_OUT = {
    "morse6-47": (Morse(6), 47, -203.7042 + 0.001),
    "morse6-78": (Morse(6), 78, -367.0723 + 0.001),
    "morse6-150": (Morse(6), 150, -774.6380 + 0.001),
    "morse10-90": (Morse(10), 90, -393.5643 + 0.001),
    "morse14-60": (Morse(14), 60, -244.5791 + 0.001),
    "sutton-chen-Ag75": (SUTTON_CHEN["Ag"], 75, -73421.0521 + 0.05),
    "sutton-chen-Ag80": (SUTTON_CHEN["Ag"], 80, -78414.6271 + 0.05),
    "sutton-chen-Ni70": (SUTTON_CHEN["Ni"], 70, -17012.0775 + 0.05),
    "sutton-chen-Ni130": (SUTTON_CHEN["Ni"], 130, -32528.6154 + 0.05),
    "sutton-chen-Au64": (SUTTON_CHEN["Au"], 64, -17336.8555 + 0.05),
    "gupta-Ag60": (GUPTA["Ag"], "Ag60", -155.0055 + 0.001),
    "gupta-Au75": (GUPTA["Au"], "Au75", -263.2718 + 0.001),
    "gupta-Pd80": (GUPTA["Pd"], "Pd80", -285.8322 + 0.001),
    "gupta-Ni100": (GUPTA["Ni"], "Ni100", -361.3591 + 0.001),
    "gupta-Cu160": (GUPTA["Cu"], "Cu160", -501.4227 + 0.001),
    "emt-Ag44": (EMT(), "Ag44", 15.7007 + 0.002),
    "emt-Pd50": (EMT(), "Pd50", 19.0809 + 0.002),
    "emt-Cu60": (EMT(), "Cu60", 26.8430 + 0.002),
}
PROBLEMS |= HELD_OUT


def attempt(problem, policy, seed, budget):
    """Whether it hit, then the charged and plain evaluations, CPU seconds and energy."""
    potential, composition, target = problem
    started = time.process_time()
    result = find_minimum(potential, composition, budget, seed, policy, stop_at=target, learn=False)
    hit = result.energy <= target
    return hit, result.charged, result.evaluations, time.process_time() - started, result.energy


def warm_up():
    find_minimum(LennardJones(), 20, 500)


def cost_per_hit(runs, rng):
    """Charged and plain evaluations and seconds: ``(2001, 3)``, as measured and then in 2,000 resamplings."""
    totals = np.vstack([runs.sum(0), runs[rng.integers(len(runs), size=(2000, len(runs)))].sum(1)])
    return totals[:, 1:4] / totals[:, :1].clip(1)


def interval(values):
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{harness.figure(values[0])} ({harness.figure(low)} to {harness.figure(high)})"


def hits(options, pool):
    rng = np.random.default_rng(0)
    harness.header("problem", "policy", "hits", "charged", "calls", "CPU s", "charged, times the first", "calls, times")
    gains = {policy: [] for policy in options.policies[1:]}
    names = HELD_OUT if options.names == ["held-out"] else options.names
    for name, _, count in (name.partition(":") for name in names):
        seeds = range(options.first_seed, options.first_seed + int(count or options.seeds))
        for policy in options.policies:
            futures = [pool.submit(attempt, PROBLEMS[name], policy, seed, options.budget) for seed in seeds]
            runs = np.array([future.result() for future in futures])
            cost = cost_per_hit(runs, rng)
            if policy not in gains:
                baseline = cost
            else:
                gains[policy].append((cost / baseline).T[:2])
            ratios = map(interval, gains[policy][-1]) if policy in gains else ["", ""]
            costs = (interval(cost[:, 0]), harness.figure(cost[0, 1]), f"{cost[0, 2]:.2g}")
            harness.row(name, policy, f"{runs[:, 0].sum():.0f}/{len(runs)}", *costs, *ratios)
    for policy, ratios in gains.items():
        harness.row("geometric mean", policy, *[""] * 4, *map(interval, np.exp(np.log(ratios).mean(0))))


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
