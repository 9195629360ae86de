"""Structures and stand-in potentials that the tests share."""

import os
import time

import numpy as np
import torch
from ase.calculators.calculator import Calculator, all_changes
from ase.cluster import Icosahedron

from funnel_bo.potentials import LennardJones

# Wales and Doye (1997), J. Phys. Chem. A 101, 5111.
LJ_MINIMA = {
    2: -1.0, 3: -3.0, 4: -6.0, 5: -9.103852, 6: -12.712062, 7: -16.505384, 8: -19.821489, 9: -24.113360,
    10: -28.422532, 11: -32.765970, 12: -37.967600, 13: -44.326801, 19: -72.659782, 38: -173.928427,
    75: -397.492331,
}  # fmt: skip
MACKAY = Icosahedron("Cu", 3, latticeconstant=2**0.5).positions


def torch_lennard_jones(positions):
    first, second = torch.triu_indices(positions.shape[-2], positions.shape[-2], 1, device=positions.device)
    inverse6 = (positions[..., first, :] - positions[..., second, :]).square().sum(-1) ** -3
    return (4 * inverse6 * (inverse6 - 1)).sum(-1)


class ModelCalculator(Calculator):
    """Lennard-Jones through ASE's interface, with a chosen fault on a share of its calls."""

    implemented_properties = ("energy", "forces")

    def __init__(self, epsilon=1.0, sigma=1.0, offset=0.0, fault=None, rate=0.1, after=0, delay=0.0):
        super().__init__()
        self.model = LennardJones(epsilon, sigma)
        self.offset = offset
        self.delay = delay
        self.fault = fault
        self.rate = rate
        self.after = after
        self.calls = 0
        self.rng = np.random.default_rng(0)

    def calculate(self, atoms=None, properties=None, system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        self.calls += 1
        time.sleep(self.delay)
        (energy,), (gradient,) = self.model.evaluate(atoms.positions[None])
        if self.fault and self.calls > self.after and self.rng.random() < self.rate:
            if self.fault == "raise":
                raise RuntimeError("SCF did not converge")
            if self.fault == "crash":
                os._exit(1)
            energy, gradient = {
                "nan": (np.nan, gradient),
                "hole": (-1e6, 0 * gradient),
                "dip": (energy - 5, gradient),
                "collapse": (energy - 1e3, 100 * (atoms.positions - atoms.positions.mean(0))),
            }[self.fault]
        self.results = {"energy": energy + self.offset, "forces": -gradient}


def true_energy(atoms):
    return torch_lennard_jones(torch.from_numpy(atoms.positions)).item()


def same_run(first, second):
    def facts(result):
        isomers = [(i.energy, i.times_found, i.first_call, i.atoms.positions.tobytes()) for i in result.isomers]
        return result.evaluations, result.charged, result.relaxations, isomers

    return facts(first) == facts(second)
