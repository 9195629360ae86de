"""A user's potential, as one batched function that never raises on a wild step."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from funnel_bo.potentials.base import HostPotential, Potential

_ATOMS_PER_CHUNK = 4096
_CHUNKS_WITH_A_GRAPH = 8
_FELT = 1e-3  # eV


@dataclass
class Energy:
    potential: Any  # a Potential, or a torch function of positions that are not atoms
    evaluations: int = 0
    last_error: Exception | None = None

    @cached_property
    def has_atoms(self) -> bool:
        return isinstance(self.potential, Potential)

    @cached_property
    def is_calculator(self) -> bool:
        # Importing the class would load ASE; if nobody has, this is no calculator.
        module = sys.modules.get("funnel_bo.potentials.calculator")
        return module is not None and isinstance(self.potential, module.CalculatorPotential)

    @cached_property
    def _takes_arrays(self) -> bool:
        return isinstance(self.potential, HostPotential)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        self.evaluations += positions.shape[0]
        if self.is_calculator:
            energy, gradient = (torch.stack(part) for part in zip(*map(self._guarded, positions), strict=True))
        elif self._takes_arrays and positions.is_cpu:  # the general way in costs more than a small cluster does
            energies, gradients = self.potential.evaluate(positions.numpy())
            return torch.from_numpy(energies), torch.from_numpy(gradients)
        elif self.has_atoms:
            energy, gradient = self.potential.energy_and_gradient(positions)
        else:
            with torch.enable_grad():
                leaf = positions.detach().requires_grad_()
                energy = self.potential(leaf)
                if energy.shape != positions.shape[:1]:
                    raise ValueError(f"potential must give one energy a chain, got shape {list(energy.shape)}")
                (gradient,) = torch.autograd.grad(energy.sum(), leaf)
        return energy.detach().to(positions), gradient.to(positions)

    def _guarded(self, structure: Tensor) -> tuple[Tensor, Tensor]:
        """A calculator that raises costs one chain one trajectory."""
        try:
            if structure.isfinite().all():
                return self.potential.energy_and_gradient(structure)
        except Exception as error:
            self.last_error = error
        return structure.new_full((), torch.nan), torch.full_like(structure, torch.nan)

    def with_graph(self, positions: Tensor) -> Tensor:
        """The energies of many samples, tied to the potential's parameters."""
        chunks = _chunks(positions)
        if len(chunks) <= _CHUNKS_WITH_A_GRAPH or not torch.is_grad_enabled():
            return torch.cat([self._tied(chunk) for chunk in chunks])
        # The graph of all samples at once can take gigabytes, so the backward pass rebuilds it chunk by chunk.
        return torch.cat([checkpoint(self._tied, x, use_reentrant=False, preserve_rng_state=False) for x in chunks])

    def _tied(self, positions: Tensor) -> Tensor:
        # Calling a bare subclass ties its energy to the positions alone, but its own arithmetic keeps the rest.
        if type(self.potential).__call__ is Potential.__call__ and not self._takes_arrays:
            return self.potential.energy_and_gradient(positions)[0].to(positions)
        return self.potential(positions).to(positions)

    def wall_share(self, positions: Tensor) -> float:
        """Of these samples, the share whose weight a fitted model's wall changes."""
        if not hasattr(self.potential, "wall_energy"):
            return 0.0
        lifts = torch.cat([self.potential.wall_energy(chunk) for chunk in _chunks(positions)])
        return float((lifts > _FELT).double().mean())


def _chunks(positions: Tensor) -> tuple[Tensor, ...]:
    return positions.split(max(_ATOMS_PER_CHUNK // positions.shape[1], 8))
