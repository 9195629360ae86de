"""Moves that assume nothing of the packing: a fresh random cluster, a rattle, and a twist of one cap."""

import math

import numpy as np

from funnel_bo.moves.move import Candidate, Mixture, Parent, Space
from funnel_bo.moves.rotations import rotation, unit
from funnel_bo.system.spacing import separate


def random_cluster(n: int, rng: np.random.Generator) -> np.ndarray:
    """Atoms at random in a ball of about a liquid's density."""
    directions = rng.normal(size=(n, 3))
    radii = 0.5 * (n * rng.random((n, 1))) ** (1 / 3)
    return separate(radii * directions / np.linalg.norm(directions, axis=1, keepdims=True), rng, 0.8)


def random_start(space: Space, rng: np.random.Generator) -> np.ndarray:
    """A structure that owes nothing to any other."""
    return random_cluster(len(space.system), rng)


class Restart:
    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        return Candidate(random_start(space, rng), is_independent=True)


class Rattle:
    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        return Candidate(separate(parent.positions + rng.uniform(-0.38, 0.38, parent.positions.shape), rng))


class Twist:
    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        positions = parent.positions - parent.positions.mean(0)
        axis = unit(rng.normal(size=3))
        cap = positions @ axis > 0.9 * rng.random()
        positions[cap] = positions[cap] @ rotation(axis, rng.uniform(0, 2 * math.pi)).T + 0.18 * axis
        return Candidate(separate(positions, rng))


DISTURBANCES = Mixture.of((Restart(), 3), (Rattle(), 3), (Twist(), 4))
