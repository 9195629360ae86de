"""The permutations of like atoms that a molecule's frames actually explore."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence

import networkx as nx
import numpy as np
from ase.data import covalent_radii
from scipy.spatial.distance import cdist

from funnel_bo.rff.bonds import BONDED, exchangeable, is_cluster
from funnel_bo.rff.pairs import pair_images, pair_list

logger = logging.getLogger(__name__)
MAX_PERMUTATIONS = 24
_MAX_CANDIDATES = 2_000
_QUERIES = 60
_REFERENCES = 400
_FARTHEST = 2.0  # permuted frames may be this much farther from the others than frames usually are


def bond_graph(numbers: np.ndarray, frozen: np.ndarray, bonds: Iterable[Sequence[int]]) -> nx.Graph:
    """Atoms of one ``kind`` may be matched with each other. Each frozen atom is a kind of its own."""
    graph = nx.Graph()
    graph.add_nodes_from((atom, {"kind": -1 - atom if frozen[atom] else z}) for atom, z in enumerate(numbers))
    graph.add_edges_from(bonds)
    return graph


def has_too_many_orders(numbers: np.ndarray, frozen: np.ndarray) -> bool:
    """Whether the atoms that can trade places do so in more ways than can be summed over."""
    return math.prod(math.factorial(len(atoms)) for atoms in exchangeable(numbers, frozen)) > MAX_PERMUTATIONS


def _all_orders(numbers: np.ndarray, frozen: np.ndarray) -> np.ndarray:
    sets = exchangeable(numbers, frozen)
    orders = []
    for shuffled in itertools.product(*map(itertools.permutations, sets)):
        order = np.arange(len(numbers))
        for atoms, others in zip(sets, shuffled, strict=True):
            order[atoms] = others
        orders.append(order)
    return np.array(orders)


def _generated(generators: list[tuple[int, ...]], limit: int) -> list[tuple[int, ...]]:
    """The group that they generate, identity first; it stops once past ``limit`` members."""
    group = [tuple(range(len(generators[0])))]
    for member in group:
        for generator in generators:
            if (product := tuple(member[index] for index in generator)) not in group:
                group.append(product)
        if len(group) > limit:
            break
    return group


def _keeps_handedness(graph: nx.Graph, positions: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Which candidates keep the handedness of every centre that never inverts, or reverse that of all."""
    corners = np.array([[atom, *sorted(graph[atom])[:3]] for atom in graph if graph.degree[atom] >= 3], int).reshape(
        -1, 4
    )

    def handedness(atoms: np.ndarray) -> np.ndarray:
        return np.sign(np.linalg.det(positions[:, atoms[:, 1:]] - positions[:, atoms[:, :1]])).mean(0)

    corners = corners[np.abs(handedness(corners)) > 0.95]
    own = handedness(corners)
    return np.array([abs(own @ handedness(candidate[corners])) >= len(own) * 0.9 for candidate in candidates])


def find_permutations(numbers: np.ndarray, frozen: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """``(n_permutations, n)``, a group, from ``(frames, n, 3)`` positions.

    A small cluster gets all orders of its like atoms. For a molecule, the candidates are the symmetries of the
    bond graph. One counts if it maps frames onto other frames' ground; the rest are symmetries too, but summing
    over them would cost time and teach nothing.
    """
    if is_cluster(numbers, frozen) and not has_too_many_orders(numbers, frozen):
        return _all_orders(numbers, frozen)
    pairs = pair_list(frozen)
    n = len(numbers)
    rng = np.random.default_rng(0)
    positions = positions[rng.permutation(len(positions))[: _QUERIES + _REFERENCES]]
    inverse = 1 / np.linalg.norm(positions[:, pairs[:, 0]] - positions[:, pairs[:, 1]], axis=-1)
    reach = BONDED * covalent_radii[numbers[pairs]].sum(1)
    graph = bond_graph(numbers, frozen, pairs[(inverse * reach > 1).mean(0) > 0.05].tolist())
    matches = itertools.islice(nx.vf2pp_all_isomorphisms(graph, graph, node_label="kind"), _MAX_CANDIDATES)
    candidates = np.array([[match[atom] for atom in range(n)] for match in matches])
    was_cut = len(candidates) == _MAX_CANDIDATES
    candidates = candidates[_keeps_handedness(graph, positions[:_QUERIES], candidates)]

    queries, references = np.split(inverse, [min(_QUERIES, len(inverse) // 2)])
    images = pair_images(frozen, np.vstack([np.arange(n), candidates]))
    usual, *gaps = (np.median(cdist(queries[:, image], references).min(1)) for image in images)
    generators = group = [tuple(range(n))]
    for index in np.argsort(gaps, kind="stable")[: sum(gap <= _FARTHEST * usual for gap in gaps)]:
        if (candidate := tuple(candidates[index].tolist())) not in group:
            larger = _generated([*generators, candidate], MAX_PERMUTATIONS)
            was_cut |= len(larger) > MAX_PERMUTATIONS
            if len(larger) <= MAX_PERMUTATIONS:
                generators = [*generators, candidate]
                group = larger
    if was_cut:
        logger.info("the permutation group is too large to sum over; using %d of its members", len(group))
    return np.array(group)
