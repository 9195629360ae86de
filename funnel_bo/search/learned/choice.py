"""Which of the walk's minima to pay for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from funnel_bo.coordination.coordinator import Coordinator
from funnel_bo.search.learned import guards
from funnel_bo.search.learned.arena import Sites, shaken
from funnel_bo.search.learned.basins import Basin
from funnel_bo.search.learned.morphology import morphology, niche_of
from funnel_bo.search.learned.record import Plan, Record
from funnel_bo.search.learned.settings import Settings
from funnel_bo.search.learned.walk import Found

Describe = Callable[[np.ndarray], np.ndarray]
_REMEMBERED = 30  # landings, of which the GP learns how the model errs; older ones speak of an older model
_PER_NICHE = 4  # in the first half of the shortlist; in the second, one
_GP_REACH = 3.0  # times the largest error that it is told of
_SCOUT_STDS = 1.5
_FAILURES_AT_A_SITE = 2  # one may be bad luck
_PAIRS_AT_ONCE = 2**17


@dataclass(frozen=True)
class Candidates:
    structures: list[np.ndarray]
    mean: np.ndarray
    std: np.ndarray  # of the difference from the best structure
    score: np.ndarray  # an energy; the lower, the more a call is worth

    def plan(self, index: int) -> Plan:
        return Plan(self.structures[index], None, float(self.mean[index]), float(self.std[index]))


class Chooser:
    """One round's view of the model. ``optimism`` is how many standard deviations count for a candidate."""

    def __init__(self, record: Record, settings: Settings, optimism: float, reference: np.ndarray) -> None:
        self.record = record
        self.settings = settings
        self.optimism = optimism
        self.trust = settings.trust * (len(record.arena.system) - record.arena.system.n_support)
        energy, self._reference = record.learner.predict(record.arena.exact, record.arena.tensor(reference[None]))
        self.incumbent = record.ranked[0].landing if record.ranked else float(energy)
        self._forbidden = guards.forbidden_closeness(record.calls)
        self._visited = Sites(record.arena)
        self._failed = Sites(record.arena)
        for basin in record.basins:
            (self._visited if basin.usable else self._failed).add(basin.calls[0].positions)
            if (lowest := basin.lowest) is not None and (basin.bottom is not None or len(basin.calls) > 1):
                self._visited.add(lowest.positions if basin.bottom is None else basin.bottom)

    def judged(self, structures: list[np.ndarray]) -> Candidates:
        arena = self.record.arena
        learner = self.record.learner
        settings = self.settings
        batch = arena.tensor(np.array(structures)).float()
        means = []
        stds = []
        for part in batch.split(max(_PAIRS_AT_ONCE // arena.fast.layout.itself.numel(), 1)):
            energies, rows = learner.predict(arena.fast, part)
            means.append(energies.cpu().numpy())
            stds.append(settings.inflation * learner.fit.whiten(rows - self._reference).norm(dim=1).cpu().numpy())
        mean = np.concatenate(means)
        std = np.concatenate(stds)
        trusted = np.minimum(std, self.trust)
        believed = np.where(std > trusted, np.maximum(mean, self.incumbent - trusted), mean)
        score = believed + settings.distrust * (std - trusted) - self.optimism * trusted
        return Candidates(structures, mean, std, score if self.optimism else mean)

    def is_new(self, positions: np.ndarray) -> bool:
        if guards.is_too_close(self.record.arena, positions, self._forbidden):
            return False
        has_failed = self._failed.count(positions, _FAILURES_AT_A_SITE) == _FAILURES_AT_A_SITE
        return not (has_failed or self._visited.count(positions))

    def shortlist(self, structures: list[np.ndarray], size: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The most promising new structures, of several kinds; and the rest, in order of promise."""
        arena = self.record.arena
        chosen: list[np.ndarray] = []
        rest = []
        sites = Sites(arena)
        niches: Counter[tuple[int, ...]] = Counter()
        for index in np.argsort(self.judged(structures).score):
            positions = structures[index]
            niche = niche_of(morphology(arena.bodies, positions)) if len(chosen) < size else None
            if niche is None or niches[niche] >= (max(_PER_NICHE, size // 3) if 2 * len(chosen) < size else 1):
                rest.append(positions)
            elif self.is_new(positions) and not sites.count(positions):
                chosen.append(positions)
                sites.add(positions)
                niches[niche] += 1
        return chosen, rest

    def settled(self, structures: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        """Relaxed on the posterior mean, where the walk was on a draw. Some then prove not to be new."""
        arena = self.record.arena
        landscape = arena.landscape(self.record.learner.fit.weights)
        relaxations = [landscape.relax(shaken(arena.system, each, 0.01, rng), 1e-3, 25) for each in structures]
        kept = []
        sites = Sites(arena)
        for positions, energy, _ in landscape.run(relaxations):
            if (
                np.isfinite(energy)
                and arena.is_valid(positions)
                and self.is_new(positions)
                and not sites.count(positions)
            ):
                kept.append(positions)
                sites.add(positions)
        return kept

    def scout(self, elites: list[Found], taken: list[Plan]) -> Plan | None:
        """The lowest of a kind that has had no call, if the model is too unsure of it to rule it out."""
        bodies = self.record.arena.bodies
        called = [basin.calls[0].positions for basin in self.record.basins] + [plan.positions for plan in taken]
        visited = {niche_of(morphology(bodies, positions)) for positions in called}
        unknown = [found.positions for found in elites if found.niche not in visited and self.is_new(found.positions)]
        if not unknown:
            return None
        candidates = self.judged(unknown)
        # Being far below the best is no merit here: that is what the model's own holes look like.
        stds_above = np.maximum((candidates.mean - self.incumbent) / candidates.std, 0.5)
        index = int(np.argmin(stds_above - 0.3 * np.log(candidates.std)))
        return (
            candidates.plan(index) if stds_above[index] < _SCOUT_STDS and candidates.std[index] > self.trust else None
        )


def by_gp(
    record: Record, candidates: Candidates, count: int, describe: Describe, policy: str, settings: Settings, seed: int
) -> list[int]:
    """The Coordinator learns how far above its prediction each kind of structure has landed, and picks."""
    basins = [basin for basin in record.basins if np.isfinite(basin.calls[0].predicted_std)][-_REMEMBERED:]
    errors = np.array([_error(basin) for basin in basins])
    if np.isfinite(errors).sum() < 2:
        return np.argsort(candidates.score)[:count].tolist()
    # One wild prediction must not set the scale of the GP's doubt everywhere.
    cap = 2 * np.median(np.abs(errors[np.isfinite(errors)])) + 0.01
    highest = max(basin.landing for basin in basins if basin.usable)
    coordinator = Coordinator(settings.gp_length, settings.gp_noise, metric="euclidean", energy_cap=1e9, seed=seed)
    for basin, error in zip(basins, errors.clip(-cap, cap), strict=True):
        landing = min(basin.landing, highest)
        coordinator.tell(describe(basin.calls[0].positions), landing, estimate=landing - error)
    # Far beyond the GP's doubt every acquisition is zero, and the ties would go to anything.
    order = np.argsort(candidates.score)
    in_reach = order[candidates.score[order] < record.ranked[0].landing + _GP_REACH * cap]
    if len(in_reach) <= count:
        return order[:count].tolist()
    table = [(index, describe(candidates.structures[index])) for index in in_reach.tolist()]
    tickets = coordinator.ask(table, count, policy, max_family_size=1, estimates=candidates.score[in_reach])
    return [ticket.source for ticket in tickets]


def _error(basin: Basin) -> float:
    """Infinite where the potential failed."""
    return basin.landing - basin.calls[0].predicted
