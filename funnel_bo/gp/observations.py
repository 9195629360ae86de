"""What has been seen at each site, and how a repeat changes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo._support.tensors import take_rows
from funnel_bo.gp.hyperparameters import SMALLEST

REPEATS = ("lowest", "mean")
# The columns of a tally. Its sums are of deviations from the site's first energy, which keeps their digits.
# Energies of unknown noise have a count, a sum and squares; those of known noise, a precision and a weighted sum.
TALLY = ("first_energy", "count", "sum", "squares", "precision", "weighted_sum")
FIRST, COUNT, SUM, SQUARES, PRECISION, WEIGHTED_SUM = range(len(TALLY))


@dataclass(frozen=True)
class Observations:
    """Distinct sites, for one model or a batch. Each model's own come first."""

    descriptors: Tensor  # (..., n, d)
    energies: Tensor  # (..., n); NaN where a model has fewer
    tallies: Tensor | None = None  # (..., n, 6); None if every site is one energy of unknown noise

    def members(self, index: int | slice | Tensor | None) -> "Observations":
        return self._each(lambda part: part[index])

    def to(self, device: torch.device) -> "Observations":
        return self._each(lambda part: part.to(device))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Observations":
        tallies = None if self.tallies is None else change(self.tallies)
        return Observations(change(self.descriptors), change(self.energies), tallies)

    def sliced(self, sites: slice) -> "Observations":
        tallies = None if self.tallies is None else self.tallies[..., sites, :]
        return Observations(self.descriptors[..., sites, :], self.energies[..., sites], tallies)

    def take(self, index: Tensor, kept: Tensor | None = None) -> "Observations":
        """The sites ``(..., k)``, of which only those marked in ``kept`` count."""
        energies = self.energies.gather(-1, index)
        return Observations(
            take_rows(self.descriptors, index),
            energies if kept is None else energies.where(kept, math.nan),
            None if self.tallies is None else take_rows(self.tallies, index),
        )


def single_tallies(energies: Tensor, noise: Tensor | None = None) -> Tensor:
    """Tallies of one energy each. ``noise`` is NaN where it is not known."""
    tallies = energies.new_zeros(*energies.shape, len(TALLY))
    tallies[..., FIRST] = energies
    tallies[..., COUNT] = 1 if noise is None else noise.isnan()
    if noise is not None:
        tallies[..., PRECISION] = noise.clamp_min(SMALLEST).pow(-2).nan_to_num(0.0)
    return tallies


def site_variances(tallies: Tensor, noise_var: Tensor | float) -> Tensor:
    """The noise variance of each site's energy, where one energy of unknown noise has ``noise_var``."""
    return (tallies[..., COUNT] / noise_var + tallies[..., PRECISION]).clamp_min(SMALLEST**2).reciprocal()


def site_energies(tallies: Tensor, noise_var: Tensor | float) -> Tensor:
    """Each site's mean energy, weighted by precision."""
    weighted = tallies[..., SUM] / noise_var + tallies[..., WEIGHTED_SUM]
    return tallies[..., FIRST] + weighted * site_variances(tallies, noise_var)


def keep_lowest(energies: Tensor, tallies: Tensor | None, sites: Tensor) -> tuple[Tensor, Tensor | None]:
    """Fold the last k of ``(..., n + k)`` rows into their ``(..., k)`` sites. The lowest brings its own noise."""
    n_held = energies.shape[-1] - sites.shape[-1]
    offered = energies[..., n_held:]
    lowest = energies.scatter_reduce(-1, sites, offered, "amin")
    if tallies is None:
        return lowest, None
    rows = torch.arange(energies.shape[-1], device=sites.device).expand_as(energies)
    wins = (offered == lowest.gather(-1, sites)) & (offered < energies.gather(-1, sites))
    winners = rows.scatter_reduce(-1, sites, rows[..., n_held:] * wins, "amax")
    return lowest, take_rows(tallies, winners)


def add_up(tallies: Tensor, sites: Tensor, is_repeat: Tensor) -> Tensor:
    """Add those of the last k of ``(..., n + k, 6)`` single tallies that are repeats to their ``(..., k)`` sites."""
    new = tallies[..., -sites.shape[-1] :, :]
    deviation = new[..., FIRST] - tallies[..., FIRST].gather(-1, sites)
    count = new[..., COUNT]
    precision = new[..., PRECISION]
    columns = [0 * count, count, count * deviation, count * deviation.square(), precision, precision * deviation]
    gains = torch.stack(columns, -1).where(is_repeat.unsqueeze(-1), 0.0)
    return tallies.scatter_add(-2, sites.unsqueeze(-1).expand_as(gains), gains)
