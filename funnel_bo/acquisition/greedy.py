"""Greedy batches from a table. Each pick costs one Schur-complement row and no trip to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo.acquisition import formulas
from funnel_bo.acquisition.belief import Belief, Conditioning

MAX_BATCH = 10_000
# Scores closer than this are tied, and the source with fewer picks wins.
_TIE = 1e-12
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**16, 2**26

Score = Callable[[Conditioning], Tensor]  # (m,) scores of the belief's rows, given the picks so far


@dataclass(frozen=True)
class Choices:
    """What may be picked. Several choices may share a row of the belief, or a family."""

    rows: Tensor  # (n_choices,) indices into the belief
    families: Tensor  # (n_choices,) indices into ``taken``
    taken: Tensor  # (n_families,) picks already made, as floats
    cap: float  # the most picks a family may have

    @staticmethod
    def each_row(count: int, cap: float, like: Tensor) -> "Choices":
        rows = torch.arange(count, device=like.device)
        return Choices(rows, rows, like.new_zeros(count), cap)


def pick_greedily(belief: Belief, score: Score, choices: Choices, q: int, pending: Tensor) -> tuple[Tensor, Tensor]:
    """``(q,)`` indices of choices and their scores, after conditioning on the belief's rows ``pending``.

    The caller makes sure that the caps leave room for q picks.
    """
    noise_var = belief.noise_var
    conditioning = Conditioning(belief, len(pending) + q)
    if len(pending):
        conditioning.observe(pending, noise_var)
    taken, one = choices.taken.clone(), choices.taken.new_ones(1)
    picks, values = [], []
    for step in range(q):
        scores = score(conditioning).index_select(0, choices.rows)
        counts = taken.index_select(0, choices.families)
        ranked = torch.add(scores, counts, alpha=-_TIE).clamp_min_(torch.finfo(scores.dtype).min)
        pick = ranked.masked_fill_(counts >= choices.cap, -math.inf).argmax(0, keepdim=True)
        picks.append(pick)
        values.append(scores.index_select(0, pick))
        if step < q - 1:
            taken.index_add_(0, choices.families.index_select(0, pick), one)
            conditioning.observe(choices.rows.index_select(0, pick), noise_var)
    return torch.cat(picks), torch.cat(values)


def gibbon_score(belief: Belief, minima: Tensor) -> Score:
    """The gain in `gibbon_batch` from one more point: its information plus the log of its new pivot."""
    parts = zip(belief.mean.split(4096), belief.variance.split(4096), belief.noise_var.split(4096), strict=True)
    information = torch.cat([formulas.gibbon_information(*part, minima) for part in parts])
    total = belief.variance + belief.noise_var

    def score(conditioning: Conditioning) -> Tensor:
        return torch.add(information, (conditioning.variance + belief.noise_var).div_(total).log_(), alpha=0.5)

    return score


def _remaining_std(conditioning: Conditioning) -> Tensor:
    return torch.maximum(conditioning.variance, 1e-16 * conditioning.belief.variance).sqrt_()


def log_ei_score(belief: Belief, best: Tensor) -> Score:
    """log EI with the variance conditioned on the picks so far, and the mean left alone."""
    return lambda conditioning: formulas.log_expected_improvement(belief.mean, _remaining_std(conditioning), best)


def entropy_score(belief: Belief, minima: Tensor) -> Score:
    """The log of max-value entropy, with the variance conditioned on the picks so far."""
    return lambda conditioning: formulas.max_value_entropy(belief.mean, _remaining_std(conditioning), minima).log()


def pick_by_q_ei(
    belief: Belief, best: Tensor, normals: Tensor, n_choices: int, q: int, unique: bool
) -> tuple[Tensor, Tensor]:
    """Greedy Monte Carlo q-EI: ``(q,)`` row indices, and the joint q-EI after each pick.

    The belief's rows from ``n_choices`` on are pending. ``normals`` has one row per sample and one column
    per pending point and pick. A candidate is sampled jointly with the earlier points through their
    Cholesky rows, so no joint draw over the table is needed.
    """
    n_pending, device = len(belief) - n_choices, belief.mean.device
    conditioning = Conditioning(belief, n_pending + q)
    jitter = (belief.variance.max() * torch.finfo(belief.mean.dtype).eps ** 0.7).expand(len(belief))
    gaps, unit = belief.mean - best, belief.variance.max().sqrt()
    terms = torch.cat([torch.zeros_like(normals[:, :1]), -torch.ones_like(normals[:, :1]), -normals], 1)
    lowest = terms[:, :1]  # each sample's lowest value so far, from best and in units of the largest std
    chunk = max((_CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK) // len(normals), 1)
    closed = torch.zeros(n_choices, dtype=torch.bool, device=device)
    # When no sample improves, all gains are zero, and analytic log EI decides.
    fallback = formulas.log_expected_improvement(belief.mean, belief.variance.sqrt(), best)[:n_choices]
    fallback = fallback - fallback.max() - 1
    picks, values = [], []
    for step in range(n_pending + q):
        # lowest - sample, for every sample and row, is one product of these two.
        per_sample = terms[:, : step + 3]
        std = conditioning.variance.sqrt()
        per_row = torch.cat([unit.expand(1, len(gaps)), gaps[None], conditioning.root, std[None]]).div_(unit)
        if step < n_pending:
            pick = torch.full((1,), n_choices + step, device=device)
        else:
            # Single precision ranks twice as fast, and its error is far below the Monte Carlo error.
            left, parts = per_sample.float(), per_row[:, :n_choices].float().split(chunk, 1)
            gains = torch.cat([(left @ part).relu_().sum(0) for part in parts]).to(fallback)
            pick = gains.where(gains > 0, fallback).masked_fill_(closed, -math.inf).argmax(0, keepdim=True)
            closed.index_fill_(0, pick, unique)
        lowest -= (per_sample @ per_row.index_select(1, pick)).relu_()
        conditioning.observe(pick, jitter)
        picks.append(pick)
        values.append(-lowest.mean())
    return torch.cat(picks[n_pending:]), unit * torch.stack(values[n_pending:])
