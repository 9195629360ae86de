"""Thompson sampling from a table, for any number of picks and any amount of pending work."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from funnel_bo._support.tensors import moved
from funnel_bo.acquisition.paths import N_PATHS, Paths
from funnel_bo.acquisition.table import Table
from funnel_bo.gp.duplicates import RowIndex
from funnel_bo.gp.posterior import Posterior

_NEARBY = 1e-3  # as a share of the table's radius


class Thompson:
    """Each pick follows one sample path to its lowest fresh row: one that is neither under way nor already seen.

    A confident model would otherwise send every replica to one row. But once the path's better half has no fresh
    row, as when replicas outnumber rows, the pick is the row with the lowest simulated landing.
    """

    def __init__(self, table: Table, posterior: Posterior, seed: int) -> None:
        self.table = table
        self._points = torch.from_numpy(table.descriptors)
        self.index = RowIndex(posterior.kernel.normalise(self._points).numpy())
        self._kernel = posterior.kernel
        self._seed = seed
        self._paths: Paths | None = None
        self._drawn_from: Posterior | None = None
        self._drawn: dict[int, tuple[np.ndarray, float]] = {}  # paths of that posterior, and their medians
        self._normals = np.empty(0)

    def locate(self, descriptors: np.ndarray) -> np.ndarray:
        """The distinct row that each pending descriptor takes up, or -1. One from another table takes up a row that
        is all but the same, as after rounding."""
        given = torch.from_numpy(descriptors)
        rows = self.index.find(self._kernel.normalise(given).numpy())
        if (outside := rows < 0).any():
            points = self._kernel.embed(self._points[self.index.firsts]).numpy()
            reach = _NEARBY * math.sqrt(points.var(0).sum())
            distances, nearest = KDTree(points).query(
                self._kernel.embed(given).numpy()[outside], distance_upper_bound=reach
            )
            rows[outside] = np.where(np.isfinite(distances), nearest, -1)
        return rows

    def pick(
        self,
        posterior: Posterior,
        serials: range,
        n_pending: int,
        used: np.ndarray,
        cap: int | None,
        taken: Mapping[Any, int],
        trend: np.ndarray | None,
        ahead: int,
    ) -> list[int]:
        """One row for each serial number, which with the work then pending decides the path. ``used`` marks the
        distinct rows that are not fresh. Paths for ``ahead`` later picks are worked out in the same product."""
        numbers = [_path_number(serial, n_pending + slot) for slot, serial in enumerate(serials)]
        later = (_path_number(serials.stop + slot, n_pending) for slot in range(ahead))
        self._draw(posterior, set(numbers), later)
        rows = self.index.rows
        closed = np.zeros(len(rows))
        if cap is not None:
            families = self.table.families[0]
            counts = self.table.counts(taken)
            closed[counts[families] >= cap] = math.inf
        stale = np.where(used[rows], math.inf, closed)
        picks = []
        for serial, number in zip(serials, numbers, strict=True):
            path, median = self._drawn[number]
            if trend is not None:
                path = path + trend
                median = _median(path)
            row = int((path + stale).argmin())
            if path[row] + stale[row] > median:
                row = int((path + closed + posterior.hyperparameters.noise_var**0.5 * self._noise(serial)).argmin())
            picks.append(row)
            stale[rows == rows[row]] = math.inf
            if cap is not None:
                counts[families[row]] += 1
                if counts[families[row]] >= cap:
                    members = families == families[row]
                    closed[members] = stale[members] = math.inf
        return picks

    def _draw(self, posterior: Posterior, needed: set[int], later: Iterable[int]) -> None:
        if posterior is not self._drawn_from:
            self._drawn_from = posterior
            self._drawn = {}
        if needed <= self._drawn.keys():
            return
        if self._paths is None or not self._paths.suit(posterior):
            self._paths = Paths(posterior, moved(self._points, posterior.device), self._seed)
        numbers = sorted(needed.union(later) - self._drawn.keys())
        values = self._paths.values(posterior, numbers).cpu().numpy()
        self._drawn.update((number, (path, _median(path))) for number, path in zip(numbers, values, strict=True))

    def _noise(self, serial: int) -> np.ndarray:
        """A window into one long run of normals, which is far quicker than new ones for each pick."""
        count = len(self.table)
        n_windows = 2**15
        if not len(self._normals):
            self._normals = np.random.default_rng([self._seed, 2]).standard_normal(count + n_windows)
        start = serial * 7919 % n_windows  # a prime stride visits every window
        return self._normals[start : start + count]


def _path_number(serial: int, n_pending: int) -> int:
    """With more work under way than there are paths, each path has several picks anyway, so they come in a row."""
    picks_each = 1 << (n_pending // N_PATHS).bit_length()
    return serial // picks_each % N_PATHS


def _median(values: np.ndarray) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])
