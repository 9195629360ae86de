"""A table of candidates: ``(source id, descriptor)`` rows, checked and with repeats found once."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.tensors import as_array, as_float64
from funnel_bo.gp.kernels import DescriptorKernel

Candidates = Iterable[tuple[Hashable, Any]]


@dataclass(frozen=True)
class Table:
    """The finite rows of a table, on the host."""

    sources: list[Any]  # (m,)
    descriptors: np.ndarray  # (m, d)

    @staticmethod
    def read(candidates: Candidates) -> "Table":
        try:
            rows = [(source, descriptor) for source, descriptor in candidates]
        except (TypeError, ValueError) as error:
            raise TypeError(f"candidates must be (source id, descriptor) pairs ({error})") from error
        if not rows:
            return Table([], np.empty((0, 0)))
        stacked = as_float64("candidates' descriptors", [descriptor for _, descriptor in rows])
        descriptors = as_array("candidates' descriptors", stacked)
        if descriptors.ndim != 2:
            raise ValueError(f"each candidate's descriptor must be a vector, got {rows[0][1]!r}")
        finite = np.isfinite(descriptors).all(-1)
        return Table([row[0] for row, keep in zip(rows, finite.tolist(), strict=True) if keep], descriptors[finite])

    def __len__(self) -> int:
        return len(self.sources)

    def families(self) -> tuple[np.ndarray, dict[Any, int]]:
        """Each row's source as a number from 0, and the numbering."""
        numbers: dict[Any, int] = {}
        try:
            return np.array([numbers.setdefault(source, len(numbers)) for source in self.sources]), numbers
        except TypeError as error:
            raise TypeError(f"source ids must be hashable ({error})") from error

    def sample(self, q: int, cap: int | None, taken: Mapping[Any, int], rng: np.random.Generator) -> list[int]:
        """Up to q rows at random, within the caps; none repeats before every open row is used."""
        families, numbers = self.families()
        room = [math.inf if cap is None else cap - taken.get(source, 0) for source in numbers]
        rows: list[int] = []
        while len(rows) < q and max(room) > 0:
            for row in rng.permutation(len(self)).tolist():
                if len(rows) < q and room[families[row]] > 0:
                    room[families[row]] -= 1
                    rows.append(row)
        return rows


def distinct_rows(descriptors: Tensor, kernel: type[DescriptorKernel]) -> tuple[Tensor, Tensor]:
    """The distinct rows of an ``(m, d)`` host table in order of appearance, and each row's index among them.

    Scoring each descriptor once saves work, and makes the ties between its repeats exact.
    """
    keys = np.ascontiguousarray(kernel.normalise(descriptors).numpy().round(12) + 0.0)
    as_bytes = keys.view(np.dtype((np.void, keys.itemsize * keys.shape[1]))).ravel()
    _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return descriptors[torch.from_numpy(first[order])], torch.from_numpy(np.argsort(order)[inverse])
