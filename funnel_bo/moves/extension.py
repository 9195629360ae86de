"""Extension: continue the order around one atom of the parent outwards, and cut a cluster from that.

Regrowth places atoms a bond apart, so it cannot build more than a few shells of a strained packing. Here every face of
the atom's neighbour shell spans a wedge of crystal, and the wedges fit however strained they are.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import ConvexHull

from funnel_bo.moves.move import Candidate, Mixture, Parent, Space
from funnel_bo.moves.ordering import inherit
from funnel_bo.moves.rotations import unit
from funnel_bo.moves.survey import BOND
from funnel_bo.structure.cna import FIVE_FOLD, HCP, ICO

_EVENING_STEPS = 12
_FARTHEST_CUT = 0.45  # of the cluster's radius, from the atom
_SHELL_DEPTH = 0.7  # the least distance between two shells
_WHOLE_SHELLS_SHARE = 0.6  # of the cuts round an icosahedral centre
_HOLLOW_FROM = 300  # atoms; around fewer, a centre is not squeezed enough to be better left out
_HOLLOW_SHARE = 0.5


@cache
def _steps(depth: int) -> np.ndarray:
    """All triples of whole numbers that sum to at most ``depth``."""
    triples = np.indices((depth + 1,) * 3).reshape(3, -1).T
    return triples[triples.sum(1) <= depth]


def _evened(shell: np.ndarray) -> np.ndarray:
    """Twelve bonds of one length, whose ends are as near to 1 apart as they can be."""
    shell = shell / np.linalg.norm(shell, axis=1, keepdims=True)
    is_bonded = np.linalg.norm(shell[:, None] - shell, axis=-1) < BOND + 0.05
    for _ in range(_EVENING_STEPS):
        apart = shell[:, None] - shell
        lengths = np.sqrt((apart**2).sum(-1) + np.eye(12))
        shell = shell + 0.3 * ((is_bonded * (1 / lengths - 1))[..., None] * apart).sum(1)
        shell /= np.sqrt((shell**2).sum(1, keepdims=True))
    return shell / math.sqrt(lengths[is_bonded].mean())


def wedges(shell: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The sites within ``depth`` bonds of an atom with this ``(12, 3)`` shell, and the bonds that lead to each."""
    faces = ConvexHull(shell).simplices
    steps = _steps(depth)
    # Wedges share their boundaries, where a site is made of the same steps along the same bonds.
    names = steps @ ((depth + 1) ** faces.astype(np.int64)).T
    step, face = np.unravel_index(np.unique(names, return_index=True)[1], names.shape)
    return np.einsum("sk,skx->sx", steps[step], shell[faces[face]]), steps[step].sum(1)


@dataclass(frozen=True)
class Extend:
    around: int  # an environment, which the parent must have

    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        positions = parent.positions
        atom = rng.choice(np.flatnonzero(parent.survey.labels == self.around))
        shell = _evened(positions[parent.survey.neighbours_of(atom)] - positions[atom])
        n = len(positions)
        radius = 0.56 * n ** (1 / 3)
        offset = _FARTHEST_CUT * radius * rng.random() ** 2
        sites, shells = wedges(shell, math.ceil((radius + offset) / _SHELL_DEPTH))
        direction = unit(rng.normal(size=3))
        if self.around == ICO and rng.random() < _WHOLE_SHELLS_SHARE:  # and one cap on them
            scores = shells - 0.4 * (sites @ direction) / (np.linalg.norm(sites, axis=1) + 1e-9)
        else:
            faceting = rng.random()
            scores = (1 - faceting) * np.linalg.norm(sites - offset * direction, axis=1) + faceting * shells
        if self.around == ICO and n >= _HOLLOW_FROM and rng.random() < _HOLLOW_SHARE:
            scores[shells == 0] = np.inf
        child = sites[np.argsort(scores)[:n]]
        if space.species.any():
            child = inherit(positions, parent.survey, child)
        return Candidate(child, is_rough=True)


def with_extensions(mixture: Mixture) -> Mixture:
    extensions = ((Extend(ICO), 0.06), (Extend(FIVE_FOLD), 0.04), (Extend(HCP), 0.03))
    return Mixture.of(*zip(mixture.moves, mixture.shares, strict=True), *extensions)
