"""A free molecule's drift and rotation: noticing them, and removing them from samples."""

import torch
from torch import Tensor

from funnel_bo.hmc.integrator import Target


def moves_freely(target: Target, positions: Tensor, kT: float) -> bool:
    """Whether turning and shifting an ``(n, 3)`` structure leaves its energy alone and turns its gradient."""
    turn = torch.linalg.matrix_exp(positions.new_tensor([[0, 0.9, -0.4], [-0.9, 0, 1.3], [0.4, -1.3, 0]]))
    centre = positions.mean(0)
    size = (positions - centre).norm(dim=-1).mean()
    if not size > 0:
        return False
    # Off any minimum, where every gradient would vanish.
    shaken = positions + 0.01 * size * torch.arange(positions.numel(), device=positions.device).view_as(positions).sin()
    energy, gradient = target(torch.stack([shaken, (shaken - centre) @ turn + centre + 0.3 * size]))
    same_gradient = (gradient[0] @ turn - gradient[1]).norm() < 1e-3 * gradient[0].norm()
    return bool(same_gradient & ((energy[0] - energy[1]).abs() < 0.01 * kT))


def aligned(positions: Tensor, reference: Tensor) -> Tensor:
    """``(..., n, 3)`` structures moved rigidly onto ``reference`` (Kabsch)."""
    centre = reference.mean(-2, keepdim=True)
    centred = positions - positions.mean(-2, keepdim=True)
    left, _, right = torch.linalg.svd(centred.mT @ (reference - centre))
    left[..., -1] *= torch.linalg.det(left @ right).sign().unsqueeze(-1)  # a rotation, never a mirror
    return centred @ (left @ right) + centre
