"""The compositions that satisfy bounds and linear constraints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import linprog

from funnel_bo._support.tensors import as_array

# In BoTorch's form: sum(shares[indices] * coefficients) is at least, or equal to, the last.
Constraint = tuple[Any, Any, float]
MAX_COMPONENTS = 200  # finding the region's extent takes two linear programs for each
_THINNEST = 1e-9


@dataclass(frozen=True)
class Region:
    """Shares p with ``matrix @ p >= least``. An equality is two opposite rows."""

    matrix: np.ndarray  # (k, d); it includes p >= 0
    least: np.ndarray  # (k,)

    @staticmethod
    def of(d: int, bounds: Any, inequalities: Sequence[Constraint], equalities: Sequence[Constraint]) -> "Region":
        if d > MAX_COMPONENTS:
            raise ValueError(f"bounds and constraints take at most {MAX_COMPONENTS} components, got {d:,}")
        limits = np.array([np.zeros(d), np.ones(d)]) if bounds is None else as_array("bounds", bounds)
        if limits.shape != (2, d) or np.isnan(limits).any():
            raise ValueError(f"bounds must be the lowest and the highest shares, (2, {d}); got {limits.tolist()}")
        rows = [*zip(np.eye(d), limits[0].clip(0, 2), strict=True)]
        rows += [(-unit, -high) for unit, high in zip(np.eye(d), limits[1].clip(-1), strict=True) if high < 1]
        rows += [_row(d, constraint) for constraint in inequalities]
        for row, value in (_row(d, constraint) for constraint in equalities):
            rows += [(row, value), (-row, -value)]
        return Region(np.array([row for row, _ in rows]), np.array([value for _, value in rows]))

    def _vertex(self, direction: np.ndarray) -> np.ndarray:
        fit = linprog(-direction, -self.matrix, -self.least, np.ones((1, len(direction))), [1.0], bounds=(0, 1))
        if not fit.success:
            raise ValueError("no composition satisfies the bounds and constraints, with shares that sum to 1")
        return fit.x

    @cached_property
    def _extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Vertices that span the region, and an orthonormal ``(rank, d)`` basis of the directions within it."""
        d = self.matrix.shape[1]
        vertices = [self._vertex(np.zeros(d))]
        within: list[np.ndarray] = []
        flat = [np.ones(d)]
        for _ in range(d - 1):
            direction = null_space(np.array([*flat, *within]))[:, 0]
            high = self._vertex(direction)
            low = self._vertex(-direction)
            if (high - low) @ direction > _THINNEST:
                vertices += [high, low]
                within.append((high - low) / np.linalg.norm(high - low))
            else:
                flat.append(direction)
        return np.array(vertices), np.linalg.qr(np.reshape(within, (-1, d)).T)[0].T

    @property
    def centre(self) -> np.ndarray:
        return self._extent[0].mean(0)

    def as_constraints(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For an optimiser: independent directions along which p stays as at the centre, and the other rows."""
        basis = self._extent[1]
        varies = np.abs(self.matrix @ basis.T).max(1, initial=0) > _THINNEST
        return null_space(basis).T if len(basis) else np.eye(basis.shape[1]), self.matrix[varies], self.least[varies]

    def pulled_in(self, points: np.ndarray) -> np.ndarray:
        """``(m, d)`` points moved towards the centre, each as far as it takes to lie in the region."""
        basis = self._extent[1]
        (_, matrix, least) = self.as_constraints()
        steps = (points - self.centre) @ basis.T @ basis
        slack = matrix @ self.centre - least
        use = -steps @ matrix.T
        share = (slack / np.maximum(use, slack)).min(1, initial=1.0, keepdims=True)
        return (self.centre + share * steps).clip(0)

    def samples(self, compositions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As many points of the region, on its faces and inside it, and its vertices."""
        vertices = self._extent[0]
        half = len(compositions) // 2
        mixtures = rng.dirichlet(np.full(len(vertices), min(1.0, 3 / len(vertices))), half) @ vertices
        return self.pulled_in(np.vstack([vertices, mixtures, compositions[: len(compositions) - half]]))


def _row(d: int, constraint: Constraint) -> tuple[np.ndarray, float]:
    """Scaled so that one tolerance suits all."""
    try:
        indices, coefficients, value = (as_array("a constraint", part) for part in constraint)
        row = np.bincount(np.arange(d)[indices.astype(int)], coefficients, d)
        scale = np.abs(row).max()
        if (indices % 1 == 0).all() and 0 < scale < np.inf and np.isfinite(value):
            return row / scale, float(value) / scale
    except (IndexError, TypeError, ValueError):
        pass
    raise ValueError(f"a constraint must be (indices below {d}, as many coefficients, a number), got {constraint!r}")
