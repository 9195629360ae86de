"""Picks from a table for each model of a batch. The host never waits, however many models and picks there are."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import member_groups, standard_normal
from funnel_bo.acquisition import greedy
from funnel_bo.acquisition.belief import Belief
from funnel_bo.acquisition.minima import joint_minima, joint_root
from funnel_bo.acquisition.normals import sobol_normals
from funnel_bo.gp.posterior import Posterior

BATCH_POLICIES = ("thompson", "gibbon", "ei", "q_ei", "mes", "mean")
Q_EI_SAMPLES = 512
# Scoring costs as much for each minimum as all else together for ten, so quantiles stand in for the draws.
_DRAWS_PER_MINIMUM = 4


@dataclass(frozen=True)
class Selection:
    policy: str
    q: int
    seed: int
    n_minima: int
    minima: Tensor | None = None  # (n_models, k), if the caller drew them

    def pick(self, posterior: Posterior, points: Tensor, choices: greedy.Choices, n_pending: int) -> Tensor:
        """``(n_models, q)`` indices of choices. ``points`` are ``(m, d)`` or ``(n_models, m, d)``, of which the last
        ``n_pending`` are work under way."""
        entries = points.shape[-2] * (max(posterior.factor.capacity, 64) + self.q + n_pending)
        picks = []
        for group in member_groups(len(posterior.counts), entries, posterior.device):
            selection = self if self.minima is None else replace(self, minima=self.minima[group])
            own_points = points[group] if points.ndim == 3 else points
            own_choices = replace(choices, taken=choices.taken[group])
            picks.append(selection._pick(posterior.members(group), own_points, own_choices, n_pending, group.start))
        return torch.cat(picks)

    def _pick(
        self, posterior: Posterior, points: Tensor, choices: greedy.Choices, n_pending: int, first: int
    ) -> Tensor:
        belief = Belief.from_snapshot(posterior, points)
        best = posterior.incumbent.where(posterior.counts.unsqueeze(-1) > 0, posterior.prior_mean)
        if self.policy == "q_ei":
            normals = sobol_normals(Q_EI_SAMPLES, n_pending + self.q, self.seed, belief.mean)
            closed = choices.taken >= choices.cap
            return greedy.pick_by_q_ei(belief, best, normals, closed, self.q, choices.cap < math.inf)[0]
        if self.policy == "thompson":
            score = _thompson_score(belief, posterior.incumbent, self.q, np.random.default_rng([self.seed, first]))
        else:
            score = greedy.score_of(self.policy, belief, best, lambda: self._minima(belief, posterior.incumbent))
        pending = torch.arange(len(belief) - n_pending, len(belief), device=points.device).expand(len(best), -1)
        return greedy.pick_greedily(belief, score, choices, self.q, pending)[0]

    def _minima(self, belief: Belief, incumbent: Tensor) -> Tensor:
        if self.minima is not None:
            return self.minima
        draws = joint_minima(belief, incumbent, _DRAWS_PER_MINIMUM * self.n_minima, np.random.default_rng(self.seed))
        return draws.sort().values.unflatten(-1, (self.n_minima, _DRAWS_PER_MINIMUM)).mean(-1)


def _thompson_score(belief: Belief, incumbent: Tensor, q: int, rng: np.random.Generator) -> greedy.Score:
    """Minus a new joint draw for each pick."""
    root, std = joint_root(belief, incumbent, rng)
    n_models, rank, n_rows = root.shape
    shared, own = standard_normal(rng, (n_models, q, rank + n_rows), root.device).split([rank, n_rows], -1)
    draws = iter((belief.mean.unsqueeze(-2) + shared @ root + own * std.unsqueeze(-2)).unbind(-2))  # type: ignore[union-attr]
    return lambda _: -next(draws)
