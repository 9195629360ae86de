"""What is the same for every descent of a run. Lengths are in neighbour distances and energies in bonds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from funnel_bo.moves.move import Space
from funnel_bo.moves.survey import is_whole
from funnel_bo.potentials.base import Potential
from funnel_bo.relax.requests import Units
from funnel_bo.search.suitability import is_blind_to_elements, sized
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.spacing import bond_limits
from funnel_bo.system.system import System
from funnel_bo.system.validity import Validity

_WINDOW = 2.0
_SAME_WITHIN = 0.05
_DEEPEST = 200  # bonds for each atom below a plain packing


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
        system = sized(system, potential, units.length)
        species = np.unique(system.numbers, return_inverse=True)[1] * (not is_blind_to_elements(potential))
        window = max((window or 0) / units.energy, _WINDOW * energy_spread(len(system) - system.n_support))
        kind = Terrain if system.is_loose else Assembly
        return kind(system, units.length, units.centre, species, window, *bond_limits(system.radii))

    @property
    def fixed(self) -> np.ndarray | None:
        return self.system.fixed if self.system.fixed.any() else None

    @property
    def deepest(self) -> float:
        """What is lower has fallen into a hole of the potential."""
        return -_DEEPEST * len(self.system)

    @property
    def is_alloy(self) -> bool:
        return bool(self.species.any())

    def placed(self, positions: np.ndarray) -> np.ndarray:
        """Where a candidate stands when the potential first sees it."""
        return positions - positions.mean(0)

    @cached_property
    def _sameness(self) -> Sameness:
        return Sameness(self.system)

    def are_same(self, first: np.ndarray, second: np.ndarray, within: float = _SAME_WITHIN) -> bool:
        first, second = self.centre + self.length * np.array([first, second])
        return self._sameness(first, second, within * self.length)

    def is_valid(self, positions: np.ndarray) -> bool:
        return is_whole(positions, self.closest, self.farthest)

    def fingerprint(self, positions: np.ndarray) -> np.ndarray:
        """Sorted distances from the centre, species by species. Copies of one structure share them."""
        distances = np.sqrt(((positions - positions.mean(0)) ** 2).sum(1))
        return np.sort(distances + 1000 * self.species)


class Assembly(Terrain):
    """The terrain of a system that has a support or molecules."""

    def placed(self, positions: np.ndarray) -> np.ndarray:
        system = self.system
        if not system.n_support:
            return super().placed(positions)
        return np.where(system.fixed[:, None], (system.template.positions - self.centre) / self.length, positions)

    @property
    def deepest(self) -> float:
        """No plain packing has been measured to compare with."""
        return -np.inf

    @cached_property
    def _validity(self) -> Validity:
        return Validity(self.system)

    def is_valid(self, positions: np.ndarray) -> bool:
        return bool(self._validity(self.centre + self.length * positions))

    def fingerprint(self, positions: np.ndarray) -> np.ndarray:
        """On a periodic support, only how far atoms are from its plane or axis survives a translation."""
        along = self.system.template.cell[self.system.continuous]
        return super().fingerprint(positions - positions @ np.linalg.pinv(along) @ along if len(along) else positions)
