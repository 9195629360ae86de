"""The local model's priors are in Angstrom and eV, for atoms of their covalent sizes. Other data are scaled to fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from funnel_bo.structure.neighbours import nearest

USUAL_STRETCH = (0.76, 1.25)  # of the covalent distance: from a triple bond to a soft metal
_USUAL_FORCES = (0.03, 30.0)
_TYPICAL_FORCE = 0.5


@dataclass(frozen=True)
class ModelUnits:
    length: float = 1.0
    energy: float = 1.0

    @property
    def force(self) -> float:
        return self.energy / self.length

    def reduced(self, atoms: Atoms) -> Atoms:
        scaled = atoms.copy()
        scaled.positions /= self.length
        scaled.cell = atoms.cell.array / self.length
        return scaled


def stretch_of(atoms: Atoms, radii: np.ndarray) -> float:
    """The median distance to an atom's nearest neighbour, over twice its radius or the mean of the two nearest."""
    points, indices = nearest(atoms, 1)
    distances = np.linalg.norm(points[indices[:, 0]] - points[: len(atoms)], axis=1)
    # A periodic image's element is not at hand, so it counts as the atom's own.
    partners = np.where(indices[:, 0] < len(atoms), indices[:, 0], np.arange(len(atoms)))
    return float(np.median(distances / (radii + radii[partners])))


def units_for(frames: Sequence[Atoms]) -> ModelUnits:
    """Angstrom and eV, unless the bonds or the forces of these frames are plainly of another size."""
    sample = [atoms for atoms in frames[:: max(len(frames) // 20, 1)] if len(atoms) > 1]
    if not sample:
        return ModelUnits()
    stretch = float(np.median([stretch_of(atoms, covalent_radii[atoms.numbers]) for atoms in sample]))
    length = 1.0 if USUAL_STRETCH[0] < stretch < USUAL_STRETCH[1] else stretch
    force = length * float(np.quantile([np.sqrt(np.mean(atoms.get_forces() ** 2)) for atoms in sample], 0.75))
    is_usual = _USUAL_FORCES[0] < force < _USUAL_FORCES[1] or length == 1 or force == 0
    return ModelUnits(length, 1.0 if is_usual else force / _TYPICAL_FORCE)
