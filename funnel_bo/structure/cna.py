"""Common-neighbour analysis, with a cutoff adapted to each atom (Stukowski 2012)."""

import math
from typing import Any

import numpy as np

from funnel_bo._support.compiled import helper, jit, squared_distance
from funnel_bo.structure.neighbours import nearest, shares

CNA_NAMES = ("fcc", "hcp", "ico", "five_fold", "other")
FCC, HCP, ICO, FIVE_FOLD, OTHER = range(5)
_HALFWAY_TO_SECOND_SHELL = (1 + math.sqrt(2)) / 2


@helper
def count_bits(mask: int) -> int:
    count = 0
    while mask:
        mask &= mask - 1
        count += 1
    return count


@helper
def signature(links: np.ndarray, neighbour: int, size: int) -> int:
    """A bond's 100 * common neighbours + 10 * bonds among them + most bonds at one of them.

    ``links[a]`` is the bit mask of the centre's neighbours that are bonded to its neighbour a.
    """
    common = links[neighbour]
    ends = most = 0
    for other in range(size):
        if common >> other & 1:
            degree = count_bits(links[other] & common)
            ends = ends + degree
            most = max(most, degree)
    return 100 * count_bits(common) + 10 * (ends // 2) + most


@helper
def environment(signatures: np.ndarray) -> int:
    """The label of a twelve-coordinated atom, from its bonds' signatures."""
    n421 = n422 = n555 = 0
    for a in range(12):
        n421 += signatures[a] == 421
        n422 += signatures[a] == 422
        n555 += signatures[a] == 552
    if n421 == 12:
        return FCC
    if n421 == 6 and n422 == 6:
        return HCP
    if n555 == 12:
        return ICO
    return FIVE_FOLD if n555 == 2 and n422 == 10 else OTHER


@jit
def _label(points: np.ndarray, neighbours: np.ndarray, labels: np.ndarray) -> None:
    links = np.empty(12, np.int64)
    signatures = np.empty(12, np.int64)
    for atom in range(len(neighbours)):
        shell = neighbours[atom]
        total = 0.0
        for a in range(12):
            total += np.sqrt(squared_distance(points, atom, points, shell[a]))
            links[a] = 0
        cutoff = (_HALFWAY_TO_SECOND_SHELL * total / 12) ** 2
        for a in range(12):
            for b in range(a):
                if squared_distance(points, shell[a], points, shell[b]) <= cutoff:
                    links[a] |= 1 << b
                    links[b] |= 1 << a
        for a in range(12):
            signatures[a] = signature(links, a, 12)
        labels[atom] = environment(signatures)


def cna_labels(positions: Any) -> np.ndarray:
    """Each atom's index into `CNA_NAMES`. An ``ase.Atoms`` may be given, and its periodic cell is honoured."""
    return label_shells(*nearest(positions, 12))


def label_shells(points: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """From what `nearest` gives, with twelve neighbours or more."""
    labels = np.full(len(neighbours), OTHER)
    if neighbours.shape[1] >= 12:
        _label(points, neighbours, labels)
    return labels


def cna_fractions(positions: Any) -> np.ndarray:
    """Shares of fcc, hcp, icosahedral, five-fold-axis and other atoms."""
    return shares(cna_labels(positions), len(CNA_NAMES))
