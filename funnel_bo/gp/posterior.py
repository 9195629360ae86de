"""An immutable snapshot of the exact posterior, for one model or a batch of independent ones."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funnel_bo.gp.duplicates import merge_duplicates
from funnel_bo.gp.factor import Factor, padded
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import COORDINATE_SCALE, WIDE_SQUARED_RADIUS, DescriptorKernel, correlation, lifted
from funnel_bo.gp.projection import LEAST_VARIANCE_SHARE, Projection
from funnel_bo.gp.remembered import RememberedTable, is_worth_remembering

MAX_OBSERVATIONS = 20_000
_APPEND_ROWS = 512
# Kernel entries per chunk of queries: small enough for a CPU's cache, large enough to fill a GPU.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**26
_LEAST_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Posterior:
    """Leading axes ``...`` are empty for one model and ``(n_models,)`` for a batch.

    Per-site tensors are padded with zeros to the factor's capacity. Methods return new snapshots.
    """

    kernel: type[DescriptorKernel]
    hyperparameters: Hyperparameters
    descriptors: Tensor  # (..., capacity, d), as observed; d is 0 until the first observation
    energies: Tensor  # (..., capacity)
    counts: Tensor  # (...)
    size: int  # the largest count
    origin: Tensor  # (d,); coordinates are taken from here, which keeps them small
    sites: Tensor  # (..., capacity, d + 2), lifted coordinates
    wide: bool
    factor: Factor
    prior_mean: Tensor  # (..., 1)
    incumbent: Tensor  # (..., 1); infinite without observations
    whitened_residuals: Tensor  # (..., capacity); L^-1 (y - prior mean)
    alpha: Tensor  # (..., capacity); K^-1 (y - prior mean), at unit amplitude
    version: int = 0

    @staticmethod
    def empty(
        kernel: type[DescriptorKernel],
        hyperparameters: Hyperparameters,
        batch_shape: tuple[int, ...],
        device: torch.device,
        width: int = 0,
    ) -> "Posterior":
        none = torch.zeros(*batch_shape, 0, dtype=torch.float64, device=device)
        return Posterior(
            kernel=kernel,
            hyperparameters=hyperparameters,
            descriptors=none.new_zeros(*none.shape, width),
            energies=none,
            counts=none.new_zeros(batch_shape, dtype=torch.long),
            size=0,
            origin=none.new_zeros(width),
            sites=none.new_zeros(*none.shape, width + 2),
            wide=True,
            factor=Factor.empty(none),
            prior_mean=none.new_full((*batch_shape, 1), hyperparameters.prior_mean or 0.0),
            incumbent=none.new_full((*batch_shape, 1), math.inf),
            whitened_residuals=none,
            alpha=none,
        )

    @property
    def device(self) -> torch.device:
        return self.energies.device

    @property
    def width(self) -> int:
        return self.descriptors.shape[-1]

    def cleared(self, width: int = 0) -> "Posterior":
        return Posterior.empty(self.kernel, self.hyperparameters, self.counts.shape, self.device, width)

    # Changing the observations

    def observe(self, descriptors: Tensor, energies: Tensor) -> "Posterior":
        """Take in ``(..., k, d)`` descriptors and ``(..., k)`` energies; ``self`` if nothing changes."""
        posterior = self
        for start in range(0, energies.shape[-1], _APPEND_ROWS):
            rows = slice(start, start + _APPEND_ROWS)
            posterior = posterior._absorb(descriptors[..., rows, :], energies[..., rows])
        return self if posterior is self else posterior.reweighted()

    def _absorb(self, descriptors: Tensor, energies: Tensor) -> "Posterior":
        usable = descriptors.isfinite().all(-1) & energies.isfinite()
        descriptors = torch.where(usable.unsqueeze(-1), descriptors, 1.0)
        base = self
        if self.size == 0:
            embedded = self.kernel.embed(descriptors) * usable.unsqueeze(-1)
            origin = embedded.flatten(0, -2).sum(0) / usable.sum().clamp_min(1)
            base = replace(self.cleared(descriptors.shape[-1]), origin=origin, wide=False)
        held, new = (self.kernel.normalise(rows) for rows in (base.descriptors, descriptors))
        lowered, energies, fresh = merge_duplicates(held, base.energies, base.factor.live, new, energies, usable)
        coordinates = base.coordinates(descriptors)
        gained = fresh.sum(-1)
        facts = [
            gained.max(),
            (base.counts + gained).max(),
            (lowered < base.energies).any(),
            (fresh & (coordinates.square().sum(-1) > WIDE_SQUARED_RADIUS)).any(),
            self.kernel.refused(descriptors).any(),
        ]
        added, size, any_lowered, wide, any_refused = torch.stack(facts).tolist()  # the one wait
        if any_refused:
            self.kernel.check(descriptors)
        if not added:
            return replace(self, energies=lowered) if any_lowered else self
        if size > MAX_OBSERVATIONS:
            raise ValueError(too_many_observations(size))

        if energies.shape[-1] > 1:
            order = torch.argsort(~fresh, dim=-1, stable=True)[..., :added]
            energies, fresh = energies.gather(-1, order), fresh.gather(-1, order)
            descriptors, coordinates = (
                rows.take_along_dim(order.unsqueeze(-1), -2) for rows in (descriptors, coordinates)
            )
        base = replace(base, energies=lowered, wide=base.wide or bool(wide))
        return base._append(descriptors, coordinates, energies, fresh, size)

    def _append(
        self, descriptors: Tensor, coordinates: Tensor, energies: Tensor, fresh: Tensor, size: int
    ) -> "Posterior":
        added = energies.shape[-1]
        slots = self.counts.unsqueeze(-1) + torch.arange(added, device=self.device)
        coordinates = coordinates * fresh.unsqueeze(-1)
        sites = lifted(coordinates)
        block = correlation(coordinates, sites, self.wide)
        block.diagonal(dim1=-2, dim2=-1).fill_(1 + self.hyperparameters.noise_share)
        cross = correlation(coordinates, self.sites, self.wide)
        factor = self.factor.extended(cross, block, slots, fresh.double(), self.size + added)

        def with_rows(table: Tensor, rows: Tensor) -> Tensor:
            return padded(table, factor.capacity, -2).scatter(-2, slots.unsqueeze(-1).expand_as(rows), rows)

        return replace(
            self,
            descriptors=with_rows(self.descriptors, descriptors),
            sites=with_rows(self.sites, sites),
            energies=padded(self.energies, factor.capacity).scatter(-1, slots, energies.where(fresh, 0.0)),
            counts=self.counts + fresh.sum(-1),
            size=size,
            factor=factor,
        )

    def reweighted(self) -> "Posterior":
        """Bring what depends on the energies and the prior mean up to date, in O(n^2)."""
        if self.size == 0:
            return self.cleared()
        live, fixed = self.factor.live, self.hyperparameters.prior_mean
        if fixed is None:
            prior_mean = (self.energies.sum(-1) / self.counts.clamp_min(1)).unsqueeze(-1)
        else:
            prior_mean = torch.full_like(self.prior_mean, fixed)
        whitened = self.factor.whiten((self.energies - prior_mean).unsqueeze(-2))
        return replace(
            self,
            prior_mean=prior_mean,
            incumbent=self.energies.where(live.bool(), math.inf).amin(-1, keepdim=True),
            whitened_residuals=whitened.squeeze(-2),
            alpha=self.factor.solve_transposed(whitened).squeeze(-2),
        )

    def observations(self) -> tuple[Tensor, Tensor]:
        """``(..., size, d)`` descriptors and ``(..., size)`` energies, NaN where a model has fewer."""
        energies = self.energies.where(self.factor.live.bool(), math.nan)
        return self.descriptors[..., : self.size, :], energies[..., : self.size]

    def with_hyperparameters(self, hyperparameters: Hyperparameters) -> "Posterior":
        old, changed = self.hyperparameters, replace(self, hyperparameters=hyperparameters)
        if (old.length_scale, old.noise_share) == (hyperparameters.length_scale, hyperparameters.noise_share):
            return changed.reweighted()
        return changed.cleared().observe(*self.observations())

    # Queries

    def coordinates(self, descriptors: Tensor) -> Tensor:
        scale = COORDINATE_SCALE / self.hyperparameters.length_scale
        return (self.kernel.embed(descriptors) - self.origin) * scale

    def project(self, descriptors: Tensor) -> Projection:
        """The posterior at ``(..., m, d)`` points. One model takes any leading axes."""
        if self.size == 0 and self.width == 0:
            return self.cleared(descriptors.shape[-1]).project(descriptors)
        coordinates = self.coordinates(descriptors)
        cross = correlation(coordinates, self.sites, self.wide)
        if self.counts.ndim:
            whitened = self.factor.whiten(cross)
            shift = (whitened @ self.whitened_residuals.unsqueeze(-1)).squeeze(-1)
        else:
            # One solve for all the points; broadcasting would copy the factor for each leading index.
            whitened = self.factor.whiten(cross.flatten(0, -2)).view(cross.shape)
            shift = whitened @ self.whitened_residuals
        amplitude = self.hyperparameters.amplitude
        return Projection(coordinates, whitened, shift + self.prior_mean, amplitude, self.wide)

    def project_table(self, descriptors: Tensor) -> Projection:
        """`project` for one model and an ``(m, d)`` table, without its full-size temporaries or a graph."""
        rows = self._chunk_shape(len(descriptors))[1]
        if len(descriptors) <= rows or self.size == 0:
            return self.project(descriptors)
        whitened = descriptors.new_empty(len(descriptors), self.factor.capacity)
        mean = descriptors.new_empty(len(descriptors))
        for start in range(0, len(descriptors), rows):
            part = self.project(descriptors[start : start + rows])
            whitened[start : start + rows], mean[start : start + rows] = part.whitened, part.mean
        return replace(part, coordinates=self.coordinates(descriptors), whitened=whitened, mean=mean)

    def predict(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation ``(..., m)`` at ``(m, d)`` or ``(n_models, m, d)``, in chunks."""
        if is_worth_remembering(descriptors, self.factor) and (again := self._predict_again(descriptors)) is not None:
            return again
        n_rows, n_models = descriptors.shape[-2], self.counts.numel()
        models, rows = self._chunk_shape(n_rows)
        if n_rows <= rows and n_models <= models:
            projection = self.project(descriptors)
            return projection.mean, projection.std
        # Writing into one output keeps small results from pinning freed chunks in the allocator.
        mean, std = (descriptors.new_empty(*self.counts.shape, n_rows) for _ in range(2))
        for first in range(0, n_models, models):
            group = slice(first, first + models) if self.counts.ndim else slice(None)
            members = self._members(group) if self.counts.ndim else self
            table = descriptors[group] if descriptors.ndim == 3 else descriptors
            for start in range(0, n_rows, rows):
                part = slice(start, start + rows)
                projection = members.project(table[..., part, :])
                mean[group][..., part], std[group][..., part] = projection.mean, projection.std
        return mean, std

    def _predict_again(self, descriptors: Tensor) -> tuple[Tensor, Tensor] | None:
        """None unless this table was the last to be predicted, with fewer observations."""
        tables = self.factor.tables
        try:
            table = tables.pop()
        except IndexError:
            table = None
        if table is None or not torch.equal(table.descriptors, descriptors) or (table.counts > self.counts).any():
            table = RememberedTable(descriptors.clone(), self.counts)
        prediction = None
        if table.whitened is not None or not torch.equal(table.counts, self.counts):
            coordinates = self.coordinates(descriptors)
            whitened, explained = table.catch_up(
                self.factor, self.counts, lambda rows: correlation(coordinates, self.sites[..., rows, :], self.wide).mT
            )
            mean = (self.whitened_residuals.unsqueeze(-2) @ whitened).squeeze(-2) + self.prior_mean
            prediction = mean, self.hyperparameters.amplitude * (1 - explained).clamp_min(LEAST_VARIANCE_SHARE).sqrt()
        tables[:] = [table]
        return prediction

    def at_data(self) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation ``(..., capacity)`` at the sites, in O(n); padding is meaningless."""
        share = self.hyperparameters.noise_share
        mean = torch.add(self.energies, self.alpha, alpha=-share)
        # sigma^2 - sigma^4 diag(K^-1), in units of sigma^2.
        remaining = torch.rsub(self.factor.inverse_diagonal, 1, alpha=share).clamp_min_(1e-16)
        return mean, remaining.sqrt_().mul_(math.sqrt(self.hyperparameters.noise_var))

    def _chunk_shape(self, n_rows: int) -> tuple[int, int]:
        budget = _CPU_CHUNK if self.energies.is_cpu else _ACCELERATOR_CHUNK
        per_row = self.factor.capacity + self.width + 1
        rows = max(budget // per_row, _LEAST_CHUNK_ROWS)
        return max(budget // (per_row * max(min(rows, n_rows), 1)), 1), rows

    def _members(self, group: slice) -> "Posterior":
        factor = self.factor
        per_model = ("descriptors", "energies", "counts", "sites", "prior_mean", "whitened_residuals")
        return replace(
            self,
            factor=Factor(factor.lower[group], factor.live[group], factor.inverse_diagonal[group], []),
            **{name: getattr(self, name)[group] for name in per_model},
        )


def too_many_observations(count: int) -> str:
    return (
        f"a model holds at most {MAX_OBSERVATIONS:,} observations, got {count:,}; "
        "call compress(), or use a Coordinator, which does"
    )
