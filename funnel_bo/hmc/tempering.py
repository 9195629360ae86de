"""temper: replica exchange along a ladder of temperatures, with all rungs pooled for averages."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import CPU, bookkeeping
from funnel_bo.hmc import mbar
from funnel_bo.hmc.ensemble import Ensemble, as_temperatures, time_blocks
from funnel_bo.hmc.exchange import Exchanges
from funnel_bo.hmc.problem import Problem, prepare
from funnel_bo.hmc.walkers import Counter, Settings, Walkers

MAX_RUNGS = 1000
_LEAST_WARMUP = 200
# A crystal outlives the temperature at which it stops being stable. So a new ladder starts this much hotter.
_OVERHEATING = 1.3
_OVERHEATED_SHARE = 0.4
_ROUNDING = 1e-6  # a kT in single precision may miss the ladder's end by this share


@dataclass(frozen=True)
class Ladder(Ensemble):
    """Samples on each rung: the second axis follows the temperature, not the replica."""

    kTs: Tensor = field(repr=False)  # (n_rungs,)
    step_sizes: Tensor = field(repr=False)  # (n_rungs,)
    exchange_acceptance: Tensor = field(repr=False)  # (n_rungs - 1,) mean probabilities
    round_trips: int  # from the coldest rung to the hottest and back, ended after warm-up
    unmixed: int  # replicas that have never been on the hottest rung, and so may remember their start
    thin: int
    _exchanges: Exchanges = field(repr=False)

    def continued(
        self,
        n_samples: int = 2000,
        *,
        potential: Any = None,
        n_warmup: int = 0,
        progress: Callable[[int, int], None] | None = None,
    ) -> "Ladder":
        """The next samples, as `Chains.continued` gives them."""
        with bookkeeping():
            walkers = self._walkers.resumed(potential)
            exchanges = copy.deepcopy(self._exchanges)
            exchanges.permutations = _symmetries(walkers.problem)
            return _run(walkers, exchanges, n_samples, n_warmup, self.thin, progress)

    def _temperatures(self, kT: Any) -> Tensor:
        if kT is None:
            return self.kTs
        temperatures = as_temperatures("kT", kT, self.kTs.device)
        low, high = self.kTs[[0, -1]].tolist()
        if temperatures.min() < low * (1 - _ROUNDING) or temperatures.max() > high * (1 + _ROUNDING):
            raise ValueError(f"kT must lie within the ladder, from {low:g} to {high:g}, got {temperatures.tolist()}")
        return temperatures

    @cached_property
    def _centred(self) -> Tensor:
        """Energies of thousands of eV over a small kT would leave the free energies few digits."""
        with bookkeeping():
            return self.energy - self.energy.mean()

    @cached_property
    def _free_energies(self) -> Tensor:
        with bookkeeping():
            return mbar.solve(self._centred, self.kTs)

    @cached_property
    def _pooled_log_density(self) -> Tensor:
        with bookkeeping():
            return mbar.log_density(self._centred, self.kTs, self._free_energies)

    def _log_density(self) -> Tensor:
        return self._pooled_log_density

    @cached_property
    def _free_energies_without_each_block(self) -> list[Tensor]:
        blocks = time_blocks(self.energy)[:, 0]
        with bookkeeping():
            rests = (self._centred[blocks != block] for block in blocks.unique())
            return [mbar.solve(rest, self.kTs, self._free_energies) for rest in rests]

    def _log_densities_without_each_block(self) -> Iterator[Tensor]:
        blocks = time_blocks(self.energy).flatten()
        for block, free_energies in enumerate(self._free_energies_without_each_block):
            yield mbar.log_density(self._centred, self.kTs, free_energies).masked_fill(blocks == block, torch.inf)


def _symmetries(problem: Problem) -> np.ndarray:
    """The relabellings that the potential declares exact, but for those that would move a frozen atom."""
    identity = np.arange(len(problem.free))
    permutations = np.asarray(getattr(problem.energy.potential, "permutations", identity[None]))
    held = (problem.free.reshape(len(identity), -1)[:, 0] == 0).cpu().numpy()
    return permutations[(permutations == identity)[:, held].all(1)]


def _with_leading_axis(positions: Any, n_rungs: int) -> Any:
    """For a torch function, nothing but its shape says that ``(d,)`` or ``(n, 3)`` is one start."""
    shape = tuple(getattr(positions, "shape", ()))
    is_one_structure = len(shape) == 2 and shape[1] == 3 and shape[0] not in (1, n_rungs)
    return positions[None] if len(shape) == 1 or is_one_structure else positions


def _run(
    walkers: Walkers,
    exchanges: Exchanges,
    n_samples: int,
    n_warmup: int | None,
    thin: int,
    progress: Callable[[int, int], None] | None,
    overheated_share: float = 0.0,
) -> Ladder:
    n_samples = checks.integer("n_samples", n_samples, 1)
    n_warmup = max(n_samples * thin // 3, _LEAST_WARMUP) if n_warmup is None else checks.integer("n_warmup", n_warmup)
    walkers.check_room(n_samples)
    counter = Counter(progress, n_warmup + n_samples * thin)
    kT = exchanges.kT
    n_overheated = int(overheated_share * n_warmup)
    for temperatures, count in ((np.minimum(_OVERHEATING * kT, kT[-1]), n_overheated), (kT, n_warmup - n_overheated)):
        exchanges.kT = temperatures
        walkers = walkers.at(temperatures).warmed_up(count, exchanges.rng, counter, exchanges)
    exchanges.reset_counts()
    walkers, draws = walkers.drawn(n_samples, thin, exchanges.rng, counter, exchanges)
    return Ladder(
        **vars(draws),
        wall_share=walkers.problem.energy.wall_share(draws.positions.flatten(0, 1)),
        evaluations=walkers.problem.energy.evaluations,
        kTs=walkers.tuning.kT,
        step_sizes=draws.energy.new_tensor(walkers.tuning.step_size),
        exchange_acceptance=draws.energy.new_tensor(exchanges.accepted) / draws.energy.new_tensor(exchanges.tried),
        round_trips=exchanges.round_trips,
        unmixed=int((~exchanges.has_been_hottest).sum()),
        thin=thin,
        _walkers=walkers,
        _exchanges=exchanges,
    )


def temper(
    potential: Any,
    positions: Any,
    kTs: Any,
    n_samples: int = 2000,
    seed: int = 0,
    *,
    n_warmup: int | None = None,
    thin: int = 1,
    max_steps: int = 48,
    target_acceptance: float = 0.7,
    frozen: Any = None,
    confine: float | None = None,
    atoms: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Ladder:
    """Sample at all of ``kTs`` in one batch. After each trajectory, neighbouring rungs may trade structures.

    Args:
        positions: one start, or one for each rung.
        kTs: rising temperatures. Equal ratios suit most systems.
        n_warmup: trajectories that tune the steps and are thrown away; by default a third as many as follow.
        thin: trajectories for each sample that is kept, so that a long run fits in memory.

    The other arguments are those of `sample`.
    """
    temperatures = as_temperatures("kTs", kTs, CPU).detach().numpy().copy()
    if not 2 <= temperatures.size <= MAX_RUNGS or (np.diff(temperatures) <= 0).any():
        raise ValueError(f"kTs must be 2 to {MAX_RUNGS:,} rising temperatures, got {np.round(temperatures, 6)}")
    rng = np.random.default_rng(checks.integer("seed", seed))
    thin = checks.integer("thin", thin, 1)
    settings = Settings(max_steps, target_acceptance)
    positions = _with_leading_axis(positions, len(temperatures))
    with bookkeeping():
        problem = prepare(potential, positions, temperatures, frozen, confine, atoms)
        if len(problem.start) not in (1, len(temperatures)):
            raise ValueError(
                f"positions must be one start or one for each of {len(temperatures)} rungs, got {len(problem.start)}"
            )
        problem = replace(problem, start=problem.start.expand(len(temperatures), *problem.free.shape))
        walkers = Walkers.at_start(problem, settings, temperatures, rng)
        exchanges = Exchanges(temperatures, _symmetries(problem), rng)
        return _run(walkers, exchanges, n_samples, n_warmup, thin, progress, _OVERHEATED_SHARE)
