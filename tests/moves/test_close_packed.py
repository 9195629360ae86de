from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms
from ase.cluster import Decahedron
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from funnel_bo.moves.disturbances import DISTURBANCES
from funnel_bo.moves.move import Space
from funnel_bo.moves.ordering import Lattice, SwapEvidence, inherit, reorder
from funnel_bo.moves.regrowth import REGROWTHS
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.moves.survey import ENVIRONMENTS, SIGNATURES, Survey, is_whole
from funnel_bo.structure import cna_fractions
from funnel_bo.system.system import System

from clusters import MACKAY

MARKS = Decahedron("Cu", 2, 2, 1, latticeconstant=2**0.5).positions


def moved(move, positions, rng):
    space = Space(System(Atoms(f"Cu{len(positions)}")), 2.5, np.full(3, 10.0), np.zeros(len(positions), int))
    return move.propose(SimpleNamespace(positions=positions, survey=Survey.of(positions)), space, rng).positions


@pytest.mark.parametrize("positions", [MACKAY, MARKS])
def test_the_survey_agrees_with_the_public_analysis(positions):
    counts = Survey.of(positions).counts
    np.testing.assert_allclose(counts[ENVIRONMENTS] / len(positions), cna_fractions(positions))
    assert counts[SIGNATURES].sum() == (pdist(positions) < 1.22).sum()


@given(st.integers(0, 10_000), st.integers(2, 55))
def test_moves_keep_every_atom_and_overlap_none(seed, n):
    rng = np.random.default_rng(seed)
    parent = MACKAY[:n].copy()
    child = moved(REGROWTHS.moves[seed % 6], parent, rng)
    assert (parent == MACKAY[:n]).all()
    for positions in (child, rearrange_surface(child, rng)[0], moved(DISTURBANCES, parent, rng)):
        assert positions.shape == (n, 3) and pdist(positions).min() > 0.69


def test_regrowth_builds_other_morphologies_from_an_icosahedron():
    rng = np.random.default_rng(0)
    shares = np.array([cna_fractions(moved(REGROWTHS.moves[k % 6], MACKAY, rng)) for k in range(200)])
    no_centre = shares[:, 2] == 0
    assert (no_centre & (shares[:, 3] > 0)).any() and (no_centre & (shares[:, 3] == 0) & (shares[:, 0] > 0)).any()


def test_rearrangement_heals_a_displaced_atom():
    damaged = MACKAY - MACKAY.mean(0)
    damaged[-1] *= -1.5
    healed, gain, _ = rearrange_surface(damaged, np.random.default_rng(0))
    assert gain > 3 and (pdist(healed) < 1.22).sum() == (pdist(MACKAY) < 1.22).sum()


def test_fragments_and_collapses_are_seen():
    assert is_whole(MACKAY, 0.5, 1.6)
    assert not is_whole(np.vstack([MACKAY, MACKAY + 9]), 0.5, 1.6)
    assert not is_whole(np.vstack([MACKAY, MACKAY[:1] + 0.1]), 0.5, 1.6)


def test_swap_energies_are_differences_of_the_linear_model():
    rng = np.random.default_rng(0)
    lattice = Lattice(MARKS, Survey.of(MARKS), 3)
    occupants = rng.integers(3, size=75)
    weights = rng.normal(size=21)
    table = lattice.swap_energies(occupants, weights)
    for i, j in np.argwhere(np.isfinite(table))[::7]:
        swapped = occupants.copy()
        swapped[[i, j]] = occupants[[j, i]]
        assert table[i, j] == pytest.approx(weights @ (lattice.features(swapped) - lattice.features(occupants)))


def test_swaps_learn_that_one_species_belongs_inside():
    rng = np.random.default_rng(0)
    species = (np.arange(55) < 13).astype(int)
    positions = rng.permutation(MACKAY)
    evidence = SwapEvidence.none(2)

    def energy(x):
        return -0.1 * Survey.of(x).coordination[species == 1].sum()

    for _ in range(30):
        trial, change = reorder(positions, Survey.of(positions), species, evidence.weights(), 0.02, rng)
        evidence = evidence.updated([(change, energy(trial) - energy(positions))])
        positions = min(trial, positions, key=energy)
    assert energy(positions) == pytest.approx(-15.6)
    assert energy(inherit(positions, Survey.of(positions), rng.permutation(MACKAY))) == pytest.approx(-15.6)
