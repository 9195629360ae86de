"""One round's thinking: from what is known to the next batch of calls."""

from dataclasses import dataclass, field, replace

import numpy as np

from funnel_bo.search.learned import descending, guards
from funnel_bo.search.learned.arena import shaken
from funnel_bo.search.learned.basins import TIGHT, Basin
from funnel_bo.search.learned.choice import Candidates, Chooser, Describe, by_gp
from funnel_bo.search.learned.opening import opening
from funnel_bo.search.learned.record import Plan, Record
from funnel_bo.search.learned.settings import Settings
from funnel_bo.search.learned.walk import Walk

_RESTARTS = 10  # minima of earlier walks that are relaxed again
_POOL = 40  # and that are kept
_JUDGED = 80
_JUDGED_ELITES = 20
_FORGETTING = 0.9  # of the moves' tallies, from one walk to the next
_UNSURE_FORCE = 0.04  # the model's error, below which it needs fewer scouts
_TIGHTEN_AFTER = 12  # calls for which a basin has led
_RETREAT_AFTER = 10
_RETREAT_SHAKE = 0.05
_LARGEST_WALK = 8  # in calls' worth of work, however large the batch


@dataclass(frozen=True)
class Memory:
    """What one walk leaves to the next."""

    tally: np.ndarray  # (2, n_moves): finds and evaluations
    pool: list[np.ndarray] = field(default_factory=list)  # minima that were not called, the most promising first
    relaxations: int = 0


@dataclass(frozen=True)
class Strategy:
    """The policy ``estimate`` takes the model's lowest, and ``uniform`` any of the shortlist."""

    settings: Settings
    policy: str
    describe: Describe

    @property
    def is_steered(self) -> bool:
        return self.policy not in ("estimate", "uniform")

    def pick(self, record: Record, candidates: Candidates, count: int, rng: np.random.Generator) -> list[int]:
        if self.is_steered:
            return by_gp(record, candidates, count, self.describe, self.policy, self.settings, len(record.calls))
        order = np.argsort(candidates.score) if self.policy == "estimate" else rng.permutation(len(candidates.score))
        return order[:count].tolist()


def refit(record: Record, settings: Settings, count: int) -> None:
    """The evidence moves fast over the first calls, and then slowly."""
    seen = len(record.learner.observations.rows)
    steps = 3 if seen < 6 or seen <= 2 * count else 1 if seen < 20 or seen % 3 < count else 0
    record.learner.adapt(steps, settings.noise_floor * record.force_error)


def _walk(record: Record, memory: Memory, settings: Settings, count: int, rng: np.random.Generator) -> Walk:
    arena = record.arena
    fit = record.learner.fit
    weights = fit.draw(arena.tensor(settings.heat * rng.normal(size=len(fit.scales))))
    forbidden = guards.forbidden_closeness(record.calls)
    walk = Walk(arena, arena.landscape(weights), _FORGETTING * memory.tally, settings.niche_share, forbidden, rng)
    # Measured milliseconds of one evaluation. No clock is read, so that a seed gives one result.
    cost = 0.02 + arena.n_moving * (0.004 + 0.00015 * min(len(arena.system), 60))
    maturity = min((len(record.learner.observations.rows) + 1) / settings.ramp, 1)
    least = settings.work * min((len(arena.system) - arena.system.n_support) / 8, 2.5)
    work = max(min(settings.work / cost, settings.most_evaluations), least)
    work *= maturity * min(count, _LARGEST_WALK)
    lowest = [basin.lowest for basin in record.ranked[:3]]
    starts = [call.positions for call in lowest if call] + memory.pool[: int(min(_RESTARTS * count, work / 50))]
    walk.run(starts, int(np.clip(work / 110, 6, 48)), int(work))
    return walk


def _urgent_basin(record: Record, settings: Settings, count: int) -> Basin | None:
    """One whose next call needs no walk to justify it."""
    if not record.ranked:
        return None
    if (suspect := descending.in_need_of_a_check(record)) is not None:
        return suspect
    top = record.ranked[0]
    is_fresh = any(call in top.calls for call in record.calls[-count:])
    if is_fresh and top.setbacks < 2 and settings.least_gain < _gain(record) < settings.eager_gain:
        return top
    has_led = len(record.calls) - record.calls.index(top.calls[0]) - len(top.calls) >= _TIGHTEN_AFTER
    return top if has_led and top.setbacks < 2 and not (top.is_within(TIGHT) or top.is_stuck) else None


def _retreat(record: Record, rng: np.random.Generator) -> list[Plan]:
    """After many failures, a call beside the best structure tells a broken potential from an unlucky walk."""
    best = record.best
    if best is None or record.lost_in_a_row < _RETREAT_AFTER:
        return []
    return [Plan(shaken(record.arena.system, best.positions, _RETREAT_SHAKE, rng))]


