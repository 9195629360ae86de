"""Predictions and acquisition values, written once for one model and for a batch of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.candidates import Candidates
from funnel_bo._support.tensors import as_float64, moved
from funnel_bo.acquisition import formulas
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.minima import MAX_SAMPLES, independent_minima
from funnel_bo.acquisition.normals import sobol_normals
from funnel_bo.acquisition.table import Table, distinct_rows
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.projection import Projection
from funnel_bo.gp.surrogate import Surrogate


def _incumbent(posterior: Posterior) -> Tensor:
    """Shaped to broadcast against any query's result."""
    return posterior.incumbent if posterior.counts.ndim else posterior.incumbent[0]


def max_expected_improvement_at_data(posterior: Posterior) -> Tensor:
    if posterior.size == 0:
        return posterior.incumbent.squeeze(-1).clone()
    at_sites = formulas.expected_improvement(*posterior.at_data(), posterior.incumbent)
    if not posterior.counts.ndim:
        return at_sites[: posterior.size].max()
    return at_sites.where(posterior.factor.live.bool(), 0.0).amax(-1).where(posterior.counts > 0, torch.inf)


class Scoring(Surrogate):
    """One model takes ``(..., d)`` and returns ``(...)``. A batch takes an ``(m, d)`` table for all or
    ``(n_models, m, d)``, and returns ``(n_models, m)``; its ``minima`` are ``(k,)`` or ``(n_models, k)``."""

    def _points(self, x: Any, posterior: Posterior) -> Tensor:
        points = self._query(x, posterior)
        models = posterior.counts.shape
        if models and (points.shape[:-2] not in ((), models) or points.ndim < 2):
            raise ValueError(f"x must have shape (m, d) or ({models[0]}, m, d), got {list(points.shape)}")
        return points

    def _minima(self, minima: Any) -> Tensor:
        values = moved(as_float64("minima", minima), self.device)
        models = self._posterior.counts.shape
        if not models or values.ndim < 2:
            return values.flatten()
        if values.shape[:-1] != models:
            raise ValueError(f"minima must have shape (k,) or ({models[0]}, k), got {list(values.shape)}")
        return values

    def predict(self, x: Any) -> tuple[Tensor, Tensor]:
        """The latent mean and standard deviation."""
        return self._predict(x, self.snapshot())

    def _predict(self, x: Any, posterior: Posterior) -> tuple[Tensor, Tensor]:
        points = self._points(x, posterior)
        if points.ndim == 2 or posterior.counts.ndim:
            return posterior.predict(points)
        mean, std = posterior.predict(points.reshape(-1, points.shape[-1]))
        return mean.view(points.shape[:-1]), std.view(points.shape[:-1])

    def similarity(self, a: Any, b: Any) -> Tensor:
        """The kernel's value between descriptors; leading axes broadcast."""
        posterior = self.snapshot()
        first, second = (posterior.coordinates(points) for points in self._pair(a, b, posterior))
        values = posterior.hyperparameters.amplitude**2 * torch.exp2(-(first - second).square().sum(-1))
        return values.expand(len(posterior.counts), -1) if posterior.counts.ndim else values

    def predictive_observation_correlation(self, a: Any, b: Any) -> Tensor:
        """The latent covariance over the root of the two noisy variances; leading axes broadcast."""
        posterior = self.snapshot()
        pair = self._pair(a, b, posterior)
        first, second = (posterior.project(torch.atleast_2d(points)) for points in pair)
        prior = torch.exp2(-(first.coordinates - second.coordinates).square().sum(-1))
        noise_share = posterior.hyperparameters.noise_share
        scale = ((first.variance_share + noise_share) * (second.variance_share + noise_share)).sqrt()
        correlation = (prior - torch.einsum("...n,...n->...", first.whitened, second.whitened)) / scale
        return correlation[0] if pair[0].ndim == pair[1].ndim == 1 else correlation

    def _pair(self, a: Any, b: Any, posterior: Posterior) -> tuple[Tensor, Tensor]:
        first = as_float64("a", a)
        second = as_float64("b", b)
        axes = zip(first.shape[::-1], second.shape[::-1], strict=False)
        if first.shape[-1:] != second.shape[-1:] or any(i != j and 1 not in (i, j) for i, j in axes):
            raise ValueError(
                f"a and b need one width and leading axes that broadcast, got shapes {list(first.shape)} and "
                f"{list(second.shape)}"
            )
        return self._points(first, posterior), self._points(second, posterior)

    def expected_improvement(self, x: Any) -> Tensor:
        """Expected improvement below the incumbent; infinite on an empty model."""
        posterior = self.snapshot()
        return formulas.expected_improvement(*self._predict(x, posterior), _incumbent(posterior))

    def log_expected_improvement(self, x: Any) -> Tensor:
        """The log of `expected_improvement`, which still ranks points where that underflows."""
        posterior = self.snapshot()
        return formulas.log_expected_improvement(*self._predict(x, posterior), _incumbent(posterior))

    def q_expected_improvement(self, batch: Any, n_samples: int = 512, seed: int = 0) -> Tensor:
        """The Monte Carlo expected improvement of the lowest of ``(..., q, d)`` points, jointly."""
        count = checks.integer("n_samples", n_samples, 1, MAX_SAMPLES)
        seed = checks.integer("seed", seed)
        posterior = self.snapshot()
        joint = self._joint(batch, posterior)
        normals = sobol_normals(count, joint.mean.shape[-1], seed, joint.mean)
        best = _incumbent(posterior)
        return formulas.q_expected_improvement(joint.mean, joint.covariance(joint), best, normals, joint.amplitude**2)

    def _joint(self, batch: Any, posterior: Posterior) -> Projection:
        return posterior.project(torch.atleast_2d(self._points(batch, posterior)))

    def max_expected_improvement_at_data(self) -> Tensor:
        """The largest EI over the observed sites, in O(n); infinite on an empty model.

        It settles near 0.4 of the noise almost at once and says nothing of unseen funnels, so never stop
        a search on it alone.
        """
        return max_expected_improvement_at_data(self.snapshot())

    @torch.no_grad()
    def sample_minima(self, extras: Any, n_samples: int) -> Tensor:
        """``n_samples`` minima over independent draws at the observed sites and the descriptors ``extras``, capped
        at the incumbent. They repeat until `version` changes."""
        count = checks.integer("n_samples", n_samples, 0, MAX_SAMPLES)
        posterior = self.snapshot()
        mean, std = posterior.at_data()
        mean = mean.where(posterior.factor.live.bool(), torch.nan)
        marginals = [part[..., : posterior.size] for part in (mean, std)]
        if extras is not None and len(extras):
            more = (part.reshape(*posterior.counts.shape, -1) for part in self._predict(extras, posterior))
            marginals = [torch.cat(parts, -1) for parts in zip(marginals, more, strict=True)]
        mean, std = marginals
        return independent_minima(mean, std, posterior.incumbent, count, np.random.default_rng(posterior.version))

    def max_value_entropy(self, x: Any, minima: Any) -> Tensor:
        """Max-value entropy (Wang and Jegelka 2017), averaged over the finite ``minima``."""
        return formulas.max_value_entropy(*self.predict(x), self._minima(minima))

    def gibbon_information(self, x: Any, minima: Any) -> Tensor:
        """GIBBON's term for single points (Moss et al. 2021), averaged over the finite ``minima``."""
        posterior = self.snapshot()
        mean, std = self._predict(x, posterior)
        noise_var = posterior.hyperparameters.noise_var
        return formulas.gibbon_information(mean, std.square(), noise_var, self._minima(minima))

    def gibbon_batch(self, batch: Any, minima: Any) -> Tensor:
        """GIBBON for ``(..., q, d)`` batches: the singleton terms plus half the log determinant of the
        observations' correlation matrix."""
        posterior = self.snapshot()
        points = as_float64("batch", batch)
        if points.shape == (0,):
            return posterior.energies.new_zeros(posterior.counts.shape)
        joint = self._joint(points, posterior)
        noise_var = torch.zeros_like(joint.mean) + posterior.hyperparameters.noise_var
        information = formulas.gibbon_information(joint.mean, joint.variance, noise_var, self._minima(minima))
        return (information + formulas.gibbon_repulsion(joint.covariance(joint), noise_var)).sum(-1)

    # Assignment: candidates are (source id, descriptor) pairs, and the result is a list of source ids for each model.

    def _read_table(self, candidates: Candidates, q: int) -> tuple[Posterior, Table, Tensor, int]:
        q = checks.integer("q", q, 0, MAX_BATCH)
        posterior = self.snapshot()
        table = Table.read(candidates)
        points = torch.from_numpy(table.descriptors)
        if len(table):
            self._check_width(points, posterior)
            posterior.kernel.check(points)
        return posterior, table, points, q if len(table) else 0

    @staticmethod
    def _predict_table(posterior: Posterior, points: Tensor) -> tuple[Tensor, Tensor]:
        distinct, rows = (moved(part, posterior.device) for part in distinct_rows(points, posterior.kernel))
        mean, std = posterior.predict(distinct)
        return mean[..., rows], std[..., rows]

    def _sources(self, table: Table, rows: Tensor | None) -> list[Any]:
        """The sources of ``(..., q)`` rows, or of none, as nested lists."""
        picks = np.zeros((*self._posterior.counts.shape, 0), int) if rows is None else rows.cpu().numpy()
        return np.fromiter(table.sources, object, len(table))[picks].tolist()

    def assign_by_mean(self, candidates: Candidates, q: int) -> list[Any]:
        """q copies of the source with the lowest posterior mean."""
        posterior, table, points, q = self._read_table(candidates, q)
        if q == 0:
            return self._sources(table, None)
        lowest = self._predict_table(posterior, points)[0].argmin(-1, keepdim=True)
        return self._sources(table, lowest.repeat_interleave(q, -1))

    def assign_q_ei(self, candidates: Candidates, q: int) -> list[Any]:
        """Rank the rows by expected improvement and cycle through them."""
        posterior, table, points, q = self._read_table(candidates, q)
        if q == 0:
            return self._sources(table, None)
        scores = formulas.log_expected_improvement(*self._predict_table(posterior, points), posterior.incumbent)
        order = scores.argsort(dim=-1, descending=True, stable=True)
        return self._sources(table, order[..., torch.arange(q, device=order.device) % len(table)])

    def assign_gibbon(
        self, candidates: Candidates, q: int, max_family_size: int | None = None, minimum_samples: int = 64
    ) -> list[Any]:
        """Maximise `gibbon_batch` greedily, with ``minimum_samples`` minima drawn jointly over the table.

        A row may be picked again, but no source more than ``max_family_size`` times; the result is short
        only when the caps run out. Ties go to the source with fewer picks.
        """
        cap = None if max_family_size is None else checks.integer("max_family_size", max_family_size)
        n_minima = checks.integer("minimum_samples", minimum_samples, 0, MAX_SAMPLES)
        posterior, table, _, q = self._read_table(candidates, q)
        q = table.room(q, cap, {})
        return self._sources(table, self._gibbon_rows(posterior, table, q, cap, n_minima) if q else None)

    def _gibbon_rows(self, posterior: Posterior, table: Table, q: int, cap: int | None, n_minima: int) -> Tensor:
        raise NotImplementedError
