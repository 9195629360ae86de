"""Each centre's power spectrum (Bartok, Kondor and Csanyi 2013), which rotation and relabelling leave alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from funnel_bo.rff.local.layout import Layout

DEGREES = 5  # 0 to 4
_DIRECTIONS = 32
_TILT = 0.6
_INNER = 0.65  # of a bond, where the radial waves end
_DENSE_SITES = 24  # up to this many, listing the near ones costs more than it saves

PullBack = Callable[[Tensor], Tensor]


@cache
def _angular_basis() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns (v, tilt), the matrix from (v . u + tilt)^4 to harmonics of u, and the one that sums each degree.

    Those quartics span the harmonics up to degree 4, and take one matrix product and two squares to compute.
    Products of two sets of harmonics sum to Legendre polynomials.
    """

    def spiral(count: int) -> np.ndarray:
        z = (2 * np.arange(count) + 1) / count - 1
        angle = np.pi * (3 - math.sqrt(5)) * np.arange(count)
        return np.column_stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z])

    directions = spiral(_DIRECTIONS)
    probes = spiral(60)
    harmonics = []
    for degree in range(DEGREES):
        values, vectors = np.linalg.eigh(np.polynomial.legendre.Legendre.basis(degree)(probes @ probes.T))
        harmonics.append((vectors * np.sqrt(np.abs(values)))[:, -(2 * degree + 1) :])
    harmonics[0] = np.abs(harmonics[0])
    to_harmonics = np.linalg.lstsq((probes @ directions.T + _TILT) ** 4, np.hstack(harmonics), rcond=1e-10)[0]
    tilted = np.vstack([directions.T, np.full(_DIRECTIONS, _TILT)]).copy()
    return tilted, to_harmonics.T.copy(), np.eye(DEGREES).repeat(2 * np.arange(DEGREES) + 1, 1)


