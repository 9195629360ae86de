"""sample: chains at one temperature."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import bookkeeping
from funnel_bo.hmc.diagnostics import effective_sample_size, split_r_hat, structure_r_hat
from funnel_bo.hmc.ensemble import N_BLOCKS, Ensemble, as_temperatures, time_blocks
from funnel_bo.hmc.problem import prepare
from funnel_bo.hmc.walkers import Counter, Settings, Walkers

_LEAST_CHAINS_AS_BLOCKS = 8


@dataclass(frozen=True)
class Chains(Ensemble):
    """Samples at one temperature. ``kT`` in the averages defaults to the very number or tensor they were drawn at."""

    kT: Tensor | float
    ess: float  # effective sample size of the energy, over all chains
    r_hat: float  # split R-hat of the energy
    structure_r_hat: float  # the largest over interatomic distances, or over coordinates if there are no atoms
    step_size: float
    _rng: np.random.Generator = field(repr=False)

    def continued(
        self,
        n_samples: int = 500,
        kT: Tensor | float | None = None,
        *,
        potential: Any = None,
        n_warmup: int = 0,
        progress: Callable[[int, int], None] | None = None,
    ) -> "Chains":
        """The next samples, with the same step size, mass and stream of random numbers.

        They follow the potential's present parameters, or another ``potential`` and ``kT``. After a large
        change, give some ``n_warmup``.
        """
        kT = self.kT if kT is None else kT
        with bookkeeping():
            walkers = self._walkers.resumed(potential).at(np.array([checks.positive("kT", kT)]))
            return _run(walkers, kT, n_samples, n_warmup, copy.deepcopy(self._rng), progress)

    def _temperatures(self, kT: Any) -> Tensor:
        if kT is None:
            return as_temperatures("kT", self.kT, self.energy.device).reshape(())
        return as_temperatures("kT", kT, self.energy.device)

    def _log_density(self) -> Tensor:
        return -self.energy.flatten() / self._walkers.tuning.kT

    def _log_densities_without_each_block(self) -> Iterator[Tensor]:
        n_chains = self.energy.shape[1]
        blocks = time_blocks(self.energy)
        if n_chains >= _LEAST_CHAINS_AS_BLOCKS:  # chains are independent, however slowly each moves
            blocks = (torch.arange(n_chains, device=blocks.device) % N_BLOCKS).expand_as(blocks)
        for block in blocks.unique():
            yield self._log_density().masked_fill(blocks.flatten() == block, torch.inf)


def _run(
    walkers: Walkers,
    kT: Tensor | float,
    n_samples: int,
    n_warmup: int,
    rng: np.random.Generator,
    progress: Callable[[int, int], None] | None,
) -> Chains:
    n_samples = checks.integer("n_samples", n_samples, 1)
    n_warmup = checks.integer("n_warmup", n_warmup)
    walkers.check_room(n_samples)
    counter = Counter(progress, n_warmup + n_samples)
    walkers, draws = walkers.warmed_up(n_warmup, rng, counter).drawn(n_samples, 1, rng, counter)
    problem = walkers.problem
    return Chains(
        **vars(draws),
        wall_share=problem.energy.wall_share(draws.positions.flatten(0, 1)),
        evaluations=problem.energy.evaluations,
        kT=kT,
        ess=float(effective_sample_size(draws.energy)),
        r_hat=float(split_r_hat(draws.energy)),
        structure_r_hat=structure_r_hat(draws.positions, problem.free, problem.energy.has_atoms),
        step_size=float(walkers.tuning.step_size[0]),
        _walkers=walkers,
        _rng=rng,
    )


def sample(
    potential: Any,
    positions: Any,
    kT: Tensor | float,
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
        kT: a number, or a tensor that the averages' gradients then reach.
        max_steps: each trajectory has from 1 to this many leapfrog steps. Raise it for slow motions.
        frozen: indices or a mask of atoms that stay put, besides any that the model or FixAtoms freezes.
        confine: the radius about the centroid that keeps a hot cluster from evaporating. By default it is
            chosen from the starts, for atoms that could drift apart; ``math.inf`` lets them.
        atoms: the ``ase.Atoms`` for a calculator, if ``positions`` are bare numbers.

    The samples of a free molecule are turned and shifted onto each chain's start.
    """
    temperatures = np.array([checks.positive("kT", kT)])
    rng = np.random.default_rng(checks.integer("seed", seed))
    settings = Settings(max_steps, target_acceptance)
    with bookkeeping():
        problem = prepare(potential, positions, temperatures, frozen, confine, atoms)
        return _run(Walkers.at_start(problem, settings, temperatures, rng), kT, n_samples, n_warmup, rng, progress)
