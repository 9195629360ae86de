"""What a move is. Positions are reduced: neighbours are about 1 apart."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from funnel_bo.moves.survey import Survey
from funnel_bo.system.system import System


class Parent(Protocol):
    @property
    def positions(self) -> np.ndarray: ...

    @property
    def survey(self) -> Survey: ...


@dataclass(frozen=True, eq=False)
class Space:
    """Where moves act. Real positions are ``centre + length * reduced``."""

    system: System
    length: float
    centre: np.ndarray
    species: np.ndarray  # (n,), from 0; all 0 unless the potential tells species apart


@dataclass(frozen=True)
class Candidate:
    positions: np.ndarray
    pair_terms: int = 0  # of the pair model, which are charged
    is_rough: bool = False  # its surface gains from a rearrangement before the first call
    is_independent: bool = False  # it owes nothing to the parent


class Move(Protocol):
    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        """A new structure. The parent is left as it was."""


@dataclass(frozen=True)
class Mixture:
    """Moves, each with its share of the proposals."""

    moves: tuple[Move, ...]
    shares: np.ndarray

    @staticmethod
    def of(*weighted: tuple[Move, float]) -> "Mixture":
        moves, weights = zip(*weighted, strict=True)
        return Mixture(moves, np.array(weights) / sum(weights))

    def propose(self, parent: Parent, space: Space, rng: np.random.Generator) -> Candidate:
        index = int(np.searchsorted(self.shares.cumsum()[:-1], rng.random(), side="right"))
        return self.moves[index].propose(parent, space, rng)
