"""Maximising an acquisition over all compositions, to propose morphologies never seen."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from scipy.linalg import orth
from scipy.optimize import minimize
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.optimise import minimise_in_box
from funnel_bo.acquisition.greedy import MAX_BATCH
from funnel_bo.acquisition.region import Constraint, Region

# Just inside the faces, where the Hellinger kernel still has a gradient. The share there is 1e-18.
_EDGE = 1e-9


def simplex_samples(count: int, d: int, rng: np.random.Generator) -> np.ndarray:
    """``(count + d, d)`` compositions: the vertices, then draws from the interior, faces and edges."""
    roots = np.abs(rng.standard_normal((count, d)))
    kept = rng.random((count, d)) < rng.uniform(0.3, 1.5, (count, 1))
    kept[np.arange(count), rng.integers(d, size=count)] = True
    shares = np.vstack([np.eye(d), (roots * kept) ** 2])
    return shares / shares.sum(-1, keepdims=True)


def _shares(roots: Tensor) -> Tensor:
    squares = roots.square()
    return squares / squares.sum(-1, keepdim=True)


Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]  # of flattened roots, with its gradient


def _descend_in_region(loss: Loss, start: np.ndarray, region: Region) -> np.ndarray:
    """From ``(d,)`` roots to shares. Constraints are quadratic in the roots, but the kernel is smooth there."""
    flat, matrix, least = region.as_constraints()
    # A share that is held at zero is left out: its constraint would have no slope in the root.
    present = region.centre > _EDGE
    roots = np.full(len(start), _EDGE)
    flat = orth(flat[:, present].T, rcond=1e-9).T
    matrix = matrix[:, present]
    level = flat @ region.centre[present]

    def loss_of_present(own: np.ndarray) -> tuple[float, np.ndarray]:
        roots[present] = own
        value, gradient = loss(roots)
        return value, gradient[present]

    is_implied = (np.count_nonzero(matrix, axis=1) == 1) & (matrix.sum(1) > 0) & (least <= 0)
    matrix = matrix[~is_implied]
    least = least[~is_implied]
    constraints = [{"type": "eq", "fun": lambda u: flat @ u**2 - level, "jac": lambda u: 2 * flat * u}]
    if len(matrix):
        constraints.append({"type": "ineq", "fun": lambda u: matrix @ u**2 - least, "jac": lambda u: 2 * matrix * u})
    options = {
        "bounds": [(_EDGE, 1)] * present.sum(),
        "constraints": constraints,
        "options": {"maxiter": 50, "ftol": 1e-7},
    }
    roots[present] = minimize(loss_of_present, start[present], method="SLSQP", jac=True, **options).x
    return region.pulled_in((roots if np.isfinite(roots).all() else start)[None] ** 2)[0]


def _best_point(acquisition: AcquisitionFunction, table: Tensor, n_restarts: int, region: Region | None) -> Tensor:
    def values_at(points: Tensor) -> Tensor:
        return acquisition(points.unsqueeze(-2))

    with torch.no_grad():
        screened = torch.cat([values_at(part) for part in table.split(256)]).nan_to_num(-torch.inf)
    top = screened.topk(min(n_restarts, len(table)))
    starts = table[top.indices].sqrt().clamp_min(_EDGE).double().cpu().numpy()
    # The optimiser's tolerances are absolute, and acquisitions come in any unit.
    scale = float(top.values[0] - screened.median())
    scale = 1.0 if getattr(acquisition, "_log", False) or not 0 < scale < np.inf else scale

    def loss(flat: np.ndarray, at_start: Tensor) -> tuple[float, np.ndarray]:
        roots = table.new_tensor(flat).view(-1, table.shape[-1]).requires_grad_()
        total = -(values_at(_shares(roots)) - at_start).sum() / scale
        return total.item(), torch.autograd.grad(total, roots)[0].flatten().double().cpu().numpy()

    with torch.enable_grad():
        if region is None:
            box = [(_EDGE, 1)] * starts.size
            fit = minimise_in_box(partial(loss, at_start=top.values), starts.ravel(), box, maxiter=100, ftol=1e-7)
            ends = _shares(table.new_tensor(fit.x).view(starts.shape))
        else:
            losses = (partial(loss, at_start=value) for value in top.values)
            ends = table.new_tensor(np.array([*map(partial(_descend_in_region, region=region), losses, starts)]))
    with torch.no_grad():
        # A restart may have ended worse than it began, above all when they share one line search.
        finalists = torch.cat([ends, table[top.indices]])
        return finalists[values_at(finalists).nan_to_num(-torch.inf).argmax()]


def optimize_on_simplex(
    acquisition: AcquisitionFunction,
    d: int,
    q: int = 1,
    *,
    bounds: Any = None,
    inequality_constraints: Sequence[Constraint] | None = None,
    equality_constraints: Sequence[Constraint] | None = None,
    n_restarts: int = 10,
    n_samples: int = 1024,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """``(q, d)`` compositions that maximise a BoTorch acquisition, and its value for them together.

    ``bounds`` are ``(2, d)`` lowest and highest shares. A constraint is ``(indices, coefficients, value)``, as in
    BoTorch: the weighted sum of those shares is at least, or equal to, the value.

    It optimises u in a box with p = u^2 / |u|^2. A batch is built greedily, with earlier points pending.
    """
    d = checks.integer("d", d, 1, 10_000)
    q = checks.integer("q", q, 1, MAX_BATCH)
    n_restarts = checks.integer("n_restarts", n_restarts, 1)
    n_samples = checks.integer("n_samples", n_samples, 1, 10_000_000)
    like = next(acquisition.parameters(), torch.zeros((), dtype=torch.float64, device="cpu"))
    rng = np.random.default_rng(seed)
    region = None
    samples = simplex_samples(n_samples, d, rng)
    if bounds is not None or inequality_constraints or equality_constraints:
        region = Region.of(d, bounds, inequality_constraints or (), equality_constraints or ())
        samples = region.samples(samples, rng)
    table = torch.from_numpy(samples).to(like)
    pending = getattr(acquisition, "X_pending", None)
    points = table.new_empty(0, d)
    gains = []
    try:
        for step in range(q):
            if step:
                acquisition.set_X_pending(points if pending is None else torch.cat([pending, points]))
            point = _best_point(acquisition, table, n_restarts, region).unsqueeze(0)
            points = torch.cat([points, point])
            with torch.no_grad():
                gains.append(acquisition(point.unsqueeze(0))[0])
    finally:
        if q > 1:
            acquisition.set_X_pending(pending)
    if q > 1:
        try:
            with torch.no_grad():
                return points, acquisition(points.unsqueeze(0))[0]
        except AssertionError:  # BoTorch's way of saying that it scores one point at a time
            pass
    return points, torch.stack(gains).sum()
