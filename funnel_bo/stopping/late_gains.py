"""Whether waiting pays in this task: a curve that speeds up late, as at a drop in the learning rate, hides its end."""

import numpy as np

from funnel_bo.stopping.history import Curve, Others
from funnel_bo.stopping.likelihood import without_spikes

_MOST_POINTS = 128  # longer curves are thinned, so that a decision's cost does not grow with them
_MOST_WITNESSES = 12  # the best whole curves, whose pairs are compared
_SPEED_UP = 2.0  # a late gain is this many times the gain just before it
_CLEAR = 2.0  # noises by which a difference must stand out
_ALIKE = 0.5  # late gains that differ by less than this share of the largest leave the order as it is


def _sampled(curve: Curve, grid: np.ndarray) -> np.ndarray:
    """Of a curve that has ended, and so is worth remembering."""
    if curve.sampled is None or not np.array_equal(curve.sampled[0], grid):
        curve.sampled = (grid, without_spikes(np.array([curve.at(step) for step in grid.tolist()])))
    return curve.sampled[1]


def _noise(values: np.ndarray) -> float:
    return float(np.median(np.abs(np.diff(values, 2))))


def _gains(values: np.ndarray, width: int) -> np.ndarray:
    """Entry ``k`` is the mean of the ``width`` points from ``k + width`` on, less that of those from ``k`` on."""
    means = np.convolve(values - values[-1], np.full(width, 1 / width), "valid")
    return means[width:] - means[:-width]


def _order_holds(now: np.ndarray, ends: np.ndarray, noise: float) -> bool:
    """Whether most pairs of curves that clearly differ now ended in the same order."""
    differences = now[:, None] - now
    agreement = np.sign(differences) * np.sign(ends[:, None] - ends)
    return bool(agreement[np.abs(differences) > _CLEAR * noise].sum() > 0)


def waiting_pays(step: float, rival: Curve, others: Others) -> bool:
    """Whether the rival has a late gain, and the whole curves do not show that the order at this step survives it."""
    grid = np.linspace(rival.steps[0], rival.steps[-1], min(len(rival.steps), _MOST_POINTS))
    width = len(grid) // 4
    if width < 2:
        return False
    values = _sampled(rival, grid)
    noise = _noise(values)
    gains = _gains(values, width)
    # The last term keeps rounding errors on a smooth curve from counting.
    is_late = gains[width:] > _SPEED_UP * np.abs(gains[:-width]) + _CLEAR * noise + 1e-6 * np.ptp(values)
    if not is_late.any():
        return False
    whole = [curve for curve in others.ended() if curve.steps[-1] >= rival.steps[-1] and np.isfinite(curve.values[-1])]
    if len(whole) < 2:
        return True
    start = width + int(np.where(is_late, gains[width:], -np.inf).argmax())
    after = values[start + width : start + 2 * width]
    if step >= grid[start + width + int(np.argmax(after >= after.mean()))]:
        return False
    witnesses = sorted(whole, key=lambda curve: curve.values[-1])[-_MOST_WITNESSES:]
    curves = np.array([_sampled(curve, grid) for curve in witnesses])
    seen = max(int(np.searchsorted(grid, step, "right")), 1)
    if not _order_holds(curves[:, 2 * seen // 3 : seen].mean(1), curves[:, -1], noise):
        return True
    return bool(np.ptp(late := [_gains(curve, width)[start] for curve in curves]) > _ALIKE * max(late))
