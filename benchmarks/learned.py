"""True calls until the learned search comes within 0.02 eV of the lowest known energy.

    python benchmarks/learned.py [PROBLEM ...] [--seeds 10] [--methods learned estimate direct] [--batch 4]
    python benchmarks/learned.py Cu15 Au20 Si10 --methods learned gofee beacon --peer-python PYTHON

The controls are `no-gp`, which lacks only the GP; `estimate`, which also lacks the uncertainty and the scouts; and
`direct`, which is learn=False. The peers run by `learned_peers.py` in an environment of their own. A known energy only
ends a run. "Too soon" counts the runs that would have stopped by themselves before their hit. With --batch, rounds are
counted and not calls.
"""

import harness  # isort: skip

import argparse
import json
import subprocess
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from funnel_bo.runs.driver import start_run
from funnel_bo.search.learned import choice, findings, search
from funnel_bo.search.learned import rounds as planning
from funnel_bo.search.learned.settings import Settings

from learned_problems import PROBLEMS, Metered

OURS = {
    "learned": {"learn": True},
    "no-gp": {"learn": True},
    "estimate": {"learn": True, "policy": "estimate"},
    "direct": {"learn": False},
}


def by_score(record, candidates, count, *_):
    return np.argsort(candidates.score)[:count].tolist()


def attempt(name, method, seed, limit, options):
    """Each call's energy, our own CPU seconds, the rounds, and whether the search would have ended by itself."""
    problem = PROBLEMS[name]
    if method not in OURS:
        command = [
            options.peer_python,
            Path(__file__).with_name("learned_peers.py"),
            method,
            name,
            str(seed),
            str(limit),
        ]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[0])
    calculator = Metered(problem.calculator)
    named = {**OURS[method], **({"support": problem.support()} if problem.support else {})}
    if method != "direct":
        named["q"] = options.batch
    settings = Settings(**{key: json.loads(value) for key, value in (pair.split("=") for pair in options.set)})
    started = time.process_time()
    rounds = 0
    too_soon = False
    # The budget is only a cap here, so none of it may go to converging isomers.
    with (
        patch.object(search, "Settings", lambda: settings),
        patch.object(planning, "by_gp", by_score if method == "no-gp" else choice.by_gp),
        start_run(calculator, name, 10**6, seed, **named) as run,
    ):
        while min(calculator.energies, default=np.inf) > problem.target and len(calculator.energies) < limit:
            if method != "direct":
                too_soon |= findings.has_stopped_paying(run.search.record, settings)
            before = len(calculator.energies)
            if not run.step():
                run.finish()  # raises whatever stopped it
                break
            rounds += len(calculator.energies) > before
    own = time.process_time() - started - calculator.seconds
    return {"energies": calculator.energies[:limit], "own": own, "rounds": rounds, "too_soon": too_soon}


def report(name, method, runs, batch):
    """Print a row, and return the median cost. A miss costs infinitely much."""
    problem = PROBLEMS[name]
    costs = []
    for run in runs:
        hits = np.flatnonzero(np.array(run["energies"]) <= problem.target)
        costs.append(np.inf if not len(hits) else run["rounds"] if batch > 1 else hits[0] + 1)
    gaps = [min(run["energies"]) - problem.lowest for run in runs]
    each = " ".join(
        f"{cost:.0f}" if cost < np.inf else f"(+{gap:.2f})" for cost, gap in sorted(zip(costs, gaps, strict=True))
    )
    own = sum(run["own"] for run in runs) / sum(len(run["energies"]) for run in runs)
    too_soon = sum(run.get("too_soon", False) for run in runs)
    harness.row(name, method, f"{np.median(costs):g}", each, f"{own:.2f}", too_soon)
    return np.median(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", default=["learned"], choices=[*OURS, "gofee", "beacon"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--limit", type=int, help="calls, in place of each problem's own limit if that is more")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="change a constant of the search")
    parser.add_argument("--peer-python")
    parser.add_argument("--log", type=Path, help="append each run to this file, as a line of JSON")
    options = parser.parse_args()
    harness.describe_machine("torch", "ase", "tblite")
    attempt("Cu15", "learned", 0, 3, options)  # loads the compiled code
    harness.header("problem", "method", "median", "each seed, or eV above", "own CPU s a call", "too soon")
    for method in options.methods:
        medians = []
        for name in options.names:
            limit = min(options.limit or np.inf, PROBLEMS[name].limit)
            runs = []
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                runs.append(attempt(name, method, seed, limit, options))
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps({"name": name, "method": method, "seed": seed, **runs[-1]}), file=log)
            medians.append(report(name, method, runs, options.batch))
        harness.row("geometric mean", method, f"{np.exp(np.log(medians).mean()):.3g}", "", "", "")


if __name__ == "__main__":
    main()
