"""What is the same for every descent of a run. Lengths are in neighbour distances and energies in bonds."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from funnel_bo.moves.move import Space
from funnel_bo.moves.survey import is_whole
from funnel_bo.potentials.base import Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.relax.requests import Units
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.spacing import bond_limits
from funnel_bo.system.system import System

logger = logging.getLogger(__name__)
_WINDOW = 2.0
_SAME_WITHIN = 0.05


def energy_spread(n: int) -> float:
    """How much wider than at 100 atoms the spread of low energies is: it grows with the surface."""
    return max(n / 100, 1.0) ** (2 / 3)


@dataclass(frozen=True, eq=False)
class Terrain(Space):
    window: float  # above the best, beyond which a relaxation is not worth finishing
    closest: float  # atoms nearer than this have collapsed
    farthest: float  # atoms not joined by links this short are in fragments

    @staticmethod
    def of(system: System, potential: Potential, units: Units, window: float | None) -> "Terrain":
        """``window`` is in the potential's units, and can only widen the default."""
        species = np.unique(system.numbers, return_inverse=True)[1]
        limits = bond_limits(system.template)
        if species.any() and isinstance(potential, CompiledPotential):
            logger.warning("%s treats all atoms alike, so the species' places mean nothing", potential.name)
            species = np.zeros_like(species)
            limits = bond_limits(system.template[:1])
        window = max((window or 0) / units.energy, _WINDOW * energy_spread(len(system)))
        return Terrain(system, units.length, units.centre, species, window, *limits)

    @property
    def is_alloy(self) -> bool:
        return bool(self.species.any())

    def placed(self, positions: np.ndarray) -> np.ndarray:
        """Where a candidate stands when the potential first sees it."""
        return positions - positions.mean(0)

    @cached_property
    def _sameness(self) -> Sameness:
        return Sameness(self.system)

    def are_same(self, first: np.ndarray, second: np.ndarray) -> bool:
        first, second = self.centre + self.length * np.array([first, second])
        return self._sameness(first, second, _SAME_WITHIN * self.length)

    def is_valid(self, positions: np.ndarray) -> bool:
        return is_whole(positions, self.closest, self.farthest)
