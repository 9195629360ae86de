"""Any torch module or function of positions as a potential, through autograd."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from funnel_bo.potentials.base import Potential, as_positions


class TorchPotential(Potential):
    """``energy`` maps ``(batch, n, 3)`` to ``(batch,)`` on its own device and in its own precision.

    One that only takes a single ``(n, 3)`` structure is recognised, and is called in a loop.
    """

    def __init__(self, energy: Callable[[Tensor], Tensor]) -> None:
        self.energy = energy
        self._takes_batches: bool | None = None

    @property
    def name(self) -> str:
        return getattr(self.energy, "__name__", type(self.energy).__name__)

    def _on_its_device(self, positions: Any) -> Tensor:
        tensor = as_positions(positions)
        if isinstance(self.energy, torch.nn.Module):
            held = chain(self.energy.parameters(), self.energy.buffers())
            return tensor.to(next((like for like in held if like.is_floating_point()), tensor))
        return tensor

    def _energies(self, batch: Tensor) -> Tensor:
        if self._takes_batches:
            return self.energy(batch).reshape(len(batch))
        if self._takes_batches is None:
            # Two structures tell the cases apart: a function of one would fail or return one number.
            trial = batch if len(batch) > 1 else batch.expand(2, -1, -1)
            try:
                energies = self.energy(trial)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                energies = None
            if isinstance(energies, Tensor) and energies.shape in ((len(trial),), (len(trial), 1)):
                self._takes_batches = True
                return energies.flatten()[: len(batch)]
        singles = [self.energy(structure) for structure in batch]
        if not all(isinstance(single, Tensor) and single.numel() == 1 for single in singles):
            raise TypeError(f"{self.name} must map (batch, n, 3) positions to a tensor of (batch,) energies")
        self._takes_batches = False
        return torch.stack([single.reshape(()) for single in singles])

    def __call__(self, positions: Any) -> Tensor:
        tensor = self._on_its_device(positions)
        return self._energies(tensor.reshape(-1, *tensor.shape[-2:])).view(tensor.shape[:-2])

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            tensor = self._on_its_device(positions).detach().clone().requires_grad_()
            energy = self(tensor)
            (gradient,) = torch.autograd.grad(energy.sum(), tensor)
        return energy.detach(), gradient
