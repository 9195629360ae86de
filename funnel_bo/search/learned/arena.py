"""A system in the model's units, with the tools that are built once for it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii
from torch import Tensor

from funnel_bo.moves import general
from funnel_bo.moves.hops import Hop
from funnel_bo.moves.placing import Bodies
from funnel_bo.rff.local.features import BoundFeatures, LocalFeatures
from funnel_bo.rff.local.units import ModelUnits
from funnel_bo.search.learned.landscape import Landscape, Restraints
from funnel_bo.search.learned.repertoire import moves_for
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.system import System
from funnel_bo.system.vacuum import cell_widths
from funnel_bo.system.validity import Validity

RADII = np.array([1.3, *covalent_radii[1:]])  # atoms of no element are scaled to a metal's size
_CLOSEST = 0.6  # of two radii; the model's wall is all that it knows of anything nearer
_EXAMPLES = 30  # random structures, which set the features' length scales
_SAME_BASIN = 0.13  # of a bond
# Bonds, in all, that a free cluster leaves of its box.
_TO_IMAGES = 2.0
_TO_WALLS = 1.0


def reduced_system(system: System, units: ModelUnits) -> System:
    """Around a free cluster the model needs no box, and around a slab no vacuum."""
    template = units.reduced(system.template)
    template.pbc = system.continuous
    needs_radii = units.length != 1 or not system.numbers.all()
    return replace(system, template=template, model_radii=RADII[system.numbers] if needs_radii else None)


def draw_features(system: System, n_cosines: int, rng: np.random.Generator, device: torch.device) -> LocalFeatures:
    bodies = Bodies(system)
    examples = []
    for _ in range(_EXAMPLES):
        examples.append(system.template.copy())
        examples[-1].positions = shaken(system, general.assemble(bodies, rng), 0.05, rng)
    n_elements = len(set(system.numbers))
    return LocalFeatures.draw(examples, RADII, min(n_cosines, 2 * n_cosines // n_elements), rng, device)


def shaken(system: System, positions: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    return positions + rng.normal(0, size, positions.shape) * ~system.fixed[:, None]


@dataclass(frozen=True, eq=False)
class Arena:
    system: System
    units: ModelUnits
    box: Atoms  # the template in real units
    bodies: Bodies
    moves: list[Hop]
    validity: Validity
    sameness: Sameness
    restraints: Restraints | None
    exact: BoundFeatures  # in float64, for learning and for the last digits
    fast: BoundFeatures  # in float32, for walking

    @staticmethod
    def of(real: System, units: ModelUnits, features: LocalFeatures) -> "Arena":
        system = reduced_system(real, units)
        bodies = Bodies(system)
        return Arena(
            system=system,
            units=units,
            box=real.template,
            bodies=bodies,
            moves=moves_for(bodies),
            validity=Validity(system, _CLOSEST),
            sameness=Sameness(system),
            restraints=Restraints.of(system) if system.molecules else None,
            exact=features.on(system.template),
            fast=features.on(system.template, torch.float32),
        )

    @property
    def n_moving(self) -> int:
        return int((~self.system.fixed).sum())

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.exact.phases.new_tensor(array)

    def landscape(self, weights: Tensor) -> Landscape:
        return Landscape(self.system, self.fast, weights, self.restraints)

    def real(self, positions: np.ndarray) -> np.ndarray:
        return self.units.length * positions

    def centred(self, positions: np.ndarray) -> np.ndarray:
        """A free cluster in the middle of its box."""
        if self.system.n_support:
            return positions
        middle = (positions.min(0) + positions.max(0)) / 2
        return positions - middle + self.system.template.cell.sum(0) / 2

    def is_valid(self, positions: np.ndarray) -> bool:
        return bool(self.validity(positions)) and self._fits_the_box(positions)

    def _fits_the_box(self, positions: np.ndarray) -> bool:
        """A chain that touched its periodic image would be lower than any true cluster."""
        cell = self.system.template.cell
        if self.system.n_support or not cell.any():
            return True
        left = (1 - np.ptp(cell.scaled_positions(positions), axis=0)) * cell_widths(self.system.template)
        needed = self.bodies.bond * np.where(self.box.pbc, _TO_IMAGES, _TO_WALLS)
        return bool((left > 0.8 * needed)[cell.lengths() > 0].all())


class Sites:
    """Structures to be recognised again, in any orientation and order."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._tolerance = _SAME_BASIN * arena.bodies.bond
        self._structures: list[np.ndarray] = []
        self._prints: list[np.ndarray] = []

    def _print(self, positions: np.ndarray) -> np.ndarray:
        """Distances from the centre, sorted element by element, and the height of the centre above a slab."""
        system = self._arena.system
        new = positions[system.n_support :]
        radii = np.linalg.norm(new - new.mean(0), axis=1) + 1e3 * system.numbers[system.n_support :]
        return np.append(np.sort(radii), 0.0 if system.up is None else new.mean(0) @ system.up)

    def add(self, positions: np.ndarray) -> None:
        self._structures.append(positions)
        self._prints.append(self._print(positions))

    def count(self, positions: np.ndarray, enough: int = 1) -> int:
        """How many of the structures are this one, up to ``enough``."""
        if not self._structures:
            return 0
        gaps = np.abs(self._prints - self._print(positions)).max(1)
        matches = 0
        for index in np.argsort(gaps)[: enough + 2]:
            if matches < enough and gaps[index] < self._tolerance:
                matches += self._arena.sameness(positions, self._structures[index], self._tolerance)
        return matches
