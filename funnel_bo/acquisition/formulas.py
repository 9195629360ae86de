"""Acquisition formulas on tensors. All minimise, and all keep their digits far into both tails."""

import math

import torch
from torch import Tensor

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_ROOT_HALF = math.sqrt(0.5)
# Above this, phi / Phi is under 1e-297 and erfcx is about to overflow.
_UPPER_TAIL = 37.0
# Below this, gamma + r cancels and its asymptotic series is exact to 1e-13.
_LOWER_TAIL = -50.0


def _hazard(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """r = phi(gamma) / Phi(gamma), and gamma + r."""
    ratio = math.sqrt(2 / math.pi) / torch.special.erfcx(-_ROOT_HALF * gamma.clamp_max(_UPPER_TAIL))
    inverse = -1 / gamma.clamp_max(_LOWER_TAIL)
    s = inverse.square()
    series = inverse * (1 + s * (-2 + s * (10 + s * (-74 + s * 706))))
    in_tail = gamma < _LOWER_TAIL
    return torch.where(in_tail, series - gamma, ratio), torch.where(in_tail, series, gamma + ratio)


def expected_improvement(mean: Tensor, std: Tensor, best: Tensor | float) -> Tensor:
    """Jones's expected improvement below ``best``."""
    gain = best - mean
    u = gain / std * -_ROOT_HALF
    # erfc keeps the lower tail, which 1 + erf would round to zero.
    doubled = torch.addcmul(gain * torch.erfc(u), std, torch.exp(-u * u), value=math.sqrt(2 / math.pi))
    return 0.5 * doubled.clamp_min(0)


def log_expected_improvement(mean: Tensor, std: Tensor, best: Tensor | float) -> Tensor:
    """log EI = log std + log Phi(z) + log(z + r(z)), which does not underflow."""
    z = (best - mean) / std
    ratio, excess = _hazard(z)
    below = -0.5 * z.clamp_max(0).square() - _LOG_ROOT_TWO_PI - ratio.log()
    return std.log() + torch.where(z < 0, below, torch.special.log_ndtr(z.clamp_min(0))) + excess.log()


def q_expected_improvement(
    mean: Tensor, covariance: Tensor, best: Tensor, normals: Tensor, prior_variance: Tensor | float
) -> Tensor:
    """The mean over ``(n_samples, q)`` normals of the lowest sample's gain on ``best``, which is ``(..., 1)``."""
    # Repeated points make the covariance singular, and rounding is relative to the prior variance.
    eps = torch.finfo(mean.dtype).eps
    largest = covariance.detach().diagonal(dim1=-2, dim2=-1).amax(-1, keepdim=True).abs()
    jitter = eps**0.7 * largest + 1e3 * eps * prior_variance
    root = torch.linalg.cholesky_ex(covariance + torch.diag_embed(jitter.expand_as(mean))).L
    samples = mean.unsqueeze(-1) + root @ normals.mT
    return (best - samples.amin(-2)).relu().mean(-1)


def _standardised_gaps(mean: Tensor, std: Tensor, minima: Tensor) -> tuple[Tensor, Tensor]:
    """gamma ``(..., n_minima)``, and averaging weights that leave out non-finite minima.

    ``minima`` are ``(n_minima,)``, or ``(n_models, n_minima)`` for ``(n_models, m)`` marginals.
    """
    usable = minima.isfinite()
    levels = minima.where(usable, 0.0)
    gamma = (mean.unsqueeze(-1) - (levels.unsqueeze(-2) if minima.ndim > 1 else levels)) / std.unsqueeze(-1)
    weights = usable.to(gamma.dtype) / usable.sum(-1, keepdim=True).clamp_min(1)
    return gamma.clamp_max(_UPPER_TAIL), weights.unsqueeze(-1)


def max_value_entropy(mean: Tensor, std: Tensor, minima: Tensor) -> Tensor:
    """Wang and Jegelka (2017): the mean over minima of gamma r / 2 - log Phi(gamma)."""
    gamma, weights = _standardised_gaps(mean, std, minima)
    ratio, excess = _hazard(gamma)
    above = 0.5 * gamma * ratio - torch.special.log_ndtr(gamma.clamp_min(0))
    # The same with log Phi = log phi - log r, so that the two gamma^2 / 2 cancel on paper.
    below = 0.5 * gamma * excess + ratio.log() + _LOG_ROOT_TWO_PI
    return (torch.where(gamma < 0, below, above) @ weights).squeeze(-1)


def gibbon_information(mean: Tensor, variance: Tensor, noise_var: Tensor | float, minima: Tensor) -> Tensor:
    """Moss et al. (2021): the mean over minima of -log(1 - rho^2 r (gamma + r)) / 2."""
    gamma, weights = _standardised_gaps(mean, variance.sqrt(), minima)
    ratio, excess = _hazard(gamma)
    rho_squared = (variance / (variance + noise_var)).unsqueeze(-1)
    return -0.5 * (torch.log1p(-(rho_squared * ratio * excess).clamp_max(1 - 1e-16)) @ weights).squeeze(-1)


def gibbon_repulsion(covariance: Tensor, noise_var: Tensor) -> Tensor:
    """What each point adds in turn to half the log determinant of the observations' correlation matrix,
    from ``(..., q, q)`` latent covariances and ``(..., q)`` noise variances."""
    noisy = covariance + torch.diag_embed(noise_var)
    pivots = torch.linalg.cholesky_ex(noisy).L.diagonal(dim1=-2, dim2=-1)
    return torch.log(pivots / noisy.diagonal(dim1=-2, dim2=-1).sqrt())
