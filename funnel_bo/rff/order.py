"""Whether a structure lists its like atoms in the order that a model was trained on, and what that order is."""

import itertools
from collections import Counter

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from funnel_bo.rff.bonds import BONDED, stretches
from funnel_bo.rff.state import ModelState
from funnel_bo.rff.symmetry import bond_graph

# As `ModelState.strangeness`: frames twice as hot as the model's stay below about 50.
_FAMILIAR = 5.0
_RECOGNISED = 100.0
_CLEARLY_BETTER = 5.0
_MOST_MATCHES = 200
_MOST_GRAPHS = 3  # a proton that hops gives a molecule more than one
_FRAMES_FOR_GRAPHS = 40
_MOST_SEARCHED = 64  # of one batch


def _bonds(numbers: np.ndarray, positions: np.ndarray) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, np.argwhere(np.triu(stretches(numbers, positions) < BONDED)).tolist()))


def _matches(state: ModelState, graph: nx.Graph) -> list[list[int]]:
    """Orders in which ``graph`` has the bonds of some training frame."""
    numbers = state.witnesses.numbers
    frames = state.witnesses.spread(_FRAMES_FOR_GRAPHS).positions.cpu().numpy()
    orders = []
    for bonds, _ in Counter(_bonds(numbers, x) for x in frames).most_common(_MOST_GRAPHS):
        matches = nx.vf2pp_all_isomorphisms(bond_graph(numbers, state.frozen, bonds), graph, node_label="kind")
        orders += [[match[atom] for atom in range(len(numbers))] for match in itertools.islice(matches, _MOST_MATCHES)]
    return orders


def _twin_swaps(graph: nx.Graph) -> np.ndarray:
    """``(k, n)``: the identity, then each exchange of two like atoms on the same neighbours."""
    swaps = [list(graph)]
    for first, second in itertools.combinations(graph, 2):
        if graph.nodes[first] == graph.nodes[second] and set(graph[first]) == set(graph[second]):
            swaps.append([{first: second, second: first}.get(atom, atom) for atom in graph])
    return np.array(swaps)


def familiar_order(state: ModelState, numbers: np.ndarray, positions: Tensor) -> np.ndarray | None:
    """Indices into the ``(n, 3)`` structure that give the model's order; None if its own is as good as any found.

    Bonds say which atom is which, up to twins such as the hydrogens of CH2. The model's variance settles those.
    """
    has_our_elements = np.array_equal(numbers, state.witnesses.numbers)
    as_given = float(state.strangeness(positions[None])) if has_our_elements else np.inf
    if as_given < _FAMILIAR:
        return None
    graph = bond_graph(numbers, state.frozen, _bonds(numbers, positions.cpu().numpy()))
    candidates = np.array(_matches(state, graph))
    swaps = _twin_swaps(graph)
    order = None
    least = np.inf
    while len(candidates):
        strangeness = state.strangeness(positions[torch.from_numpy(candidates).to(positions.device)])
        if not strangeness.min() < 0.99 * least:
            break
        order = candidates[int(strangeness.argmin())]
        least = float(strangeness.min())
        candidates = swaps[:, order]  # there may be more matches than were tried
    if has_our_elements and not least < min(_RECOGNISED, as_given / _CLEARLY_BETTER):
        return None
    return order


def first_misordered(state: ModelState, positions: Tensor) -> tuple[int, np.ndarray] | None:
    """The first of ``(k, n, 3)`` structures that has a `familiar_order`, and that order."""
    strange = (state.strangeness(positions) >= _FAMILIAR).nonzero().flatten().tolist()
    for index in strange[:: len(strange) // _MOST_SEARCHED + 1]:
        if (order := familiar_order(state, state.witnesses.numbers, positions[index])) is not None:
            return index, order
    return None
