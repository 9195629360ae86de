"""The first-derivative interface. Torch loads on first use, so that worker processes start without it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def as_positions(positions: Any) -> Tensor:
    """A float64 tensor of shape ``(..., n, 3)``."""
    from funnel_bo._support.tensors import as_float64

    tensor = as_float64("positions", positions)
    if tensor.ndim < 2 or tensor.shape[-1] != 3:
        raise ValueError(f"positions must have shape (..., n, 3), got {list(tensor.shape)}")
    return tensor


class Potential(ABC):
    """An energy of positions. A subclass needs only `energy_and_gradient`."""

    @abstractmethod
    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        """``(..., n, 3)`` positions to ``(...)`` energies and ``(..., n, 3)`` gradients dE/dx."""

    def __call__(self, positions: Any) -> Tensor:
        """Energies that can sit in a torch graph. Asking for a second derivative raises."""
        from funnel_bo.potentials.autograd import FirstOrder

        return FirstOrder.apply(as_positions(positions), self, None)

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`energy_and_gradient` from and to float64 arrays, for ``(batch, n, 3)``."""
        from funnel_bo._support.tensors import as_array

        energy, gradient = self.energy_and_gradient(as_positions(positions))
        return as_array("energy", energy), as_array("gradient", gradient)

    @property
    def name(self) -> str:
        """Identifies the potential in a run folder."""
        return type(self).__name__

    def for_atoms(self, atoms: Any) -> Potential:
        """The potential for positions in the order of this ``ase.Atoms``; itself, unless it needs the elements."""
        return self

    def check_atoms(self, atoms: Any) -> None:  # noqa: B027 (most potentials take any atoms)
        """Raise if the potential is not for this ``ase.Atoms``."""

    def reset(self) -> None:  # noqa: B027 (most potentials hold no state)
        """Forget earlier calls, so that what follows does not depend on them."""


class HostPotential(Potential):
    """A potential that computes on arrays, one structure after another."""

    @abstractmethod
    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        import torch

        tensor = as_positions(positions)
        batch = tensor.detach().cpu().reshape(tensor.shape[:-2].numel(), *tensor.shape[-2:])
        energy, gradient = (torch.from_numpy(part).to(tensor.device) for part in self.evaluate(batch.numpy()))
        return energy.view(tensor.shape[:-2]), gradient.view(tensor.shape)
