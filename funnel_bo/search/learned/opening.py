"""Structures for a model that knows nothing yet."""

import numpy as np

from funnel_bo.moves import general, symmetric
from funnel_bo.search.learned.arena import Arena, shaken
from funnel_bo.search.learned.record import Plan
from funnel_bo.system.elements import IS_METAL

_ROUNDS = 30
_SQUEEZE = 0.92  # of contact, in a packed metal
_LIKE_IONS = 1.3  # times the distance between unlike ions
_SHAKE = 0.06
_MOLECULAR_SHAKE = 0.03


def _packed(arena: Arena, positions: np.ndarray) -> np.ndarray:
    """Eased on the model's prior, whose bond has no direction, as a metal's has none."""
    n_weights = arena.exact.pairs.mixing.shape[-1] - 1 + arena.exact.phases.numel()
    prior = arena.landscape(arena.tensor(np.zeros(n_weights)))
    return prior.run([prior.relax(positions, 0.05, 10)])[0][0]


def _roomy(arena: Arena, positions: np.ndarray, squeeze: float) -> np.ndarray:
    """With bodies pushed apart until none is nearer than contact. A calculator may fail on anything less."""
    bodies = arena.bodies
    numbers = arena.system.numbers
    new = slice(arena.system.n_support, None)
    wanted = squeeze * bodies.contacts[new]
    if bodies.is_salt:
        is_like = numbers[new, None] == numbers
        wanted[is_like] = np.maximum(wanted[is_like], _LIKE_IONS * wanted[~is_like].min())
    wanted[bodies.owners[new, None] == bodies.owners] = 0
    positions = positions.copy()
    for _ in range(_ROUNDS):
        apart = positions[new, None] - positions
        apart -= np.rint(apart @ bodies.lattice.duals.T) @ bodies.lattice.vectors
        lengths = np.linalg.norm(apart, axis=-1) + 1e-9
        pushes = np.zeros((len(bodies.members), 3))
        np.add.at(pushes, bodies.owners[new], (((wanted - lengths).clip(0) / lengths)[..., None] * apart).sum(1))
        positions[new] += 0.3 * pushes[bodies.owners[new]]
    return positions


def opening(arena: Arena, index: int, rng: np.random.Generator) -> Plan:
    """Compact, open or symmetric in turn, and shaken so that every force says something."""
    system = arena.system
    bodies = arena.bodies
    for _ in range(20):
        if index % 3 == 2 and len(system.loose) == len(system):
            built = symmetric.symmetric(bodies, rng)
        else:
            built = general.assemble(bodies, rng, 12 if index % 3 else 200)
        is_metal = IS_METAL[system.numbers[system.n_support :]].all()
        roomy = _roomy(arena, _packed(arena, built), _SQUEEZE) if is_metal else _roomy(arena, built, 1.0)
        positions = shaken(system, roomy, _MOLECULAR_SHAKE if system.molecules else _SHAKE, rng)
        if arena.is_valid(positions):
            break
    return Plan(arena.centred(positions))
