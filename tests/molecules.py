"""A small molecule with a known energy: three like atoms on a centre, and one more."""

import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

SYMBOLS = "CH3F"
SHAPE = np.array([[0, 0, 0], [1.03, 0, -0.36], [-0.515, 0.892, -0.36], [-0.515, -0.892, -0.36], [0, 0, 1.38]])
_FIRST, _SECOND = np.triu_indices(5, 1)
_LENGTHS = torch.tensor(np.linalg.norm(SHAPE[_FIRST] - SHAPE[_SECOND], axis=1))


def true_energy(positions):
    stretch = (positions[..., _FIRST, :] - positions[..., _SECOND, :]).norm(dim=-1) - _LENGTHS
    return -4000 + (2 * (1 - torch.exp(-1.5 * stretch)) ** 2).sum(-1) + 3 * stretch[..., :3].sum(-1) * stretch[..., 3]


def frames(count, seed=0):
    return labelled(SHAPE + np.random.default_rng(seed).normal(0, 0.05, (count, 5, 3)))


def labelled(positions):
    positions = torch.tensor(positions, requires_grad=True)
    energies = true_energy(positions)
    forces = -torch.autograd.grad(energies.sum(), positions)[0]
    structures = [Atoms(SYMBOLS, x) for x in positions.detach().numpy()]
    for atoms, energy, force in zip(structures, energies.tolist(), forces.numpy(), strict=True):
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=force)
    return structures


def stacked(structures):
    """Positions, energies and gradients."""
    columns = zip(*((a.positions, a.get_potential_energy(), -a.get_forces()) for a in structures), strict=True)
    return [torch.tensor(np.array(column)) for column in columns]
