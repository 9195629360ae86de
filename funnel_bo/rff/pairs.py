"""Inverse distances over an explicit list of pairs, in operations that can be differentiated twice."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def pair_list(frozen: np.ndarray) -> np.ndarray:
    """``(n_pairs, 2)``: every pair with at least one moving atom."""
    if frozen.all():
        raise ValueError("frozen must leave at least one atom free to move")
    pairs = np.transpose(np.triu_indices(len(frozen), 1))
    return pairs[~frozen[pairs].all(1)]


def pair_images(frozen: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """``(n_permutations, n_pairs)``: the index of the pair that each pair becomes."""
    first, second = pair_list(frozen).T
    index = np.zeros((len(frozen), len(frozen)), int)
    index[first, second] = index[second, first] = np.arange(len(first))
    return index[permutations[:, first], permutations[:, second]]


@dataclass(frozen=True)
class Pairs:
    """Differences are one product with an incidence matrix, which beats two gathers and a scatter."""

    incidence: Tensor  # (n, n_pairs): +1 and -1 at each pair's atoms
    pull_back: Tensor  # (n_pairs, n): minus its transpose, and zero for frozen atoms
    moving: Tensor  # indices of the atoms that are not frozen

    @staticmethod
    def of(frozen: np.ndarray, device: torch.device, order: np.ndarray | None = None) -> "Pairs":
        """``order`` lists the pairs to take, with repeats if need be; by default, each once."""
        pairs = pair_list(frozen)[slice(None) if order is None else order]
        atoms = np.arange(len(frozen))[:, None]
        incidence = (atoms == pairs[:, 0]).astype(float) - (atoms == pairs[:, 1])
        arrays = (incidence, (-incidence * ~frozen[:, None]).T.copy(), np.flatnonzero(~frozen))
        return Pairs(*(torch.from_numpy(array).to(device) for array in arrays))

    def measure(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """``(..., n_pairs)`` inverse distances and the ``(..., 3, n_pairs)`` differences behind them."""
        differences = positions.mT @ self.incidence
        return (differences * differences).sum(-2).rsqrt(), differences

    def gradient(self, slopes: Tensor, inverse: Tensor, differences: Tensor) -> Tensor:
        """``(..., n, 3)`` from a function's ``(..., n_pairs)`` slopes in the inverse distances."""
        return (((slopes * inverse**3).unsqueeze(-2) * differences) @ self.pull_back).mT

    def jacobian(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Inverse distances, and their ``(..., 3 n_moving, n_pairs)`` derivatives in the moving coordinates."""
        inverse, differences = self.measure(positions)
        per_pair = (differences * inverse.unsqueeze(-2) ** 3).unsqueeze(-3)
        return inverse, (self.pull_back.mT[self.moving].unsqueeze(-2) * per_pair).flatten(-3, -2)

    def internal_rows(self, positions: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`jacobian` and the gradients, without the six directions in which a free molecule has no force."""
        inverse, jacobian = self.jacobian(positions)
        targets = gradients[..., self.moving, :].flatten(-2)
        if len(self.moving) < len(self.incidence) or len(self.moving) < 3:
            return inverse, jacobian, targets
        basis = torch.linalg.eigh(jacobian @ jacobian.mT).eigenvectors[..., 6:].mT
        return inverse, basis @ jacobian, (basis @ targets.unsqueeze(-1)).squeeze(-1)

    def on_all_atoms(self, values: Tensor) -> Tensor:
        """``(..., 3 n_moving)`` to ``(..., n, 3)``, with zeros for frozen atoms."""
        spread = values.new_zeros(*values.shape[:-1], len(self.incidence), 3)
        return spread.index_copy(-2, self.moving, values.unflatten(-1, (-1, 3)))
