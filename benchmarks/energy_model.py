"""The energy model and HMC on real molecules, beside sGDML, the exact GP and Pyro.

    python benchmarks/energy_model.py accuracy DATA_FOLDER [--seeds 1]
    python benchmarks/energy_model.py hot DATA_FOLDER         (needs tblite)
    python benchmarks/energy_model.py speed DATA_FOLDER       (needs `pip install sgdml`)
    python benchmarks/energy_model.py sampling DATA_FOLDER --model model.pt

The folder holds the BOTNet data sets' files as {ethanol_rmd17_train,ethanol_rmd17_test,acac_train_300K,
acac_test_300K}.extxyz.
"""

import harness  # isort: skip

import argparse
import copy
import resource
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ase import Atoms, units
from ase.io import read
from ase.md.langevin import Langevin
from pyro.infer import MCMC, NUTS
from scipy.optimize import minimize
from trajectories import frames_of

from funnel_bo.hmc import sample
from funnel_bo.hmc.diagnostics import effective_sample_size
from funnel_bo.rff import ExactGP, InverseDistanceKernel, RFFModel
from funnel_bo.rff.frames import Frames

FILES = {"ethanol": "ethanol_rmd17_{}.extxyz", "acac": "acac_{}_300K.extxyz"}
KT = 0.043


def load(folder, molecule, part):
    return read(Path(folder, FILES[molecule].format(part)), ":")


def stacked(frames):
    return Frames.read(frames, torch.device("cpu"))


def timed(job):
    started = time.process_time()
    return job(), time.process_time() - started


def deepest_hole(model, train):
    """How far below the lowest frame the lowest of 200 relaxations from rattled starts ends."""

    def objective(flat):
        energy, gradient = model.energy_and_gradient(flat.reshape(-1, 3))
        return energy.item(), gradient.numpy().ravel()

    rng = np.random.default_rng(0)
    starts = [x + rng.normal(0, rng.uniform(0.3, 0.5), x.shape) for x in train.positions[:200].numpy()]
    return train.energies.min().item() - min(
        minimize(objective, x.ravel(), jac=True, method="L-BFGS-B").fun for x in starts
    )


def coverage(errors, variances):
    return " / ".join(f"{(e <= 1.96 * v.sqrt()).double().mean():.1%}" for e, v in zip(errors, variances, strict=True))


def built(frames, seed):
    return RFFModel().build(InverseDistanceKernel().fit(frames[:100]), frames, seed=seed)


def accuracy(options):
    harness.header("model", "seed", "energy MAE", "force MAE", "coverage", "CPU s", "deepest, eV below the data")
    for name in options.cases:
        method, molecule, count, *n_features = name.split(":")
        fit = partial(RFFModel.fit, n_features=int(n_features[0])) if n_features else RFFModel.fit
        frames = load(options.folder, molecule, "train")[: int(count)]
        test = stacked(load(options.folder, molecule, "test"))
        for seed in range(options.seeds):
            model, seconds = timed(partial(fit if method == "fit" else built, frames, seed))
            energy, gradient = model.energy_and_gradient(test.positions)
            errors = (energy - test.energies).abs(), (gradient - test.gradients).abs()
            covered = coverage(errors, model.variance(test.positions))
            hole = f"{deepest_hole(model, stacked(frames)):.2f}" if method == "fit" else ""
            maes = [f"{1e3 * error.mean():.2f}" for error in errors]
            harness.row(name, seed, *maes, covered, f"{seconds:.0f}", hole)
    print(f"\npeak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB")


def xtb_dynamics(start, kelvin, count, seed):
    """One frame every 20 fs."""
    from tblite.ase import TBLite

    atoms = Atoms(start.numbers, start.positions, calculator=TBLite(verbosity=0))
    rng = np.random.default_rng(seed)
    dynamics = Langevin(atoms, units.fs, temperature_K=kelvin, friction=0.02 / units.fs, fixcm=False, rng=rng)
    return frames_of(dynamics, count, settling_steps=300, stride=20)


