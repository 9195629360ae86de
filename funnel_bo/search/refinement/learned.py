"""Refinement on a model: the first run's, plus what the calls show of the difference between the potentials."""

from typing import Any

import numpy as np
import torch

from funnel_bo._support.tensors import bookkeeping, one_thread
from funnel_bo.oracle.oracle import Oracle
from funnel_bo.potentials import calls as true_calls
from funnel_bo.rff.local.learner import Learner
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.rff.local.units import ModelUnits
from funnel_bo.search.learned.arena import draw_features, reduced_system, shaken
from funnel_bo.search.learned.basins import CONVERGED, Basin, Call, Verdict
from funnel_bo.search.learned.continuation import step_down
from funnel_bo.search.learned.landscape import Landscape
from funnel_bo.search.protocol import Findings, Found, Problem
from funnel_bo.search.refinement.ranking import ranked
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.validity import Validity

COSINES = 384  # of each element, where the first run left no model
_MOST_CALLS = 100  # for one isomer
_MOST_SETBACKS = 6
_ADAPTS_UNTIL = 12  # steps; the model's amplitudes have then nearly settled
_ADAPTS_EVERY = 4
_SAME_ENERGY = 0.01
_BOND_ENERGY = 0.5
_LONGEST_STEP = 0.3  # of any atom
_TETHER = 0.3  # eV/Angstrom^2; it keeps a start in its own basin while the model takes it ahead
_NUDGE = 0.002  # takes a call off an exact symmetry, and off a geometry that has failed


def _near_minimum(landscape: Landscape, start: np.ndarray) -> np.ndarray:
    def tether(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0.5 * _TETHER * ((positions - start) ** 2).sum((1, 2)), _TETHER * (positions - start)

    tethered = landscape.corrected(tether)
    return tethered.run([tethered.relax(start, 1e-4, 30)])[0][0]


class LearnedRefinement:
    """Each step pays for one more geometry of the first few isomers that have not converged.

    Resuming replays it from the start, which costs no call.
    """

    method = "learned refinement"
    records_built_in = True
    prediction = None
    energy_scale = _BOND_ENERGY

    def __init__(self, problem: Problem, prior: LocalRFFModel | None) -> None:
        self.problem = problem
        system = problem.system
        unboxed = reduced_system(system, ModelUnits())
        if prior is None:
            rng = np.random.default_rng(problem.options.seed)
            features = draw_features(unboxed, COSINES, rng, torch.device("cpu"))
        else:
            features = prior.learner.features
        self._bound = features.on(unboxed.template)
        self._difference = Learner(features)
        self._no_weights = features.phases.new_zeros(len(features.groups))
        self._prior_weights = self._no_weights if prior is None else prior.weights.detach()
        self._is_valid = Validity(system)
        self._basins = [Basin() for _ in problem.starts]
        self._batch: int | None = None
        self._steps = 0

    @property
    def best_energy(self) -> float | None:
        return min((basin.lowest.energy for basin in self._basins if basin.lowest), default=None)

    def _landscape(self, weights: torch.Tensor) -> Landscape:
        return Landscape(self.problem.system, self._bound, weights, None)

    def _next_geometry(self, index: int, landscape: Landscape, rng: np.random.Generator) -> np.ndarray:
        basin = self._basins[index]
        nudge = shaken(self.problem.system, np.zeros((len(self.problem.system), 3)), _NUDGE, rng)
        if basin.lowest is None:
            start = self.problem.starts[index].positions + nudge
            knows_a_minimum = any(other.is_within(CONVERGED) for other in self._basins)
            ahead = _near_minimum(landscape, start) if knows_a_minimum and not basin.calls else start
            return ahead if self._is_valid(ahead) else start
        here = basin.lowest.positions
        step = step_down(basin, landscape)[0] - here
        # After a failure the model knows no more than before, and would ask for the same again.
        longest = _LONGEST_STEP * 0.5 ** sum(not call.is_usable for call in basin.calls[-3:])
        step *= min(1.0, longest / (np.linalg.norm(step, axis=1).max() + 1e-12))
        return here + step + (0 if step.any() and basin.calls[-1].is_usable else nudge)

    def _is_open(self, basin: Basin) -> bool:
        return not basin.is_within(CONVERGED) and basin.setbacks < _MOST_SETBACKS and len(basin.calls) < _MOST_CALLS

    def step(self, oracle: Oracle) -> str | None:
        self._batch = self._batch or oracle.workers
        waiting = [index for index, basin in enumerate(self._basins) if self._is_open(basin)]
        chosen = waiting[: int(min(self._batch, oracle.left))]
        if not chosen:
            return "budget" if waiting else "finished"
        with bookkeeping(), one_thread():
            rng = np.random.default_rng([self.problem.options.seed, self._steps])
            landscape = self._present_landscape()
            geometries = [self._next_geometry(index, landscape, rng) for index in chosen]
        answers = oracle.evaluate(geometries)
        with bookkeeping(), one_thread():
            for index, answer in zip(chosen, answers, strict=True):
                self._absorb(index, answer)
        self._steps += 1
        return None

    def _present_landscape(self) -> Landscape:
        if not len(self._difference.observations.rows):
            return self._landscape(self._prior_weights)
        if self._steps < _ADAPTS_UNTIL or self._steps % _ADAPTS_EVERY == 0:
            self._difference.adapt(1)
        return self._landscape(self._prior_weights + self._difference.fit.weights)

    def _absorb(self, index: int, answer: true_calls.Call) -> None:
        is_sound = not answer.failed and self._is_valid(answer.positions)
        verdict = Verdict.GOOD if is_sound else Verdict.FAILED
        gradient = answer.gradient * ~self.problem.system.fixed[:, None]
        call = Call(answer.positions, answer.energy, gradient, index, verdict=verdict, number=answer.number)
        self._basins[index].calls.append(call)
        if is_sound:
            self._learn(call)

    def _learn(self, call: Call) -> None:
        """The features hold a wall that no weight scales. It belongs to the difference's model, not the prior's."""
        prior, wall = (
            self._landscape(each).at(call.positions[None]) for each in (self._prior_weights, self._no_weights)
        )
        energy = call.energy - float(prior[0][0] - wall[0][0])
        gradient = call.gradient - (prior[1][0] - wall[1][0])
        like = self._no_weights
        self._difference.observe(self._bound, like.new_tensor(call.positions), energy, like.new_tensor(gradient))

    def finish(self, oracle: Oracle, only_the_best: bool) -> None:
        """The steps have converged all that the calls allowed."""

    def _end_of(self, basin: Basin) -> Found | None:
        call = basin.lowest
        if call is None:
            return None
        return Found(call.positions, call.energy, call.gradient, basin.is_within(CONVERGED), call.number)

    def findings(self) -> Findings:
        failures = sum(not call.is_usable for basin in self._basins for call in basin.calls)
        ends = [self._end_of(basin) for basin in self._basins]
        return ranked(ends, Sameness(self.problem.system), _SAME_ENERGY, failures=failures)

    def state(self) -> dict[str, Any] | None:
        return {"calls": 0, "batch": self._batch}

    def restore(self, state: dict[str, Any]) -> None:
        self._batch = state["batch"]

    def adopt(self, isomers: list[Found]) -> None:
        """The replay reaches them again."""
