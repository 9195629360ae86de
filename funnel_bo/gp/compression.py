"""Choosing the observations that span the rest, by pivoted Cholesky on the prior covariance."""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo._support.tensors import take_columns, take_rows
from funnel_bo.gp.factor import padded
from funnel_bo.gp.kernels import correlation
from funnel_bo.gp.posterior import Posterior

_LEAST_FLOOR = math.sqrt(sys.float_info.epsilon)
_DENSE_SITES = 512  # up to here, the whole prior covariance is quicker than a row for each pivot
_SHARES_OF_THE_RANK = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)


@dataclass(frozen=True)
class FunnelCompression:
    input_count: int
    retained_rank: int
    residual_fraction: float  # the trace left unexplained, over the original trace
    rank_limited: bool  # the ceiling on the rank came before the variance floor


@dataclass(frozen=True)
class Pivots:
    """For one model or each of a batch: the sites to keep, and the fields of its `FunnelCompression`."""

    index: Tensor  # (..., k)
    kept: Tensor  # (..., k); a model that needs fewer than k marks the rest false
    report: Tensor  # (..., 4)

    def reports(self) -> list[FunnelCompression]:
        rows = self.report.reshape(-1, 4).tolist()
        return [FunnelCompression(int(count), int(rank), left, bool(limited)) for count, rank, left, limited in rows]


def choose_pivots(posterior: Posterior, maximum_rank: int) -> Pivots:
    """The lowest energy, then the largest conditional variances. A model within the rank keeps all it has."""
    counts = posterior.counts.unsqueeze(-1)
    rank = min(maximum_rank, posterior.size)
    everything = torch.arange(rank, device=posterior.device).expand(*posterior.counts.shape, -1)
    untouched = torch.cat([counts, counts, 0 * counts, 0 * counts], -1).double()
    if posterior.size <= maximum_rank:
        return Pivots(everything, everything < counts, untouched)
    floor = (torch.zeros_like(posterior.incumbent) + posterior.hyperparameters.noise_share).clamp(_LEAST_FLOOR, 1.0)
    index, variances, residual = _pivoted_cholesky(posterior, rank, floor)
    kept = variances > floor
    kept[..., 0] = True
    facts = [counts, kept.sum(-1, True), residual.sum(-1, True) / counts, residual.amax(-1, True) > floor]
    fits = counts <= maximum_rank
    return Pivots(
        everything.where(fits, padded(index, rank)),
        (everything < counts).where(fits, padded(kept, rank)),
        untouched.where(fits, torch.cat(facts, -1)),
    )


def _pivoted_cholesky(posterior: Posterior, rank: int, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pivots, their conditional variances, and the variance left at each site once those fall to ``floor``."""
    seen = posterior.observations()
    sites = posterior.sites[..., : posterior.size, :]
    coordinates = 0.5 * sites[..., :-2]
    prior = correlation(coordinates, sites, posterior.wide) if posterior.size <= _DENSE_SITES else None
    residual = seen.energies.isfinite().double()
    rows = residual.new_zeros(*residual.shape[:-1], rank, posterior.size)
    pivot = seen.energies.nan_to_num(math.inf).argmin(-1, keepdim=True)
    variance = torch.ones_like(floor)
    weight = variance
    pivots: list[Tensor] = []
    variances = []
    # The host looks a fixed number of times whether all are done, so waits do not grow with the pivots.
    for share in _SHARES_OF_THE_RANK:
        for step in range(len(pivots), math.ceil(share * rank)):
            pivots.append(pivot)
            variances.append(variance)
            if prior is None:
                row = correlation(take_rows(coordinates, pivot), sites, posterior.wide)
            else:
                row = take_rows(prior, pivot)
            earlier = rows[..., :step, :]
            row = (row - take_columns(earlier, pivot).mT @ earlier).squeeze(-2).mul_(weight)
            rows[..., step, :] = row
            residual.addcmul_(row, row, value=-1)
            variance, pivot = residual.max(-1, keepdim=True)
            weight = variance.rsqrt().where(variance > floor, 0.0)
        if not weight.any():
            break
    return torch.cat(pivots, -1), torch.cat(variances, -1), residual.clamp_min(0)
