"""The cell of a free cluster, which must be only a box around it."""

import math

import numpy as np
from ase import Atoms

from funnel_bo.system.system import System
from funnel_bo.system.vacuum import cell_widths

_VACUUM = 2.0  # neighbour distances between a cluster and its periodic images
_MARGIN = 1.0  # the same, in all, between it and the walls of a box that is not periodic


def check_box(system: System, length: float, periodic_only: bool) -> None:
    """Refuse a cell that is too small to be only a box around a free cluster."""
    template = system.template
    if system.n_support:
        return
    size = 1.15 * len(template) ** (1 / 3)
    has_vector = template.cell.lengths() > 0
    widths = np.where(has_vector, cell_widths(template), 0)
    if (narrowest := widths[template.pbc].min(initial=math.inf)) < (needed := length * (size + _VACUUM)):
        raise ValueError(
            f"the periodic cell is {narrowest:.3g} across, but this cluster needs {needed:.3g} to stay clear of "
            "its images; periodic structures are not supported, so enlarge the cell or turn pbc off"
        )
    narrowest = widths[has_vector].min(initial=math.inf)
    if not periodic_only and narrowest < (needed := length * (size + _MARGIN)):
        raise ValueError(
            f"the box is {narrowest:.3g} across, but this cluster needs {needed:.3g} to stay clear of its walls; "
            "enlarge the cell, or remove it if the calculator needs none"
        )


def unwrapped(frame: Atoms) -> np.ndarray:
    """The positions of a cluster in one piece across the faces of its box."""
    if not frame.pbc.any():
        return frame.positions
    fractions = frame.get_scaled_positions()
    # The circular mean finds the cluster's centre even when it is wrapped.
    centre = np.angle(np.exp(2j * math.pi * fractions).mean(0)) / (2 * math.pi)
    return (fractions - np.round(fractions - centre) * frame.pbc) @ frame.cell.complete()
