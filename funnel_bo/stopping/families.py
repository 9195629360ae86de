"""The curve families, each written as ``offset + amplitude * shape(z)``.

The offset and amplitude enter linearly, so they are solved for exactly. Only the shape's parameters are
searched and sampled, and each is scaled so that its prior is a standard normal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# From ``(n,)`` log steps, which end with the last step of all, and one ``(batch, 1)`` column for each parameter.
Shape = Callable[[Tensor, Sequence[Tensor]], Tensor]


@dataclass(frozen=True)
class Family:
    shape: Shape
    n_shape_parameters: int
    has_offset: bool  # whether the family is closed under a shift
    n_parameters: int  # in its published form


def _knee(x: Tensor, parameter: Tensor) -> Tensor:
    """The log step at which a curve turns: about a tenth of the way, give or take a factor of 5."""
    return x[-1] - 2.3 + 1.6 * parameter


def _power(parameter: Tensor) -> Tensor:
    return torch.exp(0.6 * parameter)


def _hill(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    return torch.sigmoid(_power(p[1]) * (x - _knee(x, p[0])))


def _two_sided_hill(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    """With a negative amplitude, such as minus a loss has, a rising curve needs a falling shape."""
    return torch.sigmoid(1.5 * p[1] * (x - _knee(x, p[0])))


def _stretched_exponential(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    return torch.expm1(-torch.exp(_power(p[1]) * (x - _knee(x, p[0]))))


def _power_law(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    return torch.exp(-0.6 * _power(p[0]) * (x - x[0]))


def _shifted_power_law(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    return (1 + (x.exp() - x[0].exp()) * torch.exp(-_knee(x, p[0]))) ** -_power(p[1])


def _exp_polynomial(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    progress = (x - x[0]) / (x[-1] - x[0])
    return torch.exp(torch.stack([2 * weight * progress ** (k + 1) for k, weight in enumerate(p)]).sum(0))


def _vapor(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    return torch.exp(2 * p[0] * torch.exp(x[0] - x) + 0.3 * p[1] * (x - x[0]))


def _log_log_linear(x: Tensor, p: Sequence[Tensor]) -> Tensor:
    """The published form has no amplitude. Without one, its fit would depend on the objective's units."""
    return torch.log1p(torch.exp(1.5 * p[0]) * (x - x[0]))


FAMILIES = {
    "lin2": Family(lambda x, _: x.exp(), 0, True, 2),
    "loglin2": Family(_exp_polynomial, 1, False, 2),
    "loglin3": Family(_exp_polynomial, 2, False, 3),
    "loglin4": Family(_exp_polynomial, 3, False, 4),
    "pow3": Family(_power_law, 1, True, 3),
    "mmf4": Family(_hill, 2, True, 4),
    "vapor3": Family(_vapor, 2, False, 3),
    "logloglin2": Family(_log_log_linear, 1, True, 2),
    "ilog2": Family(lambda x, _: 1 / x.exp().log1p(), 0, True, 2),
    "hill3": Family(_two_sided_hill, 2, False, 3),
    "logpow3": Family(_two_sided_hill, 2, False, 3),
    "pow4": Family(_shifted_power_law, 2, True, 4),
    # Three ways of writing one set of curves.
    "exp4": Family(_stretched_exponential, 2, True, 4),
    "janoschek4": Family(_stretched_exponential, 2, True, 4),
    "weibull4": Family(_stretched_exponential, 2, True, 4),
}
