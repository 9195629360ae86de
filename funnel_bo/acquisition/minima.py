"""Samples of the lowest energy, which the information-based acquisitions condition on."""

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved, standard_normal
from funnel_bo.acquisition.belief import DENSE_ROWS, Belief, Conditioning, jittered_cholesky

MAX_SAMPLES = 1_000_000
_PIVOT_BLOCKS, _PIVOTS_PER_BLOCK = 8, 64
_DRAWS_PER_CHUNK = 2**22


def _lowest_draws(
    mean: Tensor, root: Tensor | None, std: Tensor | None, count: int, rng: np.random.Generator
) -> Tensor:
    """Minima of ``count`` draws of mean + (normals @ root) + (normals * std)."""
    lowest = mean.new_empty(count)
    for part in lowest.split(max(_DRAWS_PER_CHUNK // len(mean), 1)):
        draws = mean
        if root is not None:
            draws = torch.addmm(draws, standard_normal(rng, (len(part), len(root)), mean.device).to(mean), root)
        if std is not None:
            draws = torch.addcmul(draws, standard_normal(rng, (len(part), len(std)), mean.device).to(mean), std)
        torch.amin(draws, -1, out=part)
    return lowest


def independent_minima(mean: Tensor, std: Tensor, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Minima over independent draws from ``(m,)`` marginals, capped; NaN marginals take no part."""
    if len(mean) == 0:
        return cap.expand(count).clone()
    mean, std = mean.nan_to_num(torch.inf), std.nan_to_num(0.0)
    return torch.minimum(_lowest_draws(mean, None, std, count, rng), cap)


def joint_minima(belief: Belief, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Minima over joint draws of the whole table, capped.

    Exact up to `DENSE_ROWS` rows. Beyond, a pivoted root of rank 512 carries the correlations and what it
    leaves is drawn independently, so every marginal stays exact. Pivots are drawn in proportion to the
    variance left (randomly pivoted Cholesky), weighted towards the rows that could be the minimum.
    """
    eps = torch.finfo(belief.mean.dtype).eps
    jitter = (belief.variance.max() * eps**0.7).expand(len(belief))
    if len(belief) <= DENSE_ROWS:
        root = jittered_cholesky(belief.covariance, jitter + 1e-6 * belief.noise_var.minimum(belief.variance))
        return torch.minimum(_lowest_draws(belief.mean, root.mT, None, count, rng), cap)

    std = belief.variance.sqrt()
    likely_minimum = torch.minimum((belief.mean - std).min(), cap)
    log_chance = torch.special.log_ndtr((likely_minimum - belief.mean) / std)
    conditioning = Conditioning(belief, _PIVOT_BLOCKS * _PIVOTS_PER_BLOCK)
    for _ in range(_PIVOT_BLOCKS):
        # The top k of log weights plus Gumbel noise are a weighted sample without replacement.
        gumbel = moved(torch.from_numpy(rng.gumbel(size=len(belief))), std.device)
        pivots = (conditioning.variance.log() + 0.5 * log_chance + gumbel).topk(_PIVOTS_PER_BLOCK).indices
        conditioning.observe(pivots, jitter)
    lowest = _lowest_draws(belief.mean, conditioning.root, conditioning.variance.sqrt(), count, rng)
    return torch.minimum(lowest, cap)
