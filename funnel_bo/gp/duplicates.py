"""The one rule for "the same descriptor", and ways to find such pairs without comparing all in full."""

import math
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import moved, take_rows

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


def _directions(rows: Tensor) -> Tensor:
    return moved(torch.from_numpy(generic_directions(rows.shape[-1])), rows.device)


def _among_held(held: Tensor, live: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each new row repeats a live held one, and which."""
    if new.shape[-2] == 1:
        return (same(new, held) & live).max(-1, keepdim=True)
    # Only the nearest along two directions needs comparing in full.
    directions = _directions(new)
    ours = new @ directions.mT
    theirs = (directions @ held.mT).masked_fill_(~live.unsqueeze(-2), math.inf)
    gaps = (ours[..., :1] - theirs[..., :1, :]).abs_().add_((ours[..., 1:] - theirs[..., 1:, :]).abs_())
    nearest = gaps.argmin(-1)
    return same(new, take_rows(held, nearest)) & live.gather(-1, nearest), nearest


def _first_alike(new: Tensor, usable: Tensor) -> Tensor:
    """The first row that each repeats, or itself. Sorting along one direction brings repeats together."""
    # Not a matrix product, whose rounding may differ between equal rows.
    order = (new * _directions(new)[0]).sum(-1).where(usable, math.inf).argsort(-1)
    ranked = take_rows(new, order)
    places = torch.arange(new.shape[-2], device=new.device)
    follows = same(ranked, ranked.roll(1, -2)) & usable.gather(-1, order)
    leaders = (places * ~follows).cummax(-1).values
    # Compared again, or a chain of near rows would collapse into one.
    leaders = leaders.where(same(ranked, take_rows(ranked, leaders)), places)
    firsts = order.scatter_reduce(-1, leaders, order, "amin").gather(-1, leaders)
    return firsts.scatter(-1, order, firsts)


def find_sites(held: Tensor, live: Tensor, new: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """The site of each of ``(..., k, d)`` normalised rows, as an index into the n held rows followed by the new, and
    whether that is another row's. A row that is not usable is its own site. Nothing here waits for the device."""
    n_held = held.shape[-2]
    n_new = new.shape[-2]
    own = torch.arange(n_held, n_held + n_new, device=new.device)
    sites = own
    if n_held:
        repeats, index = _among_held(held, live, new)
        repeats = repeats & usable
        sites = index.where(repeats, own)
        if n_new == 1:
            return sites, repeats
        usable = usable & ~repeats
    sites = (_first_alike(new, usable) + n_held).where(usable, sites)
    return sites, sites != own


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
