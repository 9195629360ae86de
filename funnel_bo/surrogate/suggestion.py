"""From a table of landings to the next batch in one step, for callers who keep no model."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from funnel_bo.acquisition import Gibbon, LogExpectedImprovement, optimize_on_simplex, qExpectedImprovement
from funnel_bo.acquisition.simplex import simplex_samples
from funnel_bo.gp import HellingerKernel
from funnel_bo.surrogate.model import FunnelModel

logger = logging.getLogger(__name__)
# An energy this many upper-quartile gaps above the best is a failed structure, not a morphology's floor.
_ABSURD_GAPS = 100
_LEAST_INFORMATION = 1e-3  # as a share of the most informative row's


@dataclass(frozen=True)
class Suggestions:
    descriptors: np.ndarray  # (q, d)
    rows: list[int]  # of ``explored``
    mean: np.ndarray
    std: np.ndarray
    score: np.ndarray  # what each adds to the acquisition, given those before it
    explored: np.ndarray  # the candidates, or a sample of the simplex


def _without_outliers(energies: np.ndarray) -> np.ndarray:
    gaps = energies - energies.min()
    typical = np.quantile(gaps, 0.75, method="lower")
    absurd = (gaps > _ABSURD_GAPS * typical) & (typical > 0) & (len(energies) >= 8)
    if absurd.any():
        logger.info("lowered %d outlying energies to the highest of the others", absurd.sum())
    return np.minimum(energies, energies[~absurd].max())


def fitted_model(
    descriptors: np.ndarray, energies: np.ndarray, metric: str, given: dict[str, float | None]
) -> FunnelModel:
    """A model of the landings, with the hyperparameters that are ``None`` in ``given`` fitted."""
    model = FunnelModel(metric=metric)
    kept = [name for name, value in given.items() if value is not None]
    for name in kept:
        setattr(model, name, given[name])
    model.observe(descriptors, _without_outliers(energies))
    if len(model) >= 3 and len(kept) < len(given):
        model.fit_hyperparameters(keep=kept)
    elif len(kept) < len(given):
        logger.info("too few morphologies to fit the hyperparameters, so the defaults stand")
    return model


def _compositions_to_try(model: FunnelModel, count: int, seed: int) -> np.ndarray:
    """A sample of the simplex, the optimum of EI, and the surroundings of that and of the lowest landings."""
    rng, width = np.random.default_rng(seed), model.snapshot().width
    optimum = optimize_on_simplex(LogExpectedImprovement(model), width, seed=seed)[0]
    lowest = model.train_inputs[0][model.train_targets.argsort()[:7]]
    roots = HellingerKernel.embed(torch.cat([optimum, lowest])).numpy()
    steps = rng.normal(size=(count // 16, *roots.shape)) * rng.uniform(0.2, 1.5, (count // 16, 1, 1))
    moved = (roots + steps * np.minimum(np.asarray(model.length_scale), 0.3) / width**0.5).reshape(-1, width)
    nearby = HellingerKernel.normalise(torch.from_numpy(moved.clip(0) ** 2)).numpy()
    return np.vstack([simplex_samples(count, width, rng), optimum.numpy(), nearby]).round(12)


def suggest_next(model: FunnelModel, q: int, policy: str, candidates: np.ndarray | None, seed: int) -> Suggestions:
    """q rows of ``candidates``, or q compositions, by ``gibbon`` or by ``ei``. Rows repeat only if they must."""
    table = _compositions_to_try(model, max(3000, 16 * q), seed) if candidates is None else candidates
    unique = q <= len(table)
    if policy == "ei":
        index, totals = qExpectedImprovement(model, seed=seed).select(table, q, unique)
        scores = totals.diff(prepend=totals.new_zeros(1))
    else:
        # Once repulsion outweighs information, GIBBON fills a batch with morphologies known to be high,
        # because they correlate with nothing. So only rows that could hold the minimum are offered.
        gibbon = Gibbon(model, table, seed=seed)
        information = model.gibbon_information(table, gibbon.minima)
        plausible = int((information > _LEAST_INFORMATION * information.max()).sum())
        offered = information.topk(min(max(plausible, 2 * q), len(table))).indices.sort().values
        picks, scores = gibbon.select(table[offered.numpy()], q, unique)
        index = offered[picks]
    descriptors = table[index.numpy()]
    mean, std = model.predict(descriptors)
    return Suggestions(descriptors, index.tolist(), mean.numpy(), std.numpy(), scores.numpy(), table)
