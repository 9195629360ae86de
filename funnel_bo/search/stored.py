"""The schema of a direct search in a checkpoint, and its migrations. Lengths and energies are reduced."""

from collections import Counter
from typing import Any

import numpy as np

from funnel_bo._support.storage import Tree
from funnel_bo.moves.ordering import SwapEvidence
from funnel_bo.relax.requests import Units
from funnel_bo.search.minimum import UNKNOWN_ANCESTRY, Minimum
from funnel_bo.search.state import Cost, State


def _minimum_tree(minimum: Minimum) -> Tree:
    return {
        "energy": minimum.energy,
        "positions": minimum.positions,
        "gradient": minimum.gradient,
        "tolerance": minimum.tolerance,
        "ancestry": minimum.ancestry,
    }


def _minimum(tree: Tree) -> Minimum:
    return Minimum(tree["energy"], tree["positions"], tree["gradient"], tree["tolerance"], 0, tree["ancestry"])


def as_tree(units: Units, state: State) -> Tree:
    return {
        "calls": state.calls,
        "units": {
            "length": units.length,
            "energy": units.energy,
            "zero": units.zero,
            "stiffness": units.stiffness,
            "centre": units.centre,
        },
        "isomers": [
            {
                **_minimum_tree(entry.minimum),
                "first_call": entry.first_call,
                "times_found": entry.times_found,
                "finds": list(entry.finds),
            }
            for entry in state.isomers.entries
        ],
        "parents": [{**_minimum_tree(parent), "morphology": key} for key, parent in state.parents.items()],
        "children": dict(state.children),
        "tried": np.fromiter(state.seen, np.int64),
        "selector": state.selector.state(),
        "swaps": {"gram": state.swaps.gram, "moment": state.swaps.moment, "count": state.swaps.count},
        "starts_waiting": list(state.starts),
        "starts_taken": state.starts_taken,
        "history": list(state.history),
        "relaxations": state.cost.relaxations,
        "failures": state.cost.failures,
        "described": state.cost.described,
        "pair_terms": state.cost.pair_terms,
        "waves": state.waves,
        "waves_without_gain": state.waves_without_gain,
    }


def units_in(tree: Tree) -> Units:
    return Units(*(tree["units"][name] for name in ("length", "energy", "zero", "stiffness", "centre")))


def fill(state: State, tree: Tree) -> None:
    """Make a new state the stored one."""
    state.calls = tree["calls"]
    state.isomers.entries = [
        state.isomers.entry_for(_minimum(row), row["first_call"], row["times_found"], row["finds"])
        for row in tree["isomers"]
    ]
    state.parents = {row["morphology"]: _minimum(row) for row in tree["parents"]}
    state.children = Counter(tree["children"])
    state.seen = set(tree["tried"].tolist())
    state.selector.restore(tree["selector"])
    state.swaps = SwapEvidence(*(tree["swaps"][name] for name in ("gram", "moment", "count")))
    state.starts = tree["starts_waiting"]
    state.starts_taken = tree["starts_taken"]
    state.history = tree["history"]
    state.cost = Cost(*(tree[name] for name in ("relaxations", "failures", "described", "pair_terms")))
    state.waves = tree["waves"]
    state.waves_without_gain = tree["waves_without_gain"]
    for row in tree.get("unsorted", ()):
        state.keep(_minimum(row), row["first_call"])


def from_version_1(old: Tree) -> Tree:
    """Version 1 held the state before a wave, and those of that wave's descents that had ended."""

    def minimum(row: list[Any]) -> Tree:
        return dict(zip(("energy", "positions", "gradient", "tolerance"), row, strict=False), ancestry=UNKNOWN_ANCESTRY)

    search = old["search"]
    cost = dict(search["cost"])
    unsorted = []
    for outcome in old["outcomes"].values():
        unsorted += [{**minimum(row), "first_call": cost["evaluations"] + row[4]} for row in outcome["minima"]]
        cost["evaluations"] += outcome["calls"]
        for name in ("relaxations", "failures", "pair_terms"):
            cost[name] += outcome[name]
    return {
        "calls": cost.pop("evaluations"),
        **cost,
        "units": old["units"],
        "isomers": [
            {**minimum(row), "first_call": first_call, "times_found": times_found, "finds": [UNKNOWN_ANCESTRY]}
            for row, times_found, first_call in search["isomers"]
        ],
        "unsorted": unsorted,
        "parents": [{**minimum(row), "morphology": key} for key, row in search["parents"].items()],
        "children": search["children"],
        "tried": search["seen"],
        "selector": search["steering"] or {},
        "swaps": search["swaps"],
        "starts_waiting": search["starts"],
        "starts_taken": 0,
        "history": search["history"],
        # A new number gives new seeds, so that the descents that had ended are not paid for again.
        "waves": search["waves"][0] + 1,
        "waves_without_gain": search["waves"][1],
    }
