"""A potential with a known gradient and no known Hessian, as a node of a torch graph."""

from typing import Any

import torch
from torch import Tensor


class _Gradient(torch.autograd.Function):
    """Ties the gradient to the positions. Left untied, it would give a silent Hessian of zeros."""

    @staticmethod
    def forward(ctx: Any, positions: Tensor, gradient: Tensor, name: str) -> Tensor:
        ctx.potential_name = name
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError(f"{ctx.potential_name} has no second derivative")


class FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: Tensor, potential: Any) -> Tensor:
        energy, gradient = potential.energy_and_gradient(positions.detach())
        ctx.save_for_backward(positions, gradient)
        ctx.potential_name = potential.name
        return energy.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return upstream[0][..., None, None] * _Gradient.apply(*ctx.saved_tensors, ctx.potential_name), None
