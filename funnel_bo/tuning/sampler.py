"""A GP with log expected improvement, as an Optuna sampler."""

import math
import threading
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from funnel_bo._support import checks
from funnel_bo.tuning.cube import Cube

EXPECTED_VALUE = "expected_value"  # the user attribute that holds a stopped trial's forecast
Distributions = dict[str, BaseDistribution]
_one_at_a_time = threading.Lock()


def _loss(trial: FrozenTrial, best: FrozenTrial | None, sign: float) -> float:
    """NaN while running, and infinite on failure. A stopped trial gets a guess at where it would have ended."""
    if not trial.state.is_finished():
        return math.nan
    loss = math.inf if trial.value is None else sign * trial.value
    if trial.state == TrialState.PRUNED and trial.last_step is not None and best is not None and best.value is not None:
        # Without a forecast, it keeps the distance that it had from the best trial.
        gain = best.value - best.intermediate_values.get(trial.last_step, best.value)
        guess = trial.user_attrs.get(EXPECTED_VALUE, trial.intermediate_values[trial.last_step] + gain)
        loss = max(sign * guess, sign * best.value)
    return loss if math.isfinite(loss) else math.inf


class LogEISampler(BaseSampler):
    """Suggestions depend only on the seed and the trials so far, so a resumed study equals an unbroken one.

    Args:
        n_initial_points: space-filling trials before the GP takes over.
        search_space: by default, the parameters that all finished trials share. Others are drawn at random.
    """

    def __init__(self, n_initial_points: int = 5, seed: int = 0, search_space: Distributions | None = None) -> None:
        self.n_initial_points = checks.integer("n_initial_points", n_initial_points)
        self.seed = checks.integer("seed", seed)
        self.search_space = search_space
        self._offered: dict[int, dict[str, Any]] = {}  # to running trials, which may not have stored them yet

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        if len(study.directions) > 1:
            raise ValueError(f"LogEISampler takes one objective, but the study has {len(study.directions)}")
        space = self.search_space
        if space is None:
            trials = study.get_trials(deepcopy=False)
            space = intersection_search_space(trials, include_pruned=True)
            space = space or max((other.distributions for other in trials), key=len, default={})
        return {name: distribution for name, distribution in space.items() if not distribution.single()}

    def _trials_in(self, study: Study, space: Distributions) -> list[tuple[FrozenTrial, dict[str, Any]]]:
        found = []
        for trial in study.get_trials(deepcopy=False):
            params = self._offered.get(trial.number, {}) | trial.params
            if all(name in params and trial.distributions.get(name, space[name]) == space[name] for name in space):
                found.append((trial, params))
        return found

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        if not search_space:
            return {}
        from funnel_bo.tuning.proposal import most_promising, space_filling  # BoTorch takes seconds to load

        cube = Cube.of(search_space)
        sign = 1.0 if study.direction == StudyDirection.MINIMIZE else -1.0
        with _one_at_a_time:
            others = self._trials_in(study, search_space)
            tried = cube.encode([params for _, params in others])
            complete = [other for other, _ in others if other.state == TrialState.COMPLETE]
            best = min(complete, key=lambda other: _loss(other, None, sign), default=None)
            losses = np.array([_loss(other, best, sign) for other, _ in others])
            if len(others) < self.n_initial_points or len(set(losses[np.isfinite(losses)])) < 2:
                row = space_filling(cube, tried, trial.number, self.seed)
            else:
                is_guess = np.array([other.state in (TrialState.PRUNED, TrialState.FAIL) for other, _ in others])
                row = most_promising(cube, tried, losses, is_guess, np.random.default_rng([self.seed, trial.number]))
            self._offered[trial.number] = cube.decode(row)
            return dict(self._offered[trial.number])

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        rng = np.random.default_rng([self.seed, trial.number, zlib.crc32(param_name.encode())])
        return Cube.of({param_name: param_distribution}).decode(rng.random(1))[param_name]

    def is_exhausted(self, study: Study, space: Distributions) -> bool:
        """Whether every point of a discrete space has been tried."""
        size = Cube.of(space).size
        if math.isinf(size):
            return False
        return len({tuple(params[name] for name in space) for _, params in self._trials_in(study, space)}) >= size

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Any) -> None:
        self._offered.pop(trial.number, None)
        space = trial.distributions
        if not (space and state == TrialState.COMPLETE and self.is_exhausted(study, space)):
            return
        if all(other.distributions == space for other in study.get_trials(deepcopy=False)):
            with suppress(RuntimeError):  # only a running `optimize` can be stopped
                study.stop()
