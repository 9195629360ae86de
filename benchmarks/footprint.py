"""Wall time and peak memory of whole commands, each in a fresh process, start-up included.

python benchmarks/footprint.py [--repeats 3] [--only WORD ...]
"""

import harness  # isort: skip

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).parents[1].absolute() / "configs"
COMMAND = [sys.executable, "-m", "funnel_bo"]
MODEL = """
import numpy as np
from funnel_bo import FunnelModel
draw = lambda count: np.random.default_rng(count).dirichlet(np.ones(5), count)
model, x = FunnelModel(), draw({n})
model.observe(x, np.sin(5 * x[:, 0]))
"""
INPUTS = """
import numpy as np
from ase.build import bulk
crystal = bulk("Cu", cubic=True).repeat((30, 29, 29))
crystal.rattle(0.05)
crystal.pbc = False
crystal.write("large.xyz")
open("start.xyz", "w").write("4\\n\\nCu 0 0 0\\nCu 1.7 1.7 0\\nCu 1.7 0 1.7\\nCu 0 1.7 1.7\\n")
x = np.random.default_rng(0).dirichlet(np.ones(5), 497)
np.savetxt("landings.csv", np.c_[x, np.sin(5 * x[:, 0])], delimiter=",", header="a,b,c,d,e,energy", comments="")
"""
DEFAULT_SEEDS = """
from funnel_bo.potentials import LennardJones
from funnel_bo.search import find_minimum
hits = sum(find_minimum(LennardJones(), 75, seed=seed, stop_at=-397.492331).energy < -397.492 for seed in range(50))
assert hits >= 49, hits
print(hits, "of 50 seeds reach the LJ75 minimum within the default budget")
"""


def python(code):
    return [sys.executable, "-c", code]


JOBS = {
    "funnel-bo --help": [*COMMAND, "--help"],
    "funnel-bo search 75": [*COMMAND, "search", "75"],
    "funnel-bo search 5 --budget 100": [*COMMAND, "search", "5", "--budget", "100"],
    "funnel-bo search 1000 --budget 3000": [*COMMAND, "search", "1000", "--budget", "3000"],
    "funnel-bo describe, 100,920 atoms": [*COMMAND, "describe", "large.xyz"],
    "funnel-bo describe, 4 atoms": [*COMMAND, "describe", "start.xyz"],
    "funnel-bo fit, 20 frames, 10 steps": [
        *COMMAND,
        "fit",
        str(CONFIGS / "fit.gin"),
        "--overwrite",
        "--steps",
        "10",
        "-hp",
        "rattled_copper.count=20",
    ],
    "funnel-bo sample, 10 draws": [*COMMAND, "sample", "model.pt", "start.xyz", "--overwrite", "--n-samples", "10"],
    "funnel-bo tune, 6 short trials": [
        *COMMAND,
        "tune",
        str(CONFIGS / "tune_network.gin"),
        "-hp",
        "EPOCHS=2",
        "tune_hyperparameters.n_calls=6",
    ],
    "funnel-bo suggest, 497 landings": [*COMMAND, "suggest", "landings.csv"],
    "predict 1,000,000 points, n = 497": python(MODEL.format(n=497) + "model.predict(draw(10**6))"),
    **{
        f"GIBBON, 48 of 20,000, n = {n:,}": python(
            MODEL.format(n=n) + "model.assign_gibbon(list(enumerate(draw(20_000))), 48, 3, 64)"
        )
        for n in (497, 5000)
    },
}


def measure(arguments, folder, **environment):
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(arguments, cwd=folder, env=os.environ | environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""])
    options = parser.parse_args()
    harness.describe_machine("torch", "numba")
    harness.header("job", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as folder:
        measure(python(INPUTS), folder)
        cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"}
        for name, arguments in JOBS.items():
            if any(word in name for word in options.only):
                if name.startswith(("funnel-bo search 75", "funnel-bo describe, 100")):
                    seconds, memory = measure(arguments, folder, **cache)
                    harness.row(f"{name}, compiling first", harness.spread([seconds]), f"{memory:,.0f}")
                seconds, memory = zip(
                    *(measure(arguments, folder, **cache) for _ in range(options.repeats)), strict=True
                )
                harness.row(name, harness.spread(seconds), f"{max(memory):,.0f}")
    if options.only == [""]:
        subprocess.run(python(DEFAULT_SEEDS), check=True)


if __name__ == "__main__":
    main()
