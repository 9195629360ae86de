"""BoTorch acquisition functions that minimise, on any single-output BoTorch model."""

import math
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import as_float64, moved
from funnel_bo.acquisition import formulas, greedy
from funnel_bo.acquisition.belief import Belief, noise_variance
from funnel_bo.acquisition.minima import MAX_SAMPLES, independent_minima, joint_minima
from funnel_bo.acquisition.normals import sobol_normals
from funnel_bo.gp.surrogate import Surrogate


def _lowest_observation(model: Any) -> Tensor:
    """In the units of the model's posterior; infinite if it has observed nothing."""
    if isinstance(model, Surrogate):
        return model.snapshot().incumbent.squeeze(-1)
    if getattr(model, "train_targets", None) is None:
        raise ValueError(f"{type(model).__name__} has no train_targets to take the lowest from; pass best_f")
    targets = model.train_targets.detach().unsqueeze(-1)
    if getattr(model, "outcome_transform", None) is not None:
        targets = model.outcome_transform.untransform(targets, X=model.train_inputs[0])[0]
    return targets.squeeze(-1).amin(-1)


class _Minimising(AcquisitionFunction):
    X_pending: Tensor | None

    def __init__(self, model: Model) -> None:
        if model.num_outputs != 1:
            raise ValueError(f"model must have one output, got {model.num_outputs}")
        super().__init__(model)
        self.X_pending = None

    def _tensor(self, name: str, value: Any) -> Tensor:
        """``value`` with the model's device and dtype."""
        tensor = as_float64(name, value)
        like = next(self.model.parameters(), None)
        return tensor if like is None else moved(tensor, like.device).to(like.dtype)

    def _table(self, name: str, value: Any) -> tuple[Tensor, Tensor]:
        """The finite rows of an ``(m, d)`` table, and their indices in it."""
        table = self._tensor(name, value).detach()
        if table.ndim != 2:
            raise ValueError(f"{name} must have shape (m, d), got {list(table.shape)}")
        index = table.isfinite().all(-1).nonzero().squeeze(-1)
        if len(index) == 0:
            raise ValueError(f"{name} has no finite row")
        return table[index], index

    def _marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation ``(...)`` at ``(..., 1, d)``."""
        if isinstance(self.model, Surrogate):
            posterior = self.model.snapshot()
            points = self.model._query(X, posterior, allow_zero=True)
            mean, std = posterior.predict(points.flatten(0, -2))
            return mean.view(X.shape[:-2]), std.view(X.shape[:-2])
        latent: Any = self.model.posterior(X)
        return latent.mean[..., 0, 0], latent.variance[..., 0, 0].clamp_min(1e-30).sqrt()

    def _joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Mean ``(..., q)`` and covariance ``(..., q, q)`` at ``(..., q, d)``."""
        if isinstance(self.model, Surrogate):
            posterior = self.model.snapshot()
            projection = posterior.project(self.model._query(X, posterior, allow_zero=True))
            return projection.mean, projection.covariance(projection)
        latent: Any = self.model.posterior(X)
        return latent.distribution.mean, latent.distribution.covariance_matrix

    def set_X_pending(self, X_pending: Any = None) -> None:
        if X_pending is None or len(X_pending) == 0:
            self.X_pending = None
        else:
            self.X_pending = torch.atleast_2d(self._tensor("X_pending", X_pending)).detach().clone()

    def _belief_for_batch(self, choices: Any, q: int, unique: bool) -> tuple[Belief, Tensor]:
        """The belief over the finite choices followed by the pending points, and those choices' indices."""
        table, index = self._table("choices", choices)
        checks.integer("q", q, 1, min(len(table), greedy.MAX_BATCH) if unique else greedy.MAX_BATCH)
        points = table if self.X_pending is None else torch.cat([table, self.X_pending])
        return Belief.from_model(self.model, points), index


class _OnePoint(_Minimising):
    def set_X_pending(self, X_pending: Any = None) -> None:
        if X_pending is not None and len(X_pending):
            raise UnsupportedError(
                f"{type(self).__name__} scores one point at a time; use qExpectedImprovement or Gibbon for "
                "batches and pending points"
            )


class _Improvement(_Minimising):
    best_f: Tensor

    def __init__(self, model: Model, best_f: float | Tensor | None = None) -> None:
        super().__init__(model)
        best = _lowest_observation(model) if best_f is None else self._tensor("best_f", best_f)
        if best_f is not None and not best.isfinite().all():
            raise ValueError(f"best_f must be finite, got {best_f}")
        if isinstance(model, Surrogate) and best_f is None and model.snapshot().size == 0:
            raise ValueError("the model has no observation to improve on; observe one, or pass best_f")
        self.register_buffer("best_f", best)


class ExpectedImprovement(_OnePoint, _Improvement):
    """Expected improvement below ``best_f``, by default the lowest observation."""

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        return formulas.expected_improvement(*self._marginals(X), self.best_f)


class LogExpectedImprovement(_OnePoint, _Improvement):
    """The log of `ExpectedImprovement`, which keeps a gradient where that underflows."""

    _log = True

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        return formulas.log_expected_improvement(*self._marginals(X), self.best_f)


