"""Where to put the wall: wide enough for the next frames, and tight enough to leave no holes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import standard_normal

STIFFNESS = 1000.0  # eV
_MARGIN = 0.05  # in log r
_FRAMES_FOR_FULL_SLACK = 150
_PROBES, _PROBE_STEPS, _RATTLE = 512, 120, 0.4
_MOST_PAIRS_PROBED = 5_000  # over all permutations; beyond it, probing would take many minutes
_HOLE = 0.05  # eV below the minimum that the tightest wall allows

EnergyAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]


def wall_limits(inverse: Tensor, images: Tensor, slack: float = 0.0) -> Tensor:
    """``(2, n_pairs)``: the range of log(1/r) over the frames and their permutations, widened.

    ``slack`` standard deviations are added on the short side, where close contacts are rare in few frames.
    """
    logs = inverse.log()
    lowest, highest = logs.amin(0)[images].amin(0), logs.amax(0)[images].amax(0)
    spread = (logs.square().mean(0)[images].mean(0) - logs.mean(0)[images].mean(0).square()).clamp_min(0).sqrt()
    return torch.stack([lowest - _MARGIN, highest + _MARGIN + slack * spread])


def _deepest(energy_and_gradient: EnergyAndGradient, positions: Tensor) -> float:
    """The lowest energy reached from a batch of starts by Rprop, which needs no line search."""
    step, previous = torch.full_like(positions, 0.03), torch.zeros_like(positions)
    lowest = positions.new_full((), torch.inf)
    for _ in range(_PROBE_STEPS):
        energy, gradient = energy_and_gradient(positions)
        lowest = lowest.minimum(energy.nan_to_num(torch.inf).min())
        direction = gradient.sign()
        step = torch.where(direction * previous < 0, 0.5 * step, 1.2 * step).clamp(1e-4, 0.08)
        positions, previous = positions - step * direction, direction
    return float(lowest)


def widest_safe_wall(
    with_wall: Callable[[Tensor], EnergyAndGradient],
    positions: Tensor,
    inverse: Tensor,
    images: Tensor,
    moving: Tensor,
    rng: np.random.Generator,
) -> Tensor:
    """Limits with the most slack that opens no hole to relaxations from rattled frames."""
    tightest = wall_limits(inverse, images)
    if images.numel() > _MOST_PAIRS_PROBED:
        return tightest
    starts = positions[rng.integers(len(positions), size=_PROBES).tolist()]
    starts[:, moving] += _RATTLE * standard_normal(rng, (_PROBES, len(moving), 3), starts.device)
    floor = _deepest(with_wall(tightest), starts) - _HOLE
    for share in (1.0, 0.5):
        slack = share * min(_FRAMES_FOR_FULL_SLACK / len(positions), 1.0)
        # Probe further out than the wall will stand, so that a hole too narrow to hit has room to show.
        if _deepest(with_wall(wall_limits(inverse, images, 1.25 * slack)), starts) > floor:
            return wall_limits(inverse, images, slack)
    return tightest
