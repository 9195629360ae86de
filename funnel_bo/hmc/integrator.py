"""Leapfrog and the Metropolis test, on a batch of chains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# An energy error this many kT is a divergence, as in Stan.
_DIVERGENCE = 1000.0
Target = Callable[[Tensor], tuple[Tensor, Tensor]]  # positions to float64 energies and gradients


@dataclass(frozen=True)
class State:
    positions: Tensor  # (n_chains, ...)
    energy: Tensor  # (n_chains,)
    gradient: Tensor

    def __getitem__(self, chains: Tensor) -> "State":
        return State(self.positions[chains], self.energy[chains], self.gradient[chains])

    def where(self, chosen: Tensor, other: "State") -> "State":
        wide = per_chain(chosen, self.positions)
        return State(
            self.positions.where(wide, other.positions),
            self.energy.where(chosen, other.energy),
            self.gradient.where(wide, other.gradient),
        )


def per_chain(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def leapfrog(
    target: Target, state: State, momentum: Tensor, step: Tensor, kT: Tensor | float, n_steps: int
) -> tuple[State, Tensor]:
    """One gradient a step. Momenta are in units of sqrt(mass kT), and ``step`` is the step size over
    sqrt(mass), so a zero in it freezes a coordinate. A chain that meets a non-finite energy ends on one."""
    kick = step / -(per_chain(kT, step) if isinstance(kT, Tensor) else kT)
    positions = state.positions
    gradient = state.gradient
    failed = torch.zeros_like(state.energy)
    for index in range(n_steps):
        momentum = torch.addcmul(momentum, kick, gradient, value=1.0 if index else 0.5)
        positions = torch.addcmul(positions, step, momentum)
        energy, gradient = target(positions)
        failed = torch.add(failed, energy, alpha=0)  # NaN from the first non-finite energy on
    return State(positions, energy + failed, gradient), torch.addcmul(momentum, kick, gradient, value=0.5)


def transition(
    target: Target, state: State, momentum: Tensor, step: Tensor, kT: Tensor, n_steps: int, uniforms: Tensor
) -> tuple[State, Tensor, Tensor]:
    """The next state, and each chain's probability of acceptance and whether it diverged."""
    proposal, final = leapfrog(target, state, momentum, step, kT, n_steps)
    error = (proposal.energy - state.energy) / kT + 0.5 * (final.square() - momentum.square()).flatten(1).sum(1)
    error = error.where(error.isfinite(), torch.inf)
    probability = torch.exp(-error).clamp_max(1)
    return proposal.where(uniforms < probability, state), probability, error > _DIVERGENCE
