"""Surface rearrangement: annealing which of the atoms' own and capping sites are occupied."""

import numpy as np

from funnel_bo.compiled import helper, jit, squared_distance, stream, uniform
from funnel_bo.search.sites import RANGE, add_sites, pair_energy, site_room

_BURIED = -9.5  # an atom bound more strongly than this stays where it is
_MOST_LIFTED = 8
_HOT, _COLD = 0.55, 0.05


@helper
def _toggle(
    points: np.ndarray, table: np.ndarray, tabled: np.ndarray, field: np.ndarray, site: int, sign: int
) -> int:
    """Add or remove one site's pair energies with all others, which are computed on first use."""
    row, terms = table[site], 0
    if not tabled[site]:
        for other in range(len(row)):
            r2 = squared_distance(points, site, points, other)
            row[other] = pair_energy(r2)
            terms += (r2 < RANGE**2) & (not tabled[other])
        row[site], tabled[site] = 0, True
    factor = np.float32(sign)
    for other in range(len(row)):
        field[other] += factor * row[other]
    return terms


@helper
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jit
def _anneal(
    points: np.ndarray, n: int, steps: int, random: np.ndarray, best: np.ndarray
) -> tuple[float, int]:
    """``points`` holds n atoms and room for sites. ``best`` gets the point that each atom should move to.

    A step lifts a few weakly bound atoms and puts them on good sites. Returns the pair model's gain, and
    the pair terms used.
    """
    scratch, m = np.empty((2, n + 1), np.int64), 0
    for atom in range(n):
        m = add_sites(points, n, atom, points[n:], m, scratch)
    size = n + m
    table, tabled = np.empty((size, size), np.float32), np.zeros(size, np.bool_)
    field, saved_field = np.zeros(size, np.float32), np.empty(size, np.float32)  # each site's binding energy
    where, saved_where = np.arange(size), np.arange(size)  # the atoms' sites, then the empty ones
    lifted, is_lifted = np.empty(_MOST_LIFTED, np.int64), np.zeros(n, np.bool_)
    terms, total, lowest_total = 0, 0.0, 0.0
    for atom in range(n):
        terms += _toggle(points, table, tabled, field, atom, 1)
        best[atom] = atom
    for step in range(steps):
        _copy(saved_field, field)
        _copy(saved_where, where)
        count, change = min(1 + int(_MOST_LIFTED * uniform(random)), n // 3 + 1), 0.0
        for k in range(count):
            choice, weakest = -1, -np.inf
            for atom in range(n):
                binding = field[where[atom]]
                if binding + 2 > weakest and not is_lifted[atom] and (binding > _BURIED or choice < 0):
                    value = binding + 2 * uniform(random)
                    if value > weakest:
                        choice, weakest = atom, value
            lifted[k], is_lifted[choice] = choice, True
            change -= field[where[choice]]
            _toggle(points, table, tabled, field, where[choice], -1)
        for k in range(count):
            atom = lifted[k]
            # The first half are pushed off their old sites, or most steps would put everything back.
            choice, lowest = atom, field[where[atom]] + (1.5 if 2 * k < count else 0.0)
            for slot in range(n, size):
                if field[where[slot]] < lowest:
                    value = field[where[slot]] + 0.7 * uniform(random)
                    if value < lowest:
                        choice, lowest = slot, value
            where[atom], where[choice], is_lifted[atom] = where[choice], where[atom], False
            change += field[where[atom]]
            terms += _toggle(points, table, tabled, field, where[atom], 1)
        if change < -(_HOT + (_COLD - _HOT) * step / steps) * np.log(uniform(random) + 1e-300):
            total += change
            if total < lowest_total - 1e-3:
                lowest_total = total
                _copy(best, where[:n])
        else:
            _copy(field, saved_field)
            _copy(where, saved_where)
    return -lowest_total, terms


def rearrange_surface(positions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float, int]:
    """Better positions under the pair model, the gain that it expects, and the pair terms used."""
    n = len(positions)
    points, best = np.empty((n + site_room(n), 3)), np.empty(n, np.int64)
    points[:n] = positions
    gain, terms = _anneal(points, n, 2 * n + 20, stream(rng), best)
    return points[best], gain, terms
