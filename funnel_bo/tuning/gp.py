"""The sampler's GP: a BoTorch model with a Matern-5/2 kernel and a length scale for each axis of the cube.

Its likelihood has a hand-written gradient, which fits it many times faster than autograd through GPyTorch.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from funnel_bo._support.marginal import Marginal
from funnel_bo._support.optimise import minimise_in_box

# Log-normal priors, for standardised values. Length scales grow with the dimension (Hvarfner et al. 2024).
_LENGTH = 0.25
_LENGTH_WIDTH = 0.8
_VARIANCE_WIDTH = 1.0
_NOISE_VAR = 1e-3
_NOISE_WIDTH = 3.0
_LEAST_NOISE_VAR = 1e-7
_MAX_FITTED = 150  # points that the hyperparameters are fitted to
_MEAN_VAR = 1.0  # the prior variance of the constant mean


@dataclass(frozen=True)
class Kernel:
    lengths: Tensor  # (d,)
    variance: float
    noise_var: float
    is_ordered: Tensor  # (d,); on the other axes any two choices are 1 apart

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        scales = self.is_ordered / self.lengths
        squared = torch.cdist(first * scales, second * scales).square()
        for axis in (~self.is_ordered).nonzero()[:, 0].tolist():
            squared = squared + (first[..., :, None, axis] != second[..., None, :, axis]) / self.lengths[axis] ** 2
        return self.variance * _matern(squared)[0] + _MEAN_VAR


def _matern(squared: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation, and -2 times its slope in the squared distance."""
    r = (5 * squared).clamp_min(1e-30).sqrt()
    decay = torch.exp(-r)
    near = (1 + r) * decay
    return near + 5 / 3 * squared * decay, 5 / 3 * near


def fit_kernel(x: Tensor, y: Tensor, extra_var: Tensor, is_ordered: Tensor) -> Kernel:
    """The most probable hyperparameters."""
    rows = y.argsort(stable=True)[np.linspace(0, len(y) - 1, min(len(y), _MAX_FITTED)).astype(int)]
    x, y, extra_var = (column[rows] for column in (x, y, extra_var))
    d = x.shape[1]
    gaps = (x[:, None] - x).square()
    gaps = gaps.where(is_ordered, (gaps > 0).to(x)).flatten(0, 1)
    centre = np.log([*(_LENGTH * math.sqrt(d) * np.where(is_ordered.numpy(), 1, 2)), 1.0, _NOISE_VAR])
    width = np.array([*[_LENGTH_WIDTH] * d, _VARIANCE_WIDTH, _NOISE_WIDTH])

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        precisions = torch.from_numpy(np.exp(-2 * logs[:d]))
        (variance, noise_var) = np.exp(logs[d:]).tolist()
        correlation, slope = _matern((gaps @ precisions).view(len(y), -1))
        matrix = variance * correlation + _MEAN_VAR
        matrix.diagonal().add_(noise_var + extra_var)
        marginal = Marginal(torch.linalg.cholesky(matrix), y)
        weights = marginal.slope()
        offset = (logs - centre) / width
        by_length = (variance * ((weights * slope).flatten() @ gaps) * precisions).tolist()
        gradient = [*by_length, variance * float((weights * correlation).sum()), noise_var * float(weights.trace())]
        return float(marginal.minus_log()) + 0.5 * offset @ offset, np.array(gradient) + offset / width

    bounds = np.log([*[(0.02, 50.0)] * d, (0.02, 100.0), (_LEAST_NOISE_VAR, 2.0)])
    fitted = np.exp(minimise_in_box(loss, centre, bounds, ftol=1e-5, maxiter=60).x)
    return Kernel(torch.from_numpy(fitted[:d]), float(fitted[d]), float(fitted[d + 1]), is_ordered)


class CubeGP(Model):
    """``extra_var`` is added to the noise of each point, for values that are guesses."""

    num_outputs = 1

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, extra_var: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.x = x
        self.lower = torch.linalg.cholesky(kernel(x, x) + torch.diag(kernel.noise_var + extra_var))
        self.whitened = torch.linalg.solve_triangular(self.lower, y[:, None], upper=False)[:, 0]

    def posterior(self, X: Tensor, **_: Any) -> GPyTorchPosterior:
        """Of the noiseless function at ``(..., q, d)`` points."""
        cross = self.kernel(X.reshape(-1, X.shape[-1]), self.x)
        rows = torch.linalg.solve_triangular(self.lower.T, cross, upper=True, left=False).reshape(*X.shape[:-1], -1)
        prior = self.kernel(X, X) if X.shape[-2] > 1 else self.kernel.variance + _MEAN_VAR
        covariance = prior - (rows.unsqueeze(-2) * rows.unsqueeze(-3)).sum(-1)
        covariance.diagonal(dim1=-2, dim2=-1).clamp_min_(1e-9)
        return GPyTorchPosterior(MultivariateNormal(rows @ self.whitened, DenseLinearOperator(covariance)))