def _gain(record: Record) -> float:
    """By how much the bottom of the leading basin is expected to beat the best call."""
    best = record.best
    return 0.0 if best is None else best.energy - record.ranked[0].landing


def _rival_basins(record: Record, chooser: Chooser, candidates: Candidates, pick: int) -> list[Basin]:
    """Those whose next call is worth more than the new structure ``pick``."""
    if not record.ranked:
        return []
    top, *others = record.ranked[:6]
    gain = _gain(record)
    incumbent = chooser.incumbent
    score = candidates.score[pick]
    may_be_higher = candidates.mean[pick] + 0.5 * candidates.std[pick] > incumbent
    is_worth_it = gain > chooser.settings.least_gain and may_be_higher and (gain < 0.3 or score > incumbent - gain / 2)
    rivals = [top] if is_worth_it and not top.is_stuck else []
    for basin in others:
        drop = basin.energy - basin.landing
        if drop > 0.02 and basin.setbacks < 3 and basin.landing - 0.3 * chooser.optimism * drop < min(score, incumbent):
            rivals.append(basin)
    return rivals


def plan_round(
    record: Record, memory: Memory, strategy: Strategy, count: int, rng: np.random.Generator
) -> tuple[list[Plan], Memory]:
    arena = record.arena
    settings = strategy.settings
    if not record.has_model:
        return [opening(arena, len(record.calls) + slot, rng) for slot in range(count)], memory
    refit(record, settings, count)
    descending.update_bottoms(record, settings, count)
    urgent = _urgent_basin(record, settings, count)
    plans = _retreat(record, rng) if urgent is None else [descending.step_in(record, urgent, rng)]
    if len(plans) < count:
        walk = _walk(record, memory, settings, count, rng)
        memory = replace(memory, tally=walk.tally, relaxations=memory.relaxations + walk.relaxations)
        if walk.minima:
            plans, pool = _choose(record, walk, memory, strategy, plans, count, rng)
            memory = replace(memory, pool=pool[: _POOL + _RESTARTS * (count - 1)])
    return plans + [opening(arena, len(record.calls) + slot, rng) for slot in range(len(plans), count)], memory


def _choose(
    record: Record,
    walk: Walk,
    memory: Memory,
    strategy: Strategy,
    plans: list[Plan],
    count: int,
    rng: np.random.Generator,
) -> tuple[list[Plan], list[np.ndarray]]:
    """Fill the batch with scouts, steps down basins and new structures. Also returns what was passed over."""
    arena = record.arena
    settings = strategy.settings
    plans = list(plans)
    best = record.best
    elites = walk.elites()
    optimism = strategy.is_steered * settings.optimism * rng.exponential()
    chooser = Chooser(record, settings, optimism, (best or walk.minima[0]).positions)
    lowest = walk.minima[: _JUDGED + 10 * count]
    structures = [found.positions for found in lowest]

    def fresh(plan: Plan, shake: float) -> Plan:
        # An exact symmetry would hold the calls on a saddle, and some calculators refuse to break it later.
        return replace(plan, positions=arena.centred(shaken(arena.system, plan.positions, shake, rng)))

    if strategy.is_steered and len(record.calls) >= 3 and (count > 1 or _gain(record) < settings.least_gain):
        share = settings.scouting * (1 if record.force_error > _UNSURE_FORCE else 0.3)
        for _ in range(rng.binomial(count - len(plans), share)):
            scout = chooser.scout(elites, plans)
            plans += [] if scout is None else [fresh(scout, 0.03)]
    if len(plans) == count:
        return plans, structures
    structures += [found.positions for found in elites if found.energy > lowest[-1].energy][:_JUDGED_ELITES]
    shortlist, rest = chooser.shortlist(
        structures + memory.pool[_RESTARTS * count :], settings.shortlist + 2 * (count - 1)
    )
    settled = chooser.settled(shortlist, rng)
    if not settled:
        return plans, rest
    candidates = chooser.judged(settled)
    picks = strategy.pick(record, candidates, count - len(plans), rng)
    for basin in _rival_basins(record, chooser, candidates, picks[-1]):
        if len(plans) < count and all(plan.basin != basin.calls[0].basin for plan in plans):
            plans.append(descending.step_in(record, basin, rng))
    picks = picks[: count - len(plans)]
    passed_over = [settled[index] for index in np.argsort(candidates.score) if index not in picks]
    return plans + [fresh(candidates.plan(index), 0.002) for index in picks], passed_over + rest
