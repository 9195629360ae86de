"""An immutable snapshot of the exact posterior, for one model or a batch of independent ones."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funnel_bo._support.tensors import take_rows
from funnel_bo.gp.duplicates import find_sites
from funnel_bo.gp.factor import Factor, padded, with_members
from funnel_bo.gp.hyperparameters import NOISE_FLOOR, AnyHyperparameters, Hyperparameters
from funnel_bo.gp.kernels import COORDINATE_SCALE, WIDE_SQUARED_RADIUS, DescriptorKernel, correlation, lifted
from funnel_bo.gp.observations import Observations, add_up, keep_lowest, single_tallies, site_energies, site_variances
from funnel_bo.gp.projection import LEAST_VARIANCE_SHARE, Projection
from funnel_bo.gp.remembered import RememberedTable, is_worth_remembering

MAX_OBSERVATIONS = 20_000
_APPEND_ROWS = 512
# Factorising again costs about as much as changing the noise of one site in this many.
_SITES_PER_UPDATE = 128
# Kernel entries per chunk of queries: small enough for a CPU's cache, large enough to fill a GPU.
_CPU_CHUNK = 2**18
_ACCELERATOR_CHUNK = 2**26
_LEAST_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Posterior:
    """Leading axes ``...`` are empty for one model and ``(n_models,)`` for a batch.

    Per-site tensors are padded with zeros to the factor's capacity. Methods return new snapshots.
    """

    kernel: type[DescriptorKernel]
    repeats: str
    hyperparameters: AnyHyperparameters
    scale: float | Tensor  # from the kernel's embedding to coordinates
    descriptors: Tensor  # (..., capacity, d), as observed; d is 0 until the first observation
    energies: Tensor  # (..., capacity)
    tallies: Tensor | None  # (..., capacity, 6); see `Observations`
    counts: Tensor  # (...)
    alterations: Tensor  # (...); rises by one for each held site that `observe` alters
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
        repeats: str,
        hyperparameters: AnyHyperparameters,
        batch_shape: tuple[int, ...],
        device: torch.device,
        width: int = 0,
    ) -> "Posterior":
        none = torch.zeros(*batch_shape, 0, dtype=torch.float64, device=device)
        counts = none.new_zeros(batch_shape, dtype=torch.long)
        return Posterior(
            kernel=kernel,
            repeats=repeats,
            hyperparameters=hyperparameters,
            scale=COORDINATE_SCALE / hyperparameters.lengths(device),
            descriptors=none.new_zeros(*none.shape, width),
            energies=none,
            tallies=None,
            counts=counts,
            alterations=counts,
            size=0,
            origin=none.new_zeros(width),
            sites=none.new_zeros(*none.shape, width + 2),
            wide=True,
            factor=Factor.empty(none),
            prior_mean=hyperparameters.mean_given(none.new_zeros(*batch_shape, 1)),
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
        return Posterior.empty(self.kernel, self.repeats, self.hyperparameters, self.counts.shape, self.device, width)

    def observations(self) -> Observations:
        energies = self.energies.where(self.factor.live.bool(), math.nan)
        tallies = None if self.tallies is None else self.tallies[..., : self.size, :]
        return Observations(self.descriptors[..., : self.size, :], energies[..., : self.size], tallies)

    def noise_shares(self, tallies: Tensor | None) -> float | Tensor:
        """The noise variance of each site over the prior's variance."""
        settings = self.hyperparameters
        if tallies is None:
            return settings.noise_share
        return (site_variances(tallies, settings.noise_var) / settings.amplitude**2).clamp_min(NOISE_FLOOR**2)

    # Changing the observations

    def observe(self, descriptors: Tensor, energies: Tensor, noise: Tensor | None = None) -> "Posterior":
        """Take in ``(..., k, d)`` descriptors with ``(..., k)`` energies and noise; ``self`` if nothing changes."""
        posterior = self
        for start in range(0, energies.shape[-1], _APPEND_ROWS):
            rows = slice(start, start + _APPEND_ROWS)
            known = None if noise is None else noise[..., rows]
            posterior = posterior._absorb(descriptors[..., rows, :], energies[..., rows], known)
        return self if posterior is self else posterior.reweighted()

    def _started(self, descriptors: Tensor, usable: Tensor) -> "Posterior":
        """No sites yet, and the origin amid these rows."""
        embedded = self.embed(descriptors).where(usable.unsqueeze(-1), 0.0)
        origin = embedded.flatten(0, -2).sum(0) / usable.sum().clamp_min(1)
        return replace(self.cleared(descriptors.shape[-1]), origin=origin, wide=False)

    def _needs_tallies(self, noise: Tensor | None) -> bool:
        return self.tallies is not None or noise is not None or self.repeats == "mean"

    def _merged(
        self, rows: Observations, noise: Tensor | None, sites: Tensor, repeated: Tensor
    ) -> tuple["Posterior", Observations]:
        """The held sites and the new rows, with each repeat folded into its site."""
        energies = torch.cat([self.energies, rows.energies], -1)
        tallies = None
        if self._needs_tallies(noise):
            tallies = torch.cat([self._all_tallies(), single_tallies(rows.energies, noise)], -2)
        if tallies is None or self.repeats == "lowest":
            energies, tallies = keep_lowest(energies, tallies, sites)
        else:
            tallies = add_up(tallies, sites, repeated)
            energies = site_energies(tallies, self.hyperparameters.noise_var)
        lengths = [self.factor.capacity, sites.shape[-1]]
        held_energies, new_energies = energies.split(lengths, -1)
        held_tallies, new_tallies = (None, None) if tallies is None else tallies.split(lengths, -2)
        return self._relabelled(held_energies, held_tallies), Observations(rows.descriptors, new_energies, new_tallies)

    def _all_tallies(self) -> Tensor:
        return single_tallies(self.energies) if self.tallies is None else self.tallies

    def _absorb(self, descriptors: Tensor, energies: Tensor, noise: Tensor | None) -> "Posterior":
        usable = descriptors.isfinite().all(-1) & energies.isfinite()
        descriptors = torch.where(usable.unsqueeze(-1), descriptors, 1.0)
        base = self if self.size else self._started(descriptors, usable)
        held, new = (self.kernel.normalise(rows) for rows in (base.descriptors, descriptors))
        sites, repeated = find_sites(held, base.factor.live.bool(), new, usable)
        fresh = usable ^ repeated
        coordinates = base.coordinates(descriptors)
        gained = fresh.sum(-1)
        facts = [
            gained.max(),
            (base.counts + gained).max(),
            repeated.any(),
            (fresh & (coordinates.square().sum(-1) > WIDE_SQUARED_RADIUS)).any(),
            self.kernel.refused(descriptors).any(),
        ]
        added, size, any_repeated, wide, any_refused = torch.stack(facts).tolist()  # the one wait, without repeats
        if any_refused:
            self.kernel.check(descriptors)
        if size > MAX_OBSERVATIONS:
            raise ValueError(too_many_observations(size))
        rows = Observations(descriptors, energies)
        if any_repeated or (added and base._needs_tallies(noise)):
            base, rows = base._merged(replace(rows, energies=energies.where(usable, 0.0)), noise, sites, repeated)
        if not added:
            return base if self.size else self
        if energies.shape[-1] > 1:
            order = torch.argsort(~fresh, dim=-1, stable=True)[..., :added]
            rows = rows.take(order)
            fresh = fresh.gather(-1, order)
            coordinates = take_rows(coordinates, order)
        return (replace(base, wide=True) if wide else base)._append(rows, coordinates, fresh, size)

    def _relabelled(self, energies: Tensor, tallies: Tensor | None) -> "Posterior":
        """The same sites with other energies, and perhaps other noise; ``self`` if none differs."""
        altered = energies != self.energies
        if tallies is not None:
            altered |= (tallies != self._all_tallies()).any(-1)
        n_altered = altered.sum(-1)
        if not (most_altered := int(n_altered.max())):
            return self
        changed = replace(self, energies=energies, tallies=tallies, alterations=self.alterations + n_altered)
        if tallies is None:
            return changed
        if most_altered > 1 + self.size // _SITES_PER_UPDATE:
            return replace(changed.rebuilt(changed.observations(), origin=self.origin), alterations=changed.alterations)
        factor = self.factor
        differences = (self.noise_shares(tallies) - self.noise_shares(self._all_tallies())) * altered
        for slots in differences.abs().topk(most_altered).indices.split(1, -1):
            factor = factor.with_diagonal_changed(slots, differences.gather(-1, slots))
        return replace(changed, factor=factor)

    def _append(self, rows: Observations, coordinates: Tensor, fresh: Tensor, size: int) -> "Posterior":
        added = fresh.shape[-1]
        slots = self.counts.unsqueeze(-1) + torch.arange(added, device=self.device)
        real = fresh.double()
        coordinates = coordinates * real.unsqueeze(-1)
        sites = lifted(coordinates)
        block = correlation(coordinates, sites, self.wide)
        block.diagonal(dim1=-2, dim2=-1)[...] = 1 + self.noise_shares(rows.tallies)
        cross = correlation(coordinates, self.sites, self.wide)
        factor = self.factor.extended(cross, block, slots, real, self.size + added)

        def with_rows(table: Tensor, rows: Tensor) -> Tensor:
            return padded(table, factor.capacity, -2).scatter(-2, slots.unsqueeze(-1).expand_as(rows), rows)

        tallies = None
        if rows.tallies is not None:
            tallies = with_rows(self._all_tallies(), rows.tallies.where(fresh.unsqueeze(-1), 0.0))
        return replace(
            self,
            descriptors=with_rows(self.descriptors, rows.descriptors),
            sites=with_rows(self.sites, sites),
            energies=padded(self.energies, factor.capacity).scatter(-1, slots, rows.energies.where(fresh, 0.0)),
            tallies=tallies,
            counts=self.counts + fresh.sum(-1),
            size=size,
            factor=factor,
        )

    def rebuilt(
        self, seen: Observations, hyperparameters: AnyHyperparameters | None = None, origin: Tensor | None = None
    ) -> "Posterior":
        """The posterior of these sites alone, which are taken to be distinct. It has their device and batch shape."""
        settings = hyperparameters or self.hyperparameters
        live = seen.energies.isfinite()
        posterior = Posterior.empty(self.kernel, self.repeats, settings, live.shape[:-1], live.device)
        if not live.shape[-1]:
            return posterior
        posterior = posterior._started(seen.descriptors, live)
        posterior = posterior if origin is None else replace(posterior, origin=origin)
        if seen.tallies is not None:
            seen = replace(seen, energies=site_energies(seen.tallies, settings.noise_var).where(live, math.nan))
        return posterior.appended(seen)

    def appended(self, seen: Observations) -> "Posterior":
        """With more sites, which are taken to be new."""
        live = seen.energies.isfinite()
        coordinates = self.coordinates(seen.descriptors).where(live.unsqueeze(-1), 0.0)
        is_far = live & (coordinates.square().sum(-1) > WIDE_SQUARED_RADIUS)
        added, wide = torch.stack([live.sum(-1).max(), is_far.any()]).tolist()
        posterior = replace(self, wide=self.wide or bool(wide))
        for start in range(0, added, _APPEND_ROWS):
            rows = slice(start, min(start + _APPEND_ROWS, added))
            size = self.size + rows.stop
            posterior = posterior._append(seen.sliced(rows), coordinates[..., rows, :], live[..., rows], size)
        return posterior.reweighted()

    def reweighted(self) -> "Posterior":
        """Bring what depends on the energies and the prior mean up to date, in O(n^2)."""
        if self.size == 0:
            return self.cleared()
        prior_mean = self.hyperparameters.mean_given((self.energies.sum(-1) / self.counts.clamp_min(1)).unsqueeze(-1))
        whitened = self.factor.whiten((self.energies - prior_mean).unsqueeze(-2))
        return replace(
            self,
            prior_mean=prior_mean,
            incumbent=self.energies.where(self.factor.live.bool(), math.inf).amin(-1, keepdim=True),
            whitened_residuals=whitened.squeeze(-2),
            alpha=self.factor.solve_transposed(whitened).squeeze(-2),
        )

    def with_hyperparameters(self, new: AnyHyperparameters) -> "Posterior":
        old = self.hyperparameters
        if isinstance(old, Hyperparameters) and isinstance(new, Hyperparameters):
            is_same_matrix = old.correlation == new.correlation and old.noise_share == new.noise_share
            if is_same_matrix and (self.tallies is None or old.amplitude == new.amplitude):
                return replace(self, hyperparameters=new).reweighted()
        return self.rebuilt(self.observations(), new)

    def with_members(self, index: Tensor, seen: Observations, settings: AnyHyperparameters) -> "Posterior":
        """A batch whose models ``index`` hold only ``seen``. ``settings`` differ from the old at most in those."""
        if not (self.size or seen.energies.shape[-1]):
            return replace(self, hyperparameters=settings).cleared()
        base = self if self.size else self._started(seen.descriptors, seen.energies.isfinite())
        others = self.rebuilt(seen, settings.members(index), base.origin)
        if not others.size:
            others = others.cleared(base.width)
        counts = base.counts.index_copy(0, index, others.counts)
        tallies = None
        if base.tallies is not None or others.tallies is not None:
            tallies = with_members(base._all_tallies(), index, others._all_tallies(), -2)
        return replace(
            base,
            hyperparameters=settings,
            scale=COORDINATE_SCALE / settings.lengths(self.device),
            descriptors=with_members(base.descriptors, index, others.descriptors, -2),
            sites=with_members(base.sites, index, others.sites, -2),
            energies=with_members(base.energies, index, others.energies),
            tallies=tallies,
            counts=counts,
            size=int(counts.max()),
            wide=base.wide or (others.wide and others.size > 0),
            factor=base.factor.with_members(index, others.factor),
        ).reweighted()

    # Queries

    def embed(self, descriptors: Tensor) -> Tensor:
        return self.kernel.embed(descriptors, self.hyperparameters.power)

    def coordinates(self, descriptors: Tensor) -> Tensor:
        embedded = self.embed(descriptors)
        return (embedded - self.origin if self.width else embedded) * self.scale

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
        """`project` for a table; for one model, without its full-size temporaries or a graph."""
        rows = self._chunk_shape(len(descriptors))[1]
        if len(descriptors) <= rows or self.size == 0 or self.counts.ndim:
            return self.project(descriptors)
        whitened = descriptors.new_empty(len(descriptors), self.factor.capacity)
        mean = descriptors.new_empty(len(descriptors))
        for start in range(0, len(descriptors), rows):
            part = self.project(descriptors[start : start + rows])
            whitened[start : start + rows] = part.whitened
            mean[start : start + rows] = part.mean
        return replace(part, coordinates=self.coordinates(descriptors), whitened=whitened, mean=mean)

    def predict(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation ``(..., m)`` at ``(m, d)`` or ``(n_models, m, d)``, in chunks."""
        if is_worth_remembering(descriptors, self.factor) and (again := self._predict_again(descriptors)) is not None:
            return again
        n_rows = descriptors.shape[-2]
        n_models = self.counts.numel()
        models, rows = self._chunk_shape(n_rows)
        if n_rows <= rows and n_models <= models:
            projection = self.project(descriptors)
            return projection.mean, projection.std
        # Writing into one output keeps small results from pinning freed chunks in the allocator.
        mean, std = (descriptors.new_empty(*self.counts.shape, n_rows) for _ in range(2))
        for first in range(0, n_models, models):
            group = slice(first, first + models) if self.counts.ndim else slice(None)
            members = self.members(group) if self.counts.ndim else self
            table = descriptors[group] if descriptors.ndim == 3 else descriptors
            for start in range(0, n_rows, rows):
                part = slice(start, start + rows)
                projection = members.project(table[..., part, :])
                mean[group][..., part] = projection.mean
                std[group][..., part] = projection.std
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
        share = self.noise_shares(self.tallies)
        # sigma^2 - sigma^4 diag(K^-1), in units of sigma^2.
        if isinstance(share, float):  # fused, since this is called in tight loops
            mean = torch.add(self.energies, self.alpha, alpha=-share)
            remaining = torch.rsub(self.factor.inverse_diagonal, 1, alpha=share)
        else:
            mean = self.energies - share * self.alpha
            remaining = 1 - share * self.factor.inverse_diagonal
        return mean, remaining.clamp_min_(1e-16).sqrt_().mul_(share**0.5 * self.hyperparameters.amplitude)

    def _chunk_shape(self, n_rows: int) -> tuple[int, int]:
        budget = _CPU_CHUNK if self.energies.is_cpu else _ACCELERATOR_CHUNK
        per_row = self.factor.capacity + self.width + 1
        rows = max(budget // per_row, _LEAST_CHUNK_ROWS)
        return max(budget // (per_row * max(min(rows, n_rows), 1)), 1), rows

    def members(self, group: slice) -> "Posterior":
        """Some models of a batch, to be queried."""
        per_model = ("descriptors", "energies", "counts", "sites", "prior_mean", "incumbent", "whitened_residuals")
        is_own_scale = isinstance(self.scale, Tensor) and self.scale.ndim == 3
        return replace(
            self,
            hyperparameters=self.hyperparameters.members(group),
            scale=self.scale[group] if is_own_scale else self.scale,  # type: ignore[index]
            tallies=None if self.tallies is None else self.tallies[group],
            factor=self.factor.members(group),
            alpha=self.alpha[group],
            **{name: getattr(self, name)[group] for name in per_model},
        )


def too_many_observations(count: int) -> str:
    return (
        f"a model holds at most {MAX_OBSERVATIONS:,} observations, got {count:,}; "
        "call compress(), or use a Coordinator, which does"
    )
