"""What GPyTorch and BoTorch call, answered from a snapshot instead of GPyTorch's prediction caches."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

from funnel_bo._support.tensors import as_float64, moved
from funnel_bo.gp.conditioned import Conditioned
from funnel_bo.gp.hyperparameters import NOISE_FLOOR
from funnel_bo.gp.modules import PriorMean
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.surrogate import Surrogate

_TRANSFORMS = ("input_transform", "outcome_transform")
_MODULES = ("covar_module", "likelihood")


class SnapshotGP(ExactGP, GPyTorchModel, FantasizeMixin):
    """An exact GP in raw energy units. It has no input or outcome transform, because some of BoTorch's
    acquisitions call ``model(X)`` directly and would skip them."""

    _num_outputs = 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TRANSFORMS and value is not None:
            raise TypeError(
                f"{name} cannot be set, because the model works in raw units; transform the data, or let "
                "length_scale=None and amplitude=None fit their scales"
            )
        if name == "mean_module" or (name in _MODULES and name in self._modules):
            raise TypeError(f"{name} cannot be replaced; set its values, or call set_prior_mean()")
        super().__setattr__(name, value)

    def set_prior_mean(self, mean: float | None) -> None:
        raise TypeError("this model is read-only; set the prior mean on the model that it came from")

    def _beliefs(self) -> tuple[Posterior | Conditioned, Posterior]:
        """The posterior to query, and the snapshot of real observations beneath it."""
        raise NotImplementedError

    def _prior_mean(self) -> Tensor:
        return self._beliefs()[1].prior_mean

    @property
    def mean_module(self) -> Mean:
        # A new module each time, so that sample paths keep the mean they were drawn with.
        return PriorMean(self._prior_mean().squeeze(-1).clone(), self.set_prior_mean)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior, through the GPyTorch modules: this is what a marginal likelihood differentiates."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        if self.training:
            return self.forward(x)
        return self._distribution(x, observation_noise=False)

    def _distribution(self, x: Tensor, observation_noise: bool | Tensor) -> MultivariateNormal:
        belief, root = self._beliefs()
        # An optimiser in a box may touch the all-zero corner; it stands for equal shares there.
        x = Surrogate._query(x, root, allow_zero=True)
        projection = belief.project(x if x.ndim > 1 else x.unsqueeze(0))
        mean = projection.mean
        covariance = projection.covariance_operator()
        if covariance.shape[:-1] != mean.shape:  # fantasies differ in their means only
            covariance = covariance.expand(*mean.shape, mean.shape[-1])
        if observation_noise is not False:
            covariance = covariance.add_diagonal(self._noise_var(observation_noise, mean, root))
        return MultivariateNormal(mean, covariance)

    @staticmethod
    def _noise_var(noise: bool | Tensor | None, like: Tensor, root: Posterior) -> Tensor:
        if isinstance(noise, Tensor):
            return torch.broadcast_tensors(noise.squeeze(-1).to(like), like)[0]
        return torch.zeros_like(like) + root.hyperparameters.noise_var

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        **kwargs: Any,
    ) -> Any:
        if output_indices not in (None, [0]):
            raise ValueError(f"the model has one output, got output_indices={output_indices}")
        if self.training:
            self.eval()
        posterior = GPyTorchPosterior(self._distribution(X, observation_noise))
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> "FantasyModel":
        """A model that has also seen ``(..., q, d)`` points with ``(..., q, 1)`` energies.

        As for any BoTorch model, the prior mean stays as it is and repeated points are not merged.
        """
        belief, root = self._beliefs()
        X = Surrogate._query(X, root, allow_zero=True)
        energies = moved(as_float64("Y", Y), root.device)
        if energies.shape[-2:] == (X.shape[-2], 1):
            energies = energies.squeeze(-1)
        if energies.shape[-1:] != X.shape[-2:-1]:
            raise ValueError(f"Y must have shape (..., {X.shape[-2]}, 1) to match X, got {list(Y.shape)}")
        least = (NOISE_FLOOR * root.hyperparameters.amplitude) ** 2
        noise_var = self._noise_var(noise, X[..., 0].detach(), root).clamp(min=least)
        return FantasyModel(self, Conditioned.on(belief, X, energies, noise_var), root, X, energies)

    def get_fantasy_model(self, inputs: Any, targets: Tensor, **kwargs: Any) -> "FantasyModel":
        points = inputs if isinstance(inputs, Tensor) else inputs[0]
        noise = kwargs.get("noise")
        noise = None if noise is None else noise.unsqueeze(-1)
        return self.condition_on_observations(points, targets.unsqueeze(-1), noise)


class FantasyModel(SnapshotGP):
    """The result of conditioning or fantasising. It shares its parent's factor and is read-only."""

    def __init__(self, parent: SnapshotGP, belief: Conditioned, root: Posterior, X: Tensor, Y: Tensor) -> None:
        super().__init__(None, None, parent.likelihood)
        self.covar_module = parent.covar_module
        self._belief = belief
        self._root = root
        seen = root.observations()
        earlier = parent._blocks if isinstance(parent, FantasyModel) else [(seen.descriptors, seen.energies)]
        self._blocks: list[tuple[Tensor, Tensor]] = [*((x, y) for x, y in earlier if y.shape[-1]), (X, Y)]
        self.training = False

    def _beliefs(self) -> tuple[Conditioned, Posterior]:
        return self._belief, self._root

    @property
    def batch_shape(self) -> torch.Size:
        return self._belief.whitened_residuals.shape[:-2]

    # The training data are joined only on request: most fantasies are only ever queried.
    @property
    def train_inputs(self) -> tuple[Tensor]:
        return (torch.cat([x.expand(*self.batch_shape, -1, -1) for x, _ in self._blocks], -2),)

    @train_inputs.setter
    def train_inputs(self, value: None) -> None:
        self._refuse_change(value is not None)

    @property
    def train_targets(self) -> Tensor:
        return torch.cat([y.expand(*self.batch_shape, -1) for _, y in self._blocks], -1)

    @train_targets.setter
    def train_targets(self, value: None) -> None:
        self._refuse_change(value is not None)

    def train(self, mode: bool = True) -> "FantasyModel":
        # Its modules are the parent's, whose mode is not ours to switch.
        self._refuse_change(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FantasyModel":
        self._refuse_change(fn(self._root.energies.new_empty(0)).device != self._root.device)
        return self

    @staticmethod
    def _refuse_change(attempted: bool) -> None:
        if attempted:
            raise TypeError("a conditioned model is read-only; call observe() on the FunnelModel and fit that")
