"""The terms of a crude force field that is linear in its constants: pairs, embedding and bond angles.

Each function gives ``(m,)`` values and their ``(n, 3, m)`` gradients. Lengths are in neighbour distances.
"""

import itertools

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

_N_RADIAL = 16
_REACH = 3.0
_DECAYS = np.array([2.0, 5.0])  # of the densities
Terms = tuple[np.ndarray, np.ndarray]


def _pair_class(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    high = np.maximum(first, second)
    return high * (high + 1) // 2 + np.minimum(first, second)


def radial_terms(positions: np.ndarray, kinds: np.ndarray, n_kinds: int) -> Terms:
    """Bumps in log r for each pair of elements, and for each element the roots of two densities."""
    first, second = KDTree(positions).query_pairs(_REACH, output_type="ndarray").T
    apart = positions[first] - positions[second]
    r = np.linalg.norm(apart, axis=1, keepdims=True)
    fade = (1 - (r / _REACH) ** 2) ** 2
    fade_slope = -4 * r / _REACH**2 * np.sqrt(fade)

    centres, interval = np.linspace(np.log(0.6), np.log(_REACH), _N_RADIAL, retstep=True)
    width = 1.5 * interval
    scores = (np.log(r) - centres) / width
    bump = np.exp(-0.5 * scores**2)
    of_pair = np.eye(n_kinds * (n_kinds + 1) // 2)[_pair_class(kinds[first], kinds[second])]
    bump_slopes = of_pair[:, :, None] * (bump * (fade_slope - fade * scores / (width * r)))[:, None]

    ends = np.append(first, second), np.tile(np.arange(len(r)), 2)
    incidence = csr_array((np.repeat([1.0, -1.0], len(r)), ends), (len(positions), len(r)))
    decay = np.exp(-_DECAYS * (r - 1))
    root = np.sqrt(abs(incidence) @ (decay * fade) + 1e-9)
    of_atom = np.eye(n_kinds)[kinds]
    pull = of_atom[:, :, None] * (0.5 / root)[:, None]
    root_slopes = (pull[first] + pull[second]) * (decay * (fade_slope - _DECAYS * fade))[:, None]

    values = np.append(of_pair.T @ (bump * fade), of_atom.T @ root)
    slopes = np.hstack([part.reshape(len(r), part.shape[1] * part.shape[2]) for part in (bump_slopes, root_slopes)])
    return values, np.stack([incidence @ (slopes * apart[:, [axis]] / r) for axis in range(3)], 1)


def bond_angles(bonded: np.ndarray) -> np.ndarray:
    """``(k, 3)`` atoms, the centre first, from an ``(n, n)`` matrix of bonds."""
    triples = [
        (centre, *ends) for centre, row in enumerate(bonded) for ends in itertools.combinations(row.nonzero()[0], 2)
    ]
    return np.array(triples, int).reshape(-1, 3)


def angle_classes(angles: np.ndarray, kinds: np.ndarray, n_kinds: int) -> np.ndarray:
    centre, left, right = kinds[angles.T]
    return _pair_class(left, right) * n_kinds + centre


def angle_terms(positions: np.ndarray, angles: np.ndarray, of_angle: np.ndarray) -> Terms:
    """Three powers of the cosine for each class of angle; ``of_angle`` is ``(k, n_classes)`` booleans."""
    legs = positions[angles[:, 1:]] - positions[angles[:, :1]]
    lengths = np.linalg.norm(legs, axis=2, keepdims=True)
    directions = legs / lengths
    cosine = directions.prod(1).sum(1, keepdims=True)
    on_ends = (directions[:, ::-1] - cosine[:, None] * directions) / lengths
    on_atoms = np.concatenate([-on_ends.sum(1, keepdims=True), on_ends], 1)
    powers = np.arange(1, 4)
    slopes = of_angle[:, :, None] * (powers * cosine ** (powers - 1))[:, None]
    gradients = np.zeros((len(positions), 3, *slopes.shape[1:]))
    np.add.at(gradients, angles, on_atoms[..., None, None] * slopes[:, None, None])
    return (of_angle.T @ cosine**powers).ravel(), gradients.reshape(len(positions), 3, 3 * of_angle.shape[1])
