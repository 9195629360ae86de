"""A table that is predicted again after each observation, as a fixed set of candidates is.

Its whitened kernel columns do not change when the factor gains rows. So only the new columns are solved for,
in O(m n) instead of O(m n^2).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo.gp.factor import Factor

_LEAST_ROWS = 32  # below this, solving again is as quick
_MOST_ENTRIES = 2**24  # 128 MB
_COLUMNS_AT_ONCE = 2**18


def is_worth_remembering(descriptors: Tensor, factor: Factor) -> bool:
    """Not on an accelerator, where comparing two tables would make the host wait."""
    rows = descriptors.shape[-2]
    is_plain = not (descriptors.requires_grad or torch._C._are_functorch_transforms_active())
    return is_plain and descriptors.is_cpu and rows >= _LEAST_ROWS and 0 < rows * factor.live.numel() <= _MOST_ENTRIES


@dataclass
class RememberedTable:
    """It belongs to one buffer of the factor, and to one thread at a time."""

    descriptors: Tensor
    counts: Tensor  # of the observations when it was last predicted
    whitened: Tensor | None = None  # (..., capacity, m); kept only once the table has come back
    explained: Tensor | None = None  # (..., m): the sums of its squares

    def catch_up(self, factor: Factor, counts: Tensor, cross: Callable[[slice], Tensor]) -> tuple[Tensor, Tensor]:
        """``cross`` gives the ``(..., k, m)`` kernel between some of the sites and the table."""
        first = int(self.counts.min())
        last = int(counts.max())
        if self.whitened is None or self.explained is None:
            with torch.inference_mode(False):
                self.whitened = factor.live.new_zeros(*factor.live.shape, self.descriptors.shape[-2])
                self.explained = torch.zeros_like(self.whitened[..., 0, :])
                first = 0
        elif torch.equal(counts, self.counts):
            first = last
        block = max(_COLUMNS_AT_ONCE // self.explained.numel(), 32)
        for start in range(first, last, block):
            new = slice(start, min(start + block, last))
            rest = cross(new) - factor.lower[..., new, :start] @ self.whitened[..., :start, :]
            solved = torch.linalg.solve_triangular(factor.lower[..., new, new], rest, upper=False)
            solved *= factor.live[..., new, None]
            self.explained += solved.square().sum(-2) - self.whitened[..., new, :].square().sum(-2)
            self.whitened[..., new, :] = solved
        self.counts = counts
        return self.whitened, self.explained
