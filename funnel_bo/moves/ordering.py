"""Chemical ordering in alloys.

Atom i always has species ``species[i]``, so changing the ordering means permuting the positions.
"""

from dataclasses import dataclass

import numpy as np

from funnel_bo.moves.survey import Survey

_SITE_TERMS = 4
_RIDGE = 0.5
_MEMORY = 0.9  # of the evidence from one wave to the next, since the geometry in question changes
_TRUSTED_AFTER = 12
_FOLLOW_UP = 0.5  # single swaps teach the model more, and chains of them move faster


def _by_burial(positions: np.ndarray, survey: Survey) -> np.ndarray:
    squared_radii = ((positions - positions.mean(0)) ** 2).sum(1)
    return np.argsort(squared_radii / squared_radii.max() * 2 - survey.coordination)


def inherit(parent: np.ndarray, parent_survey: Survey, child: np.ndarray) -> np.ndarray:
    """The child, with its k-th most buried site given to the parent's k-th most buried atom."""
    ordered = np.empty_like(child)
    ordered[_by_burial(parent, parent_survey)] = child[_by_burial(child, Survey.of(child))]
    return ordered


def ordering_counts(survey: Survey, species: np.ndarray) -> np.ndarray:
    """The number of mixed bonds, then of buried atoms of each species."""
    first, second = survey.bonds()
    buried = np.bincount(species[survey.coordination >= 10], minlength=species.max() + 1)
    return np.array([(species[first] != species[second]).sum() // 2, *buried])


class Lattice:
    """One geometry's sites, on which an ordering's energy is linear in a few features."""

    def __init__(self, positions: np.ndarray, survey: Survey, n_species: int) -> None:
        self.first, self.second = survey.bonds()
        self.n_species = n_species
        bonds = (np.minimum(survey.coordination, 12) - 9) / 3
        squared_radii = ((positions - positions.mean(0)) ** 2).sum(1)
        lengths = np.linalg.norm(positions[self.first] - positions[self.second], axis=1)
        room = np.bincount(self.first, lengths - 1, len(positions))  # a larger species likes longer bonds
        self.site_terms = np.stack([bonds, bonds**2, squared_radii / squared_radii.mean(), 2 * room], 1)

    def features(self, occupants: np.ndarray) -> np.ndarray:
        """For each species the sums of its sites' terms, then the bonds between each pair of species."""
        kinds = self.n_species
        by_species = np.eye(kinds)[occupants].T @ self.site_terms
        pairs = np.bincount(occupants[self.first] * kinds + occupants[self.second], minlength=kinds**2)
        return np.concatenate([by_species.ravel(), pairs / 4])

    def swap_energies(self, occupants: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """``(n, n)`` changes in ``weights @ features`` from swapping two sites; infinite within a species."""
        kinds = self.n_species
        per_pair = weights[kinds * _SITE_TERMS :].reshape(kinds, kinds)
        coupling = (per_pair + per_pair.T) / 4
        field = self.site_terms @ weights[: kinds * _SITE_TERMS].reshape(kinds, -1).T
        np.add.at(field, self.first, coupling[occupants[self.second]])
        change = field[:, occupants]
        change -= change.diagonal()[:, None].copy()
        change = change + change.T
        a, b = occupants[self.first], occupants[self.second]
        change[self.first, self.second] += 2 * coupling[a, b] - coupling[a, a] - coupling[b, b]
        change[occupants[:, None] == occupants] = np.inf
        return change


@dataclass(frozen=True)
class SwapEvidence:
    """The sufficient statistics of a ridge regression of energy changes on changes of features."""

    gram: np.ndarray
    moment: np.ndarray
    count: int = 0

    @staticmethod
    def none(n_species: int) -> "SwapEvidence":
        size = n_species * (_SITE_TERMS + n_species)
        return SwapEvidence(np.zeros((size, size)), np.zeros(size))

    def updated(self, swaps: list[tuple[np.ndarray, float]]) -> "SwapEvidence":
        if not swaps:
            return self
        changes, energies = (np.array(column) for column in zip(*swaps, strict=True))
        gram = changes.T @ changes
        moment = changes.T @ energies.clip(-2, 2)
        return SwapEvidence(_MEMORY * self.gram + gram, _MEMORY * self.moment + moment, self.count + len(swaps))

    def weights(self) -> np.ndarray:
        """Zero, which makes swaps random, until there is enough evidence."""
        fitted = np.linalg.solve(self.gram + _RIDGE * np.eye(len(self.gram)), self.moment)
        return fitted * (self.count >= _TRUSTED_AFTER)


def reorder(
    positions: np.ndarray,
    survey: Survey,
    species: np.ndarray,
    weights: np.ndarray,
    noise: float,
    rng: np.random.Generator,
    all_at_once: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Make one promising swap, then any that the model favours. Returns the positions and the change of features."""
    lattice = Lattice(positions, survey, species.max() + 1)
    occupants = species.copy()
    site_of = np.arange(len(species))
    moved = np.zeros(len(species), bool)
    for step in range(1 + len(species) // 4 if all_at_once or rng.random() < _FOLLOW_UP else 1):
        change = lattice.swap_energies(occupants, weights)
        change[moved] = change[:, moved] = np.inf
        luck = noise * rng.gumbel(size=len(species)) if step == 0 else np.zeros(len(species))
        i, j = divmod(int((change - luck - luck[:, None]).argmin()), len(species))
        if step and not change[i, j] < -0.02:
            break
        occupants[[i, j]] = occupants[[j, i]]
        site_of[[i, j]] = [j, i]
        moved[[i, j]] = True
    return positions[site_of], lattice.features(occupants) - lattice.features(species)
