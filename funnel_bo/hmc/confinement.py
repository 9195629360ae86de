"""A sphere that keeps a hot cluster from evaporating. Without one, a cluster has no equilibrium at all."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import pdist, squareform
from torch import Tensor

from funnel_bo.hmc.integrator import Target
from funnel_bo.structure.neighbours import nearest_distances

# In neighbour distances.
_CONTACT = 1.3
_ROOM = 0.75
_SOFTNESS = 0.03  # the share of the radius beyond it at which an atom costs kT
_BLOWN_UP = 100.0


@dataclass(frozen=True)
class Sphere:
    """A harmonic wall beyond ``radius`` from the centroid."""

    radius: float
    stiffness: float

    @staticmethod
    def at(radius: float, kT: float) -> "Sphere":
        return Sphere(radius, kT / (_SOFTNESS * radius) ** 2)

    def added_to(self, energy: Tensor, gradient: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        offsets = positions - positions.mean(-2, keepdim=True)
        distance = torch.linalg.vector_norm(offsets, dim=-1, keepdim=True)
        # Most steps touch nothing. Only on the host is asking cheaper than computing.
        if distance.is_cpu and distance.max().item() <= self.radius:
            return energy, gradient
        excess = (distance - self.radius).clamp_min_(0)
        push = offsets * (excess / (excess + self.radius))
        push -= push.mean(-2, keepdim=True)
        wall = excess.square().sum((-1, -2))
        return energy.add(wall, alpha=self.stiffness), gradient.add(push, alpha=2 * self.stiffness)

    def energy(self, positions: Tensor) -> Tensor:
        return self.added_to(positions.new_zeros(positions.shape[:-2]), torch.zeros_like(positions), positions)[0]


def roomy_radius(positions: np.ndarray) -> float:
    """A radius that an ``(n, 3)`` structure cannot reach by folding or unfolding, but only by coming apart.

    An atom is no farther from the centroid than its mean distance from all atoms, and no farther from an atom
    than along a path of contacts.
    """
    distances = squareform(pdist(positions))
    spacing = np.median(nearest_distances(positions))
    linked = (distances < _CONTACT * spacing) | (minimum_spanning_tree(csr_array(distances)).toarray() > 0)
    paths = shortest_path(csr_array(distances * linked), "D", directed=False)
    return float(paths.mean(1).max() + _ROOM * spacing)


def lets_go(target: Target, positions: Tensor, kT: float) -> bool:
    """Whether the forces die away when an ``(n, 3)`` structure is blown up. Springs and walls hold on."""
    offsets = positions - positions.mean(0)
    try:
        gradient = target(_BLOWN_UP * offsets[None])[1][0]
    except (RuntimeError, ValueError, IndexError):  # a network may have no answer for atoms without neighbours
        return True
    return bool((gradient * offsets).sum().abs() < 0.1 * kT)
