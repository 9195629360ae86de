"""The Gaussian posterior of weights with a standard normal prior, which both energy models share."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 256


@dataclass(frozen=True)
class WeightPosterior:
    lower: Tensor  # the Cholesky factor of the precision, I + rows^T rows / noise
    mean: Tensor

    @staticmethod
    def of(precision: Tensor, moment: Tensor) -> "WeightPosterior":
        """Only the lower triangle of ``precision`` is read. ``moment`` is rows^T targets / noise."""
        lower, failed = torch.linalg.cholesky_ex(precision)
        if failed:
            raise ValueError("the regression is singular in floating point; raise noise_var and grad_noise_var")
        # cholesky_solve would copy the factor.
        whitened = torch.linalg.solve_triangular(lower, moment[:, None], upper=False)
        return WeightPosterior(lower, torch.linalg.solve_triangular(lower.mT, whitened, upper=True)[:, 0])

    def whiten(self, rows: Tensor) -> Tensor:
        """Rows whose Gram matrix is the latent posterior covariance."""
        flat = rows.flatten(0, -2)
        return torch.linalg.solve_triangular(self.lower, flat.mT, upper=False).mT.reshape(rows.shape)

    def variances(self) -> Tensor:
        """Of the weights. The factor's inverse is triangular too, so each block of columns needs only a corner."""
        parts = []
        for start in range(0, len(self.mean), _BLOCK):
            corner = self.lower[start:, start:]
            columns = torch.eye(len(corner), min(_BLOCK, len(corner)), dtype=corner.dtype, device=corner.device)
            parts.append(torch.linalg.solve_triangular(corner, columns, upper=False).square_().sum(0))
        return torch.cat(parts)

    def deviation(self, normal: Tensor) -> Tensor:
        """A draw's distance from the mean, from as many standard normal numbers as there are weights."""
        return torch.linalg.solve_triangular(self.lower.mT, normal[:, None], upper=True)[:, 0]
