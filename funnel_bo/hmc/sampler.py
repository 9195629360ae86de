"""sample: warm up, draw, and diagnose."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import mask_of, moved, standard_normal
from funnel_bo.hmc import rigid
from funnel_bo.hmc.adaptation import DualAveraging, scales_from_gradients
from funnel_bo.hmc.diagnostics import effective_sample_size, split_r_hat
from funnel_bo.hmc.integrator import State, Target, per_chain, transition
from funnel_bo.hmc.targets import prepare

MAX_VALUES = 10**9  # stored coordinates: 8 GB
_MASS_UPDATES = (0.25, 0.6)  # shares of the warm-up
_DIAGNOSED_ATOMS = 16


@dataclass(frozen=True)
class Chains:
    positions: Tensor = field(repr=False)  # (n_samples, n_chains, ...)
    energy: Tensor = field(repr=False)  # (n_samples, n_chains); with the confining wall's, if there is one
    acceptance: Tensor = field(repr=False)  # (n_chains,) mean probabilities
    divergences: Tensor = field(repr=False)  # (n_chains,) counts after warm-up
    ess: float  # effective sample size of the energy, over all chains
    r_hat: float  # split R-hat of the energy
    structure_r_hat: float  # the largest over interatomic distances, or over coordinates if there are no atoms
    wall_share: float  # of samples at which the model's wall, if it has one, was touched
    step_size: float
    evaluations: int


def _initial_scale(target: Target, state: State, free: Tensor, kT: float, rng: np.random.Generator) -> float:
    """A length over which a random displacement changes the energy by about kT, whatever the units."""
    direction = standard_normal(rng, state.positions.shape, free.device) * free
    scale = 1e-3 * (float(state.positions.std(correction=0)) or 1.0)
    for _ in range(40):
        gradient = target(state.positions + scale * direction)[1]
        bend = float(((gradient - state.gradient) * direction).flatten(1).sum(1).abs().nan_to_num(math.inf).median())
        ratio = scale * bend / kT
        if 0.2 < ratio < 5:
            break
        scale *= min(max((ratio + 1e-30) ** -0.5, 0.1), 10)
    return scale


def _structure_r_hat(positions: Tensor, free: Tensor, has_atoms: bool) -> float:
    if has_atoms and positions.shape[-2] > 1:
        atoms = torch.argsort(-free[:, 0], stable=True)[:_DIAGNOSED_ATOMS]
        first, second = torch.triu_indices(len(atoms), len(atoms), 1, device=free.device)
        first, second = atoms[first], atoms[second]
        thinned = positions[:: max(len(positions) // 500, 1)]
        draws = (thinned[:, :, first] - thinned[:, :, second]).norm(dim=-1)[..., free[first, 0] > 0]
    else:
        draws = positions[:, :, free > 0]
    return float(split_r_hat(draws).max())


def sample(
    potential: Any,
    positions: Any,
    kT: float,
    n_samples: int = 500,
    seed: int = 0,
    *,
    n_warmup: int = 200,
    max_steps: int = 24,
    target_acceptance: float = 0.8,
    frozen: Any = None,
    confine: float | None = None,
    atoms: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Chains:
    """Draw from exp(-E / kT), with one chain for each leading row of ``positions``.

    Args:
        potential: a `Potential`, an ASE calculator, or a torch module or function of a batch of positions.
        positions: ``(n_chains, n, 3)``, or a list of ``ase.Atoms``. A torch function takes any shape.
        max_steps: each trajectory has from 1 to this many leapfrog steps. Raise it for slow motions.
        frozen: indices or a mask of atoms that stay put, besides any that the model or FixAtoms freezes.
        confine: a radius about the centroid that keeps a hot cluster from evaporating.
        atoms: the ``ase.Atoms`` for a calculator, if ``positions`` are bare numbers.

    The samples of a free molecule are turned and shifted onto each chain's start.
    """
    kT, rng = checks.positive("kT", kT), np.random.default_rng(checks.integer("seed", seed))
    n_samples, n_warmup = checks.integer("n_samples", n_samples, 1), checks.integer("n_warmup", n_warmup)
    max_steps = checks.integer("max_steps", max_steps, 1, 100_000)
    if not 0 < checks.real("target_acceptance", target_acceptance) < 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, got {target_acceptance}")
    problem = prepare(potential, positions, atoms)
    start, n_chains = problem.start, len(problem.start)
    target: Target = problem.target
    checks.integer("n_samples times the size of positions", n_samples * start.numel(), 1, MAX_VALUES)
    held = problem.frozen | mask_of([] if frozen is None else frozen, start.shape[1])
    if held.all():
        raise ValueError("frozen must leave at least one atom free to move")
    free = per_chain(start.new_tensor(~held), start[0]).expand_as(start[0])
    if confine is not None:
        if not problem.has_atoms:
            raise ValueError(f"confine needs positions of shape (n_chains, n, 3), got {list(start.shape)}")
        target = rigid.confined(target, checks.positive("confine", confine), kT)

    with torch.no_grad():
        state = State(start, *target(start))
        if not (usable := state.energy.isfinite() & state.gradient.flatten(1).isfinite().all(1)).all():
            cause = f" ({problem.last_error})" if problem.last_error else ""
            raise ValueError(
                f"the energy or its gradient is not finite at the start of chain {int((~usable).nonzero()[0])}{cause}"
            )
        turns = problem.has_atoms and not held.any() and rigid.moves_freely(target, start[0], kT)
        scales, adapter = _initial_scale(target, state, free, kT, rng) * free, DualAveraging.around(1.0)
        mass_updates = {int(share * n_warmup) for share in _MASS_UPDATES} if n_warmup >= 20 else set()
        recent: list[Tensor] = []
        kept, energies = start.new_empty(n_samples, *start.shape), start.new_empty(n_samples, n_chains)
        acceptance, divergences = torch.zeros_like(energies[0]), torch.zeros_like(energies[0], dtype=torch.long)
        for iteration in range(n_warmup + n_samples):
            warming = iteration < n_warmup
            step_size = math.exp(adapter.log_step if warming else adapter.log_average)
            jitter, uniforms = moved(torch.from_numpy(rng.random((2, n_chains))), start.device)
            # An occasional short step frees a chain from a place too stiff for the common one.
            step = per_chain(step_size * (1.15 * jitter**0.2), start) * scales
            momentum = standard_normal(rng, start.shape, start.device)
            n_steps = int(rng.integers(max_steps)) + 1
            state, probability, diverged = transition(target, state, momentum, step, kT, n_steps, uniforms)
            if not warming:
                kept[iteration - n_warmup], energies[iteration - n_warmup] = state.positions, state.energy
                acceptance, divergences = acceptance + probability / n_samples, divergences + diverged
            else:
                adapter = adapter.updated(float(probability.mean()), target_acceptance)
                recent = [*recent[-max(256 // n_chains, 4) :], state.gradient.square()]
                if iteration in mass_updates:
                    squared = torch.cat(recent[len(recent) // 3 :])
                    new = scales_from_gradients(squared, kT, turns) * free
                    if new.isfinite().all():  # not so on a flat energy
                        scales, adapter = new, DualAveraging.around(0.5 * float(free.sum()) ** -0.25)
            if progress is not None:
                progress(iteration + 1, n_warmup + n_samples)

        touches = (
            [problem.potential.wall_energy(x) > 0 for x in kept] if hasattr(problem.potential, "wall_energy") else []
        )
        return Chains(
            positions=rigid.aligned(kept, start) if turns else kept,
            energy=energies,
            acceptance=acceptance,
            divergences=divergences,
            ess=float(effective_sample_size(energies)),
            r_hat=float(split_r_hat(energies)),
            structure_r_hat=_structure_r_hat(kept, free, problem.has_atoms),
            wall_share=float(torch.stack(touches).double().mean()) if touches else 0.0,
            step_size=step_size,
            evaluations=problem.evaluations,
        )
