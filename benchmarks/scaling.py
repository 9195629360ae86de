"""CPU time of each public function on a tiny input, a usual one and ten times that, once it is warm.

    python benchmarks/scaling.py [WORD ...]

footprint.py times whole commands, with their start-up.
"""

import harness  # isort: skip

import sys
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import gin
import numpy as np
import optuna
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Octahedron
from ase.io import write

from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch, acquisition
from funnel_bo.hmc import sample, temper
from funnel_bo.moves.disturbances import random_cluster
from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen
from funnel_bo.rff import InverseDistanceKernel, LocalRFFModel, RFFModel
from funnel_bo.search import find_minimum, refine, scan
from funnel_bo.stopping import LCModelStopper
from funnel_bo.structure import cna_fractions, ptm_fractions, read_structures
from funnel_bo.tuning import LCModelPruner, tune_hyperparameters

from learned_problems import platinum

RNG = np.random.default_rng(0)
FOLDER = tempfile.TemporaryDirectory()


def descriptors(count):
    return RNG.dirichlet(np.ones(5), count)


@cache
def surrogate(n):
    model = FunnelModel()
    x = descriptors(n)
    model.observe(x, 20 * np.sin(5 * x[:, 0]))
    return model


def coordinate(landings):
    coordinator = Coordinator()
    for x in descriptors(landings):
        coordinator.tell(x, np.sin(5 * x[0]))
    return coordinator.ask(list(enumerate(descriptors(256))), 8)


def batch_step(count):
    models = FunnelModelBatch(count)
    for _ in range(50):
        models.observe(descriptors(count), RNG.normal(size=count))
    return models.predict(descriptors(256))


def saved_and_loaded(model):
    model.save(path := Path(FOLDER.name, "saved"))
    return type(model).load(path)


def cluster(n):
    return 1.12 * random_cluster(n, RNG)


def structure_file(frames):
    write(path := Path(FOLDER.name, f"{frames}.extxyz"), [Atoms("Ar75", cluster(75))] * frames)
    return path


@cache
def frames(count):
    start = find_minimum(LennardJones(), 9, 300).atoms.positions
    made = []
    for positions in start + RNG.normal(0, 0.03, (count, 9, 3)):
        energy, gradient = LennardJones().energy_and_gradient(positions)
        made.append(Atoms("Ar9", positions))
        made[-1].calc = SinglePointCalculator(made[-1], energy=float(energy), forces=-gradient.numpy())
    return made


@cache
def kernel():
    return InverseDistanceKernel().fit(frames(20))


@cache
def energy_model():
    return RFFModel().build(kernel(), frames(100), n_features=500)


def structures(count):
    return torch.from_numpy(frames(20)[0].positions + RNG.normal(0, 0.02, (count, 9, 3)))


def stop_curves(count):
    stopper = LCModelStopper(20)
    for top in RNG.random(count):
        trial = stopper.next_trial()
        while not trial.stop():
            trial.observe(trial.step + 1, top - 1 / (trial.step + 2))


