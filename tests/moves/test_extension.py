from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms
from ase.cluster import Decahedron, Icosahedron
from scipy.spatial.distance import pdist

from funnel_bo.moves.extension import Extend, wedges
from funnel_bo.moves.move import Space
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.moves.survey import Survey
from funnel_bo.potentials import LennardJones
from funnel_bo.search import find_minimum
from funnel_bo.structure.cna import FIVE_FOLD, HCP, ICO, cna_labels
from funnel_bo.system.system import System


def icosahedron(shells):
    positions = Icosahedron("Cu", shells, latticeconstant=2**0.5).positions
    return positions - positions[0]


def test_the_wedges_of_an_icosahedral_shell_are_mackays_cluster():
    sites, shells = wedges(icosahedron(2)[1:], 4)
    assert np.bincount(shells).tolist() == [1, 12, 42, 92, 162]
    np.testing.assert_allclose(np.sort(pdist(sites)), np.sort(pdist(icosahedron(5))), atol=1e-9)


@pytest.mark.parametrize("around", [ICO, FIVE_FOLD, HCP])
@pytest.mark.parametrize("seed", range(4))
def test_a_rattled_atoms_order_fills_the_whole_child(around, seed):
    rng = np.random.default_rng(seed)
    exact = icosahedron(4) if around == ICO else Decahedron("Cu", 3, 2, 1, latticeconstant=2**0.5).positions
    positions = exact + rng.normal(0, 0.02, exact.shape)
    space = Space(System(Atoms(f"Cu{len(exact)}")), 2.5, np.zeros(3), np.zeros(len(exact), int))
    child = Extend(around).propose(SimpleNamespace(positions=positions, survey=Survey.of(positions)), space, rng)
    labels = cna_labels(child.positions)
    assert child.positions.shape == exact.shape and pdist(child.positions).min() > 0.9
    assert around in labels and (labels == ICO).sum() == (around == ICO)
    assert (labels <= FIVE_FOLD).sum() == (Survey.of(child.positions).coordination == 12).sum() > 0.25 * len(exact)


def test_rearranging_the_surface_leaves_a_buried_hole():
    hollow = np.vstack([icosahedron(3)[1:], icosahedron(4)[-1]])
    rearranged = rearrange_surface(hollow, np.random.default_rng(0))[0]
    assert np.linalg.norm(rearranged, axis=1).min() > 0.9


def test_the_search_reaches_the_icosahedron_of_309_atoms():
    published = -2007.218985  # Cambridge Cluster Database
    result = find_minimum(LennardJones(), 309, 3000, stop_at=published)
    assert result.energy == pytest.approx(published, abs=1e-5)
