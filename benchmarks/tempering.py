"""Replica exchange on Lennard-Jones clusters and on ethanol's methyl group.

python benchmarks/tempering.py lj13 [--seeds 5]
python benchmarks/tempering.py lj38 [--trajectories 18000] [--coldest 0.15] [--rungs 24]
python benchmarks/tempering.py torsion --model model.pt --start ethanol.extxyz
"""

import harness  # isort: skip

import argparse
import time

import numpy as np
import torch
from ase.cluster import Icosahedron, Octahedron
from ase.io import read
from ase.units import kB

from funnel_bo.hmc import sample, temper
from funnel_bo.hmc.diagnostics import effective_sample_size
from funnel_bo.potentials import LennardJones, Potential
from funnel_bo.rff import RFFModel
from funnel_bo.structure import cna_fractions

LJ13 = Icosahedron("Ar", 2, latticeconstant=1.53).positions
LJ38 = Octahedron("Ar", 4, 1, latticeconstant=1.55).positions


def timed(job, *arguments, **options):
    started = time.process_time()
    return job(*arguments, **options), time.process_time() - started


def lj13(options):
    harness.header("seed", "peak at kT", "its height", "round trips", "CPU s")
    LennardJones()(LJ13)
    kT = np.linspace(0.2, 0.38, 181)
    for seed in range(options.seeds):
        ladder, seconds = timed(temper, LennardJones(), LJ13, np.geomspace(0.15, 0.42, 16), seed=seed)
        heat = ladder.heat_capacity(kT)
        peak = kT[heat.argmax()]
        height = f"{heat.max():.0f} ± {ladder.heat_capacity_error(peak):.0f}"
        harness.row(seed, f"{peak:.3f}", height, ladder.round_trips, f"{seconds:.1f}")


def is_fcc(positions):
    return [cna_fractions(x)[0] > 2.5 / 38 for x in positions.numpy()]


def lj38(options):
    shown = [kT for kT in (0.1, 0.11, 0.12, 0.13, 0.14, 0.15, 0.175, 0.2, 0.25) if kT >= options.coldest]
    harness.header("start", "seed", *(f"kT = {kT}" for kT in shown), "round trips", "unmixed", "CPU s")
    kTs = np.geomspace(options.coldest, 0.26, options.rungs)
    melt = sample(LennardJones(), LJ38, 0.3, 200).positions[-1]
    thin = max(options.trajectories // 3000, 1)
    for seed in range(options.seeds):
        for name in options.starts:
            start = {"crystal": LJ38, "melt": melt}[name]
            ladder, seconds = timed(temper, LennardJones(), start, kTs, options.trajectories // thin, seed, thin=thin)
            errors = ladder.standard_error(LennardJones(), shown)
            cells = [f"{mean:.2f} ± {error:.2f}" for mean, error in zip(ladder.mean_energy(shown), errors, strict=True)]
            harness.row(name, seed, *cells, ladder.round_trips, ladder.unmixed, f"{seconds:.0f}")
            if options.coldest < 0.15:
                harness.row("heat capacity", seed, *(f"{x:.0f}" for x in ladder.heat_capacity(shown)), "", "", "")
                harness.row("fcc", seed, *(f"{x:.0%}" for x in ladder.average(is_fcc, shown)), "", "", "")


class WithoutSymmetries(Potential):
    def __init__(self, model):
        self.model = model

    def energy_and_gradient(self, positions):
        return self.model.energy_and_gradient(positions)


def methyl_wells(positions):
    """One-hot, by the dihedral O-C-C-H of rMD17's ethanol."""
    oxygen, carbon, methyl, hydrogen = positions[..., [2, 0, 1, 5], :].unbind(-2)
    axis = torch.nn.functional.normalize(methyl - carbon, dim=-1)
    first = torch.linalg.cross(axis, oxygen - carbon)
    second = torch.linalg.cross(axis, hydrogen - methyl)
    angle = torch.atan2((torch.linalg.cross(first, second) * axis).sum(-1), (first * second).sum(-1))
    return torch.nn.functional.one_hot((angle.rad2deg() % 360 // 120).long() % 3, 3).double()


def torsion(options):
    model = RFFModel.load(options.model)
    start = read(options.start, 0)
    kTs = kB * np.geomspace(300, 600, 4)
    bare = WithoutSymmetries(model)
    samplers = {
        "sample, 16 chains": lambda seed: sample(model, [start] * 16, kTs[0], 1000, seed).positions,
        "temper, 4 rungs": lambda seed: temper(model, start, kTs, 1500, seed).positions[:, :1],
        "the same, by exchanges alone": lambda seed: temper(bare, start, kTs, 1500, seed).positions[:, :1],
    }
    harness.header("300 K", "seed", "shares of the wells", "effective samples", "a CPU second")
    for name, draw in samplers.items():
        for seed in range(options.seeds):
            positions, seconds = timed(draw, seed)
            wells = methyl_wells(positions)
            shares = ", ".join(f"{share:.0%}" for share in wells.mean((0, 1)))
            count = float(effective_sample_size(wells).nanmean())
            harness.row(name, seed, shares, f"{count:.0f}", harness.figure(count / seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["lj13", "lj38", "torsion"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--trajectories", type=int, default=18_000)
    parser.add_argument("--coldest", type=float, default=0.15)
    parser.add_argument("--rungs", type=int, default=24)
    parser.add_argument("--starts", nargs="+", default=["crystal", "melt"], choices=["crystal", "melt"])
    parser.add_argument("--model", default="model.pt", help="for torsion: one of rMD17's ethanol, from `funnel-bo fit`")
    parser.add_argument("--start", default="ethanol.extxyz")
    options = parser.parse_args()
    harness.describe_machine("torch")
    {"lj13": lj13, "lj38": lj38, "torsion": torsion}[options.mode](options)


if __name__ == "__main__":
    main()
