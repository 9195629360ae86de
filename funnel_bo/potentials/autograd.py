"""A potential with known first derivatives and no known Hessian, as a node of a torch graph."""

from typing import Any

import torch
from torch import Tensor


class _Derivative(torch.autograd.Function):
    """Ties a derivative to what it depends on. Left untied, it would give a silent Hessian of zeros."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, name: str, *inputs: Tensor | None) -> Tensor:
        ctx.potential_name = name
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError(f"{ctx.potential_name} has no second derivative")


class FirstOrder(torch.autograd.Function):
    """Of positions and, for a built-in potential, of its ``(p, k, k)`` parameters, which are on the host."""

    @staticmethod
    def forward(ctx: Any, positions: Tensor, potential: Any, parameters: Tensor | None) -> Tensor:
        energy, gradient = potential.energy_and_gradient(positions.detach())
        ctx.save_for_backward(gradient, positions, parameters)
        ctx.potential = potential
        return energy.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        gradient, positions, parameters = ctx.saved_tensors
        tied_to = (type(ctx.potential).__name__, positions, parameters)
        by_positions = upstream[0][..., None, None] * _Derivative.apply(gradient, *tied_to)
        if parameters is None:
            return by_positions, None, None
        batch = positions.detach().cpu().reshape(-1, *positions.shape[-2:])
        slopes = torch.from_numpy(ctx.potential.parameter_slopes(batch.numpy(), parameters.detach().numpy()))
        return (
            by_positions,
            None,
            torch.tensordot(upstream[0].cpu().reshape(-1), _Derivative.apply(slopes, *tied_to), 1),
        )
