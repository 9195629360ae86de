"""One call of a potential, in its own units: what is asked, and what comes back."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from funnel_bo.potentials.base import Potential

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Ask:
    positions: np.ndarray  # (n, 3)
    afresh: bool = False  # the potential must first forget its earlier calls
    again: bool = False  # an answer that the ledger already holds will not do
    floor: float = -math.inf  # an energy below this is not to be believed


@dataclass(frozen=True, eq=False)
class Call:
    positions: np.ndarray
    energy: float  # NaN if the call failed
    gradient: np.ndarray
    error: str = ""  # why it failed
    number: int = 0  # among the calls of its run, from 1
    cause: Exception | None = field(default=None, repr=False)

    @staticmethod
    def failure(positions: np.ndarray, error: str | Exception) -> "Call":
        if isinstance(error, str):
            return Call(positions, math.nan, np.zeros(positions.shape), error)
        return Call(positions, math.nan, np.zeros(positions.shape), f"{type(error).__name__}: {error}", cause=error)

    @property
    def failed(self) -> bool:
        return bool(self.error)


# Asks for one call after another. It is sent `None` once no more can be had, and must then come to an end.
Chain = Generator[Ask, Call | None, Result]


def answer(potential: Potential, asks: Sequence[Ask]) -> list[Call]:
    """Make the calls, as one batch. Whatever a user's potential raises costs those calls, and not the run."""
    positions = np.array([ask.positions for ask in asks])
    try:
        if any(ask.afresh for ask in asks):
            potential.reset()
        energies, gradients = potential.evaluate(positions)
        energies = energies.reshape(len(asks)).tolist()
        gradients = np.array(gradients, np.float64).reshape(positions.shape)
    except Exception as error:
        return [Call.failure(ask.positions, error) for ask in asks]
    return [
        Call(ask.positions, energy, gradient)
        if math.isfinite(energy + gradient.sum())
        else Call.failure(ask.positions, "the energy or a force is not finite")
        for ask, energy, gradient in zip(asks, energies, gradients, strict=True)
    ]
