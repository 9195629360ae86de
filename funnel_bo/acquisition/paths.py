"""Sample paths of a posterior on a fixed table, cheap to bring up to date after each observation.

A path is a draw from the prior, in random Fourier features, plus the posterior mean of what that draw misses at
the sites (Wilson et al. 2020). The prior draws and the table's kernel columns outlive an observation.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved, standard_normal
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import COORDINATE_SCALE, correlation, lifted
from funnel_bo.gp.posterior import Posterior

N_PATHS = 256
# Paths in turn stray this many times as far from the mean as the posterior says. A fitted model is too sure of
# itself where a narrow funnel hides; chosen with benchmarks/policies.py, from seed 100.
_BOLDNESS = (1.0, 3.0, 1.0, 10.0)
_N_FEATURES = 512
_PATHS_PER_BLOCK = 32
_ROWS_AT_ONCE = 1024
_MOST_KEPT_ENTRIES = 2**24  # 128 MB
_SPARE_SITES = 128


@lru_cache(maxsize=4)
def _prior_draws(seed: int, width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Frequencies, phases and each path's weights. Single precision errs by less than the least noise."""
    rng = np.random.default_rng([seed, 0])
    frequencies = rng.standard_normal((width, _N_FEATURES)) / COORDINATE_SCALE
    phases = rng.uniform(0, 2 * math.pi, _N_FEATURES)
    weights = rng.standard_normal((N_PATHS, _N_FEATURES)) * math.sqrt(2 / _N_FEATURES)
    return tuple(moved(torch.from_numpy(part).float(), device) for part in (frequencies, phases, weights))  # type: ignore[return-value]


@lru_cache(maxsize=4)
def _site_normals(seed: int, n_sites: int, device: torch.device) -> Tensor:
    """``(n_sites, N_PATHS)``; the first rows are the same for any number of sites."""
    return standard_normal(np.random.default_rng([seed, 1]), (n_sites, N_PATHS), device)


def _correlation_of(posterior: Posterior) -> object:
    assert isinstance(posterior.hyperparameters, Hyperparameters)
    return posterior.hyperparameters.correlation


class Paths:
    """`N_PATHS` paths of one model at ``(m, d)`` points, for as long as its prior correlations stay the same."""

    def __init__(self, posterior: Posterior, points: Tensor, seed: int) -> None:
        self._correlation = _correlation_of(posterior)
        self._seed = seed
        embedded = posterior.embed(points)
        self._origin = embedded.mean(0)
        self._coordinates = (embedded - self._origin) * posterior.scale
        self._lifted = lifted(self._coordinates)
        self._prior: dict[int, Tensor] = {}  # blocks of paths at the points
        self._sites = points[:0]
        self._prior_at_sites = points.new_empty(0, N_PATHS)
        self._cross: Tensor | None = points.new_empty(0, len(points))  # the sites' correlations with the points

    def suit(self, posterior: Posterior) -> bool:
        return self._correlation == _correlation_of(posterior)

    def values(self, posterior: Posterior, numbers: list[int]) -> Tensor:
        """``(len(numbers), m)`` values of the paths with these numbers."""
        self._draw_prior({number // _PATHS_PER_BLOCK for number in numbers} - self._prior.keys())
        blocks = (divmod(number, _PATHS_PER_BLOCK) for number in numbers)
        settings = posterior.hyperparameters
        size = posterior.size
        prior = torch.stack([self._prior[block][row] for block, row in blocks]).double()
        boldness = prior.new_tensor([_BOLDNESS[number % len(_BOLDNESS)] for number in numbers]).unsqueeze(-1)
        values = prior.mul_(settings.amplitude * boldness).add_(posterior.prior_mean)
        if size == 0:
            return values
        self._follow(posterior)
        index = moved(torch.tensor(numbers, device="cpu"), posterior.device)
        normals = _site_normals(self._seed, 1 << size.bit_length(), posterior.device)[:size]
        drawn = settings.amplitude * self._prior_at_sites[:, index] + settings.noise_var**0.5 * normals[:, index]
        missed = (posterior.energies - posterior.prior_mean).repeat(len(numbers), 1)
        missed[:, :size] -= boldness * drawn.mT
        weights = posterior.factor.solve_transposed(posterior.factor.whiten(missed))[:, :size]
        if self._cross is not None:
            return values.addmm_(weights, self._cross[:size])
        sites = self._coordinates_of(posterior, self._sites)
        for part, columns in zip(values.split(_ROWS_AT_ONCE, 1), self._lifted.split(_ROWS_AT_ONCE), strict=True):
            part += weights @ correlation(sites, columns, posterior.wide)
        return values

    def _coordinates_of(self, posterior: Posterior, descriptors: Tensor) -> Tensor:
        return (posterior.embed(descriptors) - self._origin) * posterior.scale

    def _features(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        frequencies, phases, weights = _prior_draws(self._seed, coordinates.shape[-1], coordinates.device)
        return torch.addmm(phases, coordinates.float(), frequencies).cos_(), weights

    def _draw_prior(self, blocks: set[int]) -> None:
        if not blocks:
            return
        parts: dict[int, list[Tensor]] = {block: [] for block in blocks}
        for coordinates in self._coordinates.split(_ROWS_AT_ONCE):
            features, weights = self._features(coordinates)
            for block in blocks:
                parts[block].append(weights[block * _PATHS_PER_BLOCK :][:_PATHS_PER_BLOCK] @ features.mT)
        self._prior.update({block: torch.cat(columns, 1) for block, columns in parts.items()})

    def _follow(self, posterior: Posterior) -> None:
        """Take in the sites that are new since the last call, or all of them if the old ones have changed."""
        sites = posterior.descriptors[: posterior.size]
        known = len(self._sites)
        if not torch.equal(sites[:known], self._sites):
            known = 0
        if known == len(sites):
            return
        coordinates = self._coordinates_of(posterior, sites[known:])
        features, weights = self._features(coordinates)
        self._prior_at_sites = torch.cat([self._prior_at_sites[:known], (features @ weights.mT).double()])
        self._sites = sites
        if self._cross is None or len(sites) * len(self._lifted) > _MOST_KEPT_ENTRIES:
            self._cross = None
            return
        if len(self._cross) < len(sites):
            larger = self._cross.new_empty(len(sites) + _SPARE_SITES, len(self._lifted))
            larger[:known] = self._cross[:known]
            self._cross = larger
        rows = max(2**17 // len(self._lifted), 1)  # a part that stays in the cache
        for part, out in zip(coordinates.split(rows), self._cross[known : len(sites)].split(rows), strict=True):
            out.copy_(correlation(part, self._lifted, posterior.wide))
