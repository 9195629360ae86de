"""The one rule for "the same descriptor", and ways to find such pairs without comparing all in full."""

import math
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved

Rows = TypeVar("Rows", np.ndarray, Tensor)

_ABSOLUTE = 1e-9
# Two roundings to float32: of a component, and of the total that it is divided by.
_RELATIVE = 2.5e-7
# Far from the origin, as with times or serial numbers, float32's spacing would swallow real differences.
_MOST = 1e-3


def tolerance(rows: Rows) -> Rows:
    return _ABSOLUTE + (_RELATIVE * abs(rows)).clip(max=_MOST)


def same(a: Rows, b: Rows) -> Rows:
    """Whether each of ``(..., d)`` normalised descriptors is the same as its counterpart."""
    return (abs(a - b) <= tolerance(a)).all(-1)


@lru_cache(maxsize=16)
def generic_directions(width: int) -> np.ndarray:
    """``(2, width)`` incommensurate weights: distinct descriptors rarely project together, equal ones do."""
    return np.sin(np.arange(1, 2 * width + 1) ** 1.5).reshape(2, width) / width


def _nearest(new: Tensor, others: Tensor, hidden: Tensor) -> Tensor:
    """For ``(..., k, 2)`` projections, the index of the nearest of ``(..., n, 2)`` that is not hidden."""
    gaps = (new[..., :1] - others[..., 0].unsqueeze(-2)).abs_()
    gaps += (new[..., 1:] - others[..., 1].unsqueeze(-2)).abs_()
    return gaps.masked_fill_(hidden, math.inf).argmin(-1)


def find_sites(held: Tensor, live: Tensor, new: Tensor, usable: Tensor) -> Tensor:
    """The site of each of ``(..., k, d)`` normalised rows, as an index into the n held rows followed by the new.

    A row that repeats nothing, or is not usable, is its own site. Nothing here waits for the device.
    """
    n_held, n_new = held.shape[-2], new.shape[-2]
    directions = moved(torch.from_numpy(generic_directions(new.shape[-1])), new.device).mT
    projected = new @ directions
    own = torch.arange(n_new, device=new.device)
    sites = (own + n_held).expand_as(usable)
    if n_held:
        nearest = _nearest(projected, held @ directions, ~live.unsqueeze(-2))
        repeats = same(new, held.take_along_dim(nearest.unsqueeze(-1), -2)) & usable & live.gather(-1, nearest)
        sites = nearest.where(repeats, sites)
        usable = usable & ~repeats
    if n_new == 1:
        return sites

    def confirmed(earlier: Tensor) -> Tensor:
        alike = same(new, new.take_along_dim(earlier.unsqueeze(-1), -2))
        return earlier.where(alike & usable & usable.gather(-1, earlier) & (earlier < own), own)

    first = confirmed(_nearest(projected, projected, (own >= own.unsqueeze(-1)) | ~usable.unsqueeze(-2)))
    for _ in range(n_new.bit_length()):  # each pass halves the way to the first of a run of repeats
        first = first.gather(-1, first)
    # Confirmed again, or a chain of near rows would collapse into one.
    return (confirmed(first) + n_held).where(usable, sites)


class RowIndex:
    """The distinct rows of an ``(m, d)`` host table of normalised descriptors, found again in O(log m)."""

    def __init__(self, keys: np.ndarray) -> None:
        projections = self._projected(keys)
        order = np.argsort(projections, kind="stable")
        ranked = keys[order]
        starts = np.concatenate([[True], ~same(ranked[1:], ranked[:-1])])
        leaders = np.maximum.accumulate(np.arange(len(keys)) * starts)
        starts |= ~same(ranked, ranked[leaders])  # or a chain of near rows would collapse into one
        firsts = np.minimum.reduceat(order, np.flatnonzero(starts))
        self._numbers = np.argsort(np.argsort(firsts))
        self._keys = keys[firsts]
        self._projections = projections[order[starts]]
        self.firsts = np.sort(firsts)  # where each distinct row first appears
        self.rows = np.empty(len(keys), np.int64)  # each row's number among the distinct ones
        self.rows[order] = self._numbers[starts.cumsum() - 1]

    @staticmethod
    def _projected(keys: np.ndarray) -> np.ndarray:
        # Not a matrix product, whose rounding may differ between equal rows.
        return (keys * generic_directions(keys.shape[1])[0]).sum(1)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each of ``(k, d)`` normalised descriptors among the distinct rows, or -1."""
        above = np.searchsorted(self._projections, self._projected(keys))
        near = (above[:, None] + np.arange(-2, 2)).clip(0, len(self._keys) - 1)
        return np.where(same(keys[:, None], self._keys[near]), self._numbers[near], -1).max(1)
