"""A batch of models as one batched BoTorch model."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from funnel_bo._support.tensors import CPU
from funnel_bo.gp.botorch_face import SnapshotGP
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.surrogate import Surrogate


class BatchedGP(SnapshotGP):
    """It gives posteriors of ``models``, and lets ``fit_gpytorch_mll`` fit them. It has no parameters of its own."""

    def __init__(self, models: Surrogate) -> None:
        with CPU:
            likelihood = GaussianLikelihood()
        # GPyTorch's classes demand a likelihood, but the noise is the models'.
        likelihood.noise_covar = torch.nn.Module()
        super().__init__(None, None, likelihood)
        self.models = models
        self.eval()

    def _beliefs(self) -> tuple[Posterior, Posterior]:
        posterior = self.models.snapshot()
        return posterior, posterior

    @property
    def batch_shape(self) -> torch.Size:
        return self.models.snapshot().counts.shape

    def forward(self, x: Tensor) -> MultivariateNormal:
        raise TypeError("a batch of models has no GPyTorch modules to train; call fit_gpytorch_mll")

    def custom_fit(self, mll: Any, **ignored: Any) -> Any:
        """What ``fit_gpytorch_mll`` calls."""
        self.models.fit_hyperparameters()
        return mll.eval()
