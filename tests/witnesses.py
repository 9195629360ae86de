"""Independent references, and the small problems that the tests share."""

import numpy as np
import torch
from botorch.models import SingleTaskGP
from gpytorch.constraints import Positive
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood

from funnel_bo import FunnelModel

GIVEN = {"length_scale": 0.15, "amplitude": 20.0, "noise": 0.01}


def compositions(count, d=5, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(d), count)


def landscape(x):
    return -396 + 8 * np.sin(5 * x[..., 0]) + 6 * (x[..., 1] - 0.4) ** 2


def trained(count=40, d=5, seed=0, **options):
    x = compositions(count, d, seed)
    model = FunnelModel(**GIVEN | options)
    model.observe(x, landscape(x))
    return model


def kernel_matrix(a, b, length_scale=0.15, amplitude=20.0, metric="hellinger", power=0.5):
    if metric == "hellinger":
        a, b = ((v / v.sum(-1, keepdims=True)) ** power for v in (a, b))
    lengths = np.broadcast_to(length_scale, a.shape[1])
    return amplitude**2 * np.exp(-0.5 * sum(((a[:, None, k] - b[None, :, k]) / s) ** 2 for k, s in enumerate(lengths)))


def dense_posterior(x, y, queries, noise=0.01, prior_mean=None, **kernel):
    """Mean and covariance by a dense LU solve."""
    prior_mean = y.mean() if prior_mean is None else prior_mean
    cross = kernel_matrix(x, queries, **kernel)
    weights = np.linalg.solve(kernel_matrix(x, x, **kernel) + np.square(noise) * np.eye(len(x)), cross)
    return prior_mean + weights.T @ (y - prior_mean), kernel_matrix(queries, queries, **kernel) - cross.T @ weights


def assert_matches_dense(model, x, y, queries):
    settings = model.hyperparameters
    mean, covariance = dense_posterior(x, y, queries, metric=model.metric, **vars(settings))
    got = model.predict(queries)
    np.testing.assert_allclose(got[0], mean, rtol=0, atol=1e-8 * settings.amplitude)
    np.testing.assert_allclose(got[1], np.sqrt(covariance.diagonal()), rtol=0, atol=1e-8 * settings.amplitude)


class RootRBF(RBFKernel):
    """GPyTorch's own RBF on the square roots of the shares."""

    def forward(self, x1, x2, **options):
        x1, x2 = ((x.clamp_min(1e-100) / x.sum(-1, keepdim=True)).sqrt() for x in (x1, x2))
        return super().forward(x1, x2, **options)


def stock_twin(model):
    """A stock BoTorch model with the same data and hyperparameters."""
    x, y = model.train_inputs[0], model.train_targets
    kernel = ScaleKernel(RootRBF() if model.metric == "hellinger" else RBFKernel())
    likelihood = GaussianLikelihood(noise_constraint=Positive())
    twin = SingleTaskGP(x, y[:, None], covar_module=kernel, likelihood=likelihood, outcome_transform=None)
    twin.covar_module.base_kernel.lengthscale = y.new_tensor(model.length_scale)
    twin.covar_module.outputscale = y.new_tensor(model.amplitude**2)
    twin.likelihood.noise = y.new_tensor(model.noise**2)
    twin.mean_module.constant = y.mean()
    twin.mean_module.requires_grad_(False)
    return twin.eval()


def table(count, d=5, seed=1):
    return torch.from_numpy(compositions(count, d, seed))
