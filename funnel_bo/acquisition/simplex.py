"""Maximising an acquisition over all compositions, to propose morphologies never seen."""

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.optimise import minimise_in_box
from funnel_bo.acquisition.greedy import MAX_BATCH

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


def _best_point(acquisition: AcquisitionFunction, table: Tensor, n_restarts: int) -> Tensor:
    def values_at(points: Tensor) -> Tensor:
        return acquisition(points.unsqueeze(-2))

    with torch.no_grad():
        screened = torch.cat([values_at(part) for part in table.split(256)]).nan_to_num(-torch.inf)
    top = screened.topk(min(n_restarts, len(table)))
    starts = table[top.indices].sqrt().clamp_min(_EDGE)
    # The optimiser's tolerances are absolute, and acquisitions come in any unit.
    scale = float(top.values[0] - screened.median())
    scale = 1.0 if getattr(acquisition, "_log", False) or not 0 < scale < np.inf else scale

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        roots = table.new_tensor(flat).view_as(starts).requires_grad_()
        total = -(values_at(_shares(roots)) - top.values).sum() / scale
        return total.item(), torch.autograd.grad(total, roots)[0].flatten().double().cpu().numpy()

    flat = starts.flatten().double().cpu().numpy()
    with torch.enable_grad():
        fit = minimise_in_box(loss, flat, [(_EDGE, 1)] * len(flat), maxiter=100, ftol=1e-7)
    with torch.no_grad():
        # The restarts share one line search, so a single one may have ended worse than it began.
        finalists = _shares(torch.cat([table.new_tensor(fit.x).view_as(starts), starts]))
        return finalists[values_at(finalists).nan_to_num(-torch.inf).argmax()]


def optimize_on_simplex(
    acquisition: AcquisitionFunction,
    d: int,
    q: int = 1,
    *,
    n_restarts: int = 10,
    n_samples: int = 1024,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """``(q, d)`` compositions that maximise a BoTorch acquisition, and its value for them together.

    It optimises u in a box with p = u^2 / |u|^2. A batch is built greedily, with earlier points pending.
    """
    d, q = checks.integer("d", d, 1, 10_000), checks.integer("q", q, 1, MAX_BATCH)
    n_restarts = checks.integer("n_restarts", n_restarts, 1)
    n_samples = checks.integer("n_samples", n_samples, 1, 10_000_000)
    like = next(acquisition.parameters(), torch.zeros((), dtype=torch.float64, device="cpu"))
    table = torch.from_numpy(simplex_samples(n_samples, d, np.random.default_rng(seed))).to(like)
    pending = getattr(acquisition, "X_pending", None)
    points = table.new_empty(0, d)
    gains = []
    try:
        for step in range(q):
            if step:
                acquisition.set_X_pending(points if pending is None else torch.cat([pending, points]))
            point = _best_point(acquisition, table, n_restarts).unsqueeze(0)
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
