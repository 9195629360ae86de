"""The local energy model's errors on hot copper, and the learned search's own time on large systems.

python benchmarks/local_model.py errors
python benchmarks/local_model.py time [--calls 8]
"""

import harness  # isort: skip

import argparse
import time

import numpy as np
from ase import units
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron, Octahedron
from ase.md.langevin import Langevin
from trajectories import frames_of

from funnel_bo.rff import LocalRFFModel
from funnel_bo.runs.driver import start_run

from learned_problems import Metered, platinum


def hot_frames(atoms, count, seed):
    """Every 100 fs of Langevin dynamics at 800 K, after 1 ps."""
    atoms.calc = EMT()
    rng = np.random.default_rng(seed)
    dynamics = Langevin(atoms, 10 * units.fs, temperature_K=800, friction=0.05, fixcm=False, rng=rng)
    return frames_of(dynamics, count, settling_steps=100, stride=10)


def errors(_):
    frames = list(hot_frames(Octahedron("Cu", 4, 1), 80, 0))
    tests = {
        "Cu38": list(hot_frames(Octahedron("Cu", 4, 1), 20, 1)),
        "Cu55": list(hot_frames(Icosahedron("Cu", 3), 20, 2)),
    }
    harness.header("seed", *(f"{name}, meV/Å" for name in tests), "CPU s to fit")
    for seed in range(3):
        started = time.process_time()
        model = LocalRFFModel.fit(frames, seed)
        seconds = time.process_time() - started
        misses = [[model.energy_and_gradient(a)[1].numpy() + a.get_forces() for a in test] for test in tests.values()]
        harness.row(seed, *(f"{1e3 * np.abs(miss).mean():.1f}" for miss in misses), f"{seconds:.1f}")


def own_time(options):
    free_top = platinum((10, 10, 2))
    free_top.constraints[0].index = np.arange(100)
    cases = {
        "Cu4, which loads the compiled code": ("Cu4", None),
        "Cu12 on 200 fixed Pt": ("Cu12", platinum((10, 10, 2))),
        "Cu12 on 200 Pt, half of them free": ("Cu12", free_top),
        "Cu150": ("Cu150", None),
        "Cu40Ag40Au35Pt35": ("Cu40Ag40Au35Pt35", None),
    }
    harness.header("system", "own CPU s a call", "best after each call, eV")
    for name, (formula, support) in cases.items():
        calculator = Metered(EMT)
        started = time.process_time()
        with start_run(calculator, formula, 500, support=support) as run:
            while len(calculator.energies) < options.calls and run.step():
                pass
        own = (time.process_time() - started - calculator.seconds) / len(calculator.energies)
        harness.row(name, f"{own:.2f}", " ".join(f"{e:.2f}" for e in np.minimum.accumulate(calculator.energies)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["errors", "time"])
    parser.add_argument("--calls", type=int, default=8)
    options = parser.parse_args()
    harness.describe_machine("torch", "ase")
    {"errors": errors, "time": own_time}[options.mode](options)


if __name__ == "__main__":
    main()
