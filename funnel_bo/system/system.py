"""The frozen description of what a search may move, and of what must stay whole."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from funnel_bo.structure.constraints import fixed_atoms
from funnel_bo.system.vacuum import continuous_axes


@dataclass(frozen=True, eq=False)
class Molecule:
    """Atoms that stay bonded as they are, though the bonds may stretch and bend."""

    atoms: np.ndarray  # (k,) indices into the system
    shape: np.ndarray  # (k, 3), about its centre
    bonds: np.ndarray  # (n_bonds, 2) indices into ``atoms``
    name: str = ""


@dataclass(frozen=True, eq=False)
class System:
    """``template`` is what the potential sees: the support's atoms in their places, then those to be placed."""

    template: Atoms
    n_support: int = 0
    molecules: tuple[Molecule, ...] = ()
    model_radii: np.ndarray | None = None  # (n,), for a potential whose atoms do not have their elements' sizes

    def __len__(self) -> int:
        return len(self.template)

    @property
    def numbers(self) -> np.ndarray:
        return self.template.numbers

    @cached_property
    def radii(self) -> np.ndarray:
        return covalent_radii[self.numbers] if self.model_radii is None else self.model_radii

    @cached_property
    def fixed(self) -> np.ndarray:
        """``(n,)`` booleans. Only atoms of the support can be fixed."""
        return fixed_atoms(self.template)

    @cached_property
    def loose(self) -> np.ndarray:
        """The indices of the atoms that belong neither to the support nor to a molecule."""
        bound = [atom for molecule in self.molecules for atom in molecule.atoms]
        return np.setdiff1d(np.arange(self.n_support, len(self)), bound)

    @property
    def is_loose(self) -> bool:
        """Whether it is a free cluster of loose atoms."""
        return not (self.n_support or self.molecules)

    @property
    def support(self) -> Atoms:
        return self.template[: self.n_support]

    @cached_property
    def continuous(self) -> np.ndarray:
        """``(3,)`` booleans: the cell vectors along which the support joins its images. A core in a box has none."""
        return continuous_axes(self.support) if self.n_support else np.zeros(3, bool)

    @cached_property
    def up(self) -> np.ndarray | None:
        """The unit normal of a slab, whose first two cell vectors span it; ``None`` for a core or no support."""
        if not self.continuous[:2].all():
            return None
        cell = self.template.cell
        normal = np.cross(cell[0], cell[1])
        towards = cell[2] if cell[2].any() else np.array([0.0, 0.0, 1.0])
        return np.copysign(1 / np.linalg.norm(normal), normal @ towards) * normal
