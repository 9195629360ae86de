"""What a scan reports."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo.runs.scan.series import Series


@dataclass(frozen=True)
class ScanPoint:
    composition: str
    count: int  # of the series' first range
    atoms: Atoms = field(repr=False)  # the lowest structure, with its energy and forces attached
    energy: float
    point_group: str | None
    converged: bool
    evaluations: int


@dataclass(frozen=True)
class ScanResult:
    series: Series = field(repr=False)
    points: list[ScanPoint]  # in the series' order; an interrupted scan lacks some
    seconds: float
    potential: str  # its name
    energy_unit: str
    has_support: bool

    @property
    def evaluations(self) -> int:
        return sum(point.evaluations for point in self.points)

    def _energies(self) -> dict[int, float]:
        return {point.count: point.energy for point in self.points}

    @property
    def second_differences(self) -> np.ndarray:
        """E(n - 1) - 2 E(n) + E(n + 1) at each point: a peak is a magic size. NaN where a neighbour is missing."""
        known = self._energies()
        return np.array([known.get(n - 1, np.nan) - 2 * e + known.get(n + 1, np.nan) for n, e in known.items()])

    @property
    def mixing_energies(self) -> np.ndarray:
        """Each energy above the straight line between the series' two ends: below zero, mixing pays."""
        known = self._energies()
        first = self.series.counts[0]
        last = self.series.counts[-1]
        shares = (np.array(list(known)) - first) / (last - first)
        line = (1 - shares) * known.get(first, np.nan) + shares * known.get(last, np.nan)
        return np.array(list(known.values())) - line

    @property
    def measure(self) -> tuple[str, np.ndarray]:
        """The name and the values of whichever of those two suits the series."""
        if self.series.is_exchange:
            return "mixing_energy", self.mixing_energies
        return "second_difference", self.second_differences

    def summary(self) -> dict[str, Any]:
        """Ready for JSON."""
        name, values = self.measure
        rows = [
            {key: fact for key, fact in vars(point).items() if key != "atoms"} | {name: None if np.isnan(v) else v}
            for point, v in zip(self.points, values.tolist(), strict=True)
        ]
        return {"potential": self.potential, "points": rows, "evaluations": self.evaluations, "seconds": self.seconds}


@dataclass(frozen=True)
class ScanProgress:
    searches_done: int
    searches: int  # second looks included
    composition: str  # that is being searched
    evaluations: int  # of the whole scan
