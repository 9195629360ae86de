"""A Cholesky factor that grows by rows in O(n^2), without disturbing those who are reading it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad


def padded(rows: Tensor, capacity: int, axis: int = -1) -> Tensor:
    """``rows`` with zeros added along the last axis, or the one before, up to ``capacity``."""
    extra = capacity - rows.shape[axis]
    return pad(rows, (0, extra) if axis == -1 else (0, 0, 0, extra)) if extra else rows


def with_members(rows: Tensor, index: Tensor, others: Tensor, axis: int = -1) -> Tensor:
    """A batch's per-site ``rows`` with those of the models ``index`` replaced, padded to fit."""
    capacity = max(rows.shape[axis], others.shape[axis])
    return padded(rows, capacity, axis).index_copy(0, index, padded(others, capacity, axis))


@dataclass(frozen=True)
class Factor:
    """L with L L^T = K, in a buffer with spare rows. Leading axes are independent models.

    Solves run on the whole buffer, because a slice of it would be copied each time. Rows are only ever
    added, and forward substitution never looks ahead, so masking with ``live`` hides whatever a later
    factor has written into the shared buffer.
    """

    lower: Tensor  # (..., capacity, capacity); spare rows start as rows of the identity
    live: Tensor  # (..., capacity); 1 for rows in use, which come first
    inverse_diagonal: Tensor  # (..., capacity); diag(K^-1)
    # The right to write the spare rows. The first extension takes it, so a second one must copy.
    lease: list[bool] = field(default_factory=lambda: [True])
    # At most one `RememberedTable`, shared by the factors that share the buffer. Whoever pops it may use it.
    tables: list[Any] = field(default_factory=list)

    @staticmethod
    def empty(like: Tensor) -> "Factor":
        """No rows; ``like`` has shape ``(..., 0)``."""
        return Factor(like.new_empty(*like.shape, 0), like, like)

    @property
    def capacity(self) -> int:
        return self.live.shape[-1]

    def whiten(self, rows: Tensor) -> Tensor:
        """L^-1 applied to each of ``(..., m, capacity)`` rows."""
        solved = solve_triangular(self.lower, rows.mT, upper=False).mT
        live = self.live.unsqueeze(-2)
        return solved * live if solved.requires_grad else solved.mul_(live)

    def solve_transposed(self, rows: Tensor) -> Tensor:
        """L^-T applied to each of ``(..., m, capacity)`` rows, which are zero outside the live ones."""
        return solve_triangular(self.lower.mT, rows.mT, upper=True).mT

    def extended(self, cross: Tensor, block: Tensor, slots: Tensor, real: Tensor, needed: int) -> "Factor":
        """Add k rows to K: ``cross`` (..., k, capacity) against the old rows and ``block`` (..., k, k).

        ``slots`` (..., k) are their consecutive indices, all below ``needed``. Models that gain fewer than
        k rows mark the surplus with 0 in ``real`` (..., k), and get rows of the identity there.
        ``block`` is overwritten.
        """
        mask = real.unsqueeze(-1)
        whitened = self.whiten(cross).mul_(mask)
        schur = block.mul_(mask).mul_(mask.mT)
        schur.diagonal(dim1=-2, dim2=-1).add_(1 - real)
        if self.capacity:
            schur -= whitened @ whitened.mT
        corner = torch.linalg.cholesky_ex(schur).L

        lower = self._writable_buffer(needed)
        capacity = lower.shape[-1]
        rows = padded(whitened, capacity).scatter_(-1, slots.unsqueeze(-2).expand_as(corner), corner)
        # Writing through .data leaves autograd's version counter alone, so older graphs stay usable.
        lower.data.scatter_(-2, slots.unsqueeze(-1).expand_as(rows), rows)

        # diag(K^-1) sums the squares down each column of L^-1, whose old rows do not change.
        units = rows.zero_().scatter_(-1, slots.unsqueeze(-1), mask).mT
        gain = solve_triangular(lower.mT, units, upper=True, out=units).square_().sum(-1)
        live = padded(self.live, capacity).scatter(-1, slots, real)
        tables = self.tables if lower is self.lower else []
        return Factor(lower, live, padded(self.inverse_diagonal, capacity) + gain, tables=tables)

    def with_diagonal_changed(self, slots: Tensor, change: Tensor) -> "Factor":
        """Add ``(..., 1)`` ``change`` to K's diagonal at ``(..., 1)`` ``slots``, in O(n^2).

        With v = L^-1 e, the new factor is L M, where M M^T = I + change v v^T has a closed form in the running
        totals t of 1 + change v^2: M_jj = sqrt(t_j / t_(j-1)), and M_ij = change v_i v_j / sqrt(t_j t_(j-1)) below.
        """
        v = self.whiten(torch.zeros_like(self.live).scatter_(-1, slots, 1.0).unsqueeze(-2))
        change = change.unsqueeze(-1)
        totals = 1 + change * v.square().cumsum(-1)
        before = pad(totals[..., :-1], (1, 0), value=1.0)
        later = pad((self.lower * v).flip(-1).cumsum_(-1).flip(-1)[..., 1:], (0, 1))
        lower = later.mul_(change * v / (totals * before).sqrt()).addcmul_(self.lower, (totals / before).sqrt())
        loss = change * self.solve_transposed(v).square() / totals[..., -1:]  # Sherman and Morrison
        return Factor(lower, self.live, self.inverse_diagonal - loss.squeeze(-2))

    def members(self, index: slice | Tensor) -> "Factor":
        """Some models of a batch. A slice shares the buffer, and so has no right to write in it."""
        return Factor(self.lower[index], self.live[index], self.inverse_diagonal[index], [])

    def with_members(self, index: Tensor, others: "Factor") -> "Factor":
        capacity = max(self.capacity, others.capacity)
        return Factor(
            _enlarged(self.lower, capacity).index_copy_(0, index, _enlarged(others.lower, capacity)),
            with_members(self.live, index, others.live),
            with_members(self.inverse_diagonal, index, others.inverse_diagonal),
        )

    def _writable_buffer(self, needed: int) -> Tensor:
        old = self.capacity
        if needed <= old:
            try:
                self.lease.pop()
            except IndexError:
                return self.lower.clone()
            return self.lower
        # Spare rows cost time in every solve, and copies cost time in appends: about 2% balances them.
        return _enlarged(self.lower, (needed + needed // 64 + 15) // 16 * 16)


def _enlarged(lower: Tensor, capacity: int) -> Tensor:
    """A copy, with rows of the identity added."""
    old = lower.shape[-1]
    lower = pad(lower, (0, capacity - old, 0, capacity - old))
    lower.diagonal(dim1=-2, dim2=-1)[..., old:] = 1
    return lower
