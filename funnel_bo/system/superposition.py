"""The rigid motions and mirrors that lay one structure on another, whatever the order of their atoms."""

import itertools
from collections.abc import Iterator

import numpy as np

from funnel_bo._support.compiled import jit
from funnel_bo.system.lattice import Lattice, separation

_NO_LATTICE = Lattice(np.empty((0, 3)), np.empty((0, 3)), np.empty((0, 3)))
_ANCHOR_SLACK = 3.0  # a turn fixed by two displaced atoms misplaces the others by a few times as much


@jit
def _pair_up(
    lattice: Lattice, kinds: np.ndarray, a: np.ndarray, b: np.ndarray, tolerance: float, partners: np.ndarray
) -> bool:
    """Give each atom of ``a`` the nearest free one of its kind in ``b``. New atoms come last, and differ most."""
    taken = np.zeros(len(a), np.bool_)
    for i in range(len(a) - 1, -1, -1):
        least = tolerance**2
        partner = -1
        for j in range(len(b)):
            if kinds[i] == kinds[j] and not taken[j]:
                squared = separation(lattice, a, i, b, j)
                if squared < least:
                    least = squared
                    partner = j
        if partner < 0:
            return False
        partners[i] = partner
        taken[partner] = True
    return True


def partners_of(
    kinds: np.ndarray, a: np.ndarray, b: np.ndarray, tolerance: float, lattice: Lattice = _NO_LATTICE
) -> np.ndarray | None:
    """``(n,)`` indices such that ``b[partners]`` is within ``tolerance`` of ``a`` as they lie, if there are any."""
    partners = np.empty(len(a), np.int64)
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    return partners if _pair_up(lattice, kinds, a, b, tolerance, partners) else None


def _frame(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Orthonormal rows: along ``first``, towards ``second``, and across both."""
    frame = np.linalg.qr(np.stack([first, second], 1), mode="complete")[0].T
    return frame * np.where([frame[0] @ first < 0, frame[1] @ second < 0, False], -1, 1)[:, None]


def turns_onto(kinds: np.ndarray, a: np.ndarray, b: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    """Each orthogonal matrix T with ``a @ T`` on ``b``, both taken about their centres. It may come more than once.

    Two atoms of ``a`` fix a frame, which is laid on every pair of ``b`` that has the same distances.
    """
    a, b = a - a.mean(0), b - b.mean(0)
    radii = np.linalg.norm(a, axis=1)
    other_radii = np.linalg.norm(b, axis=1)
    if np.abs(radii[np.lexsort((radii, kinds))] - other_radii[np.lexsort((other_radii, kinds))]).max() > tolerance:
        return
    first = radii.argmax()
    second = np.linalg.norm(np.cross(a, a[first]), axis=1).argmax()
    span = np.linalg.norm(a[first] - a[second])
    frame = _frame(a[first], a[second])
    like_first, like_second = (
        np.flatnonzero((kinds == kinds[atom]) & (np.abs(other_radii - radii[atom]) <= tolerance))
        for atom in (first, second)
    )
    for i in like_first:
        spans = np.linalg.norm(b[like_second] - b[i], axis=1)
        for j, hand in itertools.product(like_second[np.abs(spans - span) <= 2 * tolerance], (1, -1)):
            rough = frame.T * [1, 1, hand] @ _frame(b[i], b[j])
            if (partners := partners_of(kinds, a @ rough, b, _ANCHOR_SLACK * tolerance)) is not None:
                turn = _best_turn(a, b[partners], np.linalg.det(rough))
                if np.linalg.norm(a @ turn - b[partners], axis=1).max() <= tolerance:
                    yield turn


def _best_turn(a: np.ndarray, b: np.ndarray, hand: float) -> np.ndarray:
    """Kabsch's least-squares turn, among those whose determinant has the sign of ``hand``."""
    left, _, right = np.linalg.svd(a.T @ b)
    return left * [1, 1, np.sign(hand * np.linalg.det(left @ right))] @ right


def lattice_turns(lattice: Lattice) -> list[np.ndarray]:
    """The turns and mirrors of a plane lattice onto itself that leave its upper side up; for a line, the identity."""
    if len(lattice.vectors) != 2:
        return [np.eye(3)]
    normal = np.cross(*lattice.vectors)
    basis = np.vstack([lattice.vectors, normal])
    images = (np.reshape(steps, (2, 2)) @ lattice.vectors for steps in itertools.product((1, 0, -1), repeat=4))
    turns = (np.linalg.solve(basis, np.vstack([image, normal])) for image in images)
    return [turn for turn in turns if np.abs(turn @ turn.T - np.eye(3)).max() < 1e-3]
