"""Which calls to believe. A wrong energy that is low would otherwise lead the whole search."""

import itertools

import numpy as np

from funnel_bo.search.learned.arena import Arena
from funnel_bo.search.learned.basins import Basin, Call, Verdict
from funnel_bo.system.lattice import distances

LARGEST_FORCE = 25.0  # root mean square; beyond it, a structure says nothing about minima
_LARGEST_GAP = 10.0  # for each atom, between an energy and the median: more than any cohesive energy
# A hole is where atoms nearer than this share of their radii are pulled together this hard. No triple bond is.
_COMPRESSED = 0.85
_HOLE_PULL = 15.0
_HOLE_MARGIN = 1.1  # within this factor of a hole's distance,
_SLOPE_PULL = 2.0  # this weaker pull is the same hole
_CRUSHED = 0.85  # of the closest pair at rest. Triple bonds are 0.86 of aromatic ones.
_CRUSHED_CALLS = 2
_CALM_FORCE = 1.0
_SHORT_STEP = 0.35  # within which two calls' forces must explain their energies
_SURPRISE_STDS = 5.0
_SURPRISE = 0.5


def typical_force(arena: Arena, call: Call) -> float:
    return float(np.sqrt((call.gradient**2).sum() / (3 * arena.n_moving)))


def closeness(arena: Arena, positions: np.ndarray) -> np.ndarray:
    """``(n_moving, n)`` distances over the sums of the radii; infinite within a molecule and for an atom itself."""
    moving = np.flatnonzero(~arena.system.fixed)
    owners = arena.bodies.owners
    radii = arena.system.radii
    ratios = distances(arena.bodies.lattice, positions[moving], positions) / (radii[moving, None] + radii)
    ratios[(owners[moving, None] == owners) & (owners >= 0)] = np.inf
    ratios[np.arange(len(moving)), moving] = np.inf
    return ratios


def measure(arena: Arena, call: Call) -> None:
    """Note on a new call how near its nearest pair is, and how hard the potential pulls that together."""
    ratios = closeness(arena, call.positions)
    row, second = np.unravel_index(ratios.argmin(), ratios.shape)
    first = np.flatnonzero(~arena.system.fixed)[row]
    apart = call.positions[first] - call.positions[second]
    call.closest = float(ratios.min())
    call.pull = float((call.gradient[first] - call.gradient[second]) @ apart / (2 * np.linalg.norm(apart) + 1e-9))


def _in_holes(calls: list[Call]) -> list[Call]:
    """Those in a hole and, once one has been seen, those on the slope that leads into it."""
    hole = max((call.closest for call in calls if call.closest < _COMPRESSED and call.pull > _HOLE_PULL), default=0.0)
    return [call for call in calls if call.closest < _HOLE_MARGIN * hole and call.pull > _SLOPE_PULL]


def _least_calm(calls: list[Call], beyond: float = 0.0) -> float:
    calm = [call.closest for call in calls if np.isfinite(call.energy) and call.largest_force < _CALM_FORCE]
    return min((closest for closest in calm if closest > beyond), default=np.inf)


def _crushed_below(calls: list[Call]) -> float:
    """The model's own holes are where it never learns, because the potential fails there or is not believed."""
    calm = _least_calm(calls)
    limit = _CRUSHED * min(calm, 1.0)
    crushed = [call.closest for call in calls if not call.is_usable and call.closest < limit]
    return min(_HOLE_MARGIN * max(crushed), limit) if len(crushed) >= _CRUSHED_CALLS and calm < np.inf else 0.0


def forbidden_closeness(calls: list[Call]) -> float:
    """Just beyond the holes that were met, but short of any structure that was at rest."""
    edge = max((call.closest for call in _in_holes(calls)), default=0.0)
    return max(min(1.02 * edge, 0.97 * _least_calm(calls, edge)), _crushed_below(calls))


def is_too_close(arena: Arena, positions: np.ndarray, forbidden: float) -> bool:
    return bool(forbidden and closeness(arena, positions).min() <= forbidden)


def _agreement(a: Call, b: Call) -> int:
    """1 if the forces explain the change of energy, -1 if they cannot, and 0 if the calls are too far apart to say."""
    step = b.positions - a.positions
    if np.abs(step).max() > _SHORT_STEP:
        return 0
    before = float((a.gradient * step).sum())
    after = float((b.gradient * step).sum())
    return 1 if abs(b.energy - a.energy - (before + after) / 2) < 0.3 + 0.5 * abs(after - before) else -1


def _cross_examine(calls: list[Call]) -> None:
    """Of two calls that contradict each other, the one that fewer others bear out is wrong."""
    agreements = np.zeros((len(calls), len(calls)))
    for i, j in itertools.combinations(range(len(calls)), 2):
        agreements[i, j] = agreements[j, i] = _agreement(calls[i], calls[j])
    support = (agreements > 0).sum(1)
    for call, row, own in zip(calls, agreements, support, strict=True):
        call.is_confirmed = bool(own)
        is_surprising = call.predicted - call.energy > _SURPRISE_STDS * call.predicted_std + _SURPRISE
        if (support[row < 0] > own).any():
            call.verdict = Verdict.ABSURD
        elif not own and (is_surprising or (row < 0).any()):
            call.verdict = Verdict.DOUBTED


def judge(arena: Arena, calls: list[Call], basins: list[Basin]) -> None:
    """Give every call its verdict, in the light of all the others."""
    in_holes = _in_holes(calls)
    for call in calls:
        is_absurd = call in in_holes or typical_force(arena, call) > LARGEST_FORCE
        call.verdict = Verdict.FAILED if np.isnan(call.energy) else Verdict.ABSURD if is_absurd else Verdict.GOOD
    usable = [call for call in calls if call.is_usable]
    median = np.median([call.energy for call in usable]) if usable else 0.0
    for call in usable:
        if abs(call.energy - median) > _LARGEST_GAP * arena.n_moving:
            call.verdict = Verdict.ABSURD
    for basin in basins:
        _cross_examine(basin.usable)
