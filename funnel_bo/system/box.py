"""The cell of a free cluster, which must be only a box around it."""

import math

import numpy as np
from ase import Atoms

_VACUUM = 2.0  # neighbour distances between a cluster and its periodic images


def check_box(template: Atoms, length: float) -> None:
    """Refuse a periodic cell unless it is only a box around the cluster."""
    if not template.pbc.any():
        return
    needed = length * (1.15 * len(template) ** (1 / 3) + _VACUUM)
    widths = np.where(template.cell.lengths() > 0, 1 / template.cell.complete().reciprocal().lengths(), 0)
    if (narrowest := widths[template.pbc].min()) < needed:
        raise ValueError(
            f"the periodic cell is {narrowest:.3g} across, but this cluster needs {needed:.3g} to stay clear of "
            "its images; periodic structures are not supported, so enlarge the cell or turn pbc off"
        )


def unwrapped(frame: Atoms) -> np.ndarray:
    """The positions of a cluster in one piece across the faces of its box."""
    if not frame.pbc.any():
        return frame.positions
    fractions = frame.get_scaled_positions()
    # The circular mean finds the cluster's centre even when it is wrapped.
    centre = np.angle(np.exp(2j * math.pi * fractions).mean(0)) / (2 * math.pi)
    return (fractions - np.round(fractions - centre) * frame.pbc) @ frame.cell.complete()
