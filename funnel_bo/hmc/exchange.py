"""The moves between the trajectories of a ladder: neighbouring rungs trade structures, and like atoms places."""

import numpy as np
import torch

from funnel_bo._support.tensors import moved
from funnel_bo.hmc.integrator import State

_UNSEEN, _RISING, _FALLING = range(3)


class Exchanges:
    """Even and odd pairs take turns, so a replica keeps its direction along the ladder instead of diffusing
    (Okabe et al. 2001). A round trip is from the coldest rung to the hottest and back."""

    def __init__(self, kT: np.ndarray, permutations: np.ndarray, rng: np.random.Generator) -> None:
        """``permutations`` is a ``(k, n)`` group of relabellings that leave the energy exactly as it is."""
        self.kT = kT
        self.permutations = permutations
        self.rng = rng
        self.parity = 0
        self.heading = np.full(len(kT), _UNSEEN)  # of the replica on each rung
        self.has_been_hottest = np.zeros(len(kT), bool)
        self.reset_counts()

    def reset_counts(self) -> None:
        self.round_trips = 0
        self.tried = np.zeros(len(self.kT) - 1)
        self.accepted = np.zeros(len(self.kT) - 1)

    def __call__(self, state: State) -> State:
        order = self._next_order(state.energy.cpu().numpy())
        state = state[moved(torch.from_numpy(order), state.energy.device)]
        return self._relabelled(state) if len(self.permutations) > 1 else state

    def _next_order(self, energy: np.ndarray) -> np.ndarray:
        cold = np.arange(self.parity, len(energy) - 1, 2)
        hot = cold + 1
        self.parity = 1 - self.parity
        probability = np.exp(np.minimum((1 / self.kT[cold] - 1 / self.kT[hot]) * (energy[cold] - energy[hot]), 0))
        self.tried[cold] += 1
        self.accepted[cold] += probability
        trades = cold[self.rng.random(len(cold)) < probability]
        order = np.arange(len(energy))
        order[trades] += 1
        order[trades + 1] -= 1

        self.has_been_hottest = self.has_been_hottest[order]
        self.has_been_hottest[-1] = True
        self.heading = self.heading[order]
        self.round_trips += int(self.heading[0] == _FALLING)
        self.heading[0] = _RISING
        if self.heading[-1] == _RISING:
            self.heading[-1] = _FALLING
        return order

    def _relabelled(self, state: State) -> State:
        """Always accepted. It turns a methyl group over its barrier for nothing."""
        chosen = self.permutations[self.rng.integers(len(self.permutations), size=len(self.kT))]
        atoms = moved(torch.from_numpy(chosen), state.energy.device)[..., None].expand_as(state.positions)
        return State(state.positions.gather(1, atoms), state.energy, state.gradient.gather(1, atoms))
