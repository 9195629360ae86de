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
    clear: tuple[Tensor, Tensor] | None  # the range of each listed inverse distance in which the wall is zero
    n_permutations: int
    offset: float

    @staticmethod
    def of(features: Features, offset: float, frozen: np.ndarray, wall: Wall | None, dtype: torch.dtype) -> "Predictor":
        order = features.images.flatten()
        pairs = Pairs.of(frozen, features.phases.device, order.cpu().numpy())
        return Predictor(
            pairs=Pairs(pairs.incidence.to(dtype), pairs.pull_back.to(dtype), pairs.moving),
            frequencies=features.frequencies.mT.contiguous().to(dtype),
            slopes=-features.frequencies.to(dtype),
            phases=features.phases.to(dtype),
            wall=wall and wall.to(dtype),
            clear=None if wall is None else (wall.lowest[order].exp().to(dtype), wall.highest[order].exp().to(dtype)),
            n_permutations=len(features.images),
            offset=offset,
        )

    def _angles(self, inverse: Tensor) -> Tensor:
        return torch.addmm(self.phases, inverse.reshape(-1, self.slopes.shape[1]), self.frequencies)

    def _unwalled(self, angles: Tensor, weights: Tensor, shape: torch.Size) -> Tensor:
        # The offset is added in float64, where thousands of eV still leave digits for meV.
        return (angles.cos() @ weights).view(*shape, self.n_permutations).sum(-1, dtype=torch.float64) + self.offset

    def _unpermuted(self, values: Tensor) -> Tensor:
        return values[..., : self.slopes.shape[1]]

    def _wall_in_reach(self, inverse: Tensor) -> Wall | None:
        """Most calls are clear of it. Asking is cheaper than computing, but only on the host and outside a trace."""
        if self.clear is None or not inverse.is_cpu or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return self.wall
        try:
            return None if inverse.clamp(*self.clear).equal(inverse) else self.wall
        except RuntimeError:  # under vmap there is no one answer
            return self.wall

    def energy(self, positions: Tensor, weights: Tensor) -> Tensor:
        inverse = self.pairs.measure(positions)[0]
        energy = self._unwalled(self._angles(inverse), weights, inverse.shape[:-1])
        if wall := self._wall_in_reach(inverse):
            return energy + wall.lift(self._unpermuted(inverse), energy)
        return energy

    def energy_and_gradient(self, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        inverse, differences = self.pairs.measure(positions)
        angles = self._angles(inverse)
        energy = self._unwalled(angles, weights, inverse.shape[:-1])
        slopes = (angles.sin().mul_(weights) @ self.slopes).view_as(inverse)
        if wall := self._wall_in_reach(inverse):
            lift, by_inverse, by_energy = wall.lift_and_slopes(self._unpermuted(inverse), energy)
            energy = energy + lift
            slopes = torch.addcmul(slopes, slopes, by_energy.unsqueeze(-1))
            self._unpermuted(slopes).add_(by_inverse)
        return energy, self.pairs.gradient(slopes, inverse, differences)

    def lift(self, positions: Tensor, weights: Tensor) -> Tensor:
        inverse = self.pairs.measure(positions)[0]
        if wall := self._wall_in_reach(inverse):
            energy = self._unwalled(self._angles(inverse), weights, inverse.shape[:-1])
            return wall.lift(self._unpermuted(inverse), energy)
        return torch.zeros_like(inverse[..., 0], dtype=torch.float64)
