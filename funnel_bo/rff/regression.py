"""Bayesian linear regression on energy and gradient rows, from sums that do not grow with the data."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from funnel_bo.rff.features import Features
from funnel_bo.rff.posterior import WeightPosterior

_BLOCK = 128


def add_gram(gram: Tensor, rows: Tensor) -> None:
    """Add rows^T rows to the lower triangle of ``gram``, in blocks: torch has no symmetric product."""
    block = max(_BLOCK, len(gram) // 8)
    for start in range(0, len(gram), block):
        stop = start + block if start + 1.5 * block < len(gram) else len(gram)
        gram[start:stop, :stop] += rows[:, start:stop].mT @ rows[:, :stop]
        if stop == len(gram):
            break


@dataclass(frozen=True)
class Regression:
    """Weights have a standard normal prior. Energies are centred on their mean, which moves as frames come."""

    noise_var: float
    grad_noise_var: float
    origin: float  # subtracted before summing, so that raw energies lose no digits
    precision: Tensor  # lower triangle of I + rows^T rows / noise
    moments: Tensor  # (2, n_weights): rows^T targets / noise, and the same for energies of 1
    energy_sum: float = 0.0
    count: int = 0

    @staticmethod
    def empty(features: Features, noise_var: float, grad_noise_var: float, origin: float) -> "Regression":
        size = len(features.phases) + 1
        identity = torch.eye(size, dtype=torch.float64, device=features.phases.device)
        return Regression(noise_var, grad_noise_var, origin, identity, identity.new_zeros(2, size))

    def noise_std(self, n_rows: int) -> Tensor:
        return self.moments.new_tensor([self.noise_var] + [self.grad_noise_var] * (n_rows - 1)).sqrt()

    def add(
        self, features: Features, inverse: Tensor, jacobian: Tensor, energies: Tensor, slopes: Tensor
    ) -> "Regression":
        """``slopes`` are the gradients along the Jacobian's rows. The rows may be float32, but their sums may not."""
        precision = self.precision.clone()
        moments = self.moments.clone()
        std = self.noise_std(1 + slopes.shape[1])
        targets = torch.cat([(energies - self.origin)[:, None], slopes], 1) / std
        chunk = features.frames_per_chunk(len(std))
        for part in (slice(start, start + chunk) for start in range(0, len(energies), chunk)):
            rows = features.rows(inverse[part], jacobian[part]).double().div_(std[:, None])
            add_gram(precision, rows.flatten(0, 1))
            moments[0] += targets[part].flatten() @ rows.flatten(0, 1)
            moments[1] += rows[:, 0].sum(0) / std[0]
        total = self.energy_sum + float((energies - self.origin).sum())
        return replace(self, precision=precision, moments=moments, energy_sum=total, count=self.count + len(energies))

    @property
    def offset(self) -> float:
        return self.origin + self.energy_sum / self.count

    @cached_property
    def posterior(self) -> WeightPosterior:
        return WeightPosterior.of(self.precision, self.moments[0] - self.energy_sum / self.count * self.moments[1])

    @property
    def weights(self) -> Tensor:
        return self.posterior.mean

    def whiten(self, rows: Tensor) -> Tensor:
        return self.posterior.whiten(rows)

    def left_out(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's errors over their predicted standard deviations, and its latent variances, had the frame
        been left out (Rasmussen and Williams 2006, eq. 5.12, in blocks)."""
        std = self.noise_std(rows.shape[1])
        whitened = self.whiten(rows) / std[:, None]
        residuals = (targets - rows @ self.weights) / std
        identity = torch.eye(len(std), dtype=std.dtype, device=std.device)
        covariance = torch.linalg.inv(identity - whitened @ whitened.mT)
        variances = covariance.diagonal(dim1=-2, dim2=-1).abs()  # in units of the noise, which they include
        return (covariance @ residuals.unsqueeze(-1)).squeeze(-1) / variances.sqrt(), (variances - 1).abs() * std**2


def variance_factor(scores: Tensor) -> float:
    """The factor on variances that makes 95% intervals cover 95% of these scores.

    A few scores pin down their spread better than their tail, so the quantile counts for more as they grow.
    """
    scores = scores.abs().flatten()
    trust = len(scores) / (len(scores) + 100)
    spread = float(scores.square().mean().sqrt()) * (1 + 1.2 / len(scores))
    return max(trust * float(scores.quantile(0.95)) / 1.96 + (1 - trust) * spread, 1e-6) ** 2
