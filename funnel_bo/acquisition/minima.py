"""Samples of the lowest energy, which the information-based acquisitions condition on."""

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved, standard_normal
from funnel_bo.acquisition.belief import DENSE_ROWS, Belief, Conditioning, jittered_cholesky

MAX_SAMPLES = 1_000_000
_PIVOT_BLOCKS = 8
_PIVOTS_PER_BLOCK = 64
_PIVOTS_IN_A_BATCH = 32
_DRAWS_PER_CHUNK = 2**22


def _lowest_draws(
    mean: Tensor, root: Tensor | None, std: Tensor | None, count: int, rng: np.random.Generator
) -> Tensor:
    """Minima of ``count`` draws of mean + (normals @ root) + (normals * std). A batch shares its normals."""
    lowest = mean.new_empty(*mean.shape[:-1], count)
    for part in lowest.split(max(_DRAWS_PER_CHUNK // mean.numel(), 1), -1):
        draws = mean.unsqueeze(-2)
        n_draws = part.shape[-1]
        if root is not None:
            draws = (standard_normal(rng, (n_draws, root.shape[-2]), mean.device).to(mean) @ root).add_(draws)
        if std is not None:
            normals = standard_normal(rng, (n_draws, std.shape[-1]), mean.device).to(mean)
            draws = torch.addcmul(draws, normals, std.unsqueeze(-2), out=None if root is None else draws)
        part.copy_(draws.amin(-1))
    return lowest


def independent_minima(mean: Tensor, std: Tensor, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Minima over independent draws from ``(..., m)`` marginals, capped; NaN marginals take no part."""
    if mean.shape[-1] == 0:
        return cap.expand(*mean.shape[:-1], count).clone()
    mean = mean.nan_to_num(torch.inf, torch.inf)
    std = std.nan_to_num(0.0)
    return torch.minimum(_lowest_draws(mean, None, std, count, rng), cap)


def joint_root(belief: Belief, cap: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor | None]:
    """A ``(..., rank, m)`` root of the covariance, and the standard deviations of what it leaves.

    For one model it is exact up to `DENSE_ROWS` rows, and beyond has rank 512; in a batch it has rank 32. Pivots
    are drawn in proportion to the variance left (randomly pivoted Cholesky), weighted towards the rows that could
    be the minimum.
    """
    eps = torch.finfo(belief.mean.dtype).eps
    jitter = (belief.variance.amax(-1, keepdim=True) * eps**0.7).expand_as(belief.mean)
    is_batch = belief.mean.ndim > 1
    if is_batch or len(belief) <= DENSE_ROWS:
        jitter = jitter + (1e-4 * belief.noise_var if is_batch else 1e-6 * belief.noise_var.minimum(belief.variance))
    if not is_batch and len(belief) <= DENSE_ROWS:
        return jittered_cholesky(belief.covariance, jitter).mT, None

    std = belief.variance.sqrt()
    likely_minimum = torch.minimum((belief.mean - std).amin(-1, keepdim=True), cap)
    log_chance = torch.special.log_ndtr((likely_minimum - belief.mean) / std)
    n_blocks, n_pivots = (1, min(_PIVOTS_IN_A_BATCH, len(belief))) if is_batch else (_PIVOT_BLOCKS, _PIVOTS_PER_BLOCK)
    conditioning = Conditioning(belief, n_blocks * n_pivots)
    for _ in range(n_blocks):
        # The top k of log weights plus Gumbel noise are a weighted sample without replacement.
        gumbel = moved(torch.from_numpy(rng.gumbel(size=len(belief))), std.device)
        conditioning.observe((conditioning.variance.log() + 0.5 * log_chance + gumbel).topk(n_pivots).indices, jitter)
    return conditioning.root, conditioning.variance.sqrt()


def joint_minima(belief: Belief, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Minima over joint draws of the whole table, capped. What `joint_root` leaves is drawn independently, so every
    marginal stays exact."""
    return torch.minimum(_lowest_draws(belief.mean, *joint_root(belief, cap, rng), count, rng), cap)
