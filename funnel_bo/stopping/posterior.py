"""Least squares, then MCMC from that fit with all chains in one batch."""

import math

import numpy as np
import torch
from torch import Tensor

from funnel_bo.stopping.families import Family
from funnel_bo.stopping.likelihood import CurveLikelihood

_GUESSES = 128
_NEWTON_STEPS = 5
_CANDIDATES = 768
_CHAINS = 192
_SWEEPS = 8
_DRAWS_PER_CHAIN = 4
_DIFFERENCE = 1e-5
_STEP_SHARES = (1.0, 0.5, 0.2, 0.05, 0.0)


def least_squares(likelihood: CurveLikelihood, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The best state with a walk of the usual size, and the posterior's curvature there.

    Gauss-Newton steps start from the best of many guesses. The prior damps them.
    """
    size = likelihood.family.n_shape_parameters + 1
    states = torch.from_numpy(1.3 * rng.standard_normal((_GUESSES, size)))
    states[:, -1] = 0
    identity = torch.eye(size, dtype=states.dtype, device=states.device)
    probes = _DIFFERENCE * identity.roll(1, 0)
    probes[0] = 0  # the state itself, then a small step along each parameter of the shape
    state = states[likelihood.fit(states).log_density.argmax()]
    curvature = identity
    states = state[None]
    for _ in range(_NEWTON_STEPS if size > 1 else 0):
        fit = likelihood.fit((states[:, None] + probes).flatten(0, 1))
        best = int(fit.log_density[::size].argmax())
        state = states[best]
        rows = fit.residuals[best * size : (best + 1) * size]
        jacobian = ((rows - rows[0]) / _DIFFERENCE).roll(-1, 0).nan_to_num(0, 0, 0)
        weight = likelihood.degrees / (rows[0] @ rows[0] + likelihood.least_misfit)
        curvature = identity + weight * jacobian @ jacobian.T
        step = torch.linalg.solve_ex(curvature, weight * jacobian @ rows[0] + state).result
        states = state - state.new_tensor(_STEP_SHARES)[:, None] * step
    return state, curvature


def _starts(likelihood: CurveLikelihood, fitted: Tensor, curvature: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw around the fit and from the prior, and resample by importance, so that chains need no long burn-in."""
    root = torch.linalg.cholesky_ex(curvature).L / 1.5
    draws = torch.from_numpy(rng.standard_normal((_CANDIDATES, len(fitted))))
    half = _CANDIDATES // 2
    draws[:half] = fitted + torch.linalg.solve_triangular(root, draws[:half], upper=False, left=False)
    near = root.diagonal().log().sum() - 0.5 * ((draws - fitted) @ root).square().sum(-1)
    log_weights = likelihood.fit(draws).log_density - torch.logaddexp(near, -0.5 * draws.square().sum(-1))
    levels = torch.from_numpy((rng.permutation(_CHAINS) + 0.5) / _CHAINS)
    return draws[torch.searchsorted(log_weights.softmax(0).cumsum(0), levels).clamp_max(_CANDIDATES - 1)]


def sample_states(likelihood: CurveLikelihood, rng: np.random.Generator) -> Tensor:
    """Differential-evolution Metropolis (ter Braak 2006): each chain steps along the difference of two others."""
    states = _starts(likelihood, *least_squares(likelihood, rng), rng)
    log_density = likelihood.fit(states).log_density
    partners = torch.from_numpy(rng.integers(_CHAINS, size=(_SWEEPS, 2, _CHAINS)))
    strides = torch.from_numpy(rng.random((_SWEEPS, _CHAINS, 1)) * 2.38 / math.sqrt(2 * states.shape[1]))
    jitters = torch.from_numpy(1e-3 * rng.standard_normal((_SWEEPS, *states.shape)))
    thresholds = torch.from_numpy(-rng.exponential(size=(_SWEEPS, _CHAINS)))
    for (first, second), stride, jitter, threshold in zip(partners, strides, jitters, thresholds, strict=True):
        proposed = states + stride * (states[first] - states[second]) + jitter
        proposed_density = likelihood.fit(proposed).log_density
        accepted = proposed_density - log_density > threshold
        states = proposed.where(accepted[:, None], states)
        log_density = proposed_density.where(accepted, log_density)
    return states


@torch.inference_mode()
def fitted_end(family: Family, steps: np.ndarray, values: np.ndarray, max_steps: float, seed: int) -> float:
    """The least-squares curve's value at ``max_steps``."""
    likelihood = CurveLikelihood(family, steps, values, max_steps)
    state, _ = least_squares(likelihood, np.random.default_rng(seed))
    return likelihood.shift + likelihood.unit * float(likelihood.fit(state[None]).end)


@torch.inference_mode()
def extrapolate(family: Family, steps: np.ndarray, values: np.ndarray, max_steps: float, seed: int) -> np.ndarray:
    """Posterior draws of the value at ``max_steps``, in random order. A failed fit gives some that are not finite."""
    rng = np.random.default_rng([seed, len(steps)])
    likelihood = CurveLikelihood(family, steps, values, max_steps)
    fit = likelihood.fit(sample_states(likelihood, rng))
    spread = rng.standard_t(likelihood.degrees, (_DRAWS_PER_CHAIN, _CHAINS))
    return likelihood.shift + likelihood.unit * (fit.end.numpy() + fit.end_scale.numpy() * spread).ravel()
