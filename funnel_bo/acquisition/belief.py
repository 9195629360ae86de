"""A joint Gaussian belief over the rows of a table, and its conditioning one block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from funnel_bo._support.tensors import take_columns
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.surrogate import Surrogate

# Up to this many rows, the whole covariance is formed and joint draws are exact.
DENSE_ROWS = 1024


@dataclass(frozen=True)
class Belief:
    """Leading axes ``...`` are empty for one model and ``(n_models,)`` for a batch."""

    mean: Tensor  # (..., m)
    variance: Tensor  # (..., m), latent
    noise_var: Tensor  # (..., m)
    compute_rows: Callable[[Tensor], Tensor]  # (..., k) indices -> (..., k, m) latent covariances

    @staticmethod
    def from_snapshot(posterior: Posterior, table: Tensor) -> "Belief":
        projection = posterior.project_table(table.detach())
        variance = projection.variance
        noise_var = torch.zeros_like(variance) + posterior.hyperparameters.noise_var
        return Belief(projection.mean, variance, noise_var, projection.covariance_rows())

    @staticmethod
    @torch.no_grad()
    def from_model(model: Any, table: Tensor) -> "Belief":
        """From any single-output BoTorch model; others than ours must form the whole covariance."""
        if isinstance(model, Surrogate):
            posterior = model.snapshot()
            return Belief.from_snapshot(posterior, model._query(table, posterior))
        latent = model.posterior(table).distribution
        if latent.mean.ndim != 1:
            raise ValueError(f"a table needs an unbatched model, got batch shape {list(latent.batch_shape)}")
        covariance = latent.covariance_matrix
        variance = covariance.diagonal().clamp_min(torch.finfo(covariance.dtype).tiny)
        noise_var = noise_variance(model, table, variance)
        return Belief(latent.mean, variance, noise_var, lambda index: covariance.index_select(0, index))

    def __len__(self) -> int:
        return self.mean.shape[-1]

    @cached_property
    def covariance(self) -> Tensor:
        return self.compute_rows(torch.arange(len(self), device=self.mean.device))

    def rows(self, index: Tensor) -> Tensor:
        if (index.ndim == 1 and len(self) <= DENSE_ROWS // 2) or "covariance" in self.__dict__:
            return self.covariance.index_select(0, index)
        return self.compute_rows(index)


def noise_variance(model: Any, points: Tensor, variance: Tensor) -> Tensor:
    """The observation noise of any BoTorch model at ``points``, whose latent variances are ``variance``."""
    if isinstance(model, Surrogate):
        return torch.full_like(variance, model.hyperparameters.noise_var)
    noisy = model.posterior(points, observation_noise=True).variance.squeeze(-1)
    # A noiseless model still needs a positive pivot when a point repeats.
    return torch.maximum(noisy - variance, 1e3 * torch.finfo(noisy.dtype).eps * noisy)


class Conditioning:
    """The covariance that remains as rows are observed: one Schur-complement row for each."""

    def __init__(self, belief: Belief, max_rank: int) -> None:
        self.belief = belief
        self.variance = belief.variance.clone()
        self._root = belief.mean.new_empty(*belief.mean.shape[:-1], max_rank, len(belief))
        self.rank = 0

    @property
    def root(self) -> Tensor:
        """``(..., rank, m)``; its Gram matrix is the covariance explained so far."""
        return self._root.narrow(-2, 0, self.rank)

    def observe(self, index: Tensor, noise_var: Tensor) -> None:
        """Condition on the ``(..., k)`` rows ``index``, seen with the ``(..., m)`` noise variances of the table."""
        root = self.root
        count = index.shape[-1]
        subtract = torch.addmm if index.ndim == 1 else torch.baddbmm
        remaining = subtract(self.belief.rows(index), take_columns(root, index).mT, root, alpha=-1)
        if count == 1:
            new = self._root.select(-2, self.rank)
            torch.div(remaining.squeeze(-2), take_columns(self.variance + noise_var, index).sqrt_(), out=new)
            self.variance.addcmul_(new, new, value=-1)
        else:
            corner = jittered_cholesky(take_columns(remaining, index), take_columns(noise_var, index))
            new = self._root.narrow(-2, self.rank, count)
            new.copy_(torch.linalg.solve_triangular(corner, remaining, upper=False))
            self.variance.sub_(new.square().sum(-2))
        self.variance.clamp_min_(0)
        self.rank += count


def jittered_cholesky(covariance: Tensor, diagonal: Tensor) -> Tensor:
    """The factor of ``covariance + diag(diagonal)``, with more on the diagonal if rounding demands it."""

    # Rounding errs alike in every row, however small that row's own variance is.
    largest = diagonal.amax(-1, keepdim=True)

    def attempt(growth: float) -> Any:
        return torch.linalg.cholesky_ex(covariance + torch.diag_embed(diagonal + (growth - 1) * largest))

    if covariance.ndim > 2:  # asking which models failed would wait for the device
        lower, failed = attempt(1)
        return lower.where(failed[:, None, None] == 0, attempt(1e6).L)
    for growth in (100.0**power for power in range(9)):
        lower, failed = attempt(growth)
        if not failed:
            return lower
    raise ValueError("the posterior covariance over the candidates is not finite and positive")
