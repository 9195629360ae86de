"""The CUDA tests, and timings of the surrogate, the energy models and the sampler, as one table: `make gpu`.

    python benchmarks/gpu.py [--device cuda] [--parts NAME ...]

Each part is a process of its own with a time limit, and the limits add up to under eight minutes. A part is skipped if
a package that it needs is missing. On the CPU the sizes are smaller, and the CUDA tests are collected and skipped.
"""

import harness  # isort: skip

import argparse
import itertools
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]


def timed(job, device, seconds=0.5):
    return harness.spread(harness.measure(job, seconds, harness.clock_for(device), least=1)) + " ms"


def surrogate(device, is_large):
    import replicas

    from funnel_bo import FunnelModel

    x = replicas.compositions(497)
    model = FunnelModel(*replicas.GIVEN, device=device)
    model.observe(x, replicas.energy(x))
    table = torch.from_numpy(replicas.compositions(200_000 if is_large else 2000, seed=1)).to(device)
    yield f"497 observations: predict {len(table):,}", timed(lambda: model.predict(table), device)
    rows = list(enumerate(replicas.compositions(2048, seed=1)))
    yield "497 observations: GIBBON, 48 of 2,048", timed(lambda: model.assign_gibbon(rows, 48), device)
    sizes = (8192, 1024) if is_large else (32, 8)
    for name, cell in itertools.chain(
        replicas.batch(device, *sizes), replicas.decisions(device, 200 if is_large else 20)
    ):
        yield name, cell if name.startswith("share") else f"{cell} ms"


def cube(side):
    return 1.1 * torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 3)


def lennard_jones(positions):
    i, j = torch.triu_indices(positions.shape[-2], positions.shape[-2], 1, device=positions.device)
    sixth = (positions[..., i, :] - positions[..., j, :]).square().sum(-1) ** -3
    return 4 * (sixth * (sixth - 1)).sum(-1)


def sampler(device, is_large):
    from funnel_bo.hmc import sample, temper

    n_chains, n_rungs = (1024, 64) if is_large else (4, 4)
    start = cube(3).to(device)
    steps = {"n_samples": 20, "n_warmup": 20, "max_steps": 8}
    chains = start.repeat(n_chains, 1, 1)
    ladder = np.geomspace(0.02, 0.2, n_rungs)
    yield (
        f"LJ27 in torch: {n_chains:,} chains, 40 draws",
        timed(lambda: sample(lennard_jones, chains, 0.05, **steps), device),
    )
    yield (
        f"LJ27 in torch: {n_rungs} rungs, 40 draws",
        timed(lambda: temper(lennard_jones, start, ladder, **steps), device),
    )


def energy_models(device, is_large):
    from ase import Atoms
    from ase.calculators.emt import EMT

    from funnel_bo.hmc import sample
    from funnel_bo.rff import LocalRFFModel, RFFModel

    n_frames, n_steps, n_structures = (200, 100, 4096) if is_large else (12, 3, 16)
    frames = [Atoms("Cu8", 2.2 * cube(2).numpy(), calculator=EMT()) for _ in range(n_frames)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.08, seed=seed)
        atoms.get_forces()
    positions = torch.from_numpy(np.array([atoms.positions for atoms in frames])).to(device)
    positions = positions[torch.arange(n_structures) % n_frames]
    fits = {
        "RFFModel": lambda: RFFModel.fit(
            frames, steps=n_steps, n_features=200, wall=False, fixed_order=True, device=device
        ),
        "LocalRFFModel": lambda: LocalRFFModel.fit(frames, device=device).potential(frames[0]),
    }
    for name, fit in fits.items():
        clock = harness.clock_for(device)
        started = clock()
        model = fit()
        yield f"{name}: fit {n_frames} frames of Cu8", f"{harness.figure(1e3 * (clock() - started))} ms (one run)"
        forces = timed(lambda model=model: model.energy_and_gradient(positions), device)
        yield f"{name}: energies and forces of {n_structures:,}", forces
        chains = positions[: n_structures // 8]
        draws = timed(
            lambda model=model, chains=chains: sample(model, chains, 0.02, 10, n_warmup=10, max_steps=4), device
        )
        yield f"{name}: {len(chains)} chains, 20 draws", draws


def tests(*files):
    def run(device, is_large):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *files]
        finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS - 10)
        yield f"`pytest -m cuda {' '.join(files)}`", finished.stdout.strip().rpartition("\n")[2]
        if finished.returncode:
            sys.exit(finished.stdout + finished.stderr)

    return run


TEST_SECONDS = 60
TESTING = ["pytest", "hypothesis"]
# Each part's job, the packages that it needs beside torch and BoTorch, and its seconds.
PARTS = {
    "surrogate-tests": (tests("tests/test_devices.py"), TESTING, TEST_SECONDS),
    "model-tests": (tests("tests/rff/test_model.py", "tests/rff/test_local_model.py"), [*TESTING, "ase"], TEST_SECONDS),
    "sampler-tests": (tests("tests/hmc/test_sampler.py"), [*TESTING, "ase", "numba", "pyro"], TEST_SECONDS),
    "surrogate": (surrogate, [], 110),
    "energy-models": (energy_models, ["ase"], 110),
    "sampler": (sampler, [], 60),
}


def run_apart(name, device):
    """Returns whether the part failed."""
    _, packages, seconds = PARTS[name]
    if missing := [package for package in packages if not find_spec(package)]:
        harness.row(name, f"skipped: needs {', '.join(missing)}")
        return False
    try:
        status = subprocess.run(
            [sys.executable, __file__, "--device", device, "--here", name], timeout=seconds
        ).returncode
    except subprocess.TimeoutExpired:
        harness.row(name, f"**stopped after {seconds} s**")
        return True
    if status:
        harness.row(name, "**failed**")
    return bool(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--parts", nargs="*", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--here", choices=list(PARTS), help="run one part in this process, with no time limit")
    options = parser.parse_args()
    is_cuda = options.device.startswith("cuda")
    if is_cuda and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device; `make gpu DEVICE=cpu` tries the same on the CPU")
    if options.here:
        for cells in PARTS[options.here][0](options.device, is_cuda):
            harness.row(*cells)
        return
    harness.describe_machine("torch", "botorch")
    harness.header("job", torch.cuda.get_device_name(options.device) if is_cuda else "CPU")
    failures = [run_apart(name, options.device) for name in options.parts]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
