"""What is sampled: the energy, what may move, and the sphere around it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import as_float64, mask_of
from funnel_bo.hmc import confinement, rigid
from funnel_bo.hmc.confinement import Sphere
from funnel_bo.hmc.integrator import State, per_chain
from funnel_bo.hmc.targets import Energy
from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.base import Potential


@dataclass(frozen=True)
class Problem:
    energy: Energy
    start: Tensor  # (n_chains, ...)
    free: Tensor  # one chain's shape: 1 where a coordinate may move, else 0
    sphere: Sphere | None
    turns: bool  # a free molecule, whose place and orientation mean nothing
    atoms: Any  # the ase.Atoms, if there are any

    def energy_of(self, potential: Any) -> Energy:
        """Another potential of the same positions; for None, the same one with its evaluations not yet counted."""
        return Energy(self.energy.potential if potential is None else _adapted(potential, self.start, self.atoms))

    def target(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        energy, gradient = self.energy(positions)
        return (energy, gradient) if self.sphere is None else self.sphere.added_to(energy, gradient, positions)

    def state_at(self, positions: Tensor) -> State:
        state = State(positions, *self.target(positions))
        _require_finite(state, self.energy)
        return state

    def check_order(self, positions: Tensor) -> None:
        """A model of one molecule is valid for one order of its like atoms, and can tell."""
        if hasattr(self.energy.potential, "check_order"):
            self.energy.potential.check_order(positions)


def _require_finite(state: State, energy: Energy) -> None:
    usable = state.energy.isfinite() & state.gradient.flatten(1).isfinite().all(1)
    if not usable.all():
        cause = f" ({energy.last_error})" if energy.last_error else ""
        chain = int((~usable).nonzero()[0])
        raise ValueError(f"the energy or its gradient is not finite at the start of chain {chain}{cause}")


def _starts(potential: Any, positions: Any, atoms: Any) -> tuple[Tensor, Any]:
    """``(n_chains, ...)`` positions on the potential's device, and the ``ase.Atoms`` if there are any."""
    structures = [positions] if hasattr(positions, "get_positions") else positions
    if isinstance(structures, (list, tuple)) and structures and hasattr(structures[0], "get_positions"):
        atoms = structures[0]
        positions = [structure.positions for structure in structures]
        if any(not np.array_equal(structure.numbers, atoms.numbers) for structure in structures):
            raise ValueError("every chain must start from the same atoms, in the same order")
    start = as_float64("positions", positions).detach().clone()
    if not _is_function(potential) and start.ndim == 2:
        start = start.unsqueeze(0)  # one structure, so one chain
    if start.ndim < 2 or start.numel() == 0:
        raise ValueError(f"positions must have one leading row for each chain, got shape {list(start.shape)}")
    return start, atoms


def _is_function(potential: Any) -> bool:
    return callable(potential) and not isinstance(potential, (Potential, type))


def _adapted(potential: Any, start: Tensor, atoms: Any) -> Any:
    """A `Potential` for these atoms; or, where the positions are not atoms, the torch function itself."""
    if start.ndim != 3 or start.shape[-1] != 3:
        if not _is_function(potential):
            raise ValueError(f"positions must have shape (n_chains, n, 3), got {list(start.shape)}")
        return potential
    if atoms is not None:
        if _is_function(potential) and hasattr(potential, "for_atoms"):
            potential = potential.for_atoms(atoms)  # a model of any atoms, which must see their constraints
        atoms = atoms.copy()
        atoms.constraints = []
    potential = as_potential(potential, atoms)
    if atoms is not None:
        potential.check_atoms(atoms)
    return potential


def _held(potential: Any, frozen: Any, atoms: Any, n: int) -> np.ndarray:
    held = mask_of([] if frozen is None else frozen, n)
    if isinstance(potential, Potential):
        if atoms is not None:
            from funnel_bo.structure.constraints import fixed_atoms

            held |= fixed_atoms(atoms)
        if len(own := getattr(potential, "frozen", ())) == n:
            held |= np.asarray(own)
    if held.all():
        raise ValueError("frozen must leave at least one atom free to move")
    return held


def _automatic_radius(energy: Energy, start: Tensor, kT: float) -> float:
    # A calculator is not asked about a structure blown apart: it might take hours, and would let go anyway.
    if not energy.is_calculator and not confinement.lets_go(energy, start[0], kT):
        return math.inf
    return max(confinement.roomy_radius(x) for x in np.unique(start.cpu().numpy(), axis=0))


def prepare(potential: Any, positions: Any, kT: np.ndarray, frozen: Any, confine: Any, atoms: Any) -> Problem:
    start, atoms = _starts(potential, positions, atoms)
    energy = Energy(_adapted(potential, start, atoms))
    for module in (potential, energy.potential):
        if isinstance(module, torch.nn.Module):
            start = start.to(next(itertools.chain(module.parameters(), module.buffers()), start).device)
    held = _held(energy.potential, frozen, atoms, start.shape[1])
    free = per_chain(start.new_tensor(~held), start[0]).expand_as(start[0])
    radius = math.inf if confine is None or confine == math.inf else checks.positive("confine", confine)
    if radius < math.inf and not energy.has_atoms:
        raise ValueError(f"confine needs positions of shape (n_chains, n, 3), got {list(start.shape)}")

    _require_finite(State(start, *energy(start)), energy)
    is_isolated = energy.has_atoms and rigid.moves_freely(energy, start[0], float(kT.min()))
    if confine is None and is_isolated:
        radius = _automatic_radius(energy, start, float(kT.max()))
    sphere = Sphere.at(radius, float(kT.max())) if radius < math.inf else None
    problem = Problem(energy, start, free, sphere, is_isolated and not held.any(), atoms)
    problem.check_order(start)
    return problem
