"""Hyperparameters by marginal likelihood, with weak priors that follow the scales of the data."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.optimise import minimise_in_box
from funnel_bo.gp.hyperparameters import NOISE_FLOOR, Hyperparameters
from funnel_bo.gp.posterior import Posterior

# Each step costs n^3, and three numbers are well determined by this many sites.
MAX_FITTED_SITES = 1500
# Log-normal priors on (length scale / typical distance, amplitude / spread of energies, noise / amplitude).
_PRIOR_CENTRE = np.log([0.5, 1.0, 0.05])
_PRIOR_WIDTH = np.array([1.25, 1.5, 2.5])
_BOUNDS = np.log([(1e-3, 1e2), (1e-2, 1e3), (NOISE_FLOOR, 1e2)])
# The likelihood often has a short-and-exact mode and a smooth-and-noisy one.
_STARTS = np.log([[length, 1.0, noise] for length in (0.1, 0.3, 1.0) for noise in (0.03, 0.5)])


def _loss(logs: np.ndarray, squared: Tensor, residuals: Tensor, gradient: bool) -> tuple[float, np.ndarray]:
    """Negative log posterior and its gradient (Rasmussen and Williams 2006, eqs. 5.8 and 5.9)."""
    length, amplitude, noise = np.exp(logs).tolist()
    exponent = squared / length**2
    matrix = torch.exp(-0.5 * exponent.clamp_max(200))
    matrix.diagonal().add_(noise**2)
    lower = torch.linalg.cholesky(matrix)
    alpha = torch.cholesky_solve(residuals.unsqueeze(-1), lower).squeeze(-1)
    misfit, count = float(residuals @ alpha) / amplitude**2, len(residuals)
    offset = (logs - _PRIOR_CENTRE) / _PRIOR_WIDTH
    value = 0.5 * misfit + float(lower.diagonal().log().sum()) + count * logs[1] + 0.5 * offset @ offset
    slope = offset / _PRIOR_WIDTH
    if gradient:
        weights = torch.cholesky_inverse(lower).addr_(alpha, alpha, alpha=-1 / amplitude**2)
        by_length = 0.5 * float((weights * matrix * exponent).sum())
        slope += [by_length, count - misfit, noise**2 * float(weights.trace())]
    return value, slope


def fitted_hyperparameters(posterior: Posterior, current: Hyperparameters, keep: Collection[str]) -> Hyperparameters:
    """The most probable hyperparameters; ``current`` if the energies are all equal and so have no scale."""
    if posterior.size < 3:
        raise ValueError(f"fitting hyperparameters needs at least 3 observations, got {posterior.size}")
    descriptors, energies = posterior.observations()
    residuals = energies - (energies.mean() if current.prior_mean is None else current.prior_mean)
    spread = float(residuals.square().mean().sqrt())
    if spread <= 1e-14 * float(energies.abs().max()):
        return current
    chosen = np.random.default_rng(0).permutation(posterior.size)[:MAX_FITTED_SITES]
    rows = torch.from_numpy(np.sort(chosen)).to(posterior.device)
    embedded = posterior.kernel.embed(descriptors[rows])
    squared = torch.cdist(embedded, embedded, compute_mode="donot_use_mm_for_euclid_dist").square()
    typical = float(squared[squared > 0].median())
    data = (squared / typical, residuals[rows] / spread)

    units = {"length_scale": math.sqrt(typical), "amplitude": spread, "noise": spread}
    held = np.log([getattr(current, name) / unit for name, unit in units.items()])
    is_held = np.array([name in keep for name in units])

    def with_held(logs: np.ndarray) -> np.ndarray:
        logs = np.where(is_held, held, logs)
        if is_held[2]:  # the third coordinate is relative to the second
            logs[2] = max(held[2] - logs[1], _BOUNDS[2, 0])
        return logs

    def loss(logs: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
        logs = with_held(logs)
        value, slope = _loss(logs, *data, gradient)
        slope[1] -= slope[2] * (is_held[2] and logs[2] > _BOUNDS[2, 0])
        return value, slope * ~is_held

    ranked = sorted(_STARTS, key=lambda logs: loss(logs, False)[0])
    fits = [minimise_in_box(loss, start, _BOUNDS, ftol=1e-8) for start in ranked[: 3 if len(rows) <= 200 else 1]]
    length, amplitude, noise = np.exp(with_held(min(fits, key=lambda fit: fit.fun).x)).tolist()
    fitted = zip(units.items(), (length, amplitude, noise * amplitude), strict=True)
    return replace(current, **{name: unit * value for (name, unit), value in fitted if name not in keep})
