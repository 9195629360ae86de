"""The marginal likelihood of a batch of models, with its gradient and curvature, and a minimiser for it.

Every model takes its own steps, and nothing waits for the device unless asked to.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funnel_bo._support.marginal import Marginal
from funnel_bo._support.tensors import take_rows
from funnel_bo.gp.hyperparameters import NOISE_FLOOR
from funnel_bo.gp.kernels import COORDINATE_SCALE, correlation, lifted

_ENOUGH = 0.02  # a model has converged when a step promises less than this in the log posterior
_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class Expansion:
    """A loss around ``logs``: those of k length scales, the amplitude and the noise."""

    logs: Tensor  # (n_models, k + 2)
    value: Tensor  # (n_models, 1)
    gradient: Tensor  # (n_models, k + 2)
    curvature: Tensor  # (n_models, k + 2, k + 2)

    def where(self, chosen: Tensor, other: "Expansion") -> "Expansion":
        return Expansion(
            self.logs.where(chosen, other.logs),
            self.value.where(chosen, other.value),
            self.gradient.where(chosen, other.gradient),
            self.curvature.where(chosen.unsqueeze(-1), other.curvature),
        )


@dataclass(frozen=True)
class Likelihood:
    """Standardised data. A site that a model lacks has zeros in ``live`` and ``residuals``."""

    points: Tensor  # (n_models, n, d), centred
    residuals: Tensor  # (n_models, n)
    live: Tensor  # (n_models, n)
    counts: Tensor  # (n_models, n); energies of unknown noise at each site
    precisions: Tensor  # (n_models, n); of the energies of known noise
    repeats: Tensor  # (n_models, 1); energies of unknown noise beyond the first at each site
    scatter: Tensor  # (n_models, 1); their squared deviations from their sites' means

    def repeated(self, copies: int) -> "Likelihood":
        return Likelihood(*(torch.cat([part] * copies) for part in vars(self).values()))

    def at(self, sites: Tensor) -> "Likelihood":
        """Of each model's ``(n_models, k)`` sites alone."""
        columns = {
            name: getattr(self, name).gather(-1, sites) for name in ("residuals", "live", "counts", "precisions")
        }
        return replace(self, points=take_rows(self.points, sites), **columns)

    def _factorised(self, logs: Tensor) -> tuple[Tensor, ...]:
        """The scaled points, the sites' noise shares, their correlations, and the factor at unit amplitude."""
        scaled = self.points * torch.exp(-logs[:, None, :-2])
        amplitude_var, noise_var = torch.exp(2 * logs[:, -2:]).split(1, -1)
        shares = 1 / (amplitude_var * (self.counts / noise_var + self.precisions))
        coordinates = COORDINATE_SCALE * scaled
        matrix = correlation(coordinates, lifted(coordinates), wide=False)
        matrix.mul_(self.live.unsqueeze(-1)).mul_(self.live.unsqueeze(-2))
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        diagonal.copy_(1 + self.live * (shares + NOISE_FLOOR**2))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        diagonal.zero_()  # no derivative of the correlation has a diagonal
        # A failed factor becomes the identity, since some solvers refuse a singular one.
        lower.masked_fill_(failed.bool()[:, None, None], 0.0).diagonal(dim1=-2, dim2=-1).add_(failed.bool()[:, None])
        return scaled, shares * self.live, matrix, lower, failed.bool().unsqueeze(-1)

    def _marginal(self, logs: Tensor, lower: Tensor) -> Marginal:
        return Marginal(lower, self.residuals * torch.exp(-logs[:, -2:-1]))

    def _value(self, logs: Tensor, marginal: Marginal, failed: Tensor) -> Tensor:
        log_amplitude, log_noise = logs[:, -2:].split(1, -1)
        between_sites = marginal.minus_log().unsqueeze(-1) + self.live.sum(-1, keepdim=True) * log_amplitude
        within_sites = self.repeats * log_noise + 0.5 * self.scatter * torch.exp(-2 * log_noise)
        return (between_sites + within_sites).nan_to_num(math.inf).masked_fill(failed, math.inf)

    def value(self, logs: Tensor) -> Tensor:
        """Minus the log likelihood, up to a constant."""
        *_, lower, failed = self._factorised(logs)
        return self._value(logs, self._marginal(logs, lower), failed)

    def expansion(self, logs: Tensor) -> Expansion:
        """With K' for a derivative of K and a = K^-1 y, the gradient is (tr(K^-1 K') - a^T K' a) / 2. The
        curvature is the average information (K'a)^T K^-1 (K'a) / 2, which costs only O(n^2) for each parameter."""
        x, shares, matrix, lower, failed = self._factorised(logs)
        residuals = (self.residuals * torch.exp(-logs[:, -2:-1])).unsqueeze(-1)
        marginal = self._marginal(logs, lower)
        inverse = marginal.inverse()
        alpha = marginal.alpha
        inverse_diagonal = inverse.diagonal(dim1=-2, dim2=-1).clone()

        # For a length scale, K' is K times (x_i - x_j)^2, whose three terms are each a matrix product.
        squares = x.square()
        width = x.shape[-1]
        plain, linear, quadratic = (matrix @ (alpha * torch.cat([torch.ones_like(alpha), x, squares], -1))).split(
            [1, width, width], -1
        )
        by_length = squares * plain - 2 * x * linear + quadratic
        weights = inverse.mul_(matrix)
        length_traces = 2 * (squares * weights.sum(-1, keepdim=True) - x * (weights @ x)).sum(-2)
        if logs.shape[-1] == 3:
            by_length = by_length.sum(-1, keepdim=True)
            length_traces = length_traces.sum(-1, keepdim=True)

        # The part of each site's noise share that follows the model's noise.
        fitted_shares = shares.square() * self.counts * torch.exp(2 * (logs[:, -2:-1] - logs[:, -1:]))
        by_amplitude = 2 * (residuals - shares.unsqueeze(-1) * alpha)
        by_noise = 2 * fitted_shares.unsqueeze(-1) * alpha
        amplitude_trace = 2 * (self.live - shares * inverse_diagonal).sum(-1, keepdim=True)
        noise_trace = 2 * (fitted_shares * inverse_diagonal).sum(-1, keepdim=True)

        moves = torch.cat([by_length, by_amplitude, by_noise], -1)
        gradient = 0.5 * (torch.cat([length_traces, amplitude_trace, noise_trace], -1) - (alpha * moves).sum(-2))
        whitened_moves = marginal.whiten(moves)
        curvature = 0.5 * whitened_moves.mT @ whitened_moves
        misfit = self.scatter * torch.exp(-2 * logs[:, -1:])
        gradient[:, -1:] += self.repeats - misfit
        curvature[:, -1, -1:] += 2 * misfit
        return Expansion(logs, self._value(logs, marginal, failed), gradient, curvature)


