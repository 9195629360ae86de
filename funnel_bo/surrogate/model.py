"""FunnelModel: observations in, decisions out."""

from collections.abc import Collection, Hashable
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, as_float64, bookkeeping, moved
from funnel_bo.acquisition import formulas
from funnel_bo.acquisition.assignment import Assignment
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.minima import MAX_SAMPLES, independent_minima
from funnel_bo.acquisition.table import Candidates, Table, distinct_rows
from funnel_bo.gp.compression import FunnelCompression, choose_pivots
from funnel_bo.gp.exact import GrowingGP
from funnel_bo.gp.fitting import fitted_hyperparameters
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.posterior import Posterior

_FORMAT = storage.Format("FunnelModel")


class FunnelModel(GrowingGP):
    """An exact GP of the lowest energy found at each morphology; also a GPyTorch and a BoTorch model.

    Descriptors are compositions (counts or shares) under the default Hellinger metric. ``amplitude`` and
    ``noise`` are standard deviations in energy units. Queries take ``(..., d)`` and return ``(...)``.
    """

    def __init__(
        self,
        length_scale: float = 0.15,
        amplitude: float = 20.0,
        noise: float = 0.01,
        *,
        metric: str = "hellinger",
        device: Device | None = None,
    ) -> None:
        super().__init__(metric, Hyperparameters(length_scale, amplitude, noise), device)

    @classmethod
    def new_euclidean(cls, *hyperparameters: float, **options: Any) -> Self:
        """A model for descriptors that are not compositions; it takes the constructor's arguments."""
        return cls(*hyperparameters, metric="euclidean", **options)

    def __len__(self) -> int:
        return self._posterior.size

    def extra_repr(self) -> str:
        return f"{len(self)} observations, {self.metric}, {self.hyperparameters}"

    @property
    def is_empty(self) -> bool:
        return len(self) == 0

    @property
    def incumbent(self) -> float | None:
        """The lowest energy held."""
        posterior = self._posterior
        return posterior.incumbent.item() if posterior.size else None

    def observe(self, x: Any, y: Any) -> None:
        """Add one descriptor and its energy, or ``(n, d)`` and ``(n,)``.

        A descriptor already held keeps the lower energy. Rows that are not finite are dropped.
        """
        descriptors, energies = as_float64("x", x), as_float64("y", y)
        if descriptors.shape[:1] == (0,) and energies.numel() == 0:
            return
        if descriptors.ndim == 0 or energies.shape not in (rows := descriptors.shape[:-1], (*rows, 1)):
            raise ValueError(
                f"y must hold one energy for each row of x, got shapes {list(descriptors.shape)} for x and "
                f"{list(energies.shape)} for y"
            )
        self._observe(descriptors.reshape(rows.numel(), descriptors.shape[-1]), energies.reshape(-1))

    # Predictions

    def predict(self, x: Any) -> tuple[Tensor, Tensor]:
        """The latent mean and standard deviation."""
        return self._predict(x, self.snapshot())

    def _predict(self, x: Any, posterior: Posterior) -> tuple[Tensor, Tensor]:
        points = self._query(x, posterior)
        if points.ndim == 2:
            return posterior.predict(points)
        mean, std = posterior.predict(points.reshape(-1, points.shape[-1]))
        return mean.view(points.shape[:-1]), std.view(points.shape[:-1])

    def similarity(self, a: Any, b: Any) -> Tensor:
        """The kernel's value between descriptors; leading axes broadcast."""
        posterior = self.snapshot()
        first, second = (self._query(x, posterior) for x in self._pair(a, b))
        settings = posterior.hyperparameters
        return settings.amplitude**2 * posterior.kernel.paired(first, second, settings.length_scale)

    def predictive_observation_correlation(self, a: Any, b: Any) -> Tensor:
        """The latent covariance over the root of the two noisy variances; leading axes broadcast."""
        posterior = self.snapshot()
        first, second = (posterior.project(self._query(x, posterior).unsqueeze(-2)) for x in self._pair(a, b))
        noise_share = posterior.hyperparameters.noise_share
        scale = ((first.variance_share + noise_share) * (second.variance_share + noise_share)).sqrt()
        return (first.covariance_share(second).squeeze(-1) / scale).squeeze(-1)

    @staticmethod
    def _pair(a: Any, b: Any) -> tuple[Tensor, Tensor]:
        first, second = as_float64("a", a), as_float64("b", b)
        axes = zip(first.shape[::-1], second.shape[::-1], strict=False)
        if first.shape[-1:] != second.shape[-1:] or any(i != j and 1 not in (i, j) for i, j in axes):
            raise ValueError(
                f"a and b need one width and leading axes that broadcast, got shapes {list(first.shape)} and "
                f"{list(second.shape)}"
            )
        return first, second

    # Acquisitions

    def expected_improvement(self, x: Any) -> Tensor:
        """Expected improvement below the incumbent; infinite on an empty model."""
        posterior = self.snapshot()
        return formulas.expected_improvement(*self._predict(x, posterior), posterior.incumbent[0])

    def log_expected_improvement(self, x: Any) -> Tensor:
        """The log of `expected_improvement`, which still ranks points where that underflows."""
        posterior = self.snapshot()
        return formulas.log_expected_improvement(*self._predict(x, posterior), posterior.incumbent[0])

    def max_expected_improvement_at_data(self) -> Tensor:
        """The largest EI over the observed sites, in O(n); infinite on an empty model.

        It settles near 0.4 of the noise almost at once and says nothing of unseen funnels, so never stop
        a search on it alone.
        """
        posterior = self.snapshot()
        if posterior.size == 0:
            return posterior.incumbent[0].clone()
        return formulas.expected_improvement(*posterior.at_data(), posterior.incumbent)[: posterior.size].max()

    @torch.no_grad()
    def sample_minima(self, extras: Any, n_samples: int) -> Tensor:
        """``(n_samples,)`` minima over independent draws at the observed sites and the descriptors
        ``extras``, capped at the incumbent. They repeat until `version` changes."""
        count = checks.integer("n_samples", n_samples, 0, MAX_SAMPLES)
        posterior = self.snapshot()
        mean, std = (part[: posterior.size] for part in posterior.at_data())
        if extras is not None and len(extras):
            more_mean, more_std = self._predict(extras, posterior)
            mean, std = torch.cat([mean, more_mean.flatten()]), torch.cat([std, more_std.flatten()])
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
            return posterior.energies.new_zeros(())
        projection = posterior.project(torch.atleast_2d(self._query(points, posterior)))
        noise_var = torch.full_like(projection.mean, posterior.hyperparameters.noise_var)
        information = formulas.gibbon_information(projection.mean, projection.variance, noise_var, self._minima(minima))
        return (information + formulas.gibbon_repulsion(projection.covariance(projection), noise_var)).sum(-1)

    def _minima(self, minima: Any) -> Tensor:
        return moved(as_float64("minima", minima).flatten(), self.device)

    # Assignment: candidates are (source id, descriptor) pairs, and the result is a list of source ids.

    def _read_table(self, candidates: Candidates, q: int) -> tuple[Posterior, Table, Tensor, int]:
        q = checks.integer("q", q, 0, MAX_BATCH)
        posterior, table = self.snapshot(), Table.read(candidates)
        points = torch.from_numpy(table.descriptors)
        if len(table):
            self._check_width(points, posterior)
            posterior.kernel.check(points)
        return posterior, table, points, q if len(table) else 0

    @staticmethod
    def _predict_table(posterior: Posterior, points: Tensor) -> tuple[Tensor, Tensor]:
        distinct, rows = (moved(part, posterior.device) for part in distinct_rows(points, posterior.kernel))
        mean, std = posterior.predict(distinct)
        return mean[rows], std[rows]

    def assign_by_mean(self, candidates: Candidates, q: int) -> list[Hashable]:
        """q copies of the source with the lowest posterior mean."""
        posterior, table, points, q = self._read_table(candidates, q)
        return [table.sources[int(self._predict_table(posterior, points)[0].argmin())]] * q if q else []

    def assign_q_ei(self, candidates: Candidates, q: int) -> list[Hashable]:
        """Rank the rows by expected improvement and cycle through them."""
        posterior, table, points, q = self._read_table(candidates, q)
        order = list(range(len(table)))
        if q and posterior.size:
            scores = formulas.log_expected_improvement(*self._predict_table(posterior, points), posterior.incumbent)
            order = scores.argsort(descending=True, stable=True)[:q].tolist()
        return [table.sources[order[slot % len(order)]] for slot in range(q)]

    def assign_gibbon(
        self, candidates: Candidates, q: int, max_family_size: int | None = None, minimum_samples: int = 64
    ) -> list[Hashable]:
        """Maximise `gibbon_batch` greedily, with ``minimum_samples`` minima drawn jointly over the table.

        A row may be picked again, but no source more than ``max_family_size`` times; the result is short
        only when the caps run out. Ties go to the source with fewer picks.
        """
        cap = None if max_family_size is None else checks.integer("max_family_size", max_family_size)
        n_minima = checks.integer("minimum_samples", minimum_samples, 0, MAX_SAMPLES)
        posterior, table, points, q = self._read_table(candidates, q)
        if q == 0:
            return []
        assignment = Assignment(posterior, points, "gibbon", n_minima, posterior.version)
        return [table.sources[row] for row in assignment.pick(table, q, cap, [], {})[0]]

    # Upkeep

    def compress(self, maximum_rank: int) -> FunnelCompression:
        """Keep at most ``maximum_rank`` observations: the lowest, then those that the rest explain least."""
        maximum_rank = checks.integer("maximum_rank", maximum_rank, 1)
        with self._lock, bookkeeping():
            posterior = self.snapshot()
            pivots, report = choose_pivots(posterior, maximum_rank)
            if report.retained_rank < report.input_count:
                self._replace_observations(*(part[pivots] for part in posterior.observations()))
            return report

    def fit_hyperparameters(self, keep: Collection[str] = ()) -> Self:
        """Set the length scale, amplitude and noise by marginal likelihood with weak priors, except those
        named in ``keep``."""
        kept = [checks.one_of("hyperparameter", name, ("length_scale", "amplitude", "noise")) for name in keep]
        with self._lock, bookkeeping():
            self._configure(**asdict(fitted_hyperparameters(self._posterior, self.hyperparameters, kept)))
        return self

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, self._stored_state())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        state = storage.load(path, _FORMAT)
        model = cls(metric=state["metric"], device=device)
        model._restore(state)
        return model
