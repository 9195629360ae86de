"""The next point of the cube: space-filling at first, then the highest log expected improvement."""

from collections.abc import Callable

import numpy as np
import torch
from botorch.acquisition.analytic import LogExpectedImprovement
from scipy.stats import qmc

from funnel_bo.tuning.cube import Cube
from funnel_bo.tuning.gp import CubeGP, fit_kernel

_ENUMERATED = 4096
_SCATTERED = 768
_CLIMBERS = 8
_NEIGHBOURS = 24
_RADII = np.geomspace(0.25, 0.002, 10)
_GUESS_VAR = 0.02  # of a stopped or failed trial's value, standardised
_OUTLIER = 2.0
_CEILING = 2.0
_MOST_MODELLED = 600


def _is_new(rows: np.ndarray, tried: np.ndarray) -> np.ndarray:
    seen = {row.tobytes() for row in tried.round(9) + 0.0}
    return np.array([row.tobytes() not in seen for row in rows.round(9) + 0.0])


def space_filling(cube: Cube, tried: np.ndarray, number: int, seed: int) -> np.ndarray:
    """Point ``number`` of a scrambled Sobol sequence, or the next one that is new."""
    sequence = qmc.Sobol(len(cube.axes), seed=seed).random_base2((number + 64).bit_length())
    rows = cube.snap(sequence[number:])
    if not _is_new(rows, tried).any() and cube.size <= _ENUMERATED + len(tried):
        rows = cube.all_points()
    return rows[_is_new(rows, tried).argmax()]


def standardised(losses: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance, once the bad tail is compressed: one diverged trial must not flatten the rest."""
    middle = np.quantile(losses, 0.5, method="lower")
    gaps = np.abs(losses - middle)
    reach = _OUTLIER * ((middle - losses.min()) or np.min(gaps[gaps > 0], initial=np.inf))
    if np.isfinite(reach):
        # A logarithm alone would leave a loss of 1e18 forty times as far out as an ordinary poor one.
        excess = _CEILING * np.tanh(np.log1p(np.maximum(losses - middle, 0) / reach) / _CEILING)
        losses = np.minimum(losses - middle, 0) / reach + excess
    return (losses - losses.mean()) / (losses.std() or 1.0)


def _climb(
    cube: Cube, score: Callable[[np.ndarray], np.ndarray], best: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Random local search from several starts in one batch. Unlike a gradient, it suits every kind of axis."""
    d = len(cube.axes)
    near_best = best[rng.integers(len(best), size=_SCATTERED // 3)] + rng.normal(0, 0.08, (_SCATTERED // 3, d))
    rows = cube.snap(np.concatenate([near_best, rng.random((_SCATTERED, d))]))
    scores = score(rows)
    # Half of the climbers start near the best trials, where the peaks are too narrow to be hit by chance.
    halves = np.split(np.arange(len(rows)), [len(near_best)])
    chosen = np.concatenate([half[np.argsort(-scores[half], kind="stable")[: _CLIMBERS // 2]] for half in halves])
    rows = rows[chosen]
    scores = scores[chosen]
    climber = np.arange(_CLIMBERS)
    is_coarse = np.array([axis.count <= 16 or not axis.is_ordered for axis in cube.axes.values()])
    for radius in np.repeat(_RADII, 1 + d // 6):
        shape = (_CLIMBERS, _NEIGHBOURS, d)
        moved = rows[:, None] + radius * rng.normal(size=shape) * (rng.random(shape) < max(0.5, 2 / d))
        moved = np.where(is_coarse & (rng.random(shape) < 0.5 / d), rng.random(shape), moved)
        moved = cube.snap(moved.reshape(-1, d))
        offers = score(moved).reshape(shape[:2])
        pick = offers.argmax(1)
        gains = offers[climber, pick] > scores
        rows[gains] = moved.reshape(shape)[climber, pick][gains]
        scores[gains] = offers[climber, pick][gains]
    return rows[scores.argmax()]


def _worth_modelling(losses: np.ndarray) -> np.ndarray:
    """The running trials, the best, and an even sample of the rest, so that a long study stays quick."""
    order = np.argsort(np.where(np.isnan(losses), -np.inf, losses), kind="stable")
    half = _MOST_MODELLED // 2
    if len(order) > _MOST_MODELLED:
        order = np.append(order[:half], order[np.linspace(half, len(order) - 1, half).astype(int)])
    return np.union1d(order, np.where(np.isfinite(losses), losses, np.inf).argmin())


def most_promising(
    cube: Cube, tried: np.ndarray, losses: np.ndarray, is_guess: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """``losses`` is NaN where a trial is still running, and infinite where it failed."""
    modelled = _worth_modelling(losses)
    points = tried[modelled]
    losses = losses[modelled]
    is_guess = is_guess[modelled]
    known = ~np.isnan(losses)
    finite = np.isfinite(losses)
    values = np.zeros(len(losses))
    values[finite] = standardised(losses[finite])
    values[known & ~finite] = values[finite].max() + 0.5
    with torch.no_grad():
        x, y, extra_var = (torch.from_numpy(array) for array in (points, values, _GUESS_VAR * is_guess))
        data = x[known], y[known], extra_var[known]
        model = CubeGP(fit_kernel(*data, torch.from_numpy(cube.is_ordered)), *data)
        believed = model.posterior(x[:, None]).mean.flatten()
        best = believed[known].min()
        if not known.all():  # a running trial is taken to end as predicted, but not as a new best
            model = CubeGP(model.kernel, x, y.where(torch.from_numpy(known), believed.clamp_min(best)), extra_var)
        log_ei = LogExpectedImprovement(model, best, maximize=False)

        def score(rows: np.ndarray) -> np.ndarray:
            return np.where(_is_new(rows, tried), log_ei(torch.from_numpy(rows)[:, None]).numpy(), -np.inf)

        if cube.size <= _ENUMERATED + len(tried):
            rows = cube.all_points()
            return rows[score(rows).argmax()]
        return _climb(cube, score, points[known][np.argsort(values[known], kind="stable")[:3]], rng)
