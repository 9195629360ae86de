"""Warm-up: the step size by dual averaging, and a diagonal mass from the gradients."""

import math
from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class DualAveraging:
    """Hoffman and Gelman (2014), algorithm 5, with their constants."""

    centre: float
    log_step: float
    log_average: float
    shortfall: float = 0.0
    count: int = 0

    @staticmethod
    def around(step: float) -> "DualAveraging":
        return DualAveraging(math.log(2 * step), math.log(step), math.log(step))

    def updated(self, acceptance: float, target: float) -> "DualAveraging":
        count = self.count + 1
        shortfall = self.shortfall + (target - acceptance - self.shortfall) / (count + 10)
        log_step = self.centre - math.sqrt(count) / 0.05 * shortfall
        log_average = self.log_average + count**-0.75 * (log_step - self.log_average)
        return replace(self, log_step=log_step, log_average=log_average, shortfall=shortfall, count=count)


def scales_from_gradients(squared_gradients: Tensor, kT: float, isotropic: bool) -> Tensor:
    """1 / sqrt(mass) for each coordinate, from ``(draws, ...)`` squared gradients.

    At equilibrium the mean squared gradient is kT times the mean curvature. Unlike the spread of the
    positions, that is untouched by drift and by slow torsions. A molecule that turns gets one mass an atom.
    """
    # One chain still falling from a bad start must not set the scale for all.
    mean = squared_gradients.minimum(50 * squared_gradients.median(0).values).mean(0)
    if isotropic:
        mean = mean.mean(-1, keepdim=True).expand_as(mean)
    return kT * mean.clamp_min(1e-12 * mean.max()).rsqrt()
