"""Hyperparameters by marginal likelihood, with weak priors that follow the scales of the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funnel_bo._support.tensors import member_groups
from funnel_bo.gp import observations as columns
from funnel_bo.gp.hyperparameters import LARGEST, NOISE_FLOOR, SMALLEST, MemberHyperparameters
from funnel_bo.gp.kernels import ROOTS, SHARES, DescriptorKernel
from funnel_bo.gp.likelihood import Expansion, Likelihood, Objective
from funnel_bo.gp.observations import Observations, single_tallies

# Each step costs n^3, and the hyperparameters are well determined by this many sites.
MAX_FITTED_SITES = 1500
# Wider descriptors share one length scale: each step also costs d^3.
MAX_SEPARATE_LENGTHS = 512
# Log-normal priors, as (centre, width of the logarithm).
_SHARED_LENGTH = (0.5, 1.25)  # over the typical distance between sites
_OWN_LENGTH = (1.0, 2.25)  # over the typical distance, were every dimension as wide as this one
_AMPLITUDE = (1.0, 1.5)  # over the spread of the energies
_NOISE = (0.05, 2.5)  # over the amplitude
# The likelihood often has a short-and-exact mode and a smooth-and-noisy one.
_STARTS = [(length, noise) for length in (0.1, 0.3, 1.0) for noise in (0.03, 0.5)]
_OWN_START = (0.5, 0.05)
_SHARED_STEPS = 8
_OWN_STEPS = 16
_ROUGH_SITES = 256
_FINE_STEPS = 4  # on all the sites, from the minimum on a sample
_FEWEST_FOR_OWN_LENGTHS = 8
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Method:
    max_sites: int = MAX_FITTED_SITES
    may_wait: bool = True  # to learn that every model has converged; a batch takes every step instead
    plain: bool = False  # one length scale and next to no prior, as GPyTorch would fit the same modules


def spread_out(count: int, device: torch.device) -> Tensor:
    """Ranks for ``count`` rows. Those of lowest rank are an even sample that no period in the rows can bias."""
    return (torch.arange(count, dtype=torch.float64, device=device) * _GOLDEN).frac()


def fitted_hyperparameters(
    kernel: type[DescriptorKernel], seen: Observations, current: MemberHyperparameters, free: Tensor, method: Method
) -> MemberHyperparameters:
    """The most probable hyperparameters of each model, where ``(n_models, 3)`` ``free`` marks the length scale,
    amplitude and noise that may change. A model whose energies are all equal has no scale, and keeps its own."""
    average = seen.energies.nanmean(-1, keepdim=True)
    prior_mean = current.mean_given(average)
    if seen.energies.shape[-1] > method.max_sites:
        ranks = spread_out(seen.energies.shape[-1], free.device) + seen.energies.isnan()
        seen = seen.take(ranks.argsort(-1)[:, : method.max_sites])
    n_models, n_sites, width = seen.descriptors.shape
    groups = member_groups(n_models, 2 * (n_sites + min(width, MAX_SEPARATE_LENGTHS)) ** 2, free.device)
    parts = [_fit(kernel, seen.members(g), prior_mean[g], current.members(g), free[g], method) for g in groups]
    length_scale, amplitude, noise, power = (torch.cat(column) for column in zip(*parts, strict=True))
    return MemberHyperparameters(length_scale, amplitude, noise, current.prior_mean, power)


@dataclass(frozen=True)
class _Sites:
    """The sites in one embedding."""

    points: Tensor  # (n_models, n, d); centred, and in units of ``unit``
    unit: Tensor  # (n_models, 1 or d); the typical distance, or the length scale where that is given
    own_units: Tensor  # (n_models, d); logs of each dimension's spread over that of the average one

    @staticmethod
    def of(
        kernel: type[DescriptorKernel], seen: Observations, current: MemberHyperparameters, free: Tensor
    ) -> "_Sites":
        live = seen.energies.isfinite().unsqueeze(-1)
        count = live.sum(-2).clamp_min(1)
        embedded = kernel.embed(seen.descriptors, current.power).where(live, 0.0)
        points = (embedded - (embedded.sum(-2) / count).unsqueeze(-2)) * live
        variances = points.square().sum(-2) / count
        typical = (2 * variances.sum(-1, keepdim=True)).sqrt()
        unit = torch.where(free[:, :1], typical, current.length_scale)
        varies = (variances.sqrt() > 1e-12 * embedded.abs().amax(-2)) & (not kernel.is_of_shares)
        ratios = variances / variances.mean(-1, keepdim=True)
        return _Sites(points / unit.unsqueeze(-2), unit, 0.5 * ratios.where(varies, 1.0).log())


def _standardised(seen: Observations, prior_mean: Tensor) -> tuple[Likelihood, Tensor, Tensor]:
    """The likelihood at the raw descriptors, and ``(n_models, 1)``: its energy unit, and whether the data gave it."""
    live = seen.energies.isfinite()
    count = live.sum(-1, keepdim=True).clamp_min(1)
    residuals = (seen.energies - prior_mean).where(live, 0.0)
    tallies = single_tallies(residuals) if seen.tallies is None else seen.tallies
    tallies = tallies.where(live.unsqueeze(-1), single_tallies(residuals))
    counts = tallies[..., columns.COUNT]
    deviations = tallies[..., columns.SQUARES] - tallies[..., columns.SUM].square() / counts.clamp_min(1)
    scatter = deviations.clamp_min(0).sum(-1, keepdim=True)
    repeats = (counts - 1).clamp_min(0).sum(-1, keepdim=True)
    spread = (residuals.square().sum(-1, keepdim=True) / count + scatter / (count + repeats)).sqrt()
    largest = seen.energies.nan_to_num(0.0).abs().amax(-1, keepdim=True)
    has_scale = (spread > 1e-14 * largest) & (spread > SMALLEST) & (spread < LARGEST)
    spread = spread.where(has_scale, 1.0)
    precisions = tallies[..., columns.PRECISION] * spread.square()
    data = (residuals / spread, live.double(), counts, precisions, repeats, scatter / spread.square())
    return Likelihood(seen.descriptors, *data), spread, has_scale


def _fit(
    kernel: type[DescriptorKernel],
    seen: Observations,
    prior_mean: Tensor,
    current: MemberHyperparameters,
    free: Tensor,
    method: Method,
) -> tuple[Tensor, ...]:
    """The length scales, amplitude, noise and power."""
    likelihood, spread, has_scale = _standardised(seen, prior_mean)
    live = likelihood.live.bool()
    count = live.sum(-1, keepdim=True).clamp_min(1)
    free = free & has_scale
    free[:, :1] &= count > 1
    held = torch.cat([torch.ones_like(spread), current.amplitude / spread, current.noise / spread], -1).log()

    def sites_at(power: float) -> _Sites:
        return _Sites.of(kernel, seen, replace(current, power=current.power.where(~free[:, :1], power)), free)

    powers = (ROOTS, SHARES) if kernel.is_of_shares else (ROOTS,)
    best = _most_probable(likelihood, sites_at, powers, held, free, method)
    lengths, amplitude, noise = best.logs.exp().split([best.logs.shape[-1] - 2, 1, 1], -1)
    noise = noise.hypot(NOISE_FLOOR * amplitude)
    # Where every energy came with its noise, a further one is expected to have as much.
    is_all_known = ~(live & (likelihood.counts > 0)).any(-1, keepdim=True)
    known = (likelihood.precisions.reciprocal().where(live, 0.0).sum(-1, keepdim=True) / count).sqrt()
    fitted = (lengths * best.unit, amplitude * spread, known.where(is_all_known, noise) * spread)
    before = (current.length_scale, current.amplitude, current.noise)
    scales = (
        new.clamp(SMALLEST, LARGEST).where(moves, old)
        for new, old, moves in zip(fitted, before, free.split(1, -1), strict=True)
    )
    return *scales, best.power.where(free[:, :1], current.power)


def _objective(likelihood: Likelihood, lengths: Tensor, length_width: float, free: Tensor, weight: float) -> Objective:
    """``lengths`` are the ``(n_models, k)`` centres of the logs of the length scales."""
    n_models, k = lengths.shape
    precision = torch.diag(lengths.new_tensor([length_width**-2] * k + [_AMPLITUDE[1] ** -2, 0.0]))
    precision[-2:, -2:] += lengths.new_tensor([[1, -1], [-1, 1]]) * _NOISE[1] ** -2
    others = lengths.new_tensor([_AMPLITUDE[0], _AMPLITUDE[0] * _NOISE[0]]).log().expand(n_models, -1)
    movable = torch.cat([free[:, :1].expand(-1, k), free[:, 1:]], -1).double()
    return Objective(likelihood, torch.cat([lengths, others], -1), weight * precision.expand(n_models, -1, -1), movable)


def _on_a_sample(objective: Objective) -> Objective:
    """Itself, unless its sites are so many that a sample of them costs next to nothing."""
    live = objective.likelihood.live
    if live.shape[-1] <= 2 * _ROUGH_SITES:
        return objective
    ranks = spread_out(live.shape[-1], live.device) - live
    return replace(objective, likelihood=objective.likelihood.at(ranks.argsort(-1)[:, :_ROUGH_SITES]))


def _minimum(objective: Objective, start: Tensor, n_steps: int, may_wait: bool) -> Expansion:
    if (rough := _on_a_sample(objective)) is not objective:
        start = rough.minimise(start, n_steps, may_wait).logs
        n_steps = _FINE_STEPS
    return objective.minimise(start, n_steps, may_wait)


def _shared_minimum(objective: Objective, held: Tensor, free: Tensor, may_wait: bool) -> Expansion:
    starts = torch.stack([held.new_tensor([length, 1.0, noise]).log().where(free, held) for length, noise in _STARTS])
    rough = _on_a_sample(objective)
    lowest = torch.stack([rough.value(start) for start in starts]).argmin(0, keepdim=True)
    return _minimum(objective, starts.take_along_dim(lowest, 0)[0], _SHARED_STEPS, may_wait)


@dataclass(frozen=True)
class _Candidate:
    logs: Tensor  # (n_models, k + 2)
    unit: Tensor  # of the length scales
    power: Tensor  # (n_models, 1)
    minus_log_evidence: Tensor

    def or_better(self, other: "_Candidate", may_change: Tensor) -> "_Candidate":
        """``other`` has a length scale for each dimension."""
        is_better = may_change & (other.minus_log_evidence < self.minus_log_evidence)
        own = replace(self, logs=_widened(self.logs, other.logs.shape[-1] - 2))
        pairs = zip(vars(other).values(), vars(own).values(), strict=True)
        return _Candidate(*(new.where(is_better, old) for new, old in pairs))


def _widened(logs: Tensor, width: int) -> Tensor:
    return torch.cat([logs[:, :-2].expand(-1, width), logs[:, -2:]], -1)


def _most_probable(
    data: Likelihood,
    sites_at: Callable[[float], _Sites],
    powers: tuple[float, ...],
    held: Tensor,
    free: Tensor,
    method: Method,
) -> _Candidate:
    """One length scale, or one for each dimension at one of the powers: whichever has the greatest evidence."""
    sites = sites_at(ROOTS)
    likelihood = replace(data, points=sites.points)
    ones = torch.ones_like(held[:, :1])
    centre = ones * math.log(_SHARED_LENGTH[0])
    shared = _objective(likelihood, centre, _SHARED_LENGTH[1], free, 1.0)
    one = _shared_minimum(shared, held, free, method.may_wait)
    best = _Candidate(one.logs, sites.unit, ones * ROOTS, shared.minus_log_evidence(one))
    if method.plain:
        bare = _objective(likelihood, centre, _SHARED_LENGTH[1], free, 1e-2)
        return replace(best, logs=bare.minimise(one.logs, _OWN_STEPS, method.may_wait).logs)
    width = sites.points.shape[-1]
    may_change = free[:, :1] & (data.live.sum(-1, keepdim=True) >= _FEWEST_FOR_OWN_LENGTHS)
    if data.live.shape[-1] < _FEWEST_FOR_OWN_LENGTHS or not 1 < width <= MAX_SEPARATE_LENGTHS:
        return best
    if method.may_wait and not may_change.any():
        return best
    embeddings = {power: sites if power == ROOTS else sites_at(power) for power in powers}
    for rival in _with_own_lengths(data, embeddings, one.logs, free, method.may_wait):
        best = best.or_better(rival, may_change)
    return best


def _with_own_lengths(
    data: Likelihood, embeddings: dict[float, _Sites], shared_logs: Tensor, free: Tensor, may_wait: bool
) -> list[_Candidate]:
    """A candidate for each power. They are fitted as one batch, which for few sites costs no more than one."""
    copies = len(embeddings)
    points = torch.cat([sites.points for sites in embeddings.values()])
    own_units = torch.cat([sites.own_units for sites in embeddings.values()])
    likelihood = replace(data.repeated(copies), points=points)
    objective = _objective(
        likelihood, own_units + math.log(_OWN_LENGTH[0]), _OWN_LENGTH[1], free.repeat(copies, 1), 1.0
    )
    rest = own_units.new_tensor([1.0, _OWN_START[1]]).log().expand(len(own_units), -1)
    start = torch.cat([own_units + math.log(_OWN_START[0]), rest], -1)
    start = start.where(objective.free.bool(), _widened(shared_logs, points.shape[-1]).repeat(copies, 1))
    minimum = _minimum(objective, start, _OWN_STEPS, may_wait)
    parts = zip(
        embeddings.items(), minimum.logs.chunk(copies), objective.minus_log_evidence(minimum).chunk(copies), strict=True
    )
    return [_Candidate(logs, sites.unit, torch.full_like(loss, power), loss) for (power, sites), logs, loss in parts]
