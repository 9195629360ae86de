"""From a posterior snapshot and a table of sources to a batch of picks, under a named policy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved
from funnel_bo.acquisition import greedy
from funnel_bo.acquisition.belief import Belief
from funnel_bo.acquisition.minima import joint_minima
from funnel_bo.acquisition.table import Table, distinct_rows
from funnel_bo.gp.posterior import Posterior


@dataclass(frozen=True)
class Trend:
    """A known part of the energy, for a GP that models only the rest."""

    at_points: Tensor  # (m,), on the host
    incumbent: float | None  # the lowest whole energy, if there is one


class Assignment:
    """One table scored against one snapshot. It can be asked again as the pending work changes."""

    def __init__(
        self, posterior: Posterior, points: Tensor, policy: str, n_minima: int, seed: Any, trend: Trend | None = None
    ) -> None:
        """``points`` are checked ``(m, d)`` host descriptors: the table's rows, then any others pending."""
        distinct, rows = (
            distinct_rows(points, posterior.kernel)
            if trend is None
            else (points, torch.arange(len(points), device="cpu"))
        )
        self.rows = moved(rows, posterior.device)
        belief = Belief.from_snapshot(posterior, moved(distinct, posterior.device))
        incumbent = posterior.incumbent
        if trend is not None:
            belief = replace(belief, mean=belief.mean + moved(trend.at_points, posterior.device))
            incumbent = incumbent if trend.incumbent is None else torch.full_like(incumbent, trend.incumbent)
        self.belief = belief
        best = incumbent if posterior.size else posterior.prior_mean
        self.score = greedy.score_of(
            policy, belief, best, lambda: joint_minima(belief, incumbent, n_minima, np.random.default_rng(seed))
        )

    def pick(self, table: Table, q: int, cap: int | None, pending: list[int], taken: Mapping[Any, int]) -> Tensor:
        """q rows of the table, which has room for them. ``pending`` indexes the points; ``taken`` counts each
        source's earlier picks against the cap."""
        arrays = (table.families[0], table.counts(taken), np.array(pending, np.int64))
        families, counts, under_way = (moved(torch.from_numpy(array), self.rows.device) for array in arrays)
        choices = greedy.Choices(self.rows[: len(table)], families, counts, cap or math.inf)
        return greedy.pick_greedily(self.belief, self.score, choices, q, self.rows[under_way])[0]
