"""What a search reports, in the potential's own units."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo.oracle.ledger import as_atoms
from funnel_bo.potentials.calls import Call
from funnel_bo.structure.neighbours import neighbour_distance
from funnel_bo.system.naming import fragments, reading
from funnel_bo.system.point_groups import point_group
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.system import System

_SYMMETRIC_WITHIN = 0.02  # neighbour distances
_SCALARS = (
    "potential",
    "method",
    "energy",
    "converged",
    "evaluations",
    "charged",
    "relaxations",
    "seconds",
    "failures",
    "times_found",
    "calls_since_gain",
    "stopped_by",
    "length_scale",
    "energy_scale",
)


@dataclass(frozen=True)
class Isomer:
    atoms: Atoms = field(repr=False)  # with its energy and forces attached
    energy: float
    largest_force: float
    morphology: dict[str, float]  # shares by common-neighbour analysis
    times_found: int  # by descents that do not stem from one another
    first_call: int  # at which its energy was reached
    converged: bool = True  # only the lowest isomer can be listed without it
    origins: tuple[int, ...] = ()  # after `refine`, the ranks in the first run of the isomers that relaxed to this one
    system: System = field(kw_only=True, repr=False)

    @cached_property
    def point_group(self) -> str | None:
        """Such as ``C2v``; on a slab, the symmetry shared with the slab."""
        positions = self.atoms.positions
        tolerance = _SYMMETRIC_WITHIN * neighbour_distance(positions)
        return point_group(Sameness(self.system), positions, tolerance)

    @cached_property
    def fragments(self) -> dict[str, int]:
        """How many of each bonded piece the new atoms form, such as ``{"H2O": 6}``."""
        return fragments(self.system, self.atoms.positions)


@dataclass(frozen=True)
class SearchResult:
    """The lowest structure found. It is putative: no search can prove a global minimum."""

    isomers: list[Isomer] = field(repr=False)  # distinct minima, lowest first
    energy: float
    evaluations: int  # every call of the potential, calibration included
    charged: float  # evaluations, plus geometric work at its equivalent
    relaxations: int
    failures: int  # failed calls, and relaxations that collapsed or fell apart
    seconds: float
    stopped_by: str  # "budget", "seconds", "stop_at", "stalled", "interrupt", "failure" or "caller"
    length_scale: float | None  # the neighbour distance, if the search measured it
    energy_scale: float | None  # about one bond's energy
    history: np.ndarray = field(repr=False)  # (n_gains, 2): the call, and the best energy from then on
    morphologies: np.ndarray = field(repr=False)  # (m, 3): shares of fcc and five-fold bonds, and the energy
    potential: str  # its name
    method: str  # which kind of search ran
    energy_unit: str  # "eV" for an ASE calculator, and otherwise empty
    notes: dict[str, str]  # what that search adds to the summary
    # (k, 4): a call, the energy that the learned model expected, the true one, and its doubt if the basin was new
    predictions: np.ndarray = field(repr=False)
    model: Any = field(repr=False)  # the LocalRFFModel of a learned search
    ledger: list[Call] = field(repr=False)
    template: Atoms = field(repr=False)

    @cached_property
    def calls(self) -> list[Atoms]:
        """Every recorded call, in order, with its energy and forces or else with ``info["failed"]``."""
        return [as_atoms(call, self.template) for call in self.ledger]

    @property
    def converged(self) -> bool:
        return self.isomers[0].converged

    @property
    def atoms(self) -> Atoms:
        return self.isomers[0].atoms

    @property
    def times_found(self) -> int:
        return self.isomers[0].times_found

    @property
    def calls_since_gain(self) -> int:
        return max(self.evaluations - self.isomers[0].first_call, 0)

    def summary(self) -> dict[str, Any]:
        """The scalar facts, ready for JSON."""
        best = self.isomers[0]
        return {
            "formula": self.atoms.get_chemical_formula(),
            **{name: getattr(self, name) for name in _SCALARS},
            "read_as": reading(best.system),
            "point_group": best.point_group,
            "fragments": best.fragments,
            "largest_force": best.largest_force,
            "morphology": best.morphology,
            "isomers": len(self.isomers),
            **self.notes,
        }


@dataclass(frozen=True)
class Progress:
    evaluations: int
    budget: int | None  # None when only time limits the run
    energy: float | None  # the best so far
    prediction: tuple[float, float] | None = None  # a learned model's, for the latest call, and the true energy


# The ``result`` of each of these is a `SearchResult`, a `ScanResult` from `scan`, or ``None``.


class SearchFailed(RuntimeError):
    """The potential or the workers kept failing. ``result`` holds what was found before, if anything."""

    result: Any = None


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run. The folder is up to date, and ``result`` holds what was found."""

    result: Any = None
    signal_number: int = 2


class RunNotSaved(OSError):
    """The search ended, but its folder could not be written. ``result`` holds what was found."""

    result: Any = None
