"""The wall: outside the range of the training frames, the model may not claim a low energy.

Holes lie outside that range, but so do hot frames that the model predicts well. What tells them apart is the
energy. So within a shell around the range, the wall lifts the energy only as far as a floor, and leaves alone
whatever is above it. Beyond the shell the model knows nothing, and the wall pushes everything back.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

_INNER_STIFFNESS = 8000.0  # eV
_OUTER_STIFFNESS = 1000.0
_MARGIN = 0.04  # in log r
_LEAST_SHELL = 0.1  # in log r
_MOST_SHELL = 0.3
_SHELL_PER_STD = 3.0
_FLOOR_QUANTILE = 0.1  # of the frames' energies
_FLOOR_RISE = 0.003  # for each eV of the inner wall, so that the floor slopes back towards the frames
_SOFTNESS = 0.02  # eV over which the floor sets in


class _Terms(NamedTuple):
    beyond: Tensor  # (..., n_pairs): how far each log(1/r) lies beyond the shell
    inner: Tensor  # W, the inner wall in full
    depth: Tensor  # how far the energy lies below the floor, or 0
    room: Tensor  # D, the depth with its corner rounded
    norm: Tensor  # sqrt(W^2 + D^2): W D over it is near the lesser of the two
    lift: Tensor


@dataclass(frozen=True)
class Wall:
    lowest: Tensor  # (n_pairs,) of log(1/r)
    highest: Tensor
    shell: Tensor  # (n_pairs,): its thickness on either side
    floor: float

    @staticmethod
    def around(inverse: Tensor, energies: Tensor, images: Tensor) -> "Wall":
        """For frames' ``(frames, n_pairs)`` inverse distances, and all their permutations."""
        logs = inverse.log()
        variance = logs.square().mean(0)[images].mean(0) - logs.mean(0)[images].mean(0).square()
        return Wall(
            lowest=logs.amin(0)[images].amin(0) - _MARGIN,
            highest=logs.amax(0)[images].amax(0) + _MARGIN,
            shell=(_LEAST_SHELL + _SHELL_PER_STD * variance.clamp_min(0).sqrt()).clamp_max(_MOST_SHELL),
            floor=float(energies.quantile(_FLOOR_QUANTILE)),
        )

    def joined(self, other: "Wall", share: float) -> "Wall":
        """``share``, which is below 1, is the other's share of all frames."""
        floor = (1 - share) * self.floor + share * other.floor
        return Wall(self.lowest.minimum(other.lowest), self.highest.maximum(other.highest), self.shell, floor)

    def to(self, dtype: torch.dtype) -> "Wall":
        return replace(self, lowest=self.lowest.to(dtype), highest=self.highest.to(dtype), shell=self.shell.to(dtype))

    def _excess(self, inverse: Tensor) -> Tensor:
        """How far each log(1/r) lies outside its range, with its sign."""
        logs = inverse.log()
        return logs - logs.clamp(self.lowest, self.highest)

    def _terms(self, excess: Tensor, energy: Tensor) -> _Terms:
        size = excess.abs()
        beyond = (size - self.shell).relu()
        inner = _INNER_STIFFNESS * (size**3).sum(-1).double()
        depth = (self.floor + _FLOOR_RISE * inner - energy).relu()
        room = depth**3 / (depth.square() + _SOFTNESS**2)
        norm = (inner.square() + room.square() + 1e-40).sqrt()  # never zero, for it divides
        return _Terms(beyond, inner, depth, room, norm, inner * room / norm + _OUTER_STIFFNESS * (beyond**3).sum(-1))

    def lift(self, inverse: Tensor, energy: Tensor) -> Tensor:
        """What is added to the model's ``energy``."""
        return self._terms(self._excess(inverse), energy).lift

    def lift_and_slopes(self, inverse: Tensor, energy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`lift`, and its derivatives by each inverse distance and by the energy."""
        excess = self._excess(inverse)
        terms = self._terms(excess, energy)
        onset = terms.depth.square() / (terms.depth.square() + _SOFTNESS**2)
        by_depth = (terms.inner / terms.norm) ** 3 * onset * (3 - 2 * onset)
        by_inner = ((terms.room / terms.norm) ** 3 + _FLOOR_RISE * by_depth).to(excess.dtype).unsqueeze(-1)
        by_size = 3 * _INNER_STIFFNESS * by_inner * excess.square() + 3 * _OUTER_STIFFNESS * terms.beyond.square()
        return terms.lift, by_size * excess.sign() / inverse, -by_depth.to(excess.dtype)
