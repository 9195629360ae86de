"""Pooling the rungs of a ladder (MBAR; Shirts and Chodera 2008), with as many samples on each rung.

The pooled samples have the density p(x) = sum over rungs k of exp(f_k - E(x) / kT_k), where the free energies f
make every term of the sum carry the same mass.
"""

import torch
from torch import Tensor

_ENTRIES_PER_CHUNK = 2**20
_MOST_ITERATIONS = 200
_TOLERANCE = 1e-9
_LONGEST_STEP = 2.0


def _chunks(energy: Tensor) -> tuple[Tensor, ...]:
    return energy.flatten().split(max(_ENTRIES_PER_CHUNK // energy.shape[1], 1))


def log_density(energy: Tensor, kT: Tensor, free_energies: Tensor) -> Tensor:
    """``(n_samples * n_rungs,)`` values of log p, from ``(n_samples, n_rungs)`` energies."""
    return torch.cat([torch.logsumexp(free_energies - part[:, None] / kT, 1) for part in _chunks(energy)])


def solve(energy: Tensor, kT: Tensor, guess: Tensor | None = None) -> Tensor:
    """``(n_rungs,)`` free energies over kT, by Newton's method on MBAR's convex objective."""
    if guess is None:  # thermodynamic integration: df / d(1/kT) is the mean energy
        rises = torch.cumulative_trapezoid(energy.mean(0), 1 / kT)
        guess = torch.cat([rises.new_zeros(1), rises])
    free_energies = guess
    for _ in range(_MOST_ITERATIONS):
        masses = torch.zeros_like(kT)
        overlap = kT.new_zeros(len(kT), len(kT))
        for part in _chunks(energy):
            shares = torch.softmax(free_energies - part[:, None] / kT, 1)
            masses += shares.sum(0) / len(energy)
            overlap += shares.mT @ shares / len(energy)
        if (masses - 1).abs().max() < _TOLERANCE:
            break
        # A common shift of f changes nothing, nor does one between rungs that do not overlap: hence the jitter.
        step = torch.linalg.solve(torch.diag(masses + 1e-9) - overlap, 1 - masses)
        free_energies = free_energies + step * (_LONGEST_STEP / step.diff().abs().max()).clamp_max(1)
    return free_energies
