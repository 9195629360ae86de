"""Surface rearrangement: annealing which of the atoms' own and capping sites are occupied.

Energies are 32-bit fixed-point numbers whose low bits hold the site's index. Finding the best site is then
an integer minimum, which vectorises where a floating-point argmin does not.
"""

import numpy as np

from funnel_bo._support.compiled import helper, jit, stream, uniform
from funnel_bo.moves.sites import RANGE, add_sites, atoms_near, pair_energy, room_for

_INDEX_BITS = 14  # room for 16,384 sites
_STEPS_PER_BOND = 128  # and for energies up to 1,024
_BOND = _STEPS_PER_BOND << _INDEX_BITS
_NEVER = np.int32(2**31 - 1)
# The sign under which each is ranked.
_EMPTY = np.int32(1)
_OCCUPIED = np.int32(-1)
_OUT_OF_PLAY = np.int32(0)
_BURIED = 10  # bonds
_BURYING_RANGE = 1.22
_ADD = np.int32(1)
_REMOVE = np.int32(-1)
_MOST_LIFTED = 8
_SWEEPS = 1.3
_SHUFFLE_STEPS = 12
_LIFT_NOISE = 2.0
_PLACE_NOISE = 0.7
_EVICTION = 1.5
_HOT = 0.55
_COLD = 0.05


@helper
def _fixed(energy: float) -> np.int32:
    return np.int32(np.int32(np.floor(energy * _STEPS_PER_BOND + 0.5)) << _INDEX_BITS)


@helper
def _toggle(
    points: np.ndarray, table: np.ndarray, tabled: np.ndarray, field: np.ndarray, site: int, sign: np.int32
) -> int:
    """Add or remove one site's pair energies with all others, which are computed on first use."""
    row = table[site]
    terms = 0
    if not tabled[site]:
        x, y, z = points[site, 0], points[site, 1], points[site, 2]
        for other in range(len(row)):
            r2 = (points[other, 0] - x) ** 2 + (points[other, 1] - y) ** 2 + (points[other, 2] - z) ** 2
            row[other] = _fixed(pair_energy(r2))
            terms += (r2 < RANGE**2) & (not tabled[other])
        row[site] = 0
        tabled[site] = True
    for other in range(len(row)):
        field[other] += sign * row[other]
    return terms


@helper
def _lowest(field: np.ndarray, status: np.ndarray, wanted: np.int32, noise: np.ndarray, random: np.ndarray) -> int:
    """The least bound occupied site or the best empty one, with noise: its score and index in one number."""
    window = noise[int(uniform(random) * len(field)) :]
    lowest = _NEVER
    for site in range(len(field)):
        score = np.int32(wanted * field[site] + window[site] + site)
        lowest = min(lowest, score if status[site] == wanted else _NEVER)
    return int(lowest)


@helper
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jit
def _anneal(
    points: np.ndarray, n: int, steps: int, shuffle: bool, random: np.ndarray, best: np.ndarray
) -> tuple[float, int]:
    """``points`` holds n atoms and room for sites. ``best`` marks the ones to occupy.

    A step lifts a few weakly bound atoms and puts them on good sites. Returns the pair model's gain, and
    the pair terms used. To ``shuffle`` is to stay cold and take the last arrangement rather than the best.
    """
    near = np.empty(n + 1, np.int64)
    local = np.empty((3, n)).T
    size = n
    for atom in range(n):
        size = add_sites(points, n, atom, n, size, near, local)
    index_mask = (1 << _INDEX_BITS) - 1
    table = np.empty((size, size), np.int32)
    tabled = np.zeros(size, np.bool_)
    rows = np.zeros((4, size), np.int32)
    noise = np.empty((2, 2 * size), np.int32)
    field, status, saved_field, saved_status = rows[0], rows[1], rows[2], rows[3]  # field: binding energies
    for index in range(2 * size):
        draw = uniform(random)
        noise[0, index] = _fixed(_LIFT_NOISE * draw)
        noise[1, index] = _fixed(_PLACE_NOISE * draw)
    lifted = np.empty(_MOST_LIFTED, np.int64)
    terms = 0
    total = 0
    lowest_total = 0
    for site in range(size):
        status[site] = best[site] = _OCCUPIED if site < n else _EMPTY
        if site < n:
            terms += _toggle(points, table, tabled, field, site, _ADD)
    for site in range(n, size):
        # A buried hole is no part of the surface, and the pair model cannot see the strain that it relieves.
        if field[site] < -_BURIED * _BOND and atoms_near(points, n, site, _BURYING_RANGE, near) >= 12:
            status[site] = _OUT_OF_PLAY
    for step in range(steps):
        _copy(saved_field, field)
        _copy(saved_status, status)
        count = min(1 + int(_MOST_LIFTED * uniform(random)), n // 3 + 1)
        change = 0
        for k in range(count):
            lifted[k] = site = _lowest(field, status, _OCCUPIED, noise[0], random) & index_mask
            status[site] = _OUT_OF_PLAY
            change = change - field[site]
            _toggle(points, table, tabled, field, site, _REMOVE)
        for k in range(count):
            site = lifted[k]
            offer = _lowest(field, status, _EMPTY, noise[1], random)
            # The first half are pushed off their old sites, or most steps would put everything back.
            if offer < field[site] + (_EVICTION * _BOND if 2 * k < count else 0.0):
                status[site] = _EMPTY
                site = offer & index_mask
            status[site] = _OCCUPIED
            change = change + field[site]
            terms += _toggle(points, table, tabled, field, site, _ADD)
        temperature = _COLD if shuffle else _HOT + (_COLD - _HOT) * step / steps
        if change < -_BOND * temperature * np.log(uniform(random) + 1e-300):
            total += change
            if total < lowest_total or shuffle:
                lowest_total = total
                _copy(best, status)
        else:
            _copy(field, saved_field)
            _copy(status, saved_status)
    return -lowest_total / _BOND, terms


def rearrange_surface(
    positions: np.ndarray, rng: np.random.Generator, shuffle: bool = False
) -> tuple[np.ndarray, float, int]:
    """Better positions under the pair model, the gain that it expects, and the pair terms used.

    With ``shuffle`` they are about as good, but different: only the true potential can rank such isomers.
    """
    n = len(positions)
    points = room_for(n)
    status = np.zeros(len(points), np.int32)
    points[:n] = positions
    gain, terms = _anneal(points, n, _SHUFFLE_STEPS if shuffle else int(_SWEEPS * n) + 20, shuffle, stream(rng), status)
    # Atoms that stay keep their index, and so their species.
    points[:n][status[:n] == _EMPTY] = points[n:][status[n:] == _OCCUPIED]
    return points[:n].copy(), gain, terms
