"""The local model's random features, and their values and gradients on one set of atoms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor

from funnel_bo.rff.local.layout import Layout
from funnel_bo.rff.local.pair_terms import PairTerms, count_weights
from funnel_bo.rff.local.spectrum import DEGREES, Spectrum
from funnel_bo.structure.constraints import fixed_atoms

MAX_ELEMENTS = 8
_REACH = 1.8  # the spectrum's cutoff, in bonds
_LEAST_BOND = 1.8  # light atoms feel farther than they bond
_PAIR_REACH = 3.0
_PERIODIC_PAIR_REACH = 2.2
_PAIR_VARIANCE = 1.0
_COULOMB_VARIANCE = 0.1
_LEAST_SPREAD = 0.3  # of the mean, so that what the examples hold still is not magnified
_JACOBIAN_ENTRIES = 2**22  # held at once


@dataclass(frozen=True)
class Band:
    """Cosines of one length scale. Each band has its own amplitude, which the evidence sets."""

    frequency: float  # in radians for each standard deviation of the descriptor
    angular: float  # the weight of degrees above 0
    share: float  # of the features
    variance: float  # of an atom's energy, before any data


BANDS = (
    Band(frequency=0.5, angular=0.0, share=0.1, variance=1.0),
    Band(frequency=0.25, angular=1.0, share=0.3, variance=4.0),
    Band(frequency=0.6, angular=1.0, share=0.3, variance=1.0),
    Band(frequency=1.4, angular=1.0, share=0.3, variance=0.1),
)


@dataclass(frozen=True)
class LocalFeatures:
    """Weights are ordered: pair corrections, Coulomb terms, then each element's cosines."""

    elements: np.ndarray  # atomic numbers, ascending
    radii: np.ndarray  # (n_elements,)
    cutoff: float
    pair_cutoff: float
    long_range: bool  # Coulomb's law, which has no cutoff and so no periodic images
    has_support: bool  # fixed atoms, which then have no energy of their own
    n_radial: int
    frequencies: Tensor  # (n_elements, width, n_cosines)
    phases: Tensor  # (n_elements, n_cosines)
    bands: np.ndarray  # (n_cosines,)

    @staticmethod
    def draw(
        examples: Sequence[Atoms], radii: np.ndarray, n_cosines: int, rng: np.random.Generator, device: torch.device
    ) -> "LocalFeatures":
        """Length scales follow the spread of the descriptor over ``examples``. ``radii`` are by atomic number."""
        numbers = np.concatenate([atoms.numbers for atoms in examples])
        elements = np.unique(numbers)
        if len(elements) > MAX_ELEMENTS:
            raise ValueError(f"the local model takes at most {MAX_ELEMENTS} elements, got {len(elements)}")
        bond = max(2 * radii[numbers].mean(), 1.4 * radii[numbers].max(), _LEAST_BOND)
        is_periodic = any(atoms.pbc.any() for atoms in examples)
        has_support = any(fixed_atoms(atoms).any() for atoms in examples)
        n_radial = 4 if len(elements) == 1 else 3 if len(elements) <= 3 else 2
        bands = np.searchsorted(np.cumsum([band.share for band in BANDS]), (np.arange(n_cosines) + 0.5) / n_cosines)
        phases = torch.from_numpy(rng.uniform(0, 2 * math.pi, (len(elements), n_cosines))).to(device)
        pair_cutoff = bond * (_PERIODIC_PAIR_REACH if is_periodic else _PAIR_REACH)
        # The descriptors need no frequencies, so the phases stand in for them.
        blank = LocalFeatures(
            elements,
            radii[elements],
            _REACH * bond,
            pair_cutoff,
            not is_periodic,
            has_support,
            n_radial,
            phases,
            phases,
            bands,
        )
        described = [blank.on(atoms).descriptors(phases.new_tensor(atoms.positions)[None]) for atoms in examples]
        spreads = [torch.cat(parts, 1)[..., 0].cpu().numpy() for parts in zip(*described, strict=True)]
        frequencies = np.stack([blank._draw_frequencies(samples, rng) for samples in spreads])
        return replace(blank, frequencies=torch.from_numpy(frequencies).to(device))

    def _draw_frequencies(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For one element, from ``(width, n_samples)`` descriptors. Fine radial detail gets less weight."""
        waves = np.arange(self.n_radial * len(self.elements)) % self.n_radial
        first, second = np.tril_indices(len(waves))
        detail = np.concatenate([2 / (1 + waves), (1 / (1 + 0.5 * (waves[first] + waves[second]))).repeat(DEGREES)])
        degree = np.concatenate([0 * waves, np.tile(np.arange(DEGREES), len(first))])
        angular = np.array([band.angular for band in BANDS])[self.bands]
        weights = detail[:, None] * np.where(degree[:, None] > 0, angular, 1)
        weights *= np.array([band.frequency for band in BANDS])[self.bands] / np.linalg.norm(weights, axis=0)
        spread = samples.std(1) if samples.size else np.ones(len(samples))
        spread = spread + _LEAST_SPREAD * spread.mean() + 1e-3
        return weights / spread[:, None] * rng.normal(size=weights.shape)

    @cached_property
    def n_pair_weights(self) -> int:
        return sum(count_weights(len(self.elements)))

    @cached_property
    def groups(self) -> np.ndarray:
        """For each weight, which amplitude it has: 0 for pair corrections, 1 for Coulomb, then the bands."""
        return np.concatenate(
            [np.repeat([0, 1], count_weights(len(self.elements))), 2 + np.tile(self.bands, len(self.elements))]
        )

    @cached_property
    def prior_variances(self) -> np.ndarray:
        """Of a weight in each group."""
        sizes = np.bincount(self.bands, minlength=len(BANDS)).clip(1)
        return np.array(
            [
                _PAIR_VARIANCE,
                _COULOMB_VARIANCE,
                *(band.variance / size for band, size in zip(BANDS, sizes, strict=True)),
            ]
        )

    def held(self, atoms: Atoms) -> np.ndarray:
        """``(n,)`` booleans: the atoms of the support. A model fitted with none ignores constraints."""
        if not self.has_support:
            return np.zeros(len(atoms), bool)
        if not (fixed := fixed_atoms(atoms)).any():
            raise ValueError("the model was fitted on a support of fixed atoms, but the structure has no FixAtoms")
        return fixed

    def on(self, atoms: Atoms, dtype: torch.dtype = torch.float64) -> "BoundFeatures":
        if unknown := sorted(set(atoms.numbers) - set(self.elements)):
            known = ", ".join(chemical_symbols[number] for number in self.elements)
            raise ValueError(f"the model knows {known}, but the structure holds {chemical_symbols[unknown[0]]}")
        if atoms.pbc.any() and self.long_range and len(self.elements) > 1:
            raise ValueError("the model was fitted to free clusters, and cannot sum their charges over a periodic cell")
        like = self.phases.new_zeros(0, dtype=dtype)
        fixed = self.held(atoms)
        layout = Layout.of(atoms, fixed, self.elements, self.pair_cutoff, like)
        kinds = np.searchsorted(self.elements, atoms.numbers)
        counts = np.bincount(kinds + len(self.elements) * fixed, minlength=2 * len(self.elements))
        return BoundFeatures(
            layout,
            PairTerms.of(self.radii, self.pair_cutoff, counts.reshape(2, -1).sum(0), self.long_range, like.device),
            Spectrum.of(layout, self.radii, self.cutoff, self.n_radial, like),
            self.frequencies.to(dtype),
            self.phases.to(dtype),
            self.phases.new_tensor(counts),
        )


@dataclass(frozen=True)
class Weights:
    """Weights in the form that evaluates fastest."""

    table: Tensor
    cosines: Tensor  # (n_elements, n_cosines)
    slopes: Tensor  # (n_elements, width, n_cosines): -weight * frequency


@dataclass(frozen=True)
class BoundFeatures:
    """The features on one set of atoms. Positions are ``(batch, n, 3)``; gradients are zero on fixed atoms."""

    layout: Layout
    pairs: PairTerms
    spectrum: Spectrum
    frequencies: Tensor
    phases: Tensor
    composition: Tensor  # (2 n_elements,) counts of the moving atoms, then of the fixed

    def prepare(self, weights: Tensor) -> Weights:
        n_pair_weights = len(weights) - self.phases.numel()
        cosines = weights[n_pair_weights:].view_as(self.phases).to(self.phases)
        table = self.pairs.table(weights[:n_pair_weights].double()).to(self.phases)
        return Weights(table, cosines, -self.frequencies * cosines[:, None])

    def _by_element(self, descriptors: Tensor) -> Sequence[Tensor]:
        return descriptors.split(self.layout.counts.tolist(), 1)

    def descriptors(self, positions: Tensor) -> Sequence[Tensor]:
        """``(width, n_centres, batch)`` for each element."""
        return self._by_element(self.spectrum.describe(self.layout, *self.layout.measure(positions))[0])

    def _angles(self, descriptors: Tensor) -> list[Tensor]:
        """``(n_centres, batch, n_cosines)`` for each element."""
        parts = zip(self.phases, self._by_element(descriptors), self.frequencies, strict=True)
        return [
            torch.addmm(phases, part.flatten(1).mT, frequencies).view(*part.shape[1:], len(phases))
            for phases, part, frequencies in parts
        ]

    def evaluate(self, weights: Weights, positions: Tensor, with_gradient: bool = True) -> tuple[Tensor, Tensor | None]:
        layout = self.layout
        vectors, inverse = layout.measure(positions)
        pair_energies, pair_slopes = self.pairs.look_up(weights.table, layout.pair_kinds, inverse)
        descriptors, pull_back, near = self.spectrum.describe(layout, vectors, inverse)
        angles = self._angles(descriptors)
        per_centre = torch.cat([part.cos() @ cosines for part, cosines in zip(angles, weights.cosines, strict=True)])
        energy = (per_centre + pair_energies @ layout.shares).sum(0, dtype=torch.float64)
        if not with_gradient:
            return energy, None
        along = [slopes @ part.sin().flatten(0, 1).mT for part, slopes in zip(angles, weights.slopes, strict=True)]
        slopes = vectors * (pair_slopes * inverse.pow(3) * -layout.shares)
        return energy, layout.on_atoms(_added(slopes, pull_back(torch.cat(along, 1).view_as(descriptors)), near))

    def rows(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """``(batch, n_weights)`` features, and the ``(batch,)`` energy that no weight scales."""
        vectors, inverse = self.layout.measure(positions)
        pair_rows = self.pairs.rows(self.layout.pair_kinds, self.layout.shares, inverse)
        angles = self._angles(self.spectrum.describe(self.layout, vectors, inverse)[0])
        cosines = [part.cos().sum(0).double() for part in angles]
        return torch.cat([pair_rows[:, :-1], *cosines], 1), pair_rows[:, -1]

    def jacobian(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For one ``(n, 3)`` structure, the gradients of what `rows` gives: ``(n_weights, n, 3)`` and ``(n, 3)``."""
        layout = self.layout
        vectors, inverse = layout.measure(positions[None])
        curves = self._pair_curves(inverse)[1].squeeze(2).transpose(0, 1) * -inverse.pow(3)
        pair_rows = self.pairs.mixing.new_zeros(self.pairs.mixing.shape[-1], positions.numel())
        for shares, mixing in zip(self._pair_shares.unbind(-1), self.pairs.mixing, strict=True):
            gradients = layout.on_atoms(vectors * (curves * shares[:, None]))
            pair_rows += mixing.mT @ gradients.flatten(1).double()
        descriptors, pull_back, near = self.spectrum.describe(layout, vectors, inverse)
        width, n_centres = descriptors.shape[:2]
        n_near = inverse.shape[-1] if near is None else near.shape[-1]
        identity = torch.eye(width, dtype=positions.dtype, device=positions.device)[:, None].expand(-1, n_centres, -1)
        chunk = max(_JACOBIAN_ENTRIES // (50 * n_centres * n_near), 1)
        local = torch.cat([pull_back(part) for part in identity.split(chunk, 2)], 2)  # (3, n_centres, width, n_near)
        sites = layout.sites.expand(n_centres, -1) if near is None else layout.sites[near[:, 0]]
        counts = layout.counts.tolist()
        blocks = [pair_rows[:-1].view(-1, layout.n_atoms, 3)]
        parts = (local.split(counts, 1), sites.split(counts), layout.centres.split(counts), self._angles(descriptors))
        for slopes, its_sites, centres, angles, frequencies in zip(*parts, self.frequencies, strict=True):
            along = (slopes.permute(1, 3, 0, 2) @ frequencies).mul_(-angles.sin()[:, None])
            block = along.new_zeros(layout.n_atoms, *along.shape[2:])
            block.index_add_(0, its_sites.flatten(), along.flatten(0, 1)).index_add_(0, centres, along.sum(1), alpha=-1)
            blocks.append(block.permute(2, 0, 1).double())
        moving = positions.new_zeros(layout.n_atoms, 1).index_fill_(0, layout.centres, 1)
        return torch.cat(blocks) * moving, pair_rows[-1].view(-1, 3)

    def _pair_curves(self, inverse: Tensor) -> tuple[Tensor, Tensor]:
        return self.pairs.look_up(self.pairs.cubics.flatten(0, 1).to(inverse), self.layout.pair_kinds, inverse)

    @cached_property
    def _pair_shares(self) -> Tensor:
        """``(n_centres, n_sites, n_elements**2)``: each pair's share, under its own pair of elements."""
        one_hot = torch.nn.functional.one_hot(self.layout.pair_kinds[:, 0], len(self.pairs.mixing))
        return one_hot * self.layout.shares[:, None]


def _added(slopes: Tensor, at_near_sites: Tensor, near: Tensor | None) -> Tensor:
    if near is None:
        return slopes + at_near_sites
    return slopes.scatter_add(-1, near.expand(3, -1, -1, -1), at_near_sites)
