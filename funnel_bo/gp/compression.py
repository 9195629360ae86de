"""Choosing the observations that span the rest, by pivoted Cholesky on the prior covariance."""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo.gp.kernels import correlation
from funnel_bo.gp.posterior import Posterior


@dataclass(frozen=True)
class FunnelCompression:
    input_count: int
    retained_rank: int
    residual_fraction: float  # the trace left unexplained, over the original trace
    rank_limited: bool  # the ceiling on the rank came before the variance floor


def choose_pivots(posterior: Posterior, maximum_rank: int) -> tuple[Tensor, FunnelCompression]:
    """Indices of the sites to keep: the lowest energy, then the largest conditional variances."""
    descriptors, energies = posterior.observations()
    count = len(energies)
    if count <= maximum_rank:
        return torch.arange(count, device=posterior.device), FunnelCompression(count, count, 0.0, False)
    floor = min(1.0, max(posterior.hyperparameters.noise_share, math.sqrt(sys.float_info.epsilon)))
    coordinates, sites = posterior.coordinates(descriptors), posterior.sites[:count]
    rows, residual = energies.new_zeros(maximum_rank, count), torch.ones_like(energies)
    pivots: list[int] = []
    pivot, largest = int(energies.argmin()), math.inf
    while len(pivots) < maximum_rank and largest > floor:
        rank = len(pivots)
        prior = correlation(coordinates[pivot : pivot + 1], sites, posterior.wide)[0]
        rows[rank] = (prior - rows[:rank, pivot] @ rows[:rank]) / residual[pivot].sqrt()
        residual = (residual - rows[rank].square()).clamp_min(0)
        residual[pivot] = 0
        pivots.append(pivot)
        pivot = int(residual.argmax())
        largest = float(residual[pivot])
    report = FunnelCompression(count, len(pivots), float(residual.mean()), largest > floor)
    return torch.tensor(pivots, device=posterior.device), report
