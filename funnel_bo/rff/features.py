"""Cosine features of the inverse distances, summed over permutations."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
        rows[:, 0, :-1] = self.amplitude * angles.cos().sum(-2)
        rows[:, 0, -1] = self.constant
        rows[:, 1:, :-1] = derivatives.mul_(-self.amplitude)
        return rows

    def frames_per_chunk(self, n_rows: int) -> int:
        budget = 2**20 if self.phases.is_cpu else 2**26
        widest = max(n_rows, self.frequencies.shape[1] if len(self.images) > 1 else 0, len(self.images))
        # Enough rows for the Gram matrix's update to be worth its memory traffic.
        return max(budget // (widest * len(self.phases)), 1024 // n_rows, 1)
