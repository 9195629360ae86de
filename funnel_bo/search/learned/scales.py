"""The model's units. Real chemistry needs none but Angstrom and eV, so no call is spent on them until they fail."""

import numpy as np

from funnel_bo.oracle.oracle import Oracle
from funnel_bo.rff.local.units import USUAL_STRETCH, ModelUnits, stretch_of
from funnel_bo.search.calibration import measured_scales
from funnel_bo.search.learned import guards
from funnel_bo.search.learned.arena import RADII
from funnel_bo.search.learned.record import Record
from funnel_bo.search.protocol import Options, Problem
from funnel_bo.system.system import System

BOND_ENERGY = 0.5  # in the model's units
_USUAL_BOND_ENERGIES = (0.05, 5.0)
_LEAST_FORCE = 0.03  # root mean square, on a shaken structure
_CREDIBLE_STRETCH = (0.68, 1.35)


def are_given(options: Options) -> bool:
    return options.length_scale is not None and options.energy_scale is not None


def _units(system: System, length: float | None, energy: float | None) -> ModelUnits:
    """Angstrom and eV, unless the neighbour distance or the bond energy is plainly of another size."""
    stretch = 1.0 if length is None else length / (2 * RADII[system.numbers].mean())
    is_stretched = not (USUAL_STRETCH[0] < stretch < USUAL_STRETCH[1] or system.n_support or system.molecules)
    is_usual = energy is None or _USUAL_BOND_ENERGIES[0] < energy < _USUAL_BOND_ENERGIES[1]
    # A power of two leaves every true energy as it was, through the model's units and back.
    return ModelUnits(
        float(stretch) if is_stretched else 1.0,
        1.0 if is_usual or energy is None else 2.0 ** round(np.log2(energy / BOND_ENERGY)),
    )


def first_units(problem: Problem) -> ModelUnits:
    return _units(problem.system, problem.options.length_scale, problem.options.energy_scale)


def are_in_doubt(system: System, record: Record) -> bool:
    """Whether the atoms are of no element, the first forces are all of a wrong size, or the bonds have drifted."""
    if system.n_support or system.molecules:
        return False
    if not system.numbers.all():
        return True
    arena = record.arena
    best = record.best
    forces = [guards.typical_force(arena, call) for call in record.calls if np.isfinite(call.energy)]
    if len(forces) >= 2 and (max(forces) < _LEAST_FORCE or min(forces) > guards.LARGEST_FORCE):
        return True
    if best is None:
        return False
    atoms = arena.system.template.copy()
    atoms.positions = best.positions
    return not _CREDIBLE_STRETCH[0] < stretch_of(atoms, arena.system.radii) < _CREDIBLE_STRETCH[1]


def calibrated_units(problem: Problem, oracle: Oracle) -> ModelUnits:
    measured = measured_scales(problem, oracle).units
    oracle.raise_if_stopped()
    assert measured is not None
    return _units(problem.system, measured.length, measured.energy)
