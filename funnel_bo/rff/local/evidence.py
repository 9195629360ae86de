"""Bayesian regression on energies and gradients, with the noise and amplitudes set by the evidence."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funnel_bo.rff.posterior import WeightPosterior

FIRST_NOISE = 0.1
_LEAST_NOISE = 0.002
_USUAL_NOISE = 0.05
_NOISE_TRUST = 5.0  # as if this many rows had shown that noise
_AMPLITUDE_TRUST = 2.0
_STRAIN = 0.25  # eV/Angstrom: at this root-mean-square force, a structure's noise is doubled
_LARGEST_GROWTH = 100.0  # of a variance: beyond it, few features fit any data by cancelling each other wildly


@dataclass(frozen=True)
class Observations:
    """Gradient rows are kept only as sums. Energy rows are kept whole, to be centred on each element's energy."""

    gram: Tensor  # (n_weights + 1, n_weights + 1) of the gradient rows, with their targets as the last column
    n_gradient_rows: int
    rows: Tensor  # (n_structures, n_weights + 1), likewise
    compositions: Tensor  # (n_structures, n_elements)
    trust: Tensor  # (n_structures,): the noise over this structure's noise

    @staticmethod
    def none(n_weights: int, n_elements: int, like: Tensor) -> "Observations":
        size = n_weights + 1
        return Observations(
            like.new_zeros(size, size), 0, like.new_zeros(0, size), like.new_zeros(0, n_elements), like.new_zeros(0)
        )

    def with_energy(self, row: Tensor, composition: Tensor, trust: float) -> "Observations":
        return replace(
            self,
            rows=torch.cat([self.rows, row[None]]),
            compositions=torch.cat([self.compositions, composition[None]]),
            trust=torch.cat([self.trust, row.new_full((1,), trust)]),
        )

    def with_gradients(self, rows: Tensor, trust: float) -> "Observations":
        gram = torch.addmm(self.gram, rows.mT, rows, alpha=trust**2)
        return replace(self, gram=gram, n_gradient_rows=self.n_gradient_rows + len(rows))


def trust_in(gradient: Tensor) -> float:
    """Strained structures count for less: the model is wanted near minima."""
    return 1 / (1 + float(gradient.square().mean().sqrt()) / _STRAIN)


@dataclass(frozen=True)
class Fit:
    """The posterior under given variances of the groups' weights and a given noise."""

    variances: Tensor  # (n_groups,)
    noise: float
    scales: Tensor  # (n_weights,) prior standard deviations
    posterior: WeightPosterior  # of the weights over their scales
    baseline: Tensor  # (n_elements, n_weights + 1): the part of a row that the composition explains
    gram: Tensor  # of all rows
    n_rows: int

    @staticmethod
    def of(data: Observations, groups: Tensor, variances: Tensor, noise: float) -> "Fit":
        trust = data.trust[:, None]
        # Each element's own energy has a flat prior, so it is projected out.
        baseline = torch.linalg.pinv(trust * data.compositions, rtol=1e-10) @ (trust * data.rows)
        centred = trust * (data.rows - data.compositions @ baseline)
        gram = torch.addmm(data.gram, centred.mT, centred)
        scales = variances.sqrt()[groups]
        precision = gram[:-1, :-1] * torch.outer(scales / noise, scales / noise)
        precision.diagonal().add_(1)
        posterior = WeightPosterior.of(precision, gram[-1, :-1] * scales / noise**2)
        return Fit(variances, noise, scales, posterior, baseline, gram, data.n_gradient_rows + len(centred))

    @property
    def weights(self) -> Tensor:
        return self.scales * self.posterior.mean

    def draw(self, normal: Tensor) -> Tensor:
        return self.weights + self.scales * self.posterior.deviation(normal)

    def element_energies(self, weights: Tensor) -> Tensor:
        return self.baseline[:, -1] - self.baseline[:, :-1] @ weights

    def whiten(self, rows: Tensor) -> Tensor:
        """For differences of feature rows: rows whose Gram matrix is the covariance of those energy differences."""
        return self.posterior.whiten(rows * self.scales)

    def improved(self, groups: Tensor, prior_variances: Tensor) -> tuple[Tensor, float]:
        """One step towards the variances and noise of highest evidence (MacKay 1992), held near the usual ones."""
        determined = 1 - self.posterior.variances()
        weights = self.weights
        squares, counts = (
            torch.zeros_like(self.variances).index_add_(0, groups, part) for part in (weights.square(), determined)
        )
        variances = (squares + _AMPLITUDE_TRUST * self.variances) / (counts + _AMPLITUDE_TRUST)
        variances = variances.minimum(_LARGEST_GROWTH * prior_variances)
        augmented = torch.cat([weights, weights.new_full((1,), -1)])
        misfit = max(float(augmented @ self.gram @ augmented), 0.0) + _NOISE_TRUST * _USUAL_NOISE**2
        noise = math.sqrt(misfit / (self.n_rows - float(determined.sum()) + _NOISE_TRUST))
        return variances, max(noise, _LEAST_NOISE)
