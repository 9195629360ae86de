"""The marginal likelihood of a Gaussian process, for any kernel (Rasmussen and Williams 2006, eqs. 5.8 and 5.9)."""

from functools import cached_property

import torch
from torch import Tensor


class Marginal:
    """Of ``(..., n)`` values y whose covariance K has the Cholesky factor ``lower``."""

    def __init__(self, lower: Tensor, y: Tensor) -> None:
        self.lower = lower
        self.whitened = self.whiten(y.unsqueeze(-1))

    def whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower, columns, upper=False)

    def minus_log(self) -> Tensor:
        """``(...)``, less the constant n log(2 pi) / 2."""
        return (0.5 * self.whitened.squeeze(-1).square() + self.lower.diagonal(dim1=-2, dim2=-1).log()).sum(-1)

    @cached_property
    def alpha(self) -> Tensor:
        """``(..., n, 1)``: K^-1 y."""
        return torch.linalg.solve_triangular(self.lower.mT, self.whitened, upper=True)

    def inverse(self) -> Tensor:
        if self.lower.ndim == 2:
            return torch.cholesky_inverse(self.lower)
        # That function checks for failure, which would make a batch wait for the device.
        root = self.whiten(torch.eye(self.lower.shape[-1], dtype=self.lower.dtype, device=self.lower.device))
        return root.mT @ root

    def slope(self) -> Tensor:
        """The gradient of `minus_log` with respect to K."""
        return self.inverse().addcmul_(self.alpha, self.alpha.mT, value=-1).mul_(0.5)
