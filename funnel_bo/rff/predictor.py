"""The fitted energy as few tensor operations as possible. One small call costs their count, not their size."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from funnel_bo.rff.features import Features
from funnel_bo.rff.pairs import Pairs
from funnel_bo.rff.wall import Wall


@dataclass(frozen=True)
class Predictor:
    """Every permutation's pairs are listed in a row, so that permuting costs no operation of its own.

    The ``(n_features,)`` weights come with each call: an optimiser may have changed them since the last.
    """

    pairs: Pairs
    frequencies: Tensor  # (n_pairs, n_features)
    slopes: Tensor  # (n_features, n_pairs): minus the frequencies
    phases: Tensor
    wall: Wall | None
    n_permutations: int
    offset: float

    @staticmethod
    def of(features: Features, offset: float, frozen: np.ndarray, wall: Wall | None, dtype: torch.dtype) -> "Predictor":
        pairs = Pairs.of(frozen, features.phases.device, features.images.flatten().cpu().numpy())
        return Predictor(
            pairs=Pairs(pairs.incidence.to(dtype), pairs.pull_back.to(dtype), pairs.moving),
            frequencies=features.frequencies.mT.contiguous().to(dtype),
            slopes=-features.frequencies.to(dtype),
            phases=features.phases.to(dtype),
            wall=wall and wall.to(dtype),
            n_permutations=len(features.images),
            offset=offset,
        )

    def _angles(self, inverse: Tensor) -> Tensor:
        return torch.addmm(self.phases, inverse.reshape(-1, self.slopes.shape[1]), self.frequencies)

    def _unwalled(self, angles: Tensor, weights: Tensor, shape: torch.Size) -> Tensor:
        # The offset is added in float64, where thousands of eV still leave digits for meV.
        return (angles.cos() @ weights).view(*shape, self.n_permutations).sum(-1).double() + self.offset

    def _unpermuted(self, values: Tensor) -> Tensor:
        return values[..., : self.slopes.shape[1]]

    def energy_and_lift(self, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The energy without the wall, and what the wall adds."""
        inverse = self.pairs.measure(positions)[0]
        energy = self._unwalled(self._angles(inverse), weights, inverse.shape[:-1])
        if self.wall is None:
            return energy, torch.zeros_like(energy)
        return energy, self.wall.lift(self.wall.excess(self._unpermuted(inverse)), energy)

    def energy_and_gradient(self, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        inverse, differences = self.pairs.measure(positions)
        angles = self._angles(inverse)
        energy = self._unwalled(angles, weights, inverse.shape[:-1])
        slopes = (angles.sin().mul_(weights) @ self.slopes).view_as(inverse)
        if self.wall is not None:
            own = self._unpermuted(inverse)
            excess = self.wall.excess(own)
            # Most calls touch nothing. Only on the host is asking cheaper than computing.
            if not excess.is_cpu or excess.any():
                lift, by_logs, by_energy = self.wall.lift_and_slopes(excess, energy)
                energy = energy + lift
                slopes = slopes * (1 + by_energy).unsqueeze(-1)
                self._unpermuted(slopes).addcdiv_(by_logs, own)
        return energy, self.pairs.gradient(slopes, inverse, differences)
