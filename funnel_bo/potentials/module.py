"""Any torch module or function of positions as a potential, through autograd."""

import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo.potentials.base import Potential, as_positions


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no class of its own for that."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(map(str(error).__contains__, phrases))


class TorchPotential(Potential):
    """``energy`` maps ``(batch, n, 3)`` to ``(batch,)`` on its own device and in its own precision.

    One that only takes a single ``(n, 3)`` structure is recognised, and is called in a loop.
    """

    def __init__(self, energy: Callable[[Tensor], Tensor]) -> None:
        self.energy = energy
        self._takes_batches: bool | None = None
        self._largest_batch = sys.maxsize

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
        batch_error = None
        if self._takes_batches is None:
            # Two structures tell the cases apart: a function of one would fail or return one number.
            trial = batch if len(batch) > 1 else batch.expand(2, -1, -1)
            try:
                energies = self.energy(trial)
                if isinstance(energies, Tensor) and energies.shape in ((len(trial),), (len(trial), 1)):
                    self._takes_batches = True
                    return energies.flatten()[: len(batch)]
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                if _is_out_of_memory(error):
                    if len(batch) > 1:
                        raise
                    return self.energy(batch).reshape(1)
                batch_error = error
        try:
            return self._one_by_one(batch)
        except Exception as error:
            if batch_error is None or str(error) == str(batch_error):
                raise
            raise RuntimeError(
                f"{self.name} failed on a batch with {type(batch_error).__name__}: {batch_error}; "
                f"and on one structure with {type(error).__name__}: {error}"
            ) from batch_error

    def _one_by_one(self, batch: Tensor) -> Tensor:
        singles = [self.energy(structure) for structure in batch]
        if not all(isinstance(single, Tensor) and single.numel() == 1 for single in singles):
            raise TypeError(f"{self.name} must map (batch, n, 3) positions to a tensor of (batch,) energies")
        self._takes_batches = False
        return torch.stack([single.reshape(()) for single in singles])

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In as many parts as fit in memory. The size that fits is remembered."""
        while True:
            size = min(self._largest_batch, len(positions))
            try:
                parts = [Potential.evaluate(self, positions[k : k + size]) for k in range(0, len(positions), size)]
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not _is_out_of_memory(error):
                    raise
                self._largest_batch = (size + 1) // 2
                continue
            energies, gradients = zip(*parts, strict=True)
            return np.concatenate(energies), np.concatenate(gradients)

    def __call__(self, positions: Any) -> Tensor:
        tensor = self._on_its_device(positions)
        return self._energies(tensor.reshape(-1, *tensor.shape[-2:])).view(tensor.shape[:-2])

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            tensor = self._on_its_device(positions).detach().clone().requires_grad_()
            energy = self(tensor)
            (gradient,) = torch.autograd.grad(energy.sum(), tensor)
        return energy.detach(), gradient
