"""The statistical model of one curve: a family's curve, plus a random walk in log steps, plus noise.

The walk stands for the plateaus and drops that no family fits. The offset, the amplitude and the size of the
noise are integrated out. What remains is the *state*: the shape's parameters, then the size of the walk.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from funnel_bo.stopping.families import Family

MAX_POINTS = 48  # longer curves are averaged in bins, so that a decision's cost does not grow with the step
WALK_WIDTH = 2.5  # of the log-normal prior on the walk's variance per log step, over the noise's
_SPIKE = 4.0  # typical changes by which a point may stand out from its neighbours


def without_spikes(values: np.ndarray) -> np.ndarray:
    """Replace each inner point that stands far out by the nearer of its neighbours. A monotone curve is unchanged."""
    if len(values) < 4:
        return values
    middle = values[1:-1].clip(np.minimum(values[:-2], values[2:]), np.maximum(values[:-2], values[2:]))
    changes = np.abs(values[1:] - values[:-1])
    half = (len(changes) - 1) // 2
    reach = _SPIKE * np.partition(changes, half)[half]  # np.median takes ten times as long on a short curve
    inner = np.where(np.abs(values[1:-1] - middle) > reach, middle, values[1:-1])
    return np.concatenate([values[:1], inner, values[-1:]])


def _binned(log_steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Means and counts in bins that widen along the curve."""
    n = len(values)
    starts = np.arange(min(n, MAX_POINTS))
    starts += (max(n - MAX_POINTS, 0) * (starts / MAX_POINTS) ** 2).astype(int)
    counts = np.diff(starts, append=n)
    return np.add.reduceat(log_steps, starts) / counts, np.add.reduceat(values, starts) / counts, counts


@dataclass(frozen=True)
class Fit:
    """One row for each state."""

    residuals: Tensor  # (batch, n), whitened
    log_density: Tensor  # the log posterior, up to a constant
    end: Tensor  # the value at the last step is Student's t with this centre
    end_scale: Tensor


class CurveLikelihood:
    """Values are standardised inside; real ones are ``shift + unit * standardised``."""

    def __init__(self, family: Family, steps: np.ndarray, values: np.ndarray, max_steps: float) -> None:
        log_steps, values, counts = _binned(np.log(steps), without_spikes(values))
        self.family = family
        self.n_linear = 1 + family.has_offset
        self.shift = float(values[-1]) if family.has_offset else 0.0
        self.unit = float(np.ptp(values)) or abs(float(values[-1])) or 1.0
        self.degrees = max(len(values) - self.n_linear, 1)
        # Of the squared range. It keeps an exact fit's likelihood finite, and stands in where any curve fits.
        self.least_misfit = 1e-7 if len(values) > self.n_linear else 1e-2
        self.log_steps = torch.from_numpy(np.append(log_steps, np.log(max_steps)))
        # Early points are noisier: the noise's variance falls as 1 / step, and is 1 at the latest.
        precision = torch.from_numpy(np.sqrt(counts * np.exp(log_steps - log_steps[-1])))
        back = self.log_steps[-2] - self.log_steps[:-1]
        walk = torch.minimum(back, back[:, None]) * precision * precision[:, None]
        # In this basis the covariance is diagonal whatever the walk's size.
        self.spectrum, basis = torch.linalg.eigh(walk)
        self.spectrum.clamp_min_(0)
        self.rotation = precision[:, None] * basis
        self.values = torch.from_numpy((values - self.shift) / self.unit) @ self.rotation
        self.ones = self.rotation.sum(0)

    def fit(self, states: Tensor) -> Fit:
        """Generalised least squares for ``(batch, n_shape_parameters + 1)`` states (Harville 1974)."""
        *parameters, walk = states.split(1, -1)
        shape = self.family.shape(self.log_steps, parameters).expand(len(states), -1)
        if self.family.has_offset:
            shape = shape - shape[:, -2:-1]
        shape = shape / shape[:, :-1].norm(dim=-1, keepdim=True)
        walk = torch.exp(WALK_WIDTH * walk)
        weights = (1 + walk * self.spectrum).rsqrt()
        column = (shape[:, :-1] @ self.rotation) * weights
        residuals = self.values * weights
        at_end = shape[:, -1:]
        end = 0.0
        leverage = 0.0
        log_volume = weights.log().sum(-1, keepdim=True)
        if self.family.has_offset:  # project the constant out of the shape and the values
            ones = self.ones * weights
            norm = ones.square().sum(-1, keepdim=True)
            overlap, end = ((ones * other).sum(-1, keepdim=True) / norm for other in (column, residuals))
            column = column - overlap * ones
            residuals = residuals - end * ones
            at_end = at_end - overlap
            leverage = 1 / norm
            log_volume = log_volume - 0.5 * norm.log()
        norm = column.square().sum(-1, keepdim=True)
        amplitude = (column * residuals).sum(-1, keepdim=True) / norm
        residuals = residuals - amplitude * column
        misfit = residuals.square().sum(-1, keepdim=True) + self.least_misfit
        prior = states.square().sum(-1, keepdim=True)
        log_density = log_volume - 0.5 * (norm.log() + self.degrees * misfit.log() + prior)
        variance = 1 + walk * (self.log_steps[-1] - self.log_steps[-2]) + leverage + at_end.square() / norm
        return Fit(
            residuals,
            log_density[:, 0].nan_to_num(-torch.inf, -torch.inf, -torch.inf),
            (end + amplitude * at_end)[:, 0],
            (variance * misfit / self.degrees).sqrt()[:, 0],
        )
