"""Which atoms are held in place by covalent bonds, and which may trade places."""

import numpy as np
from ase.data import covalent_radii
from ase.symbols import symbols2numbers

BONDED = 1.25  # times the sum of covalent radii
_COVALENT = symbols2numbers("HBCNOFSiPSClGeAsSeBrTeI")
_TERMINAL = symbols2numbers("OFClBrI")


def stretches(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """``(..., n, n)`` distances over the sums of covalent radii; infinite on the diagonal."""
    radii = covalent_radii[numbers]
    distances = np.linalg.norm(positions[..., :, None, :] - positions[..., None, :, :], axis=-1)
    return np.where(np.eye(len(numbers), dtype=bool), np.inf, distances / (radii[:, None] + radii))


def covalent_bonds(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """``(n, n)`` booleans. Metals and noble gases have none."""
    is_covalent = np.isin(numbers, _COVALENT)
    return (stretches(numbers, positions) < BONDED) & is_covalent & is_covalent[:, None]


def _like_atoms(numbers: np.ndarray, among: np.ndarray) -> list[np.ndarray]:
    sets = (np.flatnonzero(among & (numbers == number)) for number in np.unique(numbers))
    return [atoms for atoms in sets if len(atoms) > 1]


def is_cluster(numbers: np.ndarray, frozen: np.ndarray) -> bool:
    """Whether the moving atoms are a cluster, such as Cu38, Si10 or Mg4O4, rather than a molecule."""
    moving = numbers[~frozen]
    has_like_metals = bool(_like_atoms(numbers, ~frozen & ~np.isin(numbers, _COVALENT)))
    return 1 not in moving and (has_like_metals or not np.isin(moving, _TERMINAL).any())


def exchangeable(numbers: np.ndarray, frozen: np.ndarray) -> list[np.ndarray]:
    """The sets of like atoms that no covalent bonds tell apart."""
    return _like_atoms(numbers, ~frozen & (is_cluster(numbers, frozen) | ~np.isin(numbers, _COVALENT)))
