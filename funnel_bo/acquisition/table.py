"""A table of candidates: ``(source id, descriptor)`` rows, checked and with repeats found once."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support.candidates import Candidates, split_candidates
from funnel_bo._support.tensors import as_array, as_float64
from funnel_bo.gp.duplicates import RowIndex
from funnel_bo.gp.kernels import DescriptorKernel


@dataclass(frozen=True, eq=False)
class Table:
    """The finite rows of a table, on the host. Read once, it can stand for its candidates again and again."""

    sources: list[Any]  # (m,)
    descriptors: np.ndarray  # (m, d)

    @staticmethod
    def read(candidates: Candidates) -> "Table":
        if isinstance(candidates, Table):
            return candidates
        sources, rows = split_candidates(candidates)
        if not rows:
            return Table([], np.empty((0, 0)))
        descriptors = as_array("candidates' descriptors", as_float64("candidates' descriptors", rows))
        if descriptors.ndim != 2:
            raise ValueError(f"each candidate's descriptor must be a vector, got {rows[0]!r}")
        if np.isfinite(descriptors).all():
            return Table(sources, descriptors)
        finite = np.isfinite(descriptors).all(-1)
        return Table(list(compress(sources, finite)), descriptors[finite])

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[tuple[Hashable, np.ndarray]]:
        return zip(self.sources, self.descriptors, strict=True)

    @cached_property
    def families(self) -> tuple[np.ndarray, dict[Any, int]]:
        """Each row's source as a number from 0, and the numbering."""
        check_hashable(self.sources)
        numbers: dict[Any, int] = {}
        return np.array([numbers.setdefault(source, len(numbers)) for source in self.sources]), numbers

    def has_rows_of(self, other: "Table") -> bool:
        return self is other or np.array_equal(self.descriptors, other.descriptors)

    def counts(self, taken: Mapping[Any, int]) -> np.ndarray:
        """Each family's picks so far, as floats."""
        numbers = self.families[1]
        counts = np.zeros(len(numbers))
        for source in taken.keys() & numbers.keys():
            counts[numbers[source]] = taken[source]
        return counts

    def room(self, q: int, cap: int | None, taken: Mapping[Any, int]) -> int:
        """How many of q picks the caps allow."""
        return q if cap is None else min(q, int((cap - self.counts(taken)).clip(0).sum()))

    def sample(self, q: int, cap: int | None, taken: Mapping[Any, int], rng: np.random.Generator) -> list[int]:
        """Up to q rows at random, within the caps; none repeats before every open row is used."""
        families, numbers = self.families
        room = [math.inf if cap is None else cap - taken.get(source, 0) for source in numbers]
        rows: list[int] = []
        while len(rows) < q and max(room) > 0:
            for row in rng.permutation(len(self)).tolist():
                if len(rows) < q and room[families[row]] > 0:
                    room[families[row]] -= 1
                    rows.append(row)
        return rows


def check_hashable(sources: list[Any]) -> None:
    try:
        hash(tuple(sources))
    except TypeError as error:
        raise TypeError(f"source ids must be hashable ({error})") from error


def distinct_rows(descriptors: Tensor, kernel: type[DescriptorKernel]) -> tuple[Tensor, Tensor]:
    """The distinct rows of an ``(m, d)`` host table in order of appearance, and each row's index among them.

    Scoring each descriptor once saves work, and makes the ties between its repeats exact.
    """
    index = RowIndex(kernel.normalise(descriptors).numpy())
    return descriptors[torch.from_numpy(index.firsts)], torch.from_numpy(index.rows)
