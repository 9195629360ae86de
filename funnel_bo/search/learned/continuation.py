"""The next step down a basin: the minimum of the model, corrected to agree with that basin's own calls."""

from dataclasses import dataclass

import numpy as np

from funnel_bo.search.learned.basins import Basin
from funnel_bo.search.learned.landscape import Landscape

_SECANTS = 6  # earlier calls that correct the curvature
_SECANT_REACH = 0.5  # how far any atom may be from theirs
# In eV/Angstrom^2: the more the model misses, the less far it is followed. The tether also holds the rotations.
_TETHERS = (0.003, 0.03)
_LONGEST_STEP = 0.5
_RIDGE = 0.02


@dataclass(frozen=True)
class LocalCorrection:
    """What the model misses near one call: its gradient exactly, and its curvature along the earlier steps."""

    origin: np.ndarray  # (n, 3)
    gradient: np.ndarray  # (3 n,)
    steps: np.ndarray  # (k, 3 n), orthonormal
    responses: np.ndarray  # (k, 3 n): the Hessian is steps^T responses plus its transpose
    tether: float

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = (positions - self.origin).reshape(len(positions), -1)
        force = shift @ self.steps.T @ self.responses + shift @ self.responses.T @ self.steps
        squared = (shift**2).sum(1, keepdims=True)
        # The quartic part bounds the step where the corrected curvature is negative.
        wall = self.tether / (_LONGEST_STEP**2 * len(self.origin) ** 0.5) * squared
        energy = ((self.gradient + 0.5 * force) * shift).sum(1) + ((0.5 * self.tether + 0.25 * wall) * squared)[:, 0]
        return energy, (self.gradient + force + (self.tether + wall) * shift).reshape(positions.shape)


def correction_for(basin: Basin, landscape: Landscape, caution: float) -> LocalCorrection:
    """The least symmetric change of curvature that explains the earlier gradients (Powell's update, for many steps)."""
    lowest = basin.lowest
    assert lowest is not None
    others = [call for call in basin.usable if 0 < np.abs(call.positions - lowest.positions).max() < _SECANT_REACH]
    calls = [lowest, *others[-_SECANTS:]]
    positions = np.array([call.positions for call in calls])
    missed = (np.array([call.gradient for call in calls]) - landscape.at(positions)[1]).reshape(len(calls), -1)
    shifts = (positions[1:] - positions[0]).reshape(len(calls) - 1, missed.shape[1])
    lengths = np.linalg.norm(shifts, axis=1, keepdims=True) + 1e-3  # shorter steps show only noise
    left, sizes, steps = np.linalg.svd(shifts / lengths, full_matrices=False)
    # Directions that the steps barely span are damped, since anharmonicity would swamp them.
    responses = (sizes / (sizes**2 + _RIDGE))[:, None] * (left.T @ ((missed[1:] - missed[0]) / lengths))
    overlap = responses @ steps.T
    responses -= 0.25 * (overlap + overlap.T) @ steps
    tether = float(np.clip(np.abs(missed[0]).max(), *_TETHERS))
    return LocalCorrection(lowest.positions, missed[0], steps, responses, tether * 8.0 ** (basin.setbacks + caution))


def step_down(basin: Basin, landscape: Landscape, caution: float = 0.0) -> tuple[np.ndarray, float]:
    """Where to call next, and the true energy that is expected there. ``landscape`` is the model's mean.

    ``caution`` shortens the step as that many setbacks would.
    """
    correction = correction_for(basin, landscape, caution)
    corrected = landscape.corrected(correction)
    lowest = basin.lowest
    assert lowest is not None
    tolerance = min(1e-3, 2e-3 * lowest.largest_force**2) + 1e-10
    ((positions, energy, _),) = corrected.run([corrected.relax(lowest.positions, tolerance, 60)])
    if not np.isfinite(energy):
        return lowest.positions, lowest.energy
    return positions, lowest.energy + energy - float(corrected.at(lowest.positions[None])[0][0])
