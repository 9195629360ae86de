"""Converging the lowest isomers for the result, with the calls that the waves have left."""

from dataclasses import replace
from functools import partial

from funnel_bo.oracle.oracle import Finished, Oracle
from funnel_bo.relax.lbfgs import REACHED
from funnel_bo.relax.requests import Units
from funnel_bo.search.descent import Outcome, Task, descend
from funnel_bo.search.isomers import Entry
from funnel_bo.search.minimum import FINAL, LOOSE, Minimum
from funnel_bo.search.recipe import Recipe
from funnel_bo.search.refiners import Polish
from funnel_bo.search.state import State

CALLS_PER_ISOMER = 30
_MOST_CALLS = 300  # for one isomer, and ten times as many for the best
_LEAST_CALLS = 8  # for which another isomer than the best is begun


def polish(recipe: Recipe, state: State, units: Units, oracle: Oracle, count: int) -> None:
    """Work down the ``count`` lowest isomers. Each may merge with another, or become the best."""
    tried: list[Minimum] = []
    while oracle.left >= 1 and state.isomers.entries:
        best, *others = state.isomers.entries[:count]
        if best.minimum.tolerance > FINAL and best.minimum not in tried:
            chosen = [best]
            tolerance = FINAL
            calls = min(oracle.left, 10 * _MOST_CALLS)
        else:
            tolerance = recipe.pace.isomer_tolerance
            rough = [each for each in others if each.minimum.tolerance > tolerance and each.minimum not in tried]
            if not rough or oracle.left < _LEAST_CALLS:
                return
            chosen = rough[: max(int(min(recipe.q * CALLS_PER_ISOMER, oracle.left / 2)) // CALLS_PER_ISOMER, 1)]
            calls = min(oracle.left / len(chosen), _MOST_CALLS)
        minima = [entry.minimum for entry in chosen]
        tasks = [Task(each.positions, Polish(each, tolerance), (0,), int(calls), each.ancestry) for each in minima]
        finished = oracle.relax(units, [partial(descend, recipe.terrain, task) for task in tasks])
        for entry in chosen:
            state.isomers.entries.remove(entry)
        for entry, each in zip(chosen, finished, strict=True):
            tried.append(_keep(state, entry, each))
        oracle.raise_if_stopped()


def _keep(state: State, entry: Entry, finished: Finished[Outcome]) -> Minimum:
    outcome = finished.result
    state.cost.add(outcome)
    rough = entry.minimum
    if outcome.has_collapsed and not (outcome.minima or rough.is_converged):
        return rough  # it was no minimum, and is left out
    minimum = outcome.minima[0] if outcome.minima else rough
    first_call = finished.numbers[minimum.call - 1] if outcome.minima and minimum.call else entry.first_call
    if not minimum.is_converged and rough.tolerance <= LOOSE:  # it was cut short, but is no worse than before
        minimum = replace(minimum, tolerance=rough.tolerance if minimum.energy > rough.energy - REACHED else LOOSE)
    state.isomers.add(minimum, first_call, entry.times_found, entry.finds)
    state.note_gain(minimum, first_call)
    return minimum
