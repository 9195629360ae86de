"""The local model's posterior, which takes one structure at a time."""

import copy

import torch
from torch import Tensor

from funnel_bo.rff.local.evidence import FIRST_NOISE, Fit, Observations, trust_in
from funnel_bo.rff.local.features import BoundFeatures, LocalFeatures


class Learner:
    """Works in the features' own units, which are about Angstrom and eV."""

    def __init__(self, features: LocalFeatures) -> None:
        like = features.phases
        self.features = features
        self.observations = Observations.none(len(features.groups), 2 * len(features.elements), like)
        self.variances = like.new_tensor(features.prior_variances)
        self.noise = FIRST_NOISE
        self._groups = torch.as_tensor(features.groups, device=like.device)
        self._fit: Fit | None = None

    def copy(self) -> "Learner":
        return copy.copy(self)

    def with_observations(self, observations: Observations) -> "Learner":
        other = self.copy()
        other.observations = observations
        other._fit = None
        return other

    def set_hyperparameters(self, variances: Tensor, noise: float) -> None:
        self.variances = variances
        self.noise = noise
        self._fit = None

    def observe_energy(self, bound: BoundFeatures, positions: Tensor, energy: float, trust: float) -> None:
        rows, fixed_part = bound.rows(positions[None])
        row = torch.cat([rows[0], energy - fixed_part])
        self.observations = self.observations.with_energy(row, bound.composition, trust)
        self._fit = None

    def observe_gradient(self, bound: BoundFeatures, positions: Tensor, gradient: Tensor) -> float:
        """Returns the trust that the structure deserves."""
        jacobian, fixed_part = bound.jacobian(positions)
        moving = bound.layout.centres
        rows = torch.cat([jacobian, (gradient - fixed_part)[None]])[:, moving].flatten(1).mT
        trust = trust_in(gradient[moving])
        self.observations = self.observations.with_gradients(rows, trust)
        self._fit = None
        return trust

    def observe(self, bound: BoundFeatures, positions: Tensor, energy: float, gradient: Tensor) -> None:
        self.observe_energy(bound, positions, energy, self.observe_gradient(bound, positions, gradient))

    @property
    def fit(self) -> Fit:
        if self._fit is None:
            self._fit = Fit.of(self.observations, self._groups, self.variances, self.noise)
        return self._fit

    def adapt(self, steps: int, least_noise: float = 0.0) -> None:
        """Move the amplitudes and the noise towards the highest evidence."""
        for _ in range(steps):
            prior = self.variances.new_tensor(self.features.prior_variances)
            variances, noise = self.fit.improved(self._groups, prior)
            self.set_hyperparameters(variances, max(noise, least_noise))

    def predict(self, bound: BoundFeatures, positions: Tensor) -> tuple[Tensor, Tensor]:
        """``(batch,)`` mean energies, and the feature rows less what the composition explains."""
        fit = self.fit
        rows, fixed_part = bound.rows(positions)
        baseline = bound.composition @ fit.baseline
        rows = rows - baseline[:-1]
        return rows @ fit.weights + fixed_part + baseline[-1], rows
