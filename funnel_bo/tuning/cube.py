"""Optuna's distributions as the axes of a unit cube."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from funnel_bo.tuning.spellings import is_number


class _Range:
    """Each step of a discrete range owns a cell around it, the first and the last included."""

    is_ordered = True

    def __init__(self, distribution: IntDistribution | FloatDistribution) -> None:
        self.low = distribution.low
        self.high = distribution.high
        self.step = distribution.step
        self.kind = int if isinstance(distribution, IntDistribution) else float
        self.warp: Any = np.log if distribution.log else np.asarray
        self.unwarp: Any = np.exp if distribution.log else np.asarray
        margin = (self.step or 0) / 2
        self.start, self.end = self.warp([self.low - margin, self.high + margin])
        self.count = round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def encode(self, values: Any) -> np.ndarray:
        return (self.warp(np.asarray(values, float)) - self.start) / (self.end - self.start)

    def _values(self, x: np.ndarray) -> np.ndarray:
        values = self.unwarp(self.start + x * (self.end - self.start))
        if self.step:
            values = self.low + self.step * np.rint((values - self.low) / self.step)
        return np.clip(values, self.low, self.high)

    def decode(self, x: np.ndarray) -> Any:
        return self.kind(self._values(x))

    def snap(self, x: np.ndarray) -> np.ndarray:
        return self.encode(self._values(x)) if self.step else x

    def levels(self) -> np.ndarray:
        return self.encode(np.linspace(self.low, self.high, int(self.count)))


class _Choices:
    """Numbers are spaced by their rank. Other choices have cells too, but no order."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        self.is_ordered = all(map(is_number, distribution.choices))
        self.choices: list[Any] = list(distribution.choices)
        if self.is_ordered:
            self.choices.sort()
        self.count = len(self.choices)
        self.cells = CategoricalDistribution(self.choices)

    def encode(self, values: Any) -> np.ndarray:
        return (np.array([self.cells.to_internal_repr(value) for value in values], float) + 0.5) / self.count

    def decode(self, x: np.ndarray) -> Any:
        return self.choices[int(self.snap(x) * self.count)]

    def snap(self, x: np.ndarray) -> np.ndarray:
        return (np.minimum(np.floor(x * self.count), self.count - 1) + 0.5) / self.count

    def levels(self) -> np.ndarray:
        return (np.arange(self.count) + 0.5) / self.count


@dataclass(frozen=True)
class Cube:
    axes: dict[str, _Range | _Choices]

    @staticmethod
    def of(distributions: dict[str, BaseDistribution]) -> "Cube":
        def axis(distribution: Any) -> _Range | _Choices:
            return _Choices(distribution) if isinstance(distribution, CategoricalDistribution) else _Range(distribution)

        return Cube({name: axis(distributions[name]) for name in sorted(distributions)})

    @property
    def size(self) -> float:
        """The number of points; infinite if any axis is continuous."""
        return math.prod(float(axis.count) for axis in self.axes.values())

    @property
    def is_ordered(self) -> np.ndarray:
        return np.array([axis.is_ordered for axis in self.axes.values()])

    def encode(self, points: list[dict[str, Any]]) -> np.ndarray:
        return np.stack([axis.encode([point[name] for point in points]) for name, axis in self.axes.items()], -1)

    def decode(self, row: np.ndarray) -> dict[str, Any]:
        return {name: axis.decode(x) for (name, axis), x in zip(self.axes.items(), row, strict=True)}

    def snap(self, rows: np.ndarray) -> np.ndarray:
        """The nearest points that the space holds."""
        return np.stack([axis.snap(rows[:, k].clip(0, 1)) for k, axis in enumerate(self.axes.values())], -1)

    def all_points(self) -> np.ndarray:
        return np.array(list(itertools.product(*(axis.levels() for axis in self.axes.values()))))
