"""Basin hopping with the general moves, for structures that are not close packings of loose atoms."""

import numpy as np

from funnel_bo.moves.hops import general_hops
from funnel_bo.moves.move import Candidate
from funnel_bo.moves.placing import Bodies
from funnel_bo.search.terrain import Terrain
from funnel_bo.system.validity import Validity

_CLOSEST = 0.7  # of two atoms' radii: a real calculator often fails on a start that is more crowded
_TRIES = 30


class Hopping:
    def __init__(self, terrain: Terrain) -> None:
        self.terrain = terrain
        self._hops = general_hops(Bodies(terrain.system))
        shares = np.array([hop.share for hop in self._hops])
        self._shares = shares / shares.sum()
        self._is_valid = Validity(terrain.system, _CLOSEST)

    def propose(self, parent: np.ndarray | None, rng: np.random.Generator) -> Candidate:
        """A valid structure, if one turns up; with no parent, one from nothing. Positions are reduced."""
        terrain = self.terrain
        real = terrain.system.template.positions if parent is None else terrain.centre + terrain.length * parent
        for _ in range(_TRIES):
            hop = self._hops[0 if parent is None else rng.choice(len(self._hops), p=self._shares)]
            child = hop.propose(real, rng)
            if self._is_valid(child):
                break
        return Candidate((child - terrain.centre) / terrain.length, is_independent=hop.is_leap)
