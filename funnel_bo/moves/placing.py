"""Putting an atom or a whole molecule where it touches what is already there, in any chemistry."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from funnel_bo._support.compiled import helper, jit, stream, uniform
from funnel_bo.system.elements import IS_METAL
from funnel_bo.system.lattice import Lattice, lattice_of, separation
from funnel_bo.system.support import upper_side
from funnel_bo.system.system import System

# Of two atoms' contact distance.
TOUCHING = 1.25
CLASHING = 0.88
_COLLAPSING = 0.7
_CLASH_PRICE = 30.0  # in contacts
_CLOSED_SHELL_GAP = 1.2  # Angstrom beyond their radii, between a molecule and another non-metal
_COPIED_SHARE = 0.6  # of the tries, which continue a bond that is already there, as a crystal would


@helper
def random_direction(random: np.ndarray, out: np.ndarray) -> None:
    z = 2 * uniform(random) - 1
    angle = 2 * np.pi * uniform(random)
    out[0] = np.sqrt(1 - z * z) * np.cos(angle)
    out[1] = np.sqrt(1 - z * z) * np.sin(angle)
    out[2] = z


@helper
def _turn_at_random(shape: np.ndarray, random: np.ndarray, axis: np.ndarray) -> None:
    """Two reflections make a rotation."""
    for _ in range(2):
        random_direction(random, axis)
        for row in range(len(shape)):
            along = 2 * (shape[row, 0] * axis[0] + shape[row, 1] * axis[1] + shape[row, 2] * axis[2])
            for k in range(3):
                shape[row, k] -= along * axis[k]


@helper
def _copied_bond(x: np.ndarray, contacts: np.ndarray, anchors: np.ndarray, random: np.ndarray, out: np.ndarray) -> bool:
    """The direction of some bond among the anchors."""
    first = anchors[int(uniform(random) * len(anchors))]
    offset = int(uniform(random) * len(anchors))
    for step in range(len(anchors)):
        second = anchors[(offset + step) % len(anchors)]
        squared = 0.0
        for k in range(3):
            out[k] = x[second, k] - x[first, k]
            squared += out[k] ** 2
        if 1e-6 < squared < (TOUCHING * contacts[first, second]) ** 2:
            for k in range(3):
                out[k] /= np.sqrt(squared)
            return True
    return False


@jit
def _place(
    x: np.ndarray,
    body: np.ndarray,
    shape: np.ndarray,
    placed: np.ndarray,
    anchors: np.ndarray,
    contacts: np.ndarray,
    numbers: np.ndarray,
    lattice: Lattice,
    side: np.ndarray,
    tries: int,
    like_worth: float,
    random: np.ndarray,
) -> None:
    """Give the atoms ``body`` the best of some random places on an anchor: most contacts, fewest overlaps."""
    trial = np.empty((len(body), 3))
    direction = np.empty(3)
    best = -np.inf
    attempt = 0
    while attempt < tries or (best < 0 and attempt < tries + 200):
        attempt += 1
        if len(body) > 1:
            _turn_at_random(shape, random, direction)
        anchor = anchors[int(uniform(random) * len(anchors))]
        tip = int(uniform(random) * len(body))
        if not (uniform(random) < _COPIED_SHARE and _copied_bond(x, contacts, anchors, random, direction)):
            random_direction(random, direction)
        score = 0.5 * uniform(random)
        for row in range(len(body)):
            for k in range(3):
                trial[row, k] = (
                    x[anchor, k] + contacts[anchor, body[tip]] * direction[k] + shape[row, k] - shape[tip, k]
                )
            height = trial[row, 0] * side[0] + trial[row, 1] * side[1] + trial[row, 2] * side[2]
            score -= _CLASH_PRICE * (height < side[3] or height > side[4])
            for other in placed:
                ratio = np.sqrt(separation(lattice, trial, row, x, other)) / contacts[body[row], other]
                if ratio < TOUCHING:
                    score += like_worth if numbers[body[row]] == numbers[other] else 1.0
                    score -= _CLASH_PRICE * (max(CLASHING - ratio, 0.0) + (ratio < _COLLAPSING))
        if score > best:
            best = score
            for row in range(len(body)):
                for k in range(3):
                    x[body[row], k] = trial[row, k]


@dataclass(frozen=True, eq=False)
class Bodies:
    """A system as the things that a move may lift: each loose atom, and each molecule."""

    system: System

    @cached_property
    def members(self) -> list[np.ndarray]:
        return [*self.system.loose[:, None], *(molecule.atoms for molecule in self.system.molecules)]

    @cached_property
    def shapes(self) -> list[np.ndarray]:
        return [*np.zeros((len(self.system.loose), 1, 3)), *(molecule.shape for molecule in self.system.molecules)]

    @cached_property
    def owners(self) -> np.ndarray:
        """``(n,)``: each atom's body, and -1 in the support."""
        owners = np.full(len(self.system), -1)
        for index, atoms in enumerate(self.members):
            owners[atoms] = index
        return owners

    @cached_property
    def bond(self) -> float:
        """A typical distance between neighbouring bodies."""
        new = slice(self.system.n_support, None)
        return float(self.contacts[new, new].mean())

    @cached_property
    def contacts(self) -> np.ndarray:
        """``(n, n)`` distances at which atoms of different bodies touch."""
        system = self.system
        in_molecule = self.owners >= len(system.loose)
        is_non_metal = ~IS_METAL[system.numbers]
        is_closed = (in_molecule[:, None] | in_molecule) & is_non_metal[:, None] & is_non_metal
        return system.radii[:, None] + system.radii + _CLOSED_SHELL_GAP * is_closed

    @cached_property
    def lattice(self) -> Lattice:
        return lattice_of(self.system.template.cell, self.system.continuous, TOUCHING * self.contacts.max())

    @cached_property
    def _side(self) -> np.ndarray:
        up = np.zeros(3) if self.system.up is None else self.system.up
        return np.array([*up, *upper_side(self.system)])

    @cached_property
    def _footholds(self) -> np.ndarray:
        """The support's atoms that new ones can reach."""
        heights = self.system.support.positions @ self._side[:3]
        return np.flatnonzero(heights >= self._side[3] - 1e-6)

    @cached_property
    def is_salt(self) -> bool:
        """Whether the loose atoms are of both metals and non-metals."""
        return len(set(IS_METAL[self.system.numbers[self.system.loose]])) == 2

    def like_worth(self, rng: np.random.Generator) -> float:
        """What a contact within one element is worth, against 1 for any other: as in a metal, a salt, or between."""
        numbers = self.system.numbers[self.system.n_support :]
        if IS_METAL[numbers].all() or not np.ptp(numbers):
            return 1.0
        return float(rng.choice([1.0, -1.0, 0.0], p=[0.15, 0.7, 0.15] if self.is_salt else None))

    def centres(self, positions: np.ndarray) -> np.ndarray:
        new = slice(self.system.n_support, None)
        if not self.system.molecules:
            return positions[new]
        sums = np.zeros((len(self.members), 3))
        np.add.at(sums, self.owners[new], positions[new])
        return sums / np.bincount(self.owners[new])[:, None]

    def put_back(self, positions: np.ndarray, lifted: np.ndarray, tries: int, rng: np.random.Generator) -> np.ndarray:
        """New positions, with the bodies ``lifted`` placed in that order. More tries pack them more closely."""
        system = self.system
        x = positions.copy()
        is_placed = np.ones(len(x), bool)
        is_placed[system.n_support :] = ~np.isin(self.owners[system.n_support :], lifted)
        like_worth = self.like_worth(rng)
        spreading = rng.random() ** 3  # the chance of a place on the bare support
        random = stream(rng)
        for index in lifted:
            body = self.members[index]
            shape = self.shapes[index].copy()
            placed = np.flatnonzero(is_placed)
            anchors = placed[system.n_support :]
            if system.n_support and (not len(anchors) or rng.random() < spreading):
                anchors = self._footholds
            if len(anchors):
                rules = (self.contacts, system.numbers, self.lattice, self._side)
                _place(x, body, shape, placed, anchors, *rules, tries, like_worth, random)
            else:
                x[body] = shape
            is_placed[body] = True
        return x
