"""The pair part: a fixed bond curve with a wall, learned corrections to it, and Coulomb's law.

All are cubic splines in 1/r, so one look-up gives their weighted sum, and Coulomb's tail is exact at any range.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

N_CURVES = 12  # learned, for each pair of elements
_KNOTS = 160
_CLOSEST = 0.4  # of the shortest bond; nearer, the last cubic goes on
_INNER = 0.65  # of a bond: the corrections level off here, which leaves the wall in charge
_WALL_START = 0.85
_WALL_HEIGHT = 60.0
_MORSE_DEPTH = 0.5  # of the bond that is assumed before any data
_MORSE_RANGE = 3.5
_DECAY = 1.5  # the prior size of the k-th correction falls as this power of k
_COULOMB = 14.4  # eV Angstrom


def _curves(inverse: np.ndarray, bond: float, cutoff: float) -> np.ndarray:
    """``(n_knots, N_CURVES + 2)``: the corrections, Coulomb's law, and the fixed curve."""
    r = 1 / inverse.clip(1e-9)
    envelope = (1 - (r / cutoff) ** 2).clip(0) ** 2
    closeness = bond * inverse
    far = bond / cutoff
    t = (closeness - far) / (1 / _INNER - far)
    # A smooth minimum of t and 1, onto the polynomials' range.
    t = 2 * (t.clip(0) ** -12.0 + 1) ** (-1 / 12) - 1
    corrections = np.polynomial.chebyshev.chebvander(t, N_CURVES - 1) * (1.0 + np.arange(N_CURVES)) ** -_DECAY
    corrections *= envelope[:, None]
    wall = _WALL_HEIGHT * (_WALL_START * closeness - 1).clip(0) ** 3
    u = np.exp(_MORSE_RANGE * (1 - r / bond))
    fixed = wall + _MORSE_DEPTH * u * (u - 2) * envelope
    return np.column_stack([corrections, _COULOMB * inverse, fixed])


def count_weights(n_elements: int) -> tuple[int, int]:
    """How many weights the corrections have, and how many Coulomb's law has."""
    return N_CURVES * n_elements * (n_elements + 1) // 2, n_elements * (n_elements - 1) // 2


def _mixing(counts: np.ndarray, long_range: bool) -> np.ndarray:
    """``(n_elements**2, N_CURVES + 2, n_weights + 1)``: the curves of each pair of elements, from the weights and a 1.

    Each Coulomb weight moves charge from one element to another, so the whole stays neutral.
    """
    n_elements = len(counts)
    n_corrections, n_charges = count_weights(n_elements)
    mixing = np.zeros((n_elements, n_elements, N_CURVES + 2, n_corrections + n_charges + 1))
    for index, (a, b) in enumerate(itertools.combinations_with_replacement(range(n_elements), 2)):
        columns = slice(index * N_CURVES, (index + 1) * N_CURVES)
        mixing[a, b, :N_CURVES, columns] = mixing[b, a, :N_CURVES, columns] = np.eye(N_CURVES)
    for index, (a, b) in enumerate(itertools.combinations(range(n_elements), 2)):
        charges = np.zeros(n_elements)
        charges[[a, b]] = np.array([counts[b], -counts[a]]) / max(counts[a], counts[b], 1)
        mixing[:, :, N_CURVES, n_corrections + index] = long_range * np.outer(charges, charges)
    mixing[:, :, -1, -1] = 1
    return mixing.reshape(n_elements**2, N_CURVES + 2, -1)


@dataclass(frozen=True)
class PairTerms:
    knots_per_inverse: float
    cubics: Tensor  # (n_elements**2, _KNOTS, 4, N_CURVES + 2), highest power first
    mixing: Tensor

    @staticmethod
    def of(radii: np.ndarray, cutoff: float, counts: np.ndarray, long_range: bool, device: torch.device) -> "PairTerms":
        rate = _KNOTS * _CLOSEST * 2 * radii.min()
        knots = np.arange(_KNOTS + 1.0)
        with np.errstate(divide="ignore"):
            values = np.stack([_curves(knots / rate, a + b, cutoff) for a in radii for b in radii], 1)
        cubics = np.ascontiguousarray(CubicSpline(knots, values).c.transpose(2, 1, 0, 3))
        return PairTerms(rate, *(torch.from_numpy(part).to(device) for part in (cubics, _mixing(counts, long_range))))

    def table(self, weights: Tensor) -> Tensor:
        """``(n_elements**2 * _KNOTS, 4)`` cubics of the whole pair energy."""
        mixed = self.mixing[..., :-1] @ weights + self.mixing[..., -1]
        return (self.cubics @ mixed[:, None, :, None]).view(-1, 4)

    def _pieces(self, pair_kinds: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's cubic, and its place in that from 0 to 1."""
        place = inverse * self.knots_per_inverse
        knot = place.detach().nan_to_num().floor().clamp(max=_KNOTS - 1)
        return knot.long().add(pair_kinds, alpha=_KNOTS), place - knot

    def rows(self, pair_kinds: Tensor, shares: Tensor, inverse: Tensor) -> Tensor:
        """``(batch, n_weights + 1)`` sums over the pairs. Powers are summed first, so no curve is looked up."""
        pieces, t = (part.transpose(0, 1) for part in self._pieces(pair_kinds, inverse))
        powers = torch.stack([shares * t.double() ** power for power in (3, 2, 1, 0)]).flatten(2)
        sums = powers.new_zeros(4, len(t), len(self.cubics) * _KNOTS).scatter_add(
            -1, pieces.flatten(1).expand_as(powers), powers
        )
        curves = torch.einsum("pbek,ekpc->bec", sums.unflatten(-1, (-1, _KNOTS)), self.cubics)
        return curves.flatten(1) @ self.mixing.flatten(0, 1)

    def look_up(self, table: Tensor, pair_kinds: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        """Values and their slopes in 1/r. Any axes of ``table`` after its second come first in the results."""
        pieces, t = self._pieces(pair_kinds, inverse)
        rows = table.index_select(0, pieces.flatten())
        a, b, c, d = rows.movedim(0, -1).contiguous().unflatten(-1, inverse.shape)
        quadratic = torch.addcmul(b, a, t)
        linear = torch.addcmul(c, quadratic, t)
        slope = torch.addcmul(linear, torch.addcmul(quadratic, a, t), t)
        return torch.addcmul(d, linear, t), slope * self.knots_per_inverse
