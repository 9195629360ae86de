"""What a ladder says between its rungs: energy, heat capacity, and the share of each morphology."""

import csv
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from funnel_bo._support import storage
from funnel_bo.hmc import Ladder, UnevenWeightsWarning
from funnel_bo.hmc.ensemble import LEAST_SHARE
from funnel_bo.structure.cna import FCC, FIVE_FOLD, HCP, ICO, cna_labels

# A structure counts as the first of these for which it has an atom.
_MORPHOLOGIES = {"icosahedral": [ICO], "decahedral": [FIVE_FOLD], "close_packed": [FCC, HCP]}
_POINTS = 101
_MOST_CLASSIFIED = 6_000
_LEAST_STRIDE = 4
_LEAST_ATOMS_FOR_A_CORE = 13


def _morphology(positions: np.ndarray) -> int:
    present = set(cna_labels(positions).tolist())
    return next((index for index, kinds in enumerate(_MORPHOLOGIES.values()) if present & set(kinds)), -1)


def _shares(ladder: Ladder, kT: np.ndarray) -> dict[str, np.ndarray]:
    n_samples, n_rungs = ladder.energy.shape
    stride = max(n_samples * n_rungs // _MOST_CLASSIFIED, _LEAST_STRIDE)

    def one_hot(positions: Tensor) -> np.ndarray:
        """Rows of zeros for the samples that are skipped, which the division below makes up for."""
        rows = np.zeros((len(positions), len(_MORPHOLOGIES) + 1))
        chosen = np.flatnonzero(np.arange(len(rows)) // n_rungs % stride == 0).tolist()
        # Vibration alone would hide two in five of a solid LJ13's icosahedra.
        rows[chosen, [_morphology(x) for x in ladder.cooled(positions[chosen]).cpu().numpy()]] = 1
        return rows

    weights = ladder.average(one_hot, kT).cpu().numpy()
    return dict(zip([*_MORPHOLOGIES, "disordered"], (weights / weights.sum(1, keepdims=True)).T, strict=True))


@dataclass(frozen=True)
class HeatCurve:
    kT: np.ndarray
    mean_energy: np.ndarray
    heat_capacity: np.ndarray
    heat_capacity_error: np.ndarray
    shares: dict[str, np.ndarray]  # empty where no atom has a full shell of neighbours
    has_gaps: bool  # the rungs are too far apart to say what happens between them

    @staticmethod
    def of(ladder: Ladder, is_cluster: bool) -> "HeatCurve":
        kT = np.linspace(float(ladder.kTs[0]), float(ladder.kTs[-1]), _POINTS)
        has_core = is_cluster and ladder.positions.shape[2] >= _LEAST_ATOMS_FOR_A_CORE
        with warnings.catch_warnings(action="ignore", category=UnevenWeightsWarning):  # has_gaps says it once
            return HeatCurve(
                kT=kT,
                mean_energy=ladder.mean_energy(kT).cpu().numpy(),
                heat_capacity=ladder.heat_capacity(kT).cpu().numpy(),
                heat_capacity_error=ladder.heat_capacity_error(kT).cpu().numpy(),
                shares=_shares(ladder, kT) if has_core else {},
                has_gaps=bool(ladder.effective_share(kT).min() < LEAST_SHARE),
            )

    @property
    def peak(self) -> int | None:
        """The index of the highest heat capacity, if it stands clear of both ends."""
        index = int(self.heat_capacity.argmax())
        ends = (self.heat_capacity + 2 * self.heat_capacity_error)[[0, -1]]
        return index if (self.heat_capacity - 2 * self.heat_capacity_error)[index] > ends.max() else None

    def columns(self) -> dict[str, np.ndarray]:
        names = ("kT", "mean_energy", "heat_capacity", "heat_capacity_error")
        return {name: getattr(self, name) for name in names} | self.shares


def write_table(path: Path, columns: dict[str, np.ndarray]) -> None:
    with storage.replacing(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([f"{value:.10g}" for value in row] for row in zip(*columns.values(), strict=True))
