"""From a table of landings to the next batch in one step, for callers who keep no model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from funnel_bo.acquisition import Gibbon, LogExpectedImprovement, optimize_on_simplex, qExpectedImprovement
from funnel_bo.acquisition.region import Constraint, Region
from funnel_bo.acquisition.simplex import simplex_samples
from funnel_bo.gp import HellingerKernel
from funnel_bo.gp.duplicates import RowIndex
from funnel_bo.gp.outliers import cap_below_failures
from funnel_bo.gp.schedule import sites_to_fit
from funnel_bo.surrogate.model import FunnelModel

logger = logging.getLogger(__name__)
# Far above the Coordinator's, because the suggestions come with predictions that a cap would falsify.
_ABSURD_JUMP = 50
_FEWEST_TO_JUDGE = 8
_LEAST_INFORMATION = 1e-3  # as a share of the most informative row's


@dataclass(frozen=True)
class Suggestions:
    descriptors: np.ndarray  # (q, d)
    rows: list[int]  # of ``explored``
    mean: np.ndarray
    std: np.ndarray
    score: np.ndarray  # what each adds to the acquisition, given those before it
    explored: np.ndarray  # the candidates, or a sample of the simplex


def _ceiling(energies: np.ndarray) -> float:
    """The highest that is no outlier. The lowest quarter, which may hold outliers of its own, has no say."""
    rest = np.sort(energies)[len(energies) // 4 :]
    return rest[rest - rest[0] <= cap_below_failures(rest, _ABSURD_JUMP)][-1]


def _without_outliers(energies: np.ndarray) -> np.ndarray:
    """One far below the rest may be the prize, so it stays the lowest, by a margin that a fit can bear."""
    if len(energies) < _FEWEST_TO_JUDGE:
        return energies
    highest = _ceiling(energies)
    lowest = -_ceiling(-energies)
    if count := (energies < lowest).sum():
        logger.info("drew %d outlying best values in towards the others; check that they are real", count)
    if count := (energies > highest).sum():
        logger.info("lowered %d outlying energies to the highest of the others", count)
    return energies.clip(lowest - (highest - lowest) / 2, highest)


def fitted_model(
    descriptors: np.ndarray, energies: np.ndarray, metric: str, repeats: str, given: dict[str, Any]
) -> FunnelModel:
    """A model of the landings, with the hyperparameters that are ``None`` in ``given`` fitted."""
    model = FunnelModel(**given, metric=metric, repeats=repeats)
    model.observe(descriptors, _without_outliers(energies))
    kept = [name for name, value in given.items() if value is not None]
    if len(kept) < len(given) and len(model) > sites_to_fit(descriptors.shape[1]):
        model.fit_hyperparameters(keep=kept)  # from more sites than observing uses
    elif len(kept) < len(given) and len(model) < 3:
        logger.info("too few morphologies to fit the hyperparameters well")
    return model


def not_yet_observed(model: FunnelModel, table: np.ndarray) -> np.ndarray:
    """Marks the rows of a table at which the model holds no energy."""
    normalise = model.snapshot().kernel.normalise
    held, offered = (normalise(rows).numpy() for rows in (model.train_inputs[0], torch.from_numpy(table)))
    return RowIndex(held).find(offered) < 0


def _compositions_to_try(
    model: FunnelModel, count: int, seed: int, constraints: Sequence[Constraint], best: float
) -> np.ndarray:
    """A sample of the simplex, the optimum of EI, and the surroundings of that and of the lowest landings."""
    rng = np.random.default_rng(seed)
    width = model.snapshot().width
    optimum = optimize_on_simplex(
        LogExpectedImprovement(model, best), width, inequality_constraints=constraints, seed=seed
    )[0]
    lowest = model.train_inputs[0][model.train_targets.argsort()[:7]]
    roots = HellingerKernel.embed(torch.cat([optimum, lowest])).numpy()
    steps = rng.normal(size=(count // 16, *roots.shape)) * rng.uniform(0.2, 1.5, (count // 16, 1, 1))
    moved = (roots + steps * np.minimum(np.asarray(model.length_scale), 0.3) / width**0.5).reshape(-1, width)
    nearby = HellingerKernel.normalise(torch.from_numpy(moved.clip(0) ** 2)).numpy()
    samples = simplex_samples(count, width, rng)
    if constraints:
        region = Region.of(width, None, constraints, ())
        samples = region.samples(samples, rng)
        nearby = region.pulled_in(nearby)
    table = np.vstack([samples, optimum.numpy(), nearby]).round(12)
    table = table[RowIndex(table).firsts]
    is_new = not_yet_observed(model, table)
    return table[is_new] if is_new.any() and model.repeats == "lowest" else table


def suggest_next(
    model: FunnelModel,
    q: int,
    policy: str,
    candidates: np.ndarray | None,
    seed: int,
    constraints: Sequence[Constraint],
    allowed: np.ndarray,
) -> Suggestions:
    """q rows of ``candidates``, or q compositions within the inequality ``constraints``, by ``gibbon`` or by ``ei``.
    Rows repeat only if they must. Only the model's sites marked in ``allowed`` set the energy to beat."""
    energies = model.train_targets.numpy()
    best = float(energies[allowed].min() if allowed.any() else energies.max())
    table = (
        _compositions_to_try(model, max(3000, 16 * q), seed, constraints, best) if candidates is None else candidates
    )
    unique = q <= len(table)
    if policy == "ei":
        index, totals = qExpectedImprovement(model, best, seed=seed).select(table, q, unique)
        scores = totals.diff(prepend=totals.new_zeros(1))
    else:
        # Once repulsion outweighs information, GIBBON fills a batch with morphologies known to be high,
        # because they correlate with nothing. So only rows that could hold the minimum are offered.
        gibbon = Gibbon(model, table, best_f=best, seed=seed)
        information = model.gibbon_information(table, gibbon.minima)
        plausible = int((information > _LEAST_INFORMATION * information.max()).sum())
        offered = information.topk(min(max(plausible, 2 * q), len(table))).indices.sort().values
        picks, scores = gibbon.select(table[offered.numpy()], q, unique)
        index = offered[picks]
    descriptors = table[index.numpy()]
    mean, std = model.predict(descriptors)
    return Suggestions(descriptors, index.tolist(), mean.numpy(), std.numpy(), scores.numpy(), table)
