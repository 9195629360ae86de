"""Which atoms see which: the pairs of one set of atoms, with their periodic images."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

MAX_PAIRS = 4_000_000
_FAR = 1e12  # added to an atom's squared distance from itself


@dataclass(frozen=True)
class Layout:
    """Pairs join a *centre*, which is an atom that can move, to a *site*, which is any atom or image.

    A fixed atom is never a centre, so it costs one distance for each centre and nothing more. Tensors of
    pairs have the axes ``(n_centres, batch, n_sites)``.
    """

    n_atoms: int
    counts: np.ndarray  # (n_elements,) of the centres, which are sorted by element
    centres: Tensor  # (n_centres,) atoms
    sites: Tensor  # (n_sites,) atoms
    site_kinds: Tensor  # (n_sites,) elements, from 0
    shifts: Tensor | None  # (3, 1, n_sites) of the images
    lattice: tuple[Tensor, Tensor] | None  # the periodic vectors of the repeated cell, and their reciprocals
    pair_kinds: Tensor  # (n_centres, 1, n_sites): the centre's element times n_elements, plus the site's
    shares: Tensor  # (n_sites,) of a pair's energy: a half where the pair is also met from its other end
    itself: Tensor  # (n_centres, 1, n_sites)

    @staticmethod
    def of(atoms: Atoms, fixed: np.ndarray, elements: np.ndarray, cutoff: float, like: Tensor) -> "Layout":
        kinds = np.searchsorted(elements, atoms.numbers)
        centres = np.flatnonzero(~fixed)
        centres = centres[np.argsort(kinds[centres], kind="stable")]
        vectors, repeats = _repeats(atoms, cutoff)
        if (n_pairs := len(centres) * len(atoms) * float(repeats.prod())) > MAX_PAIRS:
            raise ValueError(f"the local model takes {MAX_PAIRS:,} pairs of atoms and images, got {n_pairs:,.0f}")
        shifts = np.array(list(itertools.product(*map(range, repeats)))) @ vectors
        sites = np.tile(np.arange(len(atoms)), len(shifts))
        repeated = repeats[:, None] * vectors

        def indices(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=like.device)

        return Layout(
            n_atoms=len(atoms),
            counts=np.bincount(kinds[centres], minlength=len(elements)),
            centres=indices(centres),
            sites=indices(sites),
            site_kinds=indices(kinds[sites]),
            shifts=like.new_tensor(shifts.repeat(len(atoms), 0).T[:, None]) if len(shifts) > 1 else None,
            lattice=(like.new_tensor(repeated.T), like.new_tensor(np.linalg.pinv(repeated).T))
            if len(vectors)
            else None,
            pair_kinds=indices(kinds[centres, None, None] * len(elements) + kinds[sites]),
            shares=like.new_tensor(np.where(fixed[sites], 1.0, 0.5)),
            itself=like.new_tensor(_FAR * (centres[:, None, None] == np.arange(len(sites)))),
        )

    def measure(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From ``(batch, n, 3)``: each pair's ``(3, ...)`` vector to the site, and its inverse length."""
        by_axis = positions.permute(2, 0, 1)
        sites = by_axis[:, :, self.sites]
        if self.shifts is not None:
            sites = sites + self.shifts
        vectors = sites.contiguous()[:, None] - by_axis[:, :, self.centres].mT.contiguous()[..., None]
        if self.lattice is not None:
            cell, reciprocal = self.lattice
            flat = vectors.flatten(1)
            vectors = torch.addmm(flat, cell, (reciprocal @ flat.detach()).round(), alpha=-1).view_as(vectors)
        x, y, z = vectors
        return vectors, torch.addcmul(self.itself, x, x).addcmul(y, y).addcmul(z, z).rsqrt()

    def on_atoms(self, slopes: Tensor) -> Tensor:
        """``(batch, n, 3)`` gradients from ``(3, n_centres, batch, n_sites)`` slopes along the pairs' vectors."""
        at_sites = slopes.sum(1)
        gradient = at_sites.view(3, slopes.shape[2], -1, self.n_atoms).sum(2)
        moving = gradient[:, :, self.centres] - slopes.sum(3).mT
        return torch.zeros_like(gradient).index_copy(2, self.centres, moving).permute(1, 2, 0)


def _repeats(atoms: Atoms, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """The periodic vectors, and how often to repeat each so that only the nearest image is within ``cutoff``."""
    vectors = atoms.cell.array[atoms.pbc]
    if not len(vectors):
        return vectors, np.zeros(0, int)
    if np.linalg.matrix_rank(vectors) < len(vectors):
        raise ValueError("the structure is periodic along an axis that has no cell vector")
    widths = 1 / np.linalg.norm(np.linalg.pinv(vectors), axis=0)
    return vectors, np.ceil(2 * cutoff / widths).astype(int)
