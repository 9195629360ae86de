import numpy as np
import pytest
from ase.build import fcc111
from ase.constraints import FixAtoms
from scipy.spatial.distance import pdist

from funnel_bo.moves import general, molecular, symmetric
from funnel_bo.moves.placing import Bodies
from funnel_bo.system.build import build_system
from funnel_bo.system.point_groups import point_group
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.validity import Validity

SLAB = fcc111("Pt", (4, 4, 2), vacuum=10)
SLAB.set_constraint(FixAtoms(range(32)))
SYSTEMS = [("Si2", None), ("Mg6O6", None), ("(H2O)5", None), ("Cu6(CO)2", None), ("Cu4(H2O)2", SLAB)]


@pytest.mark.parametrize(("composition", "support"), SYSTEMS)
def test_moves_keep_molecules_rigid_and_leave_the_support_and_the_parent(composition, support):
    system = build_system(composition, support=support)
    rng = np.random.default_rng(0)
    bodies = Bodies(system)
    parents = np.array([general.assemble(bodies, rng) for _ in range(20)])
    assert Validity(system)(parents).all()
    moves = [general.relocate, general.rebuild_side, general.rattle, general.twist]
    for move in moves + [molecular.reorient] * bool(system.molecules):
        before = parents.copy()
        children = np.array([move(bodies, parent, rng) for parent in parents])
        assert (parents == before).all() and (children != parents).any()
        assert (children[:, : system.n_support] == system.support.positions).all()
        for molecule in system.molecules:
            np.testing.assert_allclose(
                [pdist(x[molecule.atoms]) - pdist(molecule.shape) for x in children], 0, atol=1e-9
            )


@pytest.mark.parametrize("composition", ["C10", "Na8Cl8"])
def test_symmetric_structures_have_many_point_groups_and_some_are_flat(composition):
    system = build_system(composition)
    rng = np.random.default_rng(0)
    structures = [symmetric.symmetric(Bodies(system), rng) for _ in range(60)]
    groups = [point_group(Sameness(system), positions) for positions in structures]
    assert len(set(groups)) > 6 and groups.count("C1") < 30
    assert any(np.ptp(positions[:, 2]) < 1e-9 for positions in structures)
    assert min(pdist(positions).min() for positions in structures) > 1