def hot(options):
    """Acetylacetone fitted at 300 K and tested at 600 K. A frame is within reach if the model, without its wall,
    is right to 0.05 eV; at 600 K the hydrogen bond may also break, which no cold frame shows."""
    start = load(options.folder, "acac", "train")[0]
    names = "within reach", "of those, wrong by 0.1 eV", "the worst, eV", "coverage", "deepest, eV below the data"
    harness.header("seed", *names)
    for seed in range(options.seeds):
        cold = list(xtb_dynamics(start, 300, 250, seed))
        test = stacked(list(xtb_dynamics(start, 600, 200, seed + 100)))
        model = RFFModel.fit(cold, seed, steps=300)
        energy, gradient = model.energy_and_gradient(test.positions)
        near = (energy - model.wall_energy(test.positions) - test.energies).abs() < 0.05
        errors = (energy - test.energies).abs()[near], (gradient - test.gradients).abs()[near]
        wrong = int((errors[0] > 0.1).sum())
        covered = coverage(errors, model.variance(test.positions[near]))
        hole = f"{deepest_hole(model, stacked(cold)):.2f}"
        harness.row(seed, f"{int(near.sum())} of {len(near)}", wrong, f"{errors[0].max():.3f}", covered, hole)


def sgdml_predictor(frames):
    from sgdml.predict import GDMLPredict
    from sgdml.train import GDMLTrain

    data = stacked(frames)
    labels = {"R": data.positions.numpy(), "E": data.energies.numpy(), "F": -data.gradients.numpy()}
    dataset = {"name": np.array("ethanol"), "theory": np.array("PBE"), "z": data.numbers, **labels}
    np.random.seed(0)
    np.in1d = np.isin  # sGDML 1.0.3 calls a name that NumPy 2.4 has dropped
    trainer = GDMLTrain(max_processes=1)
    task = trainer.create_task(dataset, len(frames) - 1, dataset, 1, sig=20)
    return GDMLPredict(trainer.train(task), max_processes=1)


def speed(options):
    train = load(options.folder, "ethanol", "train")[:501]
    test = stacked(load(options.folder, "ethanol", "test"))
    model = RFFModel.fit(train[:500])
    peer = sgdml_predictor(train)
    exact = ExactGP(InverseDistanceKernel().fit(train[:100]), train[:500])
    single = copy.deepcopy(model).float()
    predictors = {
        "RFFModel.fit": lambda x: model.energy_and_gradient(x)[1],
        "the same after .float()": lambda x: single.energy_and_gradient(x)[1],
        "sGDML": lambda x: -torch.from_numpy(peer.predict(x.flatten(1).numpy())[1]).view_as(x),
        "exact GP, contracted": lambda x: exact.energy_and_gradient(x)[1],
    }
    harness.header("500 frames of ethanol", "force MAE", "one structure, ms", "256, ms")
    for name, predict in predictors.items():
        times = [harness.spread(harness.measure(lambda p=predict, x=test.positions[:n]: p(x))) for n in (1, 256)]
        harness.row(name, f"{1e3 * (predict(test.positions) - test.gradients).abs().mean():.1f}", *times)


def sampling(options):
    model = RFFModel.load(options.model).requires_grad_(False)
    test = stacked(load(options.folder, "ethanol", "test"))

    def nuts(seed):
        torch.manual_seed(seed)
        start = test.positions[seed]
        # Trajectories about as long as ours. Pyro's default depth of 10 is far slower here.
        kernel = NUTS(potential_fn=model.pyro_potential(KT, start), max_tree_depth=5)
        run = MCMC(kernel, 200, 100, {"positions": start}, disable_progbar=True)
        run.run()
        return model(run.get_samples()["positions"])[:, None]

    harness.header("sampler, warm-up included", "effective samples a CPU second", "range over seeds", "mean energy")
    samplers = {
        "sample, 64 chains": lambda seed: sample(model, test.positions[:64], KT, seed=seed).energy,
        "sample, 1 chain": lambda seed: sample(model, test.positions[seed], KT, 1000, seed).energy,
        "Pyro NUTS, 1 chain": nuts,
    }
    for name, draw in samplers.items():
        runs = [timed(lambda draw=draw, seed=seed: draw(seed)) for seed in range(options.seeds)]
        rates = [float(effective_sample_size(energy)) / seconds for energy, seconds in runs]
        mean = statistics.mean(energy.mean().item() for energy, _ in runs)
        harness.row(
            name, harness.figure(statistics.median(rates)), f"{min(rates):.3g} to {max(rates):.3g}", f"{mean:.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["accuracy", "hot", "speed", "sampling"])
    parser.add_argument("folder")
    parser.add_argument("--model", default="model.pt", help="for sampling: one of ethanol, from `funnel-bo fit`")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--cases", nargs="+", default=["fit:ethanol:1000", "fit:ethanol:200", "fit:acac:500", "build:ethanol:1000"]
    )
    options = parser.parse_args()
    harness.describe_machine("torch", "pyro-ppl")
    {"accuracy": accuracy, "hot": hot, "speed": speed, "sampling": sampling}[options.mode](options)


if __name__ == "__main__":
    main()
