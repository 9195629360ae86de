"""Greedy batches from a table. Each pick costs one Schur-complement row and no trip to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funnel_bo._support.tensors import take_columns
from funnel_bo.acquisition import formulas
from funnel_bo.acquisition.belief import Belief, Conditioning

MAX_BATCH = 10_000
# Scores closer than this are tied, and the source with fewer picks wins.
_TIE = 1e-12
_CPU_CHUNK = 2**16
_ACCELERATOR_CHUNK = 2**26

Score = Callable[[Conditioning], Tensor]  # (..., m) scores of the belief's rows, given the picks so far


@dataclass(frozen=True)
class Choices:
    """What may be picked. Several choices may share a row of the belief, or a family."""

    rows: Tensor  # (n_choices,) indices into the belief
    families: Tensor  # (n_choices,) indices into ``taken``
    taken: Tensor  # (..., n_families) picks already made, as floats
    cap: float  # the most picks a family may have

    @staticmethod
    def each_row(count: int, cap: float, like: Tensor) -> "Choices":
        rows = torch.arange(count, device=like.device)
        return Choices(rows, rows, like.new_zeros(count), cap)


def pick_greedily(belief: Belief, score: Score, choices: Choices, q: int, pending: Tensor) -> tuple[Tensor, Tensor]:
    """``(..., q)`` indices of choices and their scores, after conditioning on the belief's rows ``pending``.

    The caller makes sure that the caps leave room for q picks.
    """
    noise_var = belief.noise_var
    conditioning = Conditioning(belief, pending.shape[-1] + q)
    if pending.shape[-1]:
        conditioning.observe(pending, noise_var)
    taken = choices.taken.clone()
    one = torch.ones_like(taken[..., :1])
    rows, families = (index.expand(*taken.shape[:-1], -1) for index in (choices.rows, choices.families))
    picks = []
    values = []
    for step in range(q):
        scores = take_columns(score(conditioning), rows)
        counts = take_columns(taken, families)
        ranked = torch.add(scores, counts, alpha=-_TIE).clamp_min_(torch.finfo(scores.dtype).min)
        pick = ranked.masked_fill_(counts >= choices.cap, -math.inf).argmax(-1, keepdim=True)
        picks.append(pick)
        values.append(take_columns(scores, pick))
        if step < q - 1:
            taken.scatter_add_(-1, take_columns(families, pick), one)
            conditioning.observe(take_columns(rows, pick), noise_var)
    return torch.cat(picks, -1), torch.cat(values, -1)


def score_of(policy: str, belief: Belief, best: Tensor, draw_minima: Callable[[], Tensor]) -> Score:
    if policy == "mean":
        return lambda _: -belief.mean
    if policy == "ei":
        return log_ei_score(belief, best)
    return (gibbon_score if policy == "gibbon" else entropy_score)(belief, draw_minima())


def gibbon_score(belief: Belief, minima: Tensor) -> Score:
    """The gain in `gibbon_batch` from one more point: its information plus the log of its new pivot."""
    parts = zip(*(part.split(4096, -1) for part in (belief.mean, belief.variance, belief.noise_var)), strict=True)
    information = torch.cat([formulas.gibbon_information(*part, minima) for part in parts], -1)  # type: ignore[call-arg]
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
    belief: Belief, best: Tensor, normals: Tensor, closed: Tensor, q: int, unique: bool
) -> tuple[Tensor, Tensor]:
    """Greedy Monte Carlo q-EI: ``(..., q)`` row indices, and the joint q-EI after each pick.

    ``closed`` marks which of the ``(..., n_choices)`` first rows may not be picked; the belief's other rows are
    pending. ``normals`` has one row per sample and one column per pending point and pick. A candidate is sampled
    jointly with the earlier points through their Cholesky rows, so no joint draw over the table is needed.
    """
    *models, n_choices = closed.shape
    n_pending = len(belief) - n_choices
    closed = closed.clone()
    conditioning = Conditioning(belief, n_pending + q)
    largest = belief.variance.amax(-1, keepdim=True)
    jitter = (largest * torch.finfo(belief.mean.dtype).eps ** 0.7).expand_as(belief.mean)
    unit = largest.sqrt().unsqueeze(-1)
    constant_rows = torch.stack([largest.sqrt().expand_as(belief.mean), belief.mean - best], -2)
    terms = torch.cat([torch.zeros_like(normals[:, :1]), -torch.ones_like(normals[:, :1]), -normals], 1)
    terms = terms.expand(*models, -1, -1).clone()
    lowest = terms[..., :1]  # each sample's lowest value so far, from best and in units of the largest std
    entries = (_CPU_CHUNK * (16 if models else 1)) if closed.is_cpu else _ACCELERATOR_CHUNK
    chunk = max(entries // lowest.numel(), 1)
    # When no sample improves, all gains are zero, and analytic log EI decides.
    fallback = formulas.log_expected_improvement(belief.mean, belief.variance.sqrt(), best)[..., :n_choices]
    fallback = fallback - fallback.amax(-1, keepdim=True) - 1
    picks = []
    values = []
    for step in range(n_pending + q):
        # lowest - sample, for every sample and row, is one product of these two.
        per_sample = terms[..., : step + 3]
        per_row = torch.cat([constant_rows, conditioning.root, conditioning.variance.sqrt().unsqueeze(-2)], -2).div_(
            unit
        )
        if step < n_pending:
            pick = torch.full((*models, 1), n_choices + step, device=closed.device)
        else:
            # Single precision ranks twice as fast, and its error is far below the Monte Carlo error.
            left = per_sample.float()
            parts = per_row[..., :n_choices].float().split(chunk, -1)
            gains = torch.cat([(left @ part).relu_().sum(-2) for part in parts], -1).to(fallback)
            pick = gains.where(gains > 0, fallback).masked_fill_(closed, -math.inf).argmax(-1, keepdim=True)
            closed.scatter_(-1, pick, unique)
        lowest -= (per_sample @ take_columns(per_row, pick)).relu_()
        conditioning.observe(pick, jitter)
        picks.append(pick)
        values.append(-lowest.mean(-2))
    return torch.cat(picks[n_pending:], -1), unit[..., 0] * torch.cat(values[n_pending:], -1)
