"""Which incoming observations repeat a descriptor, and the lowest energy at each."""

import math

import numpy as np
import torch
from torch import Tensor

SAME_DESCRIPTOR = 1e-9


def generic_direction(width: int) -> np.ndarray:
    """Incommensurate weights that sum below 1: distinct descriptors rarely project together, equal ones do."""
    return np.sin(np.arange(1, width + 1) ** 1.5) / width


def _same(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cpu or a.shape[-2] * a.shape[-1] < 256:
        return torch.cdist(a, b, p=math.inf) <= SAME_DESCRIPTOR
    # Many rows at once: only those that agree along one direction need comparing in full.
    direction = torch.from_numpy(generic_direction(a.shape[-1]))
    margin = SAME_DESCRIPTOR + 1e-14 * a.abs().amax(-1, keepdim=True)
    same = ((a @ direction).unsqueeze(-1) - (b @ direction).unsqueeze(-2)).abs_() <= margin
    *models, i, j = same.nonzero(as_tuple=True)
    same[*models, i, j] = (a[*models, i] - b[*models, j]).abs().amax(-1) <= SAME_DESCRIPTOR
    return same


def merge_duplicates(
    held: Tensor, held_energies: Tensor, live: Tensor, new: Tensor, energies: Tensor, usable: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fold ``(..., k, d)`` new normalised descriptors into ``(..., n, d)`` held ones.

    Returns the held energies after lowering, the new rows' energies after merging among themselves, and
    which new rows are sites of their own. Nothing here waits for the device.
    """
    fresh = usable
    if held.shape[-2]:
        repeats = _same(new, held) & usable.unsqueeze(-1) & live.bool().unsqueeze(-2)
        offered = torch.where(repeats, energies.unsqueeze(-1), math.inf).amin(-2)
        held_energies = torch.minimum(held_energies, offered)
        fresh = usable & ~repeats.any(-1)
    if new.shape[-2] > 1:
        earlier = (_same(new, new) & fresh.unsqueeze(-1) & fresh.unsqueeze(-2)).tril(-1)
        # Only a row that is itself kept may absorb a later one, or a chain of near rows would lose energies.
        absorbed = earlier & ~earlier.any(-1).unsqueeze(-2)
        energies = torch.minimum(energies, torch.where(absorbed, energies.unsqueeze(-1), math.inf).amin(-2))
        fresh = fresh & ~absorbed.any(-1)
    return held_energies, energies, fresh
