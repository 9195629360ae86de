"""Paying for a potential's neighbour distance and bond energy."""

from dataclasses import replace

import numpy as np

from funnel_bo.oracle.oracle import Oracle
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.relax.requests import is_compiled
from funnel_bo.relax.scales import Calibration, assumed_units, calibrate
from funnel_bo.search.protocol import Problem
from funnel_bo.system.packings import packings
from funnel_bo.system.spacing import length_guess
from funnel_bo.system.starts import unit_shape


def measured_scales(problem: Problem, oracle: Oracle) -> Calibration:
    potential = problem.potential
    system = problem.system
    template = system.template
    guess = potential.length_hint if isinstance(potential, CompiledPotential) else length_guess(template)
    centre = np.zeros(3) if is_compiled(potential) or system.n_support else template.cell.sum(0) / 2
    shapes = packings(template.numbers) + [unit_shape(start) for start in problem.starts[:1]]
    scales = (problem.options.length_scale, problem.options.energy_scale)
    if not system.is_loose and system.numbers.all() and not isinstance(potential, CompiledPotential):
        guess = length_guess(template[system.n_support :])
        return Calibration(assumed_units(guess, len(system.loose) > 0, centre, *scales), None)
    (finished,) = oracle.drive([calibrate(potential.name, shapes, guess, centre, *scales)])
    # The packings that were measured are no structures of a system with a support.
    return finished.result if system.is_loose else replace(finished.result, lowest=None)
