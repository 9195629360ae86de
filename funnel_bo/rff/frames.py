"""Training frames, checked and stacked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ase import Atoms
from scipy.spatial.distance import pdist
from torch import Tensor

from funnel_bo._support.tensors import mask_of
from funnel_bo.structure.constraints import fixed_atoms

MAX_ATOMS = 200
_COINCIDENT = 1e-3
_USUAL_KEYS = {
    "energy": ("energy", "free_energy", "ref_energy", "dft_energy", "total_energy", "dft_pe", "e"),
    "forces": ("forces", "force", "ref_forces", "dft_forces", "dft_force", "f"),
}


def _label(stored: Mapping[str, Any], kind: str, key: str | None, frame: str) -> Any:
    lowered = {name.lower(): name for name in stored}
    stem = [name for name in stored if kind[:5] in name.lower()]
    usual = [lowered[name] for name in _USUAL_KEYS[kind] if name in lowered]
    choices = [key] if key is not None else usual or (stem if len(stem) == 1 else [])
    if not choices or choices[0] not in stored:
        seen = ", ".join(stored) or "none"
        raise ValueError(f"{frame} has no {key or kind}; its keys are: {seen}. Name one with {kind}_key")
    return stored[choices[0]]


def _labels(atoms: Atoms, energy_key: str | None, forces_key: str | None, frame: str) -> tuple[float, np.ndarray]:
    computed = {}
    if atoms.calc is not None:
        for name in ("forces", "energy"):
            try:
                computed[name] = atoms.calc.get_property(name, atoms)
            except NotImplementedError:  # a stored result that is absent, or is for other positions
                continue
    scalars = {k: v for k, v in {**atoms.info, **computed}.items() if isinstance(v, (int, float, np.number))}
    vectors = {k: v for k, v in {**atoms.arrays, **computed}.items() if np.ndim(v) == 2 and k != "positions"}
    return float(_label(scalars, "energy", energy_key, frame)), _label(vectors, "forces", forces_key, frame)


def frozen_mask(frozen: Any, atoms: Atoms) -> np.ndarray:
    """``(n,)`` booleans from a mask or indices; by default, from the atoms' FixAtoms constraints."""
    return fixed_atoms(atoms) if frozen is None else mask_of(frozen, len(atoms))


@dataclass(frozen=True)
class Frames:
    numbers: np.ndarray  # (n,)
    positions: Tensor  # (frames, n, 3)
    energies: Tensor  # (frames,)
    gradients: Tensor  # (frames, n, 3)

    @staticmethod
    def read(
        frames: Iterable[Atoms],
        device: torch.device,
        numbers: np.ndarray | None = None,
        energy_key: str | None = None,
        forces_key: str | None = None,
    ) -> "Frames":
        """Errors count frames from 0, as Python does."""
        rows = []
        for index, atoms in enumerate([frames] if isinstance(frames, Atoms) else frames):
            frame = f"frame {index}"
            if not isinstance(atoms, Atoms):
                raise TypeError(f"{frame} must be an ase.Atoms, got {type(atoms).__name__}")
            numbers = atoms.numbers.copy() if numbers is None else numbers
            check_atoms(atoms, numbers, frame)
            energy, forces = _labels(atoms, energy_key, forces_key, frame)
            if np.shape(forces) != atoms.positions.shape:
                raise ValueError(f"{frame} has forces of shape {np.shape(forces)}, not {atoms.positions.shape}")
            for name, values in (("positions", atoms.positions), ("energy", energy), ("forces", forces)):
                if not np.isfinite(values).all():
                    raise ValueError(f"{frame} has NaN or infinity in its {name}")
            if (distances := pdist(atoms.positions)).min() < _COINCIDENT:
                first, second = (int(side[distances.argmin()]) for side in np.triu_indices(len(atoms), 1))
                raise ValueError(f"{frame} has coincident atoms: {first} and {second}")
            rows.append((atoms.positions, energy, -forces))
        if not rows or numbers is None:
            raise ValueError("frames is empty")
        columns = (torch.from_numpy(np.array(column, np.float64)).to(device) for column in zip(*rows, strict=True))
        return Frames(numbers, *columns)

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
