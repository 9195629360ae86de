"""Each stated size limit, tried in a fresh process under a cap on memory and time: at the limit, and just past it.

python benchmarks/limits.py [WORD ...]
"""

import harness  # isort: skip

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MOST_BYTES = 12 * 2**30
MOST_SECONDS = 300


def descriptors(count):
    return np.random.default_rng(0).dirichlet(np.ones(5), count)


def search(atoms):
    from funnel_bo.potentials import LennardJones
    from funnel_bo.search import find_minimum

    find_minimum(LennardJones(), atoms, 2000)


def observe(count):
    from funnel_bo import FunnelModel

    model = FunnelModel()
    x = descriptors(count)
    model.observe(x, np.sin(5 * x[:, 0]))
    model.predict(x[:256])


def batch(count):
    from funnel_bo import FunnelModelBatch

    models = FunnelModelBatch(count)
    x = descriptors(10 * count).reshape(count, 10, 5)
    models.observe(x, x[..., 0])
    models.predict(descriptors(256))


def assign(q):
    from funnel_bo import FunnelModel

    model = FunnelModel()
    x = descriptors(2497)
    model.observe(x[:497], np.sin(5 * x[:497, 0]))
    model.assign_gibbon(list(enumerate(x[497:])), q, q, 64)


def repeated(path, head, block, size):
    with open(path, "w") as file:
        file.write(head)
        file.writelines([block] * ((size - len(head)) // len(block)) + ["\n" * ((size - len(head)) % len(block))])
    return Path(path)


def read_table(size):
    from funnel_bo.cli.landings import read_landings

    rows = "".join(",".join(f"{value:.6f}" for value in row) + "\n" for row in descriptors(1000))
    read_landings(repeated("table.csv", "a,b,c,d,energy\n", rows, size), "energy", "source", None, "hellinger")


def read_frames(size):
    from funnel_bo.structure import read_structures

    frame = "100\n\n" + "".join("Au {:.8f} {:.8f} {:.8f}\n".format(*row) for row in descriptors(100))
    read_structures(repeated("frames.xyz", "", frame, size))


def fit(atoms, **options):
    from ase import Atoms
    from ase.calculators.emt import EMT
    from ase.cluster import Octahedron

    from funnel_bo.rff import RFFModel

    frames = [Atoms(f"Cu{atoms}", Octahedron("Cu", 7).positions[:atoms], calculator=EMT()) for _ in range(40)]
    for seed, frame in enumerate(frames):
        frame.rattle(0.05, seed)
    RFFModel.fit(frames, fixed_order=True, **options)


def tune(trials):
    """The last trial of that many."""
    import optuna

    from funnel_bo.tuning import LogEISampler, tune_hyperparameters

    tune_hyperparameters(n_calls=trials, do_tune=False)
    space = dict.fromkeys("abcde", optuna.distributions.FloatDistribution(0, 1))
    study = optuna.create_study(sampler=LogEISampler())
    for x in descriptors(trials - 1):
        study.add_trial(optuna.create_trial(params=dict(zip(space, x, strict=True)), distributions=space, value=x[0]))
    study.ask(space)


def learned(composition, **options):
    from ase.calculators.emt import EMT

    from funnel_bo.search import find_minimum

    find_minimum(EMT(), composition, 3, learn=True, out="run", **options)


def elements(count):
    learned("".join(f"{symbol}2" for symbol in ("Cu", "Ag", "Au", "Ni", "Pd", "Pt", "Al", "C", "N")[:count]))


def supported(atoms):
    from ase.build import fcc111
    from ase.constraints import FixAtoms

    slab = fcc111("Pt", (50, 50, 3), vacuum=10)[::-1][:atoms]
    slab.set_constraint(FixAtoms(range(atoms)))
    learned("Cu4", support=slab)


def local_model(features):
    from ase.calculators.emt import EMT
    from ase.cluster import Icosahedron

    from funnel_bo.rff import LocalRFFModel

    frames = [Icosahedron("Cu", 2) for _ in range(5)]
    for seed, frame in enumerate(frames):
        frame.rattle(0.05, seed)
        frame.calc = EMT()
    LocalRFFModel.fit(frames, n_features=features)


def ladder(rungs):
    from ase.cluster import Icosahedron

    from funnel_bo.hmc import temper
    from funnel_bo.potentials import LennardJones

    start = Icosahedron("Ar", 2, latticeconstant=1.53).positions
    temper(LennardJones(), start, np.linspace(0.1, 0.4, rungs), 100).heat_capacity(0.3)


def bounded(components):
    from funnel_bo import FunnelModel
    from funnel_bo.acquisition import LogExpectedImprovement, optimize_on_simplex

    model = FunnelModel()
    x = np.random.default_rng(0).dirichlet(np.ones(components), 100)
    model.observe(x, np.sin(50 * x[:, 0]))
    optimize_on_simplex(LogExpectedImprovement(model), components, bounds=[[0] * components, [0.3] * components])


LIMITS = {
    "atoms in a search (2,000 calls)": (search, 2000),
    "moving atoms in a learned search (3 calls)": (lambda atoms: learned(f"Cu{atoms}"), 400),
    "elements in a learned search (3 calls)": (elements, 8),
    "atoms of a support (3 calls)": (supported, 5000),
    "weights of a local model (5 frames)": (local_model, 6000),
    "rungs of a ladder (100 draws)": (ladder, 1000),
    "components with bounds": (bounded, 200),
    "observations in a model": (observe, 20_000),
    "models in a batch (10 observations each)": (batch, 100_000),
    "q (GIBBON, 2,000 candidates)": (assign, 10_000),
    "bytes of CSV": (read_table, 200_000_000),
    "bytes of XYZ": (read_frames, 2**31),
    "atoms in an energy model (40 frames, 10 steps)": (lambda atoms: fit(atoms, steps=10), 200),
    "features (4 atoms, 1 step)": (lambda count: fit(4, n_features=count, steps=1), 20_000),
    "trials (the last one)": (tune, 10_000),
}


def attempt(name, size):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    started = time.perf_counter()
    try:
        LIMITS[name][0](size)
        outcome = "runs"
    except ValueError:
        outcome = "refused"
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{outcome}: {time.perf_counter() - started:.0f} s, {memory:.1f} GB")


def in_a_fresh_process(name, size):
    command = [sys.executable, Path(__file__).absolute(), "--attempt", name, str(size)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            return "out of time"
    return done.stdout.strip() or f"failed: {done.stderr.strip()[-80:]!r}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--attempt"]:
        attempt(sys.argv[2], int(sys.argv[3]))
    else:
        harness.header("what", "limit", "at the limit", "one more")
        for name, (_, limit) in LIMITS.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                harness.row(name, f"{limit:,}", *(in_a_fresh_process(name, size) for size in (limit, limit + 1)))