@dataclass(frozen=True)
class Objective:
    """The likelihood under a Gaussian prior on the logs, of which only the free ones may move."""

    likelihood: Likelihood
    centre: Tensor  # (n_models, k + 2)
    precision: Tensor  # (n_models, k + 2, k + 2)
    free: Tensor  # (n_models, k + 2), as floats

    def _penalty(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        offset = logs - self.centre
        slope = (self.precision @ offset.unsqueeze(-1)).squeeze(-1)
        return 0.5 * (offset * slope).sum(-1, keepdim=True), slope

    def _among_free(self, matrix: Tensor) -> Tensor:
        return matrix * self.free.unsqueeze(-1) * self.free.unsqueeze(-2) + torch.diag_embed(1 - self.free)

    def value(self, logs: Tensor) -> Tensor:
        return self.likelihood.value(logs) + self._penalty(logs)[0]

    def expansion(self, logs: Tensor) -> Expansion:
        data = self.likelihood.expansion(logs)
        penalty, slope = self._penalty(logs)
        curvature = self._among_free(data.curvature + self.precision)
        return Expansion(logs, data.value + penalty, (data.gradient + slope) * self.free, curvature)

    def minus_log_evidence(self, minimum: Expansion) -> Tensor:
        """Laplace's approximation, which charges for each parameter that the data had to settle."""
        posterior, prior = (
            torch.linalg.cholesky_ex(matrix).L.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
            for matrix in (minimum.curvature, self._among_free(self.precision))
        )
        return minimum.value + posterior - prior

    def minimise(self, start: Tensor, n_steps: int, may_wait: bool) -> Expansion:
        """Damped Newton steps. With ``may_wait`` it stops once all have converged, which changes no result."""
        best = self.expansion(start)
        damping = torch.full_like(best.value, 1 / _LONGEST_STEP)
        for _ in range(n_steps):
            # Damping by the slope bounds each step where the curvature fades, and vanishes at the minimum.
            brake = damping * best.gradient.abs() + (damping - 1).clamp_min(0) * best.curvature.diagonal(0, -2, -1)
            step = torch.linalg.solve_ex(best.curvature + torch.diag_embed(brake), -best.gradient).result
            moving = -(step * best.gradient).sum(-1, keepdim=True) > _ENOUGH
            if may_wait and not moving.any():
                break
            longest = step.abs().amax(-1, keepdim=True)
            step = (step * (_LONGEST_STEP / longest).clamp_max(1)).where(moving, 0.0)
            trial = self.expansion(best.logs + step)
            better = moving & (trial.value < best.value)
            best = trial.where(better, best)
            damping = torch.where(better, (damping / 2).clamp_min(1 / _LONGEST_STEP), 3 * damping).where(
                moving, damping
            )
        return best
