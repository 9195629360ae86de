"""What a run needs of a search, and what it gives one. Everything here is in the potential's own units."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from ase import Atoms

from funnel_bo.oracle.oracle import Oracle
from funnel_bo.potentials.base import Potential
from funnel_bo.system.system import System


@dataclass(frozen=True)
class Options:
    """The arguments of `find_minimum` that shape a search, checked. A resumed run must have the same."""

    seed: int
    policy: str
    q: int | None  # None leaves it to the search
    descriptor: str | Callable[[np.ndarray], Any]
    length_scale: float | None
    energy_scale: float | None
    window: float | None
    max_isomers: int


@dataclass(frozen=True)
class Problem:
    system: System
    potential: Potential  # to be looked at; calls go through the oracle
    starts: list[Atoms]  # in the system's order. A resumed run has its earlier ones, and then any new ones.
    options: Options


@dataclass(frozen=True, eq=False)
class Found:
    positions: np.ndarray
    energy: float
    gradient: np.ndarray
    converged: bool
    first_call: int  # at which this energy was reached
    times_found: int = 1  # independently
    origins: tuple[int, ...] = ()  # in a refinement, the ranks of the earlier run's isomers that led here


@dataclass(frozen=True)
class Findings:
    isomers: list[Found]  # distinct and lowest first; all converged, but perhaps the first
    history: list[tuple[int, float]] = field(default_factory=list)  # each gain: the call and the new best energy
    relaxations: int = 0
    failures: int = 0  # failed calls, and relaxations that collapsed or fell apart
    geometric_work: float = 0.0  # in evaluations
    length_scale: float | None = None
    # (m, 3): shares of fcc and five-fold bonds, and the energy
    morphologies: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    notes: dict[str, str] = field(default_factory=dict)  # more lines for the summary
    # (k, 4): a call, the energy that a learned model expected, the true one, and the model's doubt
    predictions: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    model: Any = None  # a LocalRFFModel, if one was learned


class Search(Protocol):
    """A state and its step. Given the same answers, it must ask the same, because resuming is a replay."""

    problem: Problem  # with the search's own defaults filled in
    method: str  # its name in the summary and the checkpoint
    records_built_in: bool  # whether even a built-in potential's calls go into the ledger

    @property
    def best_energy(self) -> float | None: ...

    @property
    def energy_scale(self) -> float | None:
        """About one bond's energy, once it is known."""

    @property
    def prediction(self) -> tuple[float, float] | None:
        """What a model expected of the latest call, and what came."""

    def step(self, oracle: Oracle) -> str | None:
        """One round. Returns the reason, or raises `Stopped`, if there are to be no more."""

    def finish(self, oracle: Oracle, only_the_best: bool) -> None:
        """Converge the isomers as far as the oracle allows. It may raise `Stopped`."""

    def findings(self) -> Findings: ...

    def state(self) -> dict[str, Any] | None:
        """The latest whole state, as JSON values and arrays, or ``None`` if there is none yet.

        Its ``"calls"`` is what `Oracle.spent` was at that moment. Later calls are replayed from the ledger.
        """

    def restore(self, state: dict[str, Any]) -> None: ...

    def adopt(self, isomers: list[Found]) -> None:
        """Go on from these minima: the folder's checkpoint is gone, or is from an older version."""
