"""Whether forces are minus the gradient of the energies that come with them.

A small force field is fitted to the forces alone. Its energies must then rise with the true ones, one
for one. The model is crude, so it condemns only a data set that it explains well.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units

from funnel_bo.rff.bonds import covalent_bonds
from funnel_bo.rff.labels import force_field
from funnel_bo.rff.labels.force_field import Terms
from funnel_bo.structure.constraints import fixed_atoms
from funnel_bo.structure.neighbours import nearest_distances

_MOST_FRAMES = 120  # that are looked at
_MOST_ATOMS = 4000
_LEAST_DEGREES_OF_FREEDOM = 6
_LEAST_EXPLAINED = 0.7
_LEAST_CORRELATION = 0.6
_TOLERATED_RATIO = 1.3
_CURES = (  # the ratio of energy changes to the forces' work, and what gives it
    (units.Bohr**-1, 'energy_unit="hartree" forces_unit="hartree/bohr", if both are in atomic units'),
    (units.Bohr, 'length_unit="bohr", if that is what the positions are in'),
    (units.Hartree / units.Bohr, 'forces_unit="hartree/bohr" energy_unit="eV"'),
    (units.Hartree**-1, 'energy_unit="hartree" forces_unit="eV/angstrom"'),
    (units.kcal / units.mol, 'forces_unit="kcal/mol/angstrom" energy_unit="eV"'),
    (units.mol / units.kcal, 'energy_unit="kcal/mol" forces_unit="eV/angstrom"'),
)


@dataclass(frozen=True)
class Agreement:
    explained: float  # the share of the forces' mean square that the model explains, on frames left out
    correlation: float  # of its energies with the true ones
    ratio: float  # of the true energies' spread to its energies' spread
    leeway: float  # the factor by which that ratio may be off


def _terms(frames: Sequence[Atoms], groups: np.ndarray) -> Iterator[Terms]:
    """Each frame's values and gradients. Angles count only where frames of one formula keep their bonds."""
    elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
    kinds = [np.searchsorted(elements, atoms.numbers) for atoms in frames]
    spacing = np.median(np.concatenate([nearest_distances(atoms.positions) for atoms in frames]))
    angles = [force_field.bond_angles(covalent_bonds(atoms.numbers, atoms.positions)) for atoms in frames]
    if len(set(zip(groups, map(len, angles), strict=True))) > len(set(groups)):
        angles = [np.zeros((0, 3), int)] * len(frames)
    classes = [force_field.angle_classes(*pair, len(elements)) for pair in zip(angles, kinds, strict=True)]
    known = np.unique(np.concatenate(classes))
    for index, atoms in enumerate(frames):
        positions = atoms.positions / spacing
        radial = force_field.radial_terms(positions, kinds[index], len(elements))
        angular = force_field.angle_terms(positions, angles[index], classes[index][:, None] == known)
        yield np.append(radial[0], angular[0]), np.concatenate([radial[1], angular[1]], 2) / spacing


def _ridge(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.linalg.solve(gram + (1e-5 * gram.diagonal().mean() + 1e-300) * np.eye(len(gram)), moments)


def measure_agreement(frames: Sequence[Atoms]) -> Agreement | None:
    """None where the frames cannot tell: too few, periodic, all alike, or without forces."""
    frames = [atoms for atoms in frames if len(atoms) > 1 and not atoms.pbc.any()]
    count = min(len(frames), _MOST_FRAMES, max(_MOST_ATOMS // max(map(len, frames), default=1), 12))
    frames = [frames[index] for index in np.linspace(0, len(frames) - 1, count).astype(int)]
    formulas, groups = np.unique([atoms.get_chemical_formula() for atoms in frames], return_inverse=True)
    freedom = len(frames) - len(formulas)
    if freedom < _LEAST_DEGREES_OF_FREEDOM:
        return None

    # Each half of the frames is predicted from the other, so that overfitting cannot pass for understanding.
    values = []
    rows = []
    targets = []
    for atoms, (features, gradients) in zip(frames, _terms(frames, groups), strict=True):
        forces = atoms.get_forces(apply_constraint=False)
        counted = ~fixed_atoms(atoms) & forces.any(1)  # codes write zeros for the atoms that they hold
        values.append(features)
        rows.append(gradients[counted].reshape(-1, len(features)))
        targets.append(-forces[counted].ravel())
    halves = [(np.concatenate(rows[half::2]), np.concatenate(targets[half::2])) for half in (0, 1)]
    grams = [x.T @ x for x, _ in halves]
    moments = [x.T @ y for x, y in halves]
    missed = [y - x @ _ridge(grams[1 - half], moments[1 - half]) for half, (x, y) in enumerate(halves)]

    def centred(energies: np.ndarray) -> np.ndarray:
        return energies - (np.bincount(groups, energies) / np.bincount(groups))[groups]

    true = centred(np.array([atoms.get_potential_energy() for atoms in frames]))
    predicted = centred(np.array(values) @ _ridge(grams[0] + grams[1], moments[0] + moments[1]))
    if not (true.std() > 0 and predicted.std() > 0):
        return None
    correlation = float(np.corrcoef(true, predicted)[0, 1])
    # The regressions of each on the other bracket the true ratio; allow three standard errors beyond them.
    leeway = np.exp(3 * np.sqrt(max(1 - correlation**2, 0) / freedom)) / max(abs(correlation), 1e-3)
    explained = 1 - np.square(np.concatenate(missed)).sum() / np.square(np.concatenate(targets)).sum()
    return Agreement(float(explained), correlation, float(true.std() / predicted.std()), float(leeway))


def check_forces_against_energies(frames: Sequence[Atoms], negated: bool) -> None:
    """``negated`` says that the file's arrays were taken for gradients."""
    found = measure_agreement(frames)
    if found is None or found.explained < _LEAST_EXPLAINED or abs(found.correlation) < _LEAST_CORRELATION:
        return
    faults = []
    cures = []
    if found.correlation < -_LEAST_CORRELATION and found.leeway < 3:
        faults.append("they point uphill, so their sign is wrong")
        cures.append("gradients=False" if negated else "gradients=True, if they are gradients")
    if abs(np.log(found.ratio)) > np.log(_TOLERATED_RATIO * found.leeway):
        faults.append(f"the energies change {found.ratio:.3g} times as much as the forces imply, so a unit is wrong")
        usual = [cure for ratio, cure in _CURES if abs(np.log(found.ratio / ratio)) < 0.2]
        cures.append(usual[0] if usual else "energy_unit, forces_unit or length_unit")
    if faults:
        raise ValueError(
            f"the forces contradict the energies: {'; '.join(faults)}. Give {'; and '.join(cures)}. "
            "If the labels are right, give check_forces=False"
        )
