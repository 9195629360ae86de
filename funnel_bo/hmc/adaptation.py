"""What warm-up tunes: step sizes by dual averaging, and a diagonal mass from the gradients."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from funnel_bo._support.tensors import standard_normal
from funnel_bo.hmc.integrator import State, Target


@dataclass(frozen=True)
class DualAveraging:
    """Hoffman and Gelman (2014), algorithm 5, with their constants; one step size for each temperature."""

    centre: np.ndarray
    log_step: np.ndarray
    log_average: np.ndarray
    shortfall: np.ndarray
    count: int = 0

    @staticmethod
    def around(steps: np.ndarray) -> "DualAveraging":
        return DualAveraging(np.log(2 * steps), np.log(steps), np.log(steps), np.zeros_like(steps))

    def updated(self, acceptance: np.ndarray, target: float) -> "DualAveraging":
        count = self.count + 1
        shortfall = self.shortfall + (target - acceptance - self.shortfall) / (count + 10)
        log_step = self.centre - math.sqrt(count) / 0.05 * shortfall
        log_average = self.log_average + count**-0.75 * (log_step - self.log_average)
        return replace(self, log_step=log_step, log_average=log_average, shortfall=shortfall, count=count)


def initial_mass(target: Target, state: State, free: Tensor, kT: float, rng: np.random.Generator) -> float:
    """kT over the square of a length across which a random displacement changes the energy by about kT."""
    direction = standard_normal(rng, state.positions.shape, free.device) * free
    length = 1e-3 * (float(state.positions.std(correction=0)) or 1.0)
    for _ in range(40):
        gradient = target(state.positions + length * direction)[1]
        bend = float(((gradient - state.gradient) * direction).flatten(1).sum(1).abs().nan_to_num(math.inf).median())
        ratio = length * bend / kT
        if 0.2 < ratio < 5:
            break
        length *= min(max((ratio + 1e-30) ** -0.5, 0.1), 10)
    return kT / length**2


def mass_from_curvatures(curvatures: Tensor, isotropic: bool) -> Tensor:
    """A mass for each coordinate, from ``(draws, ...)`` squared gradients over kT.

    At equilibrium their mean is the mean curvature. Unlike the spread of the positions, that is untouched
    by drift and by slow torsions. A molecule that turns gets one mass an atom.
    """
    # One chain still falling from a bad start must not set the scale for all.
    mean = curvatures.minimum(50 * curvatures.median(0).values).mean(0)
    if isotropic:
        mean = mean.mean(-1, keepdim=True).expand_as(mean)
    return mean.clamp_min(1e-12 * mean.max())
