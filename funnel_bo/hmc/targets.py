"""A user's potential and starting positions, as one batched function that never raises on a wild step."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import as_float64
from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.base import Potential
from funnel_bo.potentials.calculator import CalculatorPotential


@dataclass
class Problem:
    potential: Any  # a Potential, or a torch function of positions that are not atoms
    start: Tensor
    frozen: np.ndarray
    evaluations: int = 0
    last_error: Exception | None = None

    @property
    def has_atoms(self) -> bool:
        return isinstance(self.potential, Potential)

    def target(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        self.evaluations += len(positions)
        if isinstance(self.potential, CalculatorPotential):
            energy, gradient = (torch.stack(part) for part in zip(*map(self._guarded, positions), strict=True))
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


def prepare(potential: Any, positions: Any, atoms: Any) -> Problem:
    structures = [positions] if hasattr(positions, "get_positions") else positions
    if isinstance(structures, (list, tuple)) and structures and hasattr(structures[0], "get_positions"):
        atoms, positions = structures[0], [structure.positions for structure in structures]
        if any(not np.array_equal(structure.numbers, atoms.numbers) for structure in structures):
            raise ValueError("every chain must start from the same atoms, in the same order")
    start = as_float64("positions", positions).detach()
    is_function = callable(potential) and not isinstance(potential, (Potential, type))
    if not is_function and start.ndim == 2:
        start = start.unsqueeze(0)  # one structure, so one chain
    if start.ndim < 2 or start.numel() == 0:
        raise ValueError(f"positions must have one leading row for each chain, got shape {list(start.shape)}")
    if isinstance(potential, torch.nn.Module):
        start = start.to(next(itertools.chain(potential.parameters(), potential.buffers()), start).device)
    if is_function and not (start.ndim == 3 and start.shape[-1] == 3):
        return Problem(potential, start, np.zeros(start.shape[1], bool))

    if start.ndim != 3 or start.shape[-1] != 3:
        raise ValueError(f"positions must have shape (n_chains, n, 3), got {list(start.shape)}")
    frozen = np.zeros(start.shape[1], bool)
    if atoms is not None:
        from funnel_bo.structure.constraints import fixed_atoms

        frozen, atoms = fixed_atoms(atoms), atoms.copy()
        atoms.constraints = []
    adapted = as_potential(potential, atoms)
    if atoms is not None:
        adapted.check_atoms(atoms)
    own = getattr(adapted, "frozen", frozen)
    return Problem(adapted, start, frozen | own if len(own) == len(frozen) else frozen)
