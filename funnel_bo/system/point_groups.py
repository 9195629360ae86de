"""The Schoenflies symbol of a structure, from the operations that lay it on itself."""

import math

import numpy as np

from funnel_bo.system.sameness import Sameness
from funnel_bo.system.superposition import partners_of

_WITHIN = 0.02  # of the longest bond: 0.05 A for copper
_SAME_TURN = 0.1  # in any element of the matrices; the turns of a 30-fold axis differ by 0.2
_POLYHEDRAL = {(3, 12): "T", (4, 24): "O", (5, 60): "I"}  # by the highest fold and the number of rotations


def _place_among(turns: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For each candidate, the index of the first of ``turns`` that it equals, or -1."""
    overlaps = candidates.reshape(-1, 9) @ turns.reshape(-1, 9).T
    equal = 6 - 2 * overlaps < _SAME_TURN**2  # the squared Frobenius distance
    return np.where(equal.any(1), equal.argmax(1), -1)


def _group(sameness: Sameness, positions: np.ndarray, tolerance: float) -> np.ndarray:
    """``(order, 3, 3)``. Operations that only just fit may not be closed under products; then ask for a closer fit."""
    while True:
        turns = np.array([np.eye(3), *sameness.turns(positions, positions, tolerance)])
        turns = turns[np.unique(_place_among(turns, turns))]
        if (_place_among(turns, turns[:, None] @ turns) >= 0).all():
            return turns
        tolerance *= 0.7


def _symbol(group: np.ndarray) -> str:
    traces = np.trace(group, axis1=1, axis2=2)
    is_proper = np.linalg.det(group) > 0
    rotations = int(is_proper.sum())
    angles = np.arccos(np.clip((traces[is_proper] - 1) / 2, -1, 1))
    fold = round(2 * math.pi / angles[angles > _SAME_TURN / 2].min(initial=2 * math.pi))
    mirrors = int((~is_proper & (traces > 1 - _SAME_TURN**2 / 4)).sum())
    has_inversion = bool((traces < -3 + _SAME_TURN**2 / 4).any())
    if (family := _POLYHEDRAL.get((fold, rotations))) is not None:
        return family + ("h" if has_inversion else "d" if mirrors else "")
    if rotations > fold:
        return f"D{fold}" + ("h" if mirrors > fold else "d" if mirrors else "")
    if fold == 1:
        return "Cs" if mirrors else "Ci" if has_inversion else "C1"
    if mirrors:
        return f"C{fold}" + ("v" if mirrors == fold else "h")
    return f"C{fold}" if is_proper.all() else f"S{2 * fold}"


def point_group(sameness: Sameness, positions: np.ndarray, tolerance: float | None = None) -> str | None:
    """Such as ``Ih``, ``C2v`` or ``Dinfh``. On a slab it is the symmetry shared with the slab; on a wire, ``None``."""
    system = sameness.system
    tolerance = tolerance or _WITHIN * sameness.bond
    if system.continuous.sum() == 1:
        return None
    centred = positions - positions.mean(0)
    axis = np.linalg.svd(centred, full_matrices=False)[2][0]
    if system.up is None and np.linalg.norm(np.cross(centred, axis), axis=1).max() < tolerance:
        return "Cinfv" if partners_of(system.numbers, centred, -centred, 2 * tolerance) is None else "Dinfh"
    return _symbol(_group(sameness, positions, tolerance))
