"""One compiled pass over a structure in reduced units: its bonds, their signatures and its connectivity."""

from dataclasses import dataclass

import numpy as np

from funnel_bo._support.compiled import jit, root_of, squared_distance
from funnel_bo.moves.sites import RANGE, atoms_near, pair_energy
from funnel_bo.structure.cna import OTHER, environment, signature

BOND = 1.22
MAX_NEIGHBOURS = 20
ENVIRONMENTS = slice(0, 5)
COORDINATIONS = slice(5, 15)
SIGNATURES = slice(15, 24)
_FIRST_COORDINATION = COORDINATIONS.start
_FIRST_SIGNATURE = SIGNATURES.start
_SIGNATURES = (421, 422, 552, 311, 322, 211, 200, 432)


@jit
def _survey(
    x: np.ndarray, neighbours: np.ndarray, coordination: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> None:
    n = len(x)
    near = np.empty(n + 1, np.int64)
    place = np.zeros(n, np.int64)
    links = np.empty(MAX_NEIGHBOURS, np.int64)
    signatures = np.empty(MAX_NEIGHBOURS, np.int64)
    for i in range(n):
        for a in range(atoms_near(x, i, i, BOND, near)):
            j = near[a]
            if coordination[i] < MAX_NEIGHBOURS and coordination[j] < MAX_NEIGHBOURS:
                neighbours[i, coordination[i]] = j
                neighbours[j, coordination[j]] = i
                coordination[i] += 1
                coordination[j] += 1
    for i in range(n):
        size = coordination[i]
        for a in range(size):
            place[neighbours[i, a]] = 1 << a
        for a in range(size):
            j = neighbours[i, a]
            mask = 0
            for b in range(coordination[j]):
                mask |= place[neighbours[j, b]]
            links[a] = mask
        for a in range(size):
            place[neighbours[i, a]] = 0
            if size == 12 or neighbours[i, a] < i:
                kind = signature(links, a, size)
                signatures[a] = kind
                column = len(_SIGNATURES)
                for index in range(len(_SIGNATURES)):
                    column = index if kind == _SIGNATURES[index] else column
                counts[_FIRST_SIGNATURE + column] += neighbours[i, a] < i
        labels[i] = environment(signatures) if size == 12 else OTHER
        counts[labels[i]] += 1
        counts[_FIRST_COORDINATION + min(max(size, 3), 12) - 3] += 1


@jit
def pair_model_energy(x: np.ndarray) -> tuple[float, int]:
    """The energy of the generic pair model, and the terms used."""
    near = np.empty(len(x) + 1, np.int64)
    energy = 0.0
    terms = 0
    for i in range(len(x)):
        for a in range(atoms_near(x, i, i, RANGE, near)):
            energy = energy + min(pair_energy(squared_distance(x, i, x, near[a])), 1.0)
            terms = terms + 1
    return energy, terms


@jit
def is_whole(x: np.ndarray, closest: float, farthest: float) -> bool:
    """Whether no two atoms are nearer than ``closest``, and links under ``farthest`` join them all."""
    parents = np.arange(len(x))
    near = np.empty(len(x) + 1, np.int64)
    pieces = len(x)
    for i in range(len(x)):
        for a in range(atoms_near(x, i, i, farthest, near)):
            if squared_distance(x, i, x, near[a]) < closest * closest:
                return False
            first = root_of(parents, i)
            second = root_of(parents, near[a])
            parents[first] = second
            pieces -= first != second
    return pieces == 1


@dataclass(frozen=True)
class Survey:
    neighbours: np.ndarray  # (n, MAX_NEIGHBOURS); the first ``coordination`` of each row count
    coordination: np.ndarray  # (n,)
    labels: np.ndarray  # (n,) environments
    counts: np.ndarray  # atoms by environment and by coordination, then bonds by signature

    @staticmethod
    def of(positions: np.ndarray) -> "Survey":
        n = len(positions)
        coordination, labels = np.zeros((2, n), np.int64)
        survey = Survey(np.zeros((n, MAX_NEIGHBOURS), np.int16), coordination, labels, np.zeros(SIGNATURES.stop))
        _survey(positions, survey.neighbours, survey.coordination, survey.labels, survey.counts)
        return survey

    def neighbours_of(self, atom: int) -> list[int]:
        return self.neighbours[atom, : self.coordination[atom]].tolist()

    def bonds(self) -> tuple[np.ndarray, np.ndarray]:
        """The two atoms of each bond, listed from both ends."""
        real = np.arange(MAX_NEIGHBOURS) < self.coordination[:, None]
        return real.nonzero()[0], self.neighbours[real]
