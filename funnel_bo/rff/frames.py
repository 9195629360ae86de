"""Training frames, checked and stacked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from funnel_bo._support.tensors import mask_of
from funnel_bo.rff.labels import read_labels
from funnel_bo.rff.labels.boxes import out_of_its_box
from funnel_bo.structure.constraints import fixed_atoms

MAX_ATOMS = 200


def frozen_mask(frozen: Any, frames: Sequence[Atoms]) -> np.ndarray:
    """``(n,)`` booleans from a mask or indices; by default, from the frames' FixAtoms constraints."""
    atoms = next((atoms for atoms in frames if len(atoms) > 1), frames[0])
    return fixed_atoms(atoms) if frozen is None else mask_of(frozen, len(atoms))


@dataclass(frozen=True)
class Frames:
    numbers: np.ndarray  # (n,)
    positions: Tensor  # (frames, n, 3)
    energies: Tensor  # (frames,)
    gradients: Tensor  # (frames, n, 3)

    @staticmethod
    def read(
        frames: Iterable[Atoms], device: torch.device, numbers: np.ndarray | None = None, **label_options: Any
    ) -> "Frames":
        """Through `read_labels`. All must be of one set of atoms: ``numbers``, or else that of the first."""

        def check(atoms: Atoms, name: str) -> None:
            nonlocal numbers
            numbers = atoms.numbers.copy() if numbers is None else numbers
            check_atoms(out_of_its_box(atoms), numbers, name)

        labelled = read_labels(frames, check, **label_options).frames
        rows = [(atoms.positions, atoms.calc.results["energy"], -atoms.calc.results["forces"]) for atoms in labelled]
        columns = (torch.from_numpy(np.array(column, np.float64)).to(device) for column in zip(*rows, strict=True))
        return Frames(labelled[0].numbers.copy(), *columns)

    def __len__(self) -> int:
        return len(self.energies)

    def __getitem__(self, rows: Any) -> "Frames":
        return Frames(self.numbers, self.positions[rows], self.energies[rows], self.gradients[rows])

    def joined(self, other: "Frames") -> "Frames":
        names = ("positions", "energies", "gradients")
        return Frames(self.numbers, *(torch.cat([getattr(self, name), getattr(other, name)]) for name in names))

    def spread(self, count: int) -> "Frames":
        """At most ``count`` frames, evenly spaced."""
        return self[np.unique(np.linspace(0, len(self) - 1, count).round().astype(int)).tolist()]


def check_atoms(atoms: Atoms, numbers: np.ndarray, name: str) -> None:
    if not 2 <= len(atoms) <= MAX_ATOMS:
        raise ValueError(f"{name} has {len(atoms):,} atoms; the model takes 2 to {MAX_ATOMS}")
    if not np.array_equal(atoms.numbers, numbers):
        raise ValueError(
            f"{name} has the atoms {atoms.symbols}, but the model is for {Atoms(numbers).symbols}, in that order"
        )
    if atoms.pbc.any():
        raise ValueError(f"{name} is periodic, which the model is not; set pbc=False if the cell is only a box")