class qExpectedImprovement(_Improvement):
    """Monte Carlo expected improvement of the lowest of q points and the pending ones, jointly."""

    def __init__(
        self,
        model: Model,
        best_f: float | Tensor | None = None,
        X_pending: Tensor | None = None,
        *,
        n_samples: int = 512,
        seed: int = 0,
    ) -> None:
        super().__init__(model, best_f)
        self.n_samples = checks.integer("n_samples", n_samples, 1, MAX_SAMPLES)
        self.seed = checks.integer("seed", seed)
        self.set_X_pending(X_pending)

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        if self.X_pending is not None:
            # Pending points come first, so that their samples are the same for every candidate.
            X = torch.cat([self.X_pending.expand(*X.shape[:-2], -1, -1), X], -2)
        mean, covariance = self._joint(X)
        normals = sobol_normals(self.n_samples, mean.shape[-1], self.seed, mean)
        prior_variance = getattr(self.model, "amplitude", 0.0) ** 2
        return formulas.q_expected_improvement(mean, covariance, self.best_f.unsqueeze(-1), normals, prior_variance)

    @torch.no_grad()
    def select(self, choices: Any, q: int, unique: bool = True) -> tuple[Tensor, Tensor]:
        """Greedily pick q rows of an ``(m, d)`` table: their indices, and the joint q-EI after each pick."""
        belief, index = self._belief_for_batch(choices, q, unique)
        normals = sobol_normals(self.n_samples, len(belief) - len(index) + q, self.seed, belief.mean)
        picks, values = greedy.pick_by_q_ei(
            belief, self.best_f, normals, torch.zeros_like(index, dtype=torch.bool), q, unique
        )
        return index[picks], values


class _Information(_Minimising):
    minima: Tensor

    def __init__(
        self,
        model: Model,
        candidate_set: Any,
        X_pending: Tensor | None = None,
        *,
        best_f: float | None = None,
        n_samples: int = 64,
        seed: int | None = None,
    ) -> None:
        super().__init__(model)
        table = self._table("candidate_set", candidate_set)[0]
        count = checks.integer("n_samples", n_samples, 1, MAX_SAMPLES)
        rng = np.random.default_rng(getattr(model, "version", 0) if seed is None else seed)
        has_data = isinstance(model, Surrogate) or getattr(model, "train_targets", None) is not None
        cap = _lowest_observation(model) if has_data else table.new_full((), math.inf)
        if best_f is not None:
            cap = table.new_full((), checks.finite("best_f", best_f))
        with torch.no_grad():
            self.register_buffer("minima", self._draw_minima(table, cap, count, rng))
        self.set_X_pending(X_pending)

    def _draw_minima(self, table: Tensor, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        raise NotImplementedError


class MaxValueEntropy(_Information):
    """Max-value entropy search, with minima from independent draws over ``candidate_set``.

    Pending points reduce the variance as if they had been observed, and leave the mean alone.
    """

    def _draw_minima(self, table: Tensor, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        return independent_minima(*self._marginals(table.unsqueeze(-2)), cap, count, rng)

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        if self.X_pending is None:
            return formulas.max_value_entropy(*self._marginals(X), self.minima)
        X = torch.cat([self.X_pending.expand(*X.shape[:-2], -1, -1), X], -2)
        mean, covariance = self._joint(X)
        variance = covariance.diagonal(dim1=-2, dim2=-1)
        noise_var = noise_variance(self.model, X, variance)
        last_pivot = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise_var)).L[..., -1, -1]
        remaining = torch.maximum(last_pivot.square() - noise_var[..., -1], 1e-12 * noise_var[..., -1])
        return formulas.max_value_entropy(mean[..., -1], remaining.sqrt(), self.minima)


class Gibbon(_Information):
    """GIBBON for a batch of any size, with minima from joint draws over ``candidate_set``.

    With pending points, the value is what the batch adds to theirs.
    """

    def _draw_minima(self, table: Tensor, cap: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        return joint_minima(Belief.from_model(self.model, table), cap, count, rng)

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        q = X.shape[-2]
        if self.X_pending is not None:
            X = torch.cat([self.X_pending.expand(*X.shape[:-2], -1, -1), X], -2)
        mean, covariance = self._joint(X)
        variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(1e-300)
        noise_var = noise_variance(self.model, X, variance)
        own = (mean[..., -q:], variance[..., -q:], noise_var[..., -q:])
        repulsion = formulas.gibbon_repulsion(covariance, noise_var)[..., -q:]
        return (formulas.gibbon_information(*own, self.minima) + repulsion).sum(-1)

    @torch.no_grad()
    def select(self, choices: Any, q: int, unique: bool = True) -> tuple[Tensor, Tensor]:
        """Greedily pick q rows of an ``(m, d)`` table: their indices, and what each pick adds."""
        belief, index = self._belief_for_batch(choices, q, unique)
        each_row = greedy.Choices.each_row(len(index), 1 if unique else math.inf, belief.mean)
        pending = torch.arange(len(index), len(belief), device=index.device)
        score = greedy.gibbon_score(belief, self.minima)
        picks, values = greedy.pick_greedily(belief, score, each_row, q, pending)
        return index[picks], values
