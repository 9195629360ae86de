"""A batch of chains with its tuning: one trajectory, warm-up, and drawing samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import moved, standard_normal
from funnel_bo.hmc import rigid
from funnel_bo.hmc.adaptation import DualAveraging, initial_mass, mass_from_curvatures
from funnel_bo.hmc.integrator import State, leapfrog, per_chain, transition
from funnel_bo.hmc.problem import Problem

MAX_VALUES = 10**9  # stored coordinates: 8 GB
_MASS_UPDATES = (0.25, 0.6)  # shares of the warm-up
_LEAST_WARMUP_FOR_MASS = 20
_DRAWS_FOR_MASS = 256
_COOLING_STEPS = (3, 5, 8, 4, 11)  # unequal, so that no vibration is missed by all
Between = Callable[[State], State]  # a move between trajectories, such as an exchange


@dataclass(frozen=True)
class Settings:
    max_steps: int
    target_acceptance: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_steps", checks.integer("max_steps", self.max_steps, 1, 100_000))
        if not 0 < checks.real("target_acceptance", self.target_acceptance) < 1:
            raise ValueError(f"target_acceptance must be between 0 and 1, got {self.target_acceptance}")


@dataclass(frozen=True)
class Tuning:
    """``kT`` and ``step_size`` hold one value for all chains, or one for each."""

    kT: Tensor
    step_size: np.ndarray
    mass: Tensor  # one chain's shape; infinite where frozen

    @cached_property
    def lengths(self) -> Tensor:
        """The thermal speeds, which a step size turns into distances."""
        return (per_chain(self.kT, self.mass[None]) / self.mass).sqrt()


class Counter:
    """Reports each trajectory to a user's ``progress(done, total)``."""

    def __init__(self, progress: Callable[[int, int], None] | None, total: int) -> None:
        self.progress = progress
        self.total = total
        self.done = 0

    def tick(self) -> None:
        self.done += 1
        if self.progress is not None:
            self.progress(self.done, self.total)


@dataclass(frozen=True)
class Draws:
    positions: Tensor  # (n_samples, n_chains, ...)
    energy: Tensor  # (n_samples, n_chains)
    acceptance: Tensor  # (n_chains,)
    divergences: Tensor  # (n_chains,)


@dataclass(frozen=True)
class Walkers:
    problem: Problem
    settings: Settings
    tuning: Tuning
    state: State

    @staticmethod
    def at_start(problem: Problem, settings: Settings, kT: np.ndarray, rng: np.random.Generator) -> "Walkers":
        state = problem.state_at(problem.start)
        mass = initial_mass(problem.target, state, problem.free, float(kT.mean()), rng) / problem.free
        return Walkers(problem, settings, Tuning(mass.new_tensor(kT), np.ones_like(kT), mass), state)

    def _trajectory(self, state: State, tuning: Tuning, rng: np.random.Generator) -> tuple[State, Tensor, Tensor]:
        positions = state.positions
        jitter, uniforms = rng.random((2, len(positions)))
        # An occasional short step frees a chain from a place too stiff for the common one.
        sizes = moved(torch.from_numpy(tuning.step_size * 1.15 * jitter**0.2), positions.device)
        momentum = standard_normal(rng, positions.shape, positions.device)
        n_steps = int(rng.integers(self.settings.max_steps)) + 1
        step = per_chain(sizes, positions) * tuning.lengths
        thresholds = moved(torch.from_numpy(uniforms), positions.device)
        return transition(self.problem.target, state, momentum, step, tuning.kT, n_steps, thresholds)

    def warmed_up(
        self, n_warmup: int, rng: np.random.Generator, counter: Counter, between: Between | None = None
    ) -> "Walkers":
        if n_warmup == 0:
            return self
        state = self.state
        tuning = self.tuning
        free = self.problem.free
        adapter = DualAveraging.around(tuning.step_size)
        updates = {int(share * n_warmup) for share in _MASS_UPDATES} if n_warmup >= _LEAST_WARMUP_FOR_MASS else set()
        recent: list[Tensor] = []
        for iteration in range(n_warmup):
            tuning = replace(tuning, step_size=np.exp(adapter.log_step))
            state, probability, _ = self._trajectory(state, tuning, rng)
            acceptance = probability.view(len(tuning.kT), -1).mean(1).cpu().numpy()
            adapter = adapter.updated(acceptance, self.settings.target_acceptance)
            curvature = state.gradient.square() / per_chain(tuning.kT, state.gradient)
            recent = [*recent[-max(_DRAWS_FOR_MASS // len(curvature), 4) :], curvature]
            if iteration in updates:
                mass = mass_from_curvatures(torch.cat(recent[len(recent) // 3 :]), self.problem.turns)
                if (mass > 0).all():  # not so on a flat energy
                    tuning = replace(tuning, mass=mass / free)
                    adapter = DualAveraging.around(np.full(len(tuning.kT), 0.5 * float(free.sum()) ** -0.25))
            if between is not None:
                state = between(state)
            counter.tick()
        if self.problem.energy.wall_share(self.state.positions) > 0:
            self.problem.check_order(state.positions)  # a distorted start shows its order only once it has settled
        return replace(self, tuning=replace(tuning, step_size=np.exp(adapter.log_average)), state=state)

    def at(self, kT: np.ndarray) -> "Walkers":
        return replace(self, tuning=replace(self.tuning, kT=self.tuning.kT.new_tensor(kT)))

    def cooled(self, positions: Tensor) -> Tensor:
        """Each of a few trajectories from rest takes about half the energy out of the vibrations."""
        step = float(self.tuning.step_size.min()) * self.tuning.mass.rsqrt()
        state = State(positions, *self.problem.target(positions))
        for n_steps in _COOLING_STEPS:
            end = leapfrog(self.problem.target, state, torch.zeros_like(positions), step, 1.0, n_steps)[0]
            state = end.where(end.energy < state.energy, state)
        return state.positions

    def check_room(self, n_samples: int) -> None:
        values = n_samples * self.state.positions.numel()
        checks.integer("n_samples times the size of positions", values, 1, MAX_VALUES)

    def drawn(
        self, n_samples: int, thin: int, rng: np.random.Generator, counter: Counter, between: Between | None = None
    ) -> tuple["Walkers", Draws]:
        """Keep the end of every ``thin``-th trajectory."""
        state = self.state
        start = self.problem.start
        positions = start.new_empty(n_samples, *start.shape)
        energy = start.new_empty(n_samples, len(start))
        acceptance = torch.zeros_like(state.energy)
        divergences = torch.zeros_like(state.energy, dtype=torch.long)
        for index in range(n_samples):
            for _ in range(thin):
                state, probability, diverged = self._trajectory(state, self.tuning, rng)
                acceptance += probability
                divergences += diverged
                if between is not None:
                    state = between(state)
                counter.tick()
            positions[index] = state.positions
            energy[index] = state.energy
        if self.problem.turns:
            for chunk in positions.split(max(2**20 // start.numel(), 1)):
                chunk.copy_(rigid.aligned(chunk, start))
        return replace(self, state=state), Draws(positions, energy, acceptance / (n_samples * thin), divergences)

    def resumed(self, potential: Any = None) -> "Walkers":
        """With a fresh count of evaluations, and the energies of ``potential`` or of the present parameters."""
        problem = replace(self.problem, energy=self.problem.energy_of(potential))
        return replace(self, problem=problem, state=problem.state_at(self.state.positions))