@dataclass(frozen=True)
class Spectrum:
    """A channel is a radial wave on neighbours of one element. The descriptor is each channel's density, then
    the ``DEGREES`` products of each pair of channels."""

    cutoff: float
    waves: Tensor  # (n_radial, 1, 1, 1): 0, 1, ...
    rates: Tensor  # (n_centres, 1, n_sites): the phase of the first wave for each unit of 1/r
    colours: Tensor | None  # (n_elements, n_sites), one-hot
    directions: Tensor
    to_harmonics: Tensor
    by_degree: Tensor
    channel_pairs: Tensor  # (2, n_channel_pairs)

    @staticmethod
    def of(layout: Layout, radii: np.ndarray, cutoff: float, n_radial: int, like: Tensor) -> "Spectrum":
        bonds = like.new_tensor(radii[:, None] + radii).flatten()[layout.pair_kinds]
        n_channels = n_radial * len(radii)
        directions, to_harmonics, by_degree = map(like.new_tensor, _angular_basis())
        return Spectrum(
            cutoff,
            like.new_tensor(np.arange(n_radial)).view(-1, 1, 1, 1),
            math.pi / (1 / (_INNER * bonds) - 1 / cutoff),
            like.new_tensor(np.eye(len(radii)))[:, layout.site_kinds] if len(radii) > 1 else None,
            directions,
            to_harmonics,
            by_degree,
            torch.tril_indices(n_channels, n_channels, device=like.device),
        )

    def _near_sites(self, layout: Layout, inverse: Tensor) -> Tensor | None:
        """The sites within the cutoff of each centre, padded with the centre itself; ``None`` for all sites."""
        n_sites = inverse.shape[-1]
        if n_sites <= _DENSE_SITES:
            return None
        is_near = inverse > 1 / self.cutoff
        slots = is_near.cumsum(-1)
        width = int(slots[..., -1].max())
        near = layout.centres[:, None, None].repeat(1, inverse.shape[1], width + 2)
        every = torch.arange(n_sites, device=inverse.device).expand_as(slots)
        return near.scatter_(-1, slots.mul_(is_near), every)[..., 1:].contiguous()

    def describe(self, layout: Layout, vectors: Tensor, inverse: Tensor) -> tuple[Tensor, PullBack, Tensor | None]:
        """``(width, n_centres, batch)`` descriptors; a function from slopes along them to slopes along the
        vectors to the near sites; and those sites. For one structure, the function takes a batch of slopes."""
        rates = self.rates
        near = self._near_sites(layout, inverse)
        colours = None if self.colours is None else self.colours[:, None, None, None]
        if near is not None:
            rates = rates.expand_as(inverse).gather(-1, near)
            vectors = vectors.gather(-1, near.expand(3, -1, -1, -1))
            inverse = inverse.gather(-1, near)
            colours = None if self.colours is None else self.colours[:, near][:, None]
        units = vectors * inverse
        reach = (inverse * self.cutoff).clamp(min=1).pow(-2)  # (r / cutoff)^2
        taper = 1 - reach
        phases = self.waves * (rates * (inverse - 1 / self.cutoff))
        cosines = phases.cos()
        radial = cosines * taper.square()
        channels = _by_channel(radial, colours)
        padded = torch.cat([units, torch.ones_like(inverse)[None]])
        tilted = (padded.flatten(1).mT @ self.directions).view(*inverse.shape, _DIRECTIONS)
        cubes = tilted.pow(3)
        quartics = cubes * tilted if tilted.requires_grad else tilted.mul_(cubes)
        n_centres, _, n_channels, _ = channels.shape
        # Centres go last, where products of rows vectorise: (n_channels, n_harmonics, n_centres, batch).
        densities = self.to_harmonics @ (channels @ quartics).flatten(0, 1).permute(1, 2, 0).contiguous()
        densities = densities.unflatten(-1, (n_centres, -1))
        first, second = (densities.index_select(0, rows) for rows in self.channel_pairs)
        products = self.by_degree @ (first * second).flatten(2)
        # Products grow as the square of the density, which would leave no resolution for open structures.
        crowding = 1 / (densities[:: len(self.waves), 0].sum(0) + 1)
        products = products.view(-1, *inverse.shape[:2]) * crowding
        descriptors = torch.cat([densities[:, 0], products])

        def pull_back(slopes: Tensor) -> Tensor:
            along_products = self.by_degree.mT @ (slopes[n_channels:] * crowding).reshape(len(first), DEGREES, -1)
            along_products = along_products.unflatten(-1, (n_centres, -1))
            along_densities = slopes.new_zeros(n_channels, *along_products.shape[1:])
            for rows, partner in zip(self.channel_pairs, (second, first), strict=True):
                along_densities.index_add_(0, rows, along_products * partner)
            along_densities[:, 0] += slopes[:n_channels]
            along_densities[:: len(self.waves), 0] -= crowding * (slopes[n_channels:] * products).sum(0)
            along_moments = along_densities.flatten(2).permute(2, 0, 1).contiguous() @ self.to_harmonics
            along_moments = along_moments.view(n_centres, -1, n_channels, _DIRECTIONS)
            along_tilted = (channels.mT @ along_moments).mul_(cubes)
            along_units = (4 * self.directions) @ along_tilted.view(-1, _DIRECTIONS).mT
            across = along_units[:3].view(3, *along_tilted.shape[:-1]) * inverse
            turning = phases.sin() * self.waves * (rates * taper * inverse)
            radial_slopes = torch.addcmul(turning, cosines, reach, value=-4) * (taper * inverse)
            outward = (along_moments @ quartics.mT).mul_(_by_channel(radial_slopes, colours)).sum(2)
            return torch.addcmul(across, outward - (across * units).sum(0), units)

        return descriptors, pull_back, near


def _by_channel(radial: Tensor, colours: Tensor | None) -> Tensor:
    """``(n_centres, batch, n_channels, n_sites)`` from ``(n_radial, n_centres, batch, n_sites)``."""
    channels = radial if colours is None else (colours * radial).flatten(0, 1)
    return channels.permute(1, 2, 0, 3).contiguous()
