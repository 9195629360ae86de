"""The fitted energy as few tensor operations as possible. One small call costs their count, not their size."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from funnel_bo.rff.features import Features
from funnel_bo.rff.pairs import Pairs
from funnel_bo.rff.wall import STIFFNESS


@dataclass(frozen=True)
class Predictor:
    """Every permutation's pairs are listed in a row, so that permuting costs no operation of its own."""

    pairs: Pairs
    frequencies: Tensor  # (n_pairs, n_features)
    phases: Tensor
    weights: Tensor  # (n_features,)
    slopes: Tensor  # (n_features, n_pairs): -weight * frequency
    limits: tuple[Tensor, Tensor] | None  # of log(1/r)
    n_permutations: int
    offset: float

    @staticmethod
    def of(
        features: Features, weights: Tensor, offset: float, frozen: np.ndarray, wall: Tensor | None, dtype: torch.dtype
    ) -> "Predictor":
        order, scaled = features.images.flatten(), features.amplitude * weights[:-1]
        pairs = Pairs.of(frozen, weights.device, order.cpu().numpy())
        return Predictor(
            pairs=Pairs(pairs.incidence.to(dtype), pairs.pull_back.to(dtype), pairs.moving),
            frequencies=features.frequencies.mT.contiguous().to(dtype),
            phases=features.phases.to(dtype),
            weights=scaled.to(dtype),
            slopes=(-scaled[:, None] * features.frequencies).to(dtype),
            limits=None if wall is None else (wall[0, order].to(dtype), wall[1, order].to(dtype)),
            n_permutations=len(features.images),
            offset=offset + features.constant * float(weights[-1]),
        )

    def _angles(self, inverse: Tensor) -> Tensor:
        return torch.addmm(self.phases, inverse.reshape(-1, len(self.frequencies)), self.frequencies)

    def _total(self, angles: Tensor, wall: Tensor | None, shape: torch.Size) -> Tensor:
        energy = (angles.cos() @ self.weights).view(*shape, self.n_permutations).sum(-1)
        # The offset is added in float64, where thousands of eV still leave digits for meV.
        return (energy if wall is None else energy + wall).double() + self.offset

    def wall(self, inverse: Tensor) -> tuple[Tensor, Tensor]:
        """The wall's energy, and its slopes in log(1/r) over 3."""
        assert self.limits is not None
        logs = inverse.log()
        excess = logs - logs.clamp(*self.limits)
        push = excess * excess.abs() * (STIFFNESS / self.n_permutations)
        return (push * excess).sum(-1), push

    def energy(self, positions: Tensor) -> Tensor:
        inverse = self.pairs.measure(positions)[0]
        return self._total(self._angles(inverse), self.limits and self.wall(inverse)[0], inverse.shape[:-1])

    def energy_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        inverse, differences = self.pairs.measure(positions)
        angles, wall = self._angles(inverse), None
        slopes = (angles.sin() @ self.slopes).view_as(inverse)
        if self.limits is not None:
            wall, push = self.wall(inverse)
            slopes = torch.addcdiv(slopes, push, inverse, value=3)
        return self._total(angles, wall, inverse.shape[:-1]), self.pairs.gradient(slopes, inverse, differences)
