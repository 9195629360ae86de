"""A support as the user gives it, and the space above a slab in which new atoms may lie."""

import math
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from funnel_bo.system.lattice import distances, lattice_of
from funnel_bo.system.molecules import one_structure
from funnel_bo.system.system import System
from funnel_bo.system.vacuum import cell_widths, continuous_axes, gathered

MAX_SUPPORT = 5_000
_CLEARANCE = 3.0  # Angstrom, between the new atoms and the underside of the slab's image
_SHADOW = math.tan(math.radians(50))  # an atom hides the second layer of fcc(100), at 45, but not of fcc(110), at 60


def read_support(source: Any) -> Atoms:
    """Checked, in one piece across any vacuum, and with one `FixAtoms` at most."""
    support = one_structure("support", source)
    if len(support) > MAX_SUPPORT:
        raise ValueError(f"support must have at most {MAX_SUPPORT:,} atoms, got {len(support):,}")
    if others := {type(constraint).__name__ for constraint in support.constraints} - {"FixAtoms"}:
        raise ValueError(f"the support has {', '.join(sorted(others))}, but of constraints only FixAtoms is honoured")
    if not support.cell.lengths()[support.pbc].all():
        raise ValueError("the support is periodic along an axis that has no cell vector")
    continuous = continuous_axes(support)
    if continuous.all():
        raise ValueError("the support has no room above it: add vacuum, as with slab.center(vacuum=10, axis=2)")
    if continuous.sum() == 2 and continuous[2]:
        raise ValueError("the slab must lie along the first two cell vectors, with its vacuum along the third")
    fixed = System(support).fixed
    support.set_constraint(FixAtoms(mask=fixed) if fixed.any() else None)
    support.positions = gathered(support)
    return support


def upper_side(system: System) -> tuple[float, float]:
    """The heights along ``system.up`` between which new atoms lie; unbounded where there is no slab.

    The lower is that of the deepest atom of the slab that is open to the sky, so troughs and steps can be filled.
    """
    if system.up is None:
        return -math.inf, math.inf
    support = system.support
    heights = support.positions @ system.up
    flat = support.positions - np.outer(heights, system.up)
    sideways = distances(lattice_of(support.cell, system.continuous, math.inf), flat, flat)
    is_hidden = (sideways < _SHADOW * (heights - heights[:, None])).any(1)
    ceiling = heights.min() + cell_widths(support)[2] - _CLEARANCE if support.pbc[2] else math.inf
    return float(heights[~is_hidden].min()), float(ceiling)


def check_room(system: System) -> None:
    """Refuse a cell that cannot hold a heap of the new atoms on the support."""
    support = system.support
    radii = system.radii[system.n_support :]
    heap = 1.6 * float((radii**3).sum()) ** (1 / 3)
    widths = cell_widths(support)
    fractions = support.get_scaled_positions(wrap=False)
    between_images = (1 - np.ptp(fractions, axis=0)) * widths
    if system.up is None:
        room = between_images[support.pbc & ~system.continuous].min(initial=math.inf)
        needed = heap + _CLEARANCE
        place = "around"
    elif support.pbc[2]:
        room = between_images[2]
        needed = heap + _CLEARANCE
        place = "above"
    else:
        room = (1 - fractions[:, 2].max()) * widths[2] if support.cell[2].any() else math.inf
        needed = heap
        place = "above"
    if room < needed:
        raise ValueError(
            f"the support has no room {place} it: its cell leaves {max(room, 0):.1f} A, and the new atoms need "
            f"{needed:.1f}; add vacuum"
        )
