"""A structure of one composition, made into one of another: atoms are exchanged, taken away or added."""

from collections import Counter

import numpy as np

from funnel_bo.moves.placing import TOUCHING, Bodies
from funnel_bo.system.lattice import distances

Kind = int | str  # an atomic number, or a molecule's name
_TRIES_PER_BODY = (2, 6, 20)  # few tries find the second-best places, which a potential may prefer


def _kinds(bodies: Bodies) -> list[Kind]:
    system = bodies.system
    return [*system.numbers[system.loose].tolist(), *(molecule.name for molecule in system.molecules)]


def _least_bound_first(bodies: Bodies, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    touching = (distances(bodies.lattice, positions, positions) < TOUCHING * bodies.contacts).sum(1)
    bound = np.array([touching[atoms].mean() for atoms in bodies.members])
    return np.argsort(bound + rng.uniform(0.1, 1.5) * rng.normal(size=len(bound)))


def carried_over(source: Bodies, positions: np.ndarray, target: Bodies, rng: np.random.Generator) -> np.ndarray:
    """Positions for ``target`` that keep as much of ``positions`` as they can. Both have the same support."""
    have = _kinds(source)
    want = _kinds(target)
    surplus = Counter(have) - Counter(want)
    is_exchange = len(have) == len(want)
    order = rng.permutation(len(have)) if is_exchange else _least_bound_first(source, positions, rng)
    kept: dict[Kind, list[np.ndarray]] = {kind: [] for kind in want + have}
    freed = []  # the places of loose atoms, which atoms of another element may take
    for body in order:
        kind = have[body]
        place = positions[source.members[body]]
        if surplus[kind] > 0:
            surplus[kind] -= 1
            freed += [place] * (len(place) == 1)
        else:
            kept[kind].append(place)
    carried = target.system.template.positions.copy()
    carried[: target.system.n_support] = positions[: target.system.n_support]
    lacking = []
    for body, (kind, atoms) in enumerate(zip(want, target.members, strict=True)):
        places = kept[kind] or (freed if len(atoms) == 1 else [])
        if places:
            carried[atoms] = places.pop()
        else:
            lacking.append(body)
    return target.put_back(carried, np.array(lacking, int), int(rng.choice(_TRIES_PER_BODY)) * len(want), rng)
