"""The GPyTorch modules of our models, which make sure that what is set on them takes effect."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.means import Mean
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from funnel_bo.gp.kernels import CountsEdits, DescriptorKernel
from funnel_bo.gp.observations import site_variances


class PriorMean(Mean):
    """A constant that no optimiser moves. Setting it calls ``fix``."""

    value: Tensor

    def __init__(self, value: Tensor, fix: Callable[[Any], None]) -> None:
        super().__init__()
        self.register_buffer("value", value)
        self._fix = fix

    @property
    def constant(self) -> Tensor:
        return self.value

    @constant.setter
    def constant(self, value: Any) -> None:
        self._fix(value)
        self.value = torch.full_like(self.value, float(value))

    def forward(self, x: Tensor) -> Tensor:
        return self.constant.unsqueeze(-1).expand(x.shape[:-1])


class _Scale(CountsEdits, ScaleKernel):
    pass


class SiteNoise(CountsEdits, HomoskedasticNoise):
    """As in GPyTorch's fixed noise, a request for as many points as there are sites is taken to be for them."""

    tallies: Tensor | None = None

    def forward(self, *params: Any, shape: torch.Size | None = None, **options: Any) -> Any:
        noise = super().forward(*params, shape=shape, **options)
        if self.tallies is None or "noise" in options or noise.shape[-1] != len(self.tallies):
            return noise
        return DiagLinearOperator(site_variances(self.tallies, self.noise).expand(noise.shape[:-1]))


def _logarithmic() -> Positive:
    # Log parameters make an optimiser's steps independent of the energy unit.
    return Positive(transform=torch.exp, inv_transform=torch.log)


def new_kernel(kernel: type[DescriptorKernel]) -> ScaleKernel:
    return _Scale(kernel(lengthscale_constraint=_logarithmic()), outputscale_constraint=_logarithmic())


def new_likelihood() -> GaussianLikelihood:
    likelihood = GaussianLikelihood()
    likelihood.noise_covar = SiteNoise(noise_constraint=_logarithmic())
    return likelihood