def prune_curves(count):
    def objective(trial):
        top = trial.suggest_float("top", 0, 1)
        for step in range(20):
            trial.report(top + 1 / (step + 2), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return top

    optuna.create_study(pruner=LCModelPruner(20), sampler=optuna.samplers.RandomSampler(0)).optimize(objective, count)


@gin.configurable
def bowl(fold, **x):
    return sum((value - 0.3) ** 2 for value in x.values())


def tune(trials, dimensions=4, stored=False):
    gin.clear_config()
    gin.parse_config([f"a/hyperparameter.x{k} = (0.0, 1.0)" for k in range(dimensions)])
    gin.parse_config("a/hyperparameter.class_to_tune = @bowl")
    tune_hyperparameters(bowl, new_folder() if stored else None, n_calls=trials)


def on_simplex(kind, n, *arguments):
    return partial(acquisition.optimize_on_simplex, kind(surrogate(n), *arguments), 5)


def assign(n):
    return partial(surrogate(n).assign_gibbon, list(enumerate(descriptors(256))), 8, 3, 64)


def new_folder():
    return tempfile.mkdtemp(dir=FOLDER.name)


def copper(n, seed=0):
    crystal = Octahedron("Cu", 10).positions
    atoms = Atoms(f"Cu{n}", crystal[np.linalg.norm(crystal - crystal.mean(0) - 0.3, axis=1).argsort()[:n]])
    atoms.rattle(0.08, seed)
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
    return atoms


@cache
def local_model():
    return LocalRFFModel.fit([copper(20, seed) for seed in range(10)])


def fit_local(count, n=20):
    return partial(LocalRFFModel.fit, [copper(n, seed) for seed in range(count)])


def stored_search(composition, budget, **options):
    find_minimum(EMT(), composition, budget, out=(folder := new_folder()), learn=False, **options)
    return folder


def resumed(calls):
    return partial(find_minimum, EMT(), "Cu13", calls, out=stored_search("Cu13", calls), resume=True)


def refined(isomers):
    find_minimum(LennardJones(), 30, 40 * isomers + 200, out=(folder := new_folder()), max_isomers=isomers, window=5)
    return partial(refine, folder, Morse())


def gradient_of_average(count):
    sigma = torch.tensor(1.0, requires_grad=True)
    chains = sample(LennardJones(sigma=sigma), structures(8), 0.02, count, n_warmup=20)
    return lambda: chains.gradient_and_error(lambda x: x.var(-2).sum(-1), [sigma])


def batch_choice(count):
    models = FunnelModelBatch(count, 0.15, 20.0, 0.01)
    x = descriptors(50 * count).reshape(count, 50, 5)
    models.observe(x, x[..., 0])
    return partial(models.select, descriptors(256), 8, "gibbon")


def bounded_optimum(width):
    model = FunnelModel()
    x = RNG.dirichlet(np.ones(width), 50)
    model.observe(x, np.sin(5 * x[:, 0]))
    bounds = [[0] * width, [0.6] * width]
    return partial(acquisition.optimize_on_simplex, acquisition.LogExpectedImprovement(model), width, bounds=bounds)


POTENTIALS = LennardJones(), Morse(), SuttonChen(9, 6, 39.432), Gupta(0.2061, 1.79, 10.229, 4.036, 1.12)
OBSERVATIONS = (5, 300, 3000)
# A name, three sizes, and a function from a size to the job.
JOBS = [
    ("FunnelModel.observe, points", OBSERVATIONS, lambda n: lambda: surrogate.__wrapped__(n)),
    ("predict, points", (1, 4096, 40_960), lambda m: partial(surrogate(300).predict, descriptors(m))),
    ("assign_gibbon, observations", OBSERVATIONS, assign),
    (
        "fit_hyperparameters, observations",
        OBSERVATIONS,
        lambda n: lambda: surrogate.__wrapped__(n).fit_hyperparameters(),
    ),
    (
        "compress to a quarter, observations",
        OBSERVATIONS,
        lambda n: lambda: surrogate.__wrapped__(n).compress(n // 4 + 2),
    ),
    ("FunnelModel save and load, observations", OBSERVATIONS, lambda n: partial(saved_and_loaded, surrogate(n))),
    ("optimize_on_simplex log EI, observations", OBSERVATIONS, partial(on_simplex, acquisition.LogExpectedImprovement)),
    (
        "optimize_on_simplex Gibbon, observations",
        OBSERVATIONS,
        lambda n: on_simplex(acquisition.Gibbon, n, descriptors(256)),
    ),
    ("Coordinator tell and ask, landings", (5, 1000, 10_000), lambda n: partial(coordinate, n)),
    ("FunnelModelBatch 50 observations, models", (1, 64, 640), lambda n: partial(batch_step, n)),
    ("FunnelModelBatch.select, models", (1, 64, 640), batch_choice),
    ("optimize_on_simplex with bounds, components", (2, 10, 100), bounded_optimum),
    ("ptm_fractions, atoms", (13, 1000, 10_000), lambda n: partial(ptm_fractions, cluster(n))),
    ("cna_fractions, atoms", (13, 1000, 10_000), lambda n: partial(cna_fractions, cluster(n))),
    ("read_structures, frames", (1, 100, 1000), lambda n: partial(read_structures, structure_file(n))),
    *(
        (f"{type(p).__name__}, atoms", (2, 75, 750), lambda n, p=p: partial(p.energy_and_gradient, cluster(n)))
        for p in POTENTIALS
    ),
    ("find_minimum 1,000 calls, atoms", (5, 75, 750), lambda n: partial(find_minimum, LennardJones(), n, 1000)),
    ("find_minimum LJ38, calls", (50, 2000, 20_000), lambda n: partial(find_minimum, LennardJones(), 38, n)),
    ("learned search 6 calls, atoms", (2, 20, 200), lambda n: partial(find_minimum, EMT(), f"Cu{n}", 6)),
    ("learned search Cu8, calls", (1, 8, 80), lambda n: partial(find_minimum, EMT(), "Cu8", n)),
    (
        "learned search Cu4 6 calls, fixed atoms",
        (8, 50, 512),
        lambda n: partial(find_minimum, EMT(), "Cu4", 6, support=platinum((round((n / 2) ** 0.5),) * 2 + (2,))),
    ),
    ("direct search Cu13 to a folder, EMT calls", (30, 500, 5000), lambda n: partial(stored_search, "Cu13", n)),
    ("resuming, EMT calls", (30, 500, 5000), resumed),
    ("refine, isomers", (1, 20, 200), refined),
    ("scan 200 calls each, sizes", (2, 6, 60), lambda n: partial(scan, LennardJones(), f"10..{9 + n}", 200)),
    ("LocalRFFModel.fit, frames", (1, 40, 400), fit_local),
    ("LocalRFFModel.fit 5 frames, atoms", (2, 40, 400), partial(fit_local, 5)),
    ("LocalRFFModel gradient, atoms", (2, 60, 600), lambda n: partial(local_model().energy_and_gradient, copper(n))),
    ("InverseDistanceKernel.fit, frames", (5, 100, 1000), lambda n: partial(InverseDistanceKernel().fit, frames(n))),
    ("RFFModel.build, frames", (5, 200, 2000), lambda n: partial(RFFModel().build, kernel(), frames(n), 500)),
    (
        "RFFModel.fit 20 steps, frames",
        (20, 200, 2000),
        lambda n: partial(RFFModel.fit, frames(n), n_features=100, steps=20, fixed_order=True),
    ),
    (
        "RFFModel gradients, structures",
        (1, 256, 2560),
        lambda n: partial(energy_model().energy_and_gradient, structures(n)),
    ),
    ("RFFModel.variance, structures", (1, 256, 2560), lambda n: partial(energy_model().variance, structures(n))),
    ("sample 50 draws, chains", (1, 16, 160), lambda n: partial(sample, energy_model(), structures(n), 0.02, 50)),
    (
        "temper 50 draws, rungs",
        (2, 16, 160),
        lambda n: partial(temper, LennardJones(), structures(1)[0], np.linspace(0.05, 0.3, n), 50),
    ),
    ("gradient of an average, draws", (4, 500, 5000), gradient_of_average),
    ("LCModelStopper, curves", (2, 30, 300), lambda n: partial(stop_curves, n)),
    ("LCModelPruner, trials", (2, 30, 300), lambda n: partial(prune_curves, n)),
    ("tune_hyperparameters, trials", (2, 30, 300), lambda n: partial(tune, n)),
    ("tune_hyperparameters to SQLite, trials", (2, 30, 300), lambda n: partial(tune, n, stored=True)),
    ("tune_hyperparameters 30 trials, dimensions", (1, 5, 50), lambda d: partial(tune, 30, d)),
]


def milliseconds(job):
    times = []
    while sum(times) < 200:
        started = time.process_time()
        job()
        times.append(1e3 * (time.process_time() - started))
    return float(np.median(times))


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    harness.describe_machine("torch", "numba")
    harness.header("job, and what is counted", "sizes", "tiny, ms", "usual, ms", "ten times, ms")
    for name, sizes, prepare in JOBS:
        if any(word in name for word in sys.argv[1:] or [""]):
            prepare(sizes[0])()
            times = [harness.figure(milliseconds(prepare(size))) for size in sizes]
            harness.row(name, "; ".join(f"{size:,}" for size in sizes), *times)
