"""Cosine features of the inverse distances, summed over permutations, and the wall around their data."""

from dataclasses import dataclass

import torch
from torch import Tensor

WALL_STIFFNESS = 1000.0  # eV
WALL_MARGIN = 0.05  # in log r


@dataclass(frozen=True)
class Features:
    """Feature j is ``amplitude`` times the sum over permutations g of cos(W_j . phi[images[g]] + b_j).
    One more feature is ``constant``."""

    frequencies: Tensor  # (n_features, n_pairs)
    phases: Tensor  # (n_features,)
    images: Tensor  # (n_permutations, n_pairs)
    amplitude: float
    constant: float

    def angles(self, inverse: Tensor) -> Tensor:
        """``(..., n_permutations, n_features)``."""
        return torch.nn.functional.linear(inverse[..., self.images], self.frequencies, self.phases)

    def rows(self, inverse: Tensor, jacobian: Tensor) -> Tensor:
        """``(frames, 1 + r, n_features + 1)``: the features, then their derivatives along the r rows of
        the inverse distances' ``(frames, r, n_pairs)`` Jacobian."""
        angles = self.angles(inverse)
        if len(self.images) == 1:
            derivatives = (jacobian @ self.frequencies.mT) * angles.sin()
        else:
            # Summing over permutations before the Jacobian saves a factor of their number.
            permuted = self.frequencies[:, self.images.argsort(-1)]
            derivatives = jacobian @ torch.bmm(angles.sin().permute(2, 0, 1).contiguous(), permuted).permute(1, 2, 0)
        rows = inverse.new_zeros(len(inverse), 1 + jacobian.shape[1], len(self.phases) + 1)
        rows[:, 0, :-1], rows[:, 0, -1] = self.amplitude * angles.cos().sum(-2), self.constant
        rows[:, 1:, :-1] = derivatives.mul_(-self.amplitude)
        return rows

    def frames_per_chunk(self, n_rows: int) -> int:
        budget = 2**20 if self.phases.is_cpu else 2**26
        widest = max(n_rows, self.frequencies.shape[1] if len(self.images) > 1 else 0, len(self.images))
        # Enough rows for the Gram matrix's update to be worth its memory traffic.
        return max(budget // (widest * len(self.phases)), 1024 // n_rows, 1)


def wall_limits(inverse: Tensor, images: Tensor) -> Tensor:
    """``(2, n_pairs)``: the range of log(1/r) over the frames and their permutations, widened.

    A torsion's distances have long tails, so the margin grows with each pair's own spread.
    """
    logs = inverse.log()
    lowest, highest = logs.amin(0)[images].amin(0), logs.amax(0)[images].amax(0)
    spread = (logs.square().mean(0)[images].mean(0) - logs.mean(0)[images].mean(0).square()).clamp_min(0).sqrt()
    return torch.stack([lowest - WALL_MARGIN - spread, highest + WALL_MARGIN + spread])
