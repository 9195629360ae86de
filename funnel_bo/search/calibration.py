"""Paying for a potential's neighbour distance and bond energy."""

import numpy as np

from funnel_bo.oracle.oracle import Oracle
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.relax.requests import is_compiled
from funnel_bo.relax.scales import Calibration, calibrate
from funnel_bo.search.protocol import Problem
from funnel_bo.system.packings import packings
from funnel_bo.system.spacing import length_guess
from funnel_bo.system.starts import unit_shape


def measured_scales(problem: Problem, oracle: Oracle) -> Calibration:
    potential = problem.potential
    template = problem.system.template
    guess = potential.length_hint if isinstance(potential, CompiledPotential) else length_guess(template)
    centre = np.zeros(3) if is_compiled(potential) else template.cell.sum(0) / 2
    shapes = packings(template.numbers) + [unit_shape(start) for start in problem.starts[:1]]
    scales = (problem.options.length_scale, problem.options.energy_scale)
    (finished,) = oracle.drive([calibrate(potential.name, shapes, guess, centre, *scales)])
    return finished.result
