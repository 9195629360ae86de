"""All that an RFFModel knows besides its trainable weights, and how sure that makes it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import bookkeeping
from funnel_bo.rff.features import Features
from funnel_bo.rff.frames import Frames
from funnel_bo.rff.pairs import Pairs
from funnel_bo.rff.regression import Regression, variance_factor
from funnel_bo.rff.wall import Wall

JACOBIAN_ENTRIES = 2**24  # held at once
# Beyond its frames a linear model errs far more than its posterior says. The errors of energies and of gradients
# then grow as these powers of the novelty, up to a limit; `benchmarks/energy_model.py hot` shows the outcome.
_WIDENING_POWERS = (1.3, 1.0)
_MOST_WIDENING = 60.0


@dataclass(frozen=True)
class ModelState:
    """In float64."""

    frozen: np.ndarray  # (n,) booleans
    permutations: np.ndarray  # (n_permutations, n), the identity first
    features: Features
    regression: Regression
    witnesses: Frames  # in the regression, but unseen by any training of the frequencies
    wall: Wall | None = None
    familiar: Frames | None = None  # some that the frequencies were trained on
    variance_factors: tuple[float, float] = (1.0, 1.0)

    @cached_property
    def pairs(self) -> Pairs:
        with bookkeeping():
            return Pairs.of(self.frozen, self.features.phases.device)

    @property
    def weights(self) -> Tensor:
        """``(n_features,)``: the posterior mean of each cosine's coefficient, in eV."""
        return self.features.amplitude * self.regression.weights[:-1]

    @property
    def offset(self) -> float:
        return self.regression.offset + self.features.constant * float(self.regression.weights[-1])

    def with_frames(self, data: Frames) -> "ModelState":
        """``data`` added to the regression, and the variances calibrated again."""
        regression = self.regression
        chunk = max(JACOBIAN_ENTRIES // (self._n_rows * self.pairs.incidence.shape[1]), 1)
        for part in (data[start : start + chunk] for start in range(0, len(data), chunk)):
            inverse, jacobian, slopes = self.pairs.internal_rows(part.positions, part.gradients)
            regression = regression.add(self.features, inverse, jacobian, part.energies, slopes)
        grown = replace(self, regression=regression)
        return replace(grown, variance_factors=grown._calibration())

    @property
    def _n_rows(self) -> int:
        return 1 + 3 * len(self.pairs.moving)

    def _left_out(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """``(frames, n_rows)`` scores and latent variances, from leaving each out of the regression in turn."""
        parts = []
        chunk = self.features.frames_per_chunk(self._n_rows)
        for part in (frames[start : start + chunk] for start in range(0, len(frames), chunk)):
            energies = part.energies - self.regression.offset
            targets = torch.cat([energies[:, None], part.gradients[:, self.pairs.moving].flatten(1)], 1)
            parts.append(self.regression.left_out(self.features.rows(*self.pairs.jacobian(part.positions)), targets))
        scores, variances = zip(*parts, strict=True)
        return torch.cat(scores), torch.cat(variances)

    @cached_property
    def _witnessed(self) -> tuple[Tensor, Tensor]:
        with bookkeeping():
            return self._left_out(self.witnesses)

    def _factors(self, scores: Tensor, latent: Tensor) -> tuple[float, float]:
        scores = scores / self._widening(latent)
        return variance_factor(scores[:, 0]), variance_factor(scores[:, 1:])

    def _calibration(self) -> tuple[float, float]:
        of_energy, of_gradient = self._factors(*self._witnessed)
        if self.familiar is None:
            return of_energy, of_gradient
        # Few witnesses give few energies but many gradients. So measure on the gradients how much the
        # familiar frames flatter the model, and correct the familiar frames' many energies by that.
        # Energies are flattered a little less.
        flattered = self._factors(*self._left_out(self.familiar))
        carried_over = flattered[0] * (of_gradient / flattered[1]) ** 0.9
        return of_energy**0.25 * carried_over**0.75, of_gradient

    @cached_property
    def _usual_variances(self) -> tuple[float, float]:
        """The latent variances of the energy and of a mean gradient component, on frames like the model's own."""
        variances = self._witnessed[1]
        return float(variances[:, 0].median()), float(variances[:, 1:].mean(1).median())

    def _widening(self, latent: Tensor) -> Tensor:
        """Factors on standard deviations. A structure's novelty is its gradient's latent variance over the usual."""
        novelty = (latent[:, 1:].mean(1, keepdim=True) / self._usual_variances[1]).clamp_min(1)
        return (novelty ** self._by_row(_WIDENING_POWERS)).clamp_max(_MOST_WIDENING)

    def _by_row(self, values: tuple[float, float]) -> Tensor:
        return self.features.phases.new_tensor([values[0]] + [values[1]] * (self._n_rows - 1))

    def latent_variances(self, positions: Tensor) -> Tensor:
        """``(frames, 1 + 3 n_moving)``: the energy's, then the gradient's."""
        parts = positions.split(self.features.frames_per_chunk(self._n_rows))
        rows = (self.features.rows(*self.pairs.jacobian(part)) for part in parts)
        return torch.cat([self.regression.whiten(part).square().sum(-1) for part in rows])

    def calibrated(self, latent: Tensor) -> Tensor:
        """`latent_variances` with the noise, scaled to the errors on frames left out, and widened where novel."""
        noisy = latent + self.regression.noise_std(self._n_rows).square()
        return noisy * self._by_row(self.variance_factors) * self._widening(latent).square()

    def strangeness(self, positions: Tensor) -> Tensor:
        """``(frames,)``: the energy's latent variance over its usual one. It needs no Jacobian, so it is cheap."""
        variances = []
        for part in positions.split(max(2**20 // self.features.images.numel(), 1)):
            inverse = self.pairs.measure(part)[0]
            rows = self.features.rows(inverse, inverse.new_zeros(len(part), 0, inverse.shape[1]))
            variances.append(self.regression.whiten(rows).square().sum((1, 2)))
        return torch.cat(variances) / self._usual_variances[0]
