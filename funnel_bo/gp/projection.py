"""The posterior at a set of query points, in a form from which any covariance is one product away."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from linear_operator.operators import DenseLinearOperator, KernelLinearOperator, LinearOperator
from torch import Tensor

from funnel_bo._support.tensors import take_rows
from funnel_bo.gp.kernels import correlation, lifted

# Rounding can take 1 - |v|^2 below zero. The noise floor keeps true values above this.
LEAST_VARIANCE_SHARE = 1e-16
# Larger sets of points are usually asked only for their variances.
_DENSE_POINTS = 128


@dataclass(frozen=True)
class Projection:
    coordinates: Tensor  # (..., m, d); the kernel's scaled embedding
    whitened: Tensor  # (..., m, n); L^-1 k, at unit amplitude
    mean: Tensor  # (..., m)
    amplitude: float | Tensor  # (n_models, 1) if the models of a batch differ
    wide: bool

    @property
    def variance_share(self) -> Tensor:
        """The latent variance over the prior's."""
        explained = torch.linalg.vector_norm(self.whitened, dim=-1).square()
        return (1 - explained).clamp_min(LEAST_VARIANCE_SHARE)

    @property
    def variance(self) -> Tensor:
        return self.amplitude**2 * self.variance_share

    @property
    def std(self) -> Tensor:
        return self.amplitude * self.variance_share.sqrt()

    def covariance_share(self, other: "Projection") -> Tensor:
        """``(..., m, m_other)`` latent covariances over the prior variance."""
        prior = correlation(self.coordinates, lifted(other.coordinates), self.wide)
        return prior - self.whitened @ other.whitened.mT

    def covariance(self, other: "Projection") -> Tensor:
        amplitude = self.amplitude.unsqueeze(-1) if isinstance(self.amplitude, Tensor) else self.amplitude
        return amplitude**2 * self.covariance_share(other)

    def covariance_rows(self) -> Callable[[Tensor], Tensor]:
        """A function from ``(..., k)`` indices into the table to their ``(..., k, m)`` covariances."""
        coordinates = self.coordinates.expand(*self.whitened.shape[:-1], -1)
        columns = lifted(coordinates)
        variance = self.amplitude**2

        def rows(index: Tensor) -> Tensor:
            prior = correlation(take_rows(coordinates, index), columns, self.wide)
            chosen = take_rows(self.whitened, index)
            if index.ndim == 1:
                return prior.addmm_(chosen, self.whitened.mT, beta=variance, alpha=-variance)  # type: ignore[arg-type]
            shares = prior.baddbmm_(chosen, self.whitened.mT, alpha=-1)
            return shares.mul_(variance.unsqueeze(-1) if isinstance(variance, Tensor) else variance)

        return rows

    def covariance_operator(self) -> LinearOperator:
        """The joint covariance, left unevaluated when it is large."""
        if self.mean.shape[-1] <= _DENSE_POINTS or isinstance(self.amplitude, Tensor):
            return DenseLinearOperator(self.covariance(self))
        coordinates = self.coordinates.expand(*self.whitened.shape[:-1], -1)
        packed = torch.cat([coordinates, self.whitened], -1)
        between = partial(_packed_covariance, coordinates.shape[-1], self.amplitude, self.wide)
        return _LazyCovariance(packed, packed, covar_func=between)


def _packed_covariance(width: int, amplitude: float, wide: bool, a: Tensor, b: Tensor) -> Tensor:
    first, second = (Projection(p[..., :width], p[..., width:], p[..., 0], amplitude, wide) for p in (a, b))
    return first.covariance(second)


class _LazyCovariance(KernelLinearOperator):
    def to_dense(self) -> Tensor:
        # The inherited method would multiply the matrix by an identity.
        return self.covar_mat
