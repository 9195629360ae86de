"""The learned energy as something that walkers relax on, all in one batch on the model's device."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo.potentials.base import Potential
from funnel_bo.relax import requests
from funnel_bo.relax.requests import Procedure, Relax, Relaxed, Units
from funnel_bo.rff.local.features import BoundFeatures
from funnel_bo.system.system import System

# Of a bond, for the first step of a relaxation.
_ENERGY_UNIT = 0.5
_STIFFNESS = 50.0
_SHORTEST_UNIT = 1.3  # of length: the bonds of hydrogen would make every step too short
# Molecules are held to their bonds and angles beyond these shares of their lengths, where the model knows little.
_BOND_PLAY = 0.07
_ANGLE_PLAY = 0.12
_RESTRAINT = 30.0

Correction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Restraints:
    incidence: np.ndarray  # (n_pairs, n): from positions to the pairs' vectors
    limits: np.ndarray  # (2, n_pairs)

    @staticmethod
    def of(system: System) -> "Restraints":
        rows = []
        limits = []
        for molecule in system.molecules:
            bonded = np.zeros((len(molecule.atoms),) * 2, int)
            bonded[tuple(molecule.bonds.T)] = 1
            bonded += bonded.T
            for i, j in zip(*np.nonzero(np.tril(bonded + bonded @ bonded, -1)), strict=True):
                play = _BOND_PLAY if bonded[i, j] else _ANGLE_PLAY
                limits.append(np.linalg.norm(molecule.shape[i] - molecule.shape[j]) * np.array([1 - play, 1 + play]))
                rows.append(np.zeros(len(system)))
                rows[-1][molecule.atoms[[i, j]]] = 1, -1
        return Restraints(np.array(rows), np.array(limits).T)

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vectors = self.incidence @ positions
        lengths = np.linalg.norm(vectors, axis=-1)
        excess = lengths - lengths.clip(*self.limits)
        pulls = (_RESTRAINT * excess / lengths)[..., None] * vectors
        return 0.5 * _RESTRAINT * (excess**2).sum(-1), self.incidence.T @ pulls


class Landscape(Potential):
    """The model under given weights, plus a correction, as a function of the atoms that can move.

    Its energies leave out the elements' own, and so compare only with each other.
    """

    def __init__(self, system: System, bound: BoundFeatures, weights: Tensor, correction: Correction | None) -> None:
        self.system = system
        self.bound = bound
        self.correction = correction
        self.weights = bound.prepare(weights)
        self.moving = np.flatnonzero(~system.fixed)
        self.units = Units(max(2 * system.radii[self.moving].mean(), _SHORTEST_UNIT), _ENERGY_UNIT, 0.0, _STIFFNESS)

    def corrected(self, correction: Correction) -> "Landscape":
        other = copy.copy(self)
        other.correction = correction
        return other

    def _with_fixed(self, moving: np.ndarray) -> np.ndarray:
        if len(self.moving) == len(self.system):
            return moving
        positions = np.tile(self.system.template.positions, (*moving.shape[:-2], 1, 1))
        positions[..., self.moving, :] = moving
        return positions

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Energies and gradients of ``(batch, n, 3)`` positions of all atoms."""
        with torch.inference_mode():
            energy, gradient = self.bound.evaluate(self.weights, torch.from_numpy(positions).to(self.bound.phases))
        assert gradient is not None
        energies = energy.cpu().numpy()
        gradients = gradient.double().cpu().numpy()
        if self.correction is None:
            return energies, gradients
        more_energies, more_gradients = self.correction(positions)
        return energies + more_energies, gradients + more_gradients

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        energies, gradients = self.at(self._with_fixed(positions))
        return energies, gradients[:, self.moving]

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        energies, gradients = self.evaluate(np.asarray(positions))
        return torch.from_numpy(energies), torch.from_numpy(gradients)

    def relax(
        self, positions: np.ndarray, tolerance: float, steps: int, ceiling: float = np.inf, patience: int = 20
    ) -> Procedure[tuple[np.ndarray, float, int]]:
        """The relaxed positions, their energy, and the evaluations that they took."""
        units = self.units
        start = positions[self.moving] / units.length
        relaxed: Relaxed = yield Relax(start, tolerance / units.energy, steps, ceiling / units.energy, patience)
        return self._with_fixed(units.length * relaxed.positions), units.energy * relaxed.energy, relaxed.calls

    def run(self, procedures: Sequence[Procedure[Any]]) -> list[Any]:
        """Run procedures in step, and return their results in order."""
        results = dict(requests.run(self, self.units, procedures))
        return [results[index] for index in range(len(procedures))]
