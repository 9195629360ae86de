"""Hyperparameters by marginal likelihood, with weak priors that follow the scales of the data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo._support.tensors import member_groups
from funnel_bo.gp import observations as columns
from funnel_bo.gp.hyperparameters import LARGEST, NOISE_FLOOR, SMALLEST, MemberHyperparameters
from funnel_bo.gp.kernels import DescriptorKernel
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
_SHARED_STEPS, _OWN_STEPS = 8, 16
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
    groups = member_groups(n_models, (n_sites + min(width, MAX_SEPARATE_LENGTHS)) ** 2, free.device)
    parts = [_fit(kernel, seen.members(g), prior_mean[g], current.members(g), free[g], method) for g in groups]
    length_scale, amplitude, noise = (torch.cat(column) for column in zip(*parts, strict=True))
    return MemberHyperparameters(length_scale, amplitude, noise, current.prior_mean)


def _fit(
    kernel: type[DescriptorKernel],
    seen: Observations,
    prior_mean: Tensor,
    current: MemberHyperparameters,
    free: Tensor,
    method: Method,
) -> tuple[Tensor, Tensor, Tensor]:
    live = seen.energies.isfinite()
    count = live.sum(-1, keepdim=True).clamp_min(1)
    embedded = kernel.embed(seen.descriptors).where(live.unsqueeze(-1), 0.0)
    points = (embedded - embedded.sum(-2, keepdim=True) / count.unsqueeze(-1)) * live.unsqueeze(-1)
    variances = points.square().sum(-2) / count
    typical = (2 * variances.sum(-1, keepdim=True)).sqrt()
    residuals = (seen.energies - prior_mean).where(live, 0.0)
    tallies = single_tallies(residuals) if seen.tallies is None else seen.tallies
    tallies = tallies.where(live.unsqueeze(-1), single_tallies(residuals))
    counts, precisions = tallies[..., columns.COUNT], tallies[..., columns.PRECISION]
    deviations = tallies[..., columns.SQUARES] - tallies[..., columns.SUM].square() / counts.clamp_min(1)
    scatter = deviations.clamp_min(0).sum(-1, keepdim=True)
    repeats = (counts - 1).clamp_min(0).sum(-1, keepdim=True)
    spread = (residuals.square().sum(-1, keepdim=True) / count + scatter / (count + repeats)).sqrt()

    largest = seen.energies.nan_to_num(0.0).abs().amax(-1, keepdim=True)
    has_scale = (spread > 1e-14 * largest) & (spread > SMALLEST) & (spread < LARGEST)
    free = free & has_scale
    free[:, :1] &= count > 1
    spread = spread.where(has_scale, 1.0)
    units = torch.where(free[:, :1], typical, current.length_scale)
    likelihood = Likelihood(
        points / units.unsqueeze(-2),
        residuals / spread,
        live.double(),
        counts,
        precisions * spread.square(),
        repeats,
        scatter / spread.square(),
    )
    held = torch.cat([torch.ones_like(spread), current.amplitude / spread, current.noise / spread], -1).log()
    logs = _most_probable(likelihood, held, free, _own_units(kernel, variances, embedded), method)

    lengths, amplitude, noise = logs.exp().split([logs.shape[-1] - 2, 1, 1], -1)
    noise = noise.hypot(NOISE_FLOOR * amplitude) * spread
    # Where every energy came with its noise, a further one is expected to have as much.
    is_all_known = ~(live & (counts > 0)).any(-1, keepdim=True)
    known = (precisions.reciprocal().where(live, 0.0).sum(-1, keepdim=True) / count).sqrt()
    fitted = (lengths * units, amplitude * spread, known.where(is_all_known, noise))
    before = (current.length_scale, current.amplitude, current.noise)
    lengths, amplitude, noise = (
        new.clamp(SMALLEST, LARGEST).where(moves, old)
        for new, old, moves in zip(fitted, before, free.split(1, -1), strict=True)
    )
    return lengths, amplitude, noise


def _own_units(kernel: type[DescriptorKernel], variances: Tensor, embedded: Tensor) -> Tensor:
    """``(n_models, d)`` logs of each dimension's spread over that of the average one."""
    if kernel.has_one_unit:
        return torch.zeros_like(variances)
    ratios = variances / variances.mean(-1, keepdim=True)
    varies = variances.sqrt() > 1e-12 * embedded.abs().amax(-2)
    return 0.5 * ratios.where(varies, 1.0).log()


def _objective(likelihood: Likelihood, lengths: Tensor, length_width: float, free: Tensor, weight: float) -> Objective:
    """``lengths`` are the ``(n_models, k)`` centres of the logs of the length scales."""
    n_models, k = lengths.shape
    precision = torch.diag(lengths.new_tensor([length_width**-2] * k + [_AMPLITUDE[1] ** -2, 0.0]))
    precision[-2:, -2:] += lengths.new_tensor([[1, -1], [-1, 1]]) * _NOISE[1] ** -2
    others = lengths.new_tensor([_AMPLITUDE[0], _AMPLITUDE[0] * _NOISE[0]]).log().expand(n_models, -1)
    movable = torch.cat([free[:, :1].expand(-1, k), free[:, 1:]], -1).double()
    return Objective(likelihood, torch.cat([lengths, others], -1), weight * precision.expand(n_models, -1, -1), movable)


def _shared_minimum(objective: Objective, held: Tensor, free: Tensor, may_wait: bool) -> Expansion:
    starts = torch.stack([held.new_tensor([length, 1.0, noise]).log().where(free, held) for length, noise in _STARTS])
    lowest = torch.stack([objective.value(start) for start in starts]).argmin(0, keepdim=True)
    return objective.minimise(starts.take_along_dim(lowest, 0)[0], _SHARED_STEPS, may_wait)


def _most_probable(likelihood: Likelihood, held: Tensor, free: Tensor, own_units: Tensor, method: Method) -> Tensor:
    """The logs under one length scale or under one for each dimension, whichever has the greater evidence."""
    centre = torch.full_like(held[:, :1], math.log(_SHARED_LENGTH[0]))
    shared = _objective(likelihood, centre, _SHARED_LENGTH[1], free, 1.0)
    one = _shared_minimum(shared, held, free, method.may_wait)
    if method.plain:
        bare = _objective(likelihood, centre, _SHARED_LENGTH[1], free, 1e-2)
        return bare.minimise(one.logs, _OWN_STEPS, method.may_wait).logs
    width = own_units.shape[-1]
    if not 1 < width <= MAX_SEPARATE_LENGTHS or (method.may_wait and not free[:, 0].any()):
        return one.logs

    separate = _objective(likelihood, own_units + math.log(_OWN_LENGTH[0]), _OWN_LENGTH[1], free, 1.0)
    widened = torch.cat([one.logs[:, :1].expand(-1, width), one.logs[:, 1:]], -1)
    rest = held.new_tensor([1.0, _OWN_START[1]]).log().expand(len(held), -1)
    start = torch.cat([own_units + math.log(_OWN_START[0]), rest], -1).where(separate.free.bool(), widened)
    many = separate.minimise(start, _OWN_STEPS, method.may_wait)
    is_better = free[:, :1] & (separate.minus_log_evidence(many) < shared.minus_log_evidence(one))
    return many.logs.where(is_better, widened)
