import numpy as np
import pytest
from ase import Atoms
from ase.build import fcc110, fcc111
from ase.constraints import FixAtoms
from ase.data.s22 import create_s22_system
from ase.neighborlist import neighbor_list
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from funnel_bo.system.build import build_system
from funnel_bo.system.naming import fragments
from funnel_bo.system.support import upper_side
from funnel_bo.system.validity import CLOSEST, Validity, touching_radii


@pytest.mark.parametrize("name", ["Water_dimer", "Methane_dimer", "Benzene_dimer_parallel_displaced"])
def test_a_real_dimer_is_valid_until_it_parts_or_breaks(name):
    dimer = create_s22_system(name)
    half = len(dimer) // 2
    system = build_system("(a)(b)", molecules={"a": dimer[:half], "b": dimer[half:]})
    valid = Validity(system)
    assert valid(dimer.positions)
    assert fragments(system, dimer.positions) == {"a": 1, "b": 1}
    parted = dimer.positions.copy()
    parted[half:] += 2 * (parted[half:].mean(0) - parted[:half].mean(0))
    stretched, collapsed, lost = (factor * dimer.positions for factor in (1.4, 0.4, np.nan))
    assert not valid(np.array([parted, stretched, collapsed, lost])).any()


@pytest.mark.parametrize("size", [(2, 2, 2), (2, 5, 2), (5, 5, 2)])
def test_validity_on_a_slab_agrees_with_ase_neighbour_lists(size):
    slab = fcc111("Pt", size, vacuum=10)
    slab.set_constraint(FixAtoms(mask=slab.get_tags() == 2))
    system = build_system("Cu2O", support=slab)
    rng = np.random.default_rng(0)
    batch = np.tile(system.template.positions, (60, 1, 1))
    top = slab.positions[:, 2].max()
    batch[:, len(slab) :] = rng.uniform([-30, -30, top - 0.5], [30, 30, top + 5], (60, 3, 3))
    expected = []
    for positions in batch:
        atoms = Atoms(system.numbers, positions, cell=slab.cell, pbc=slab.pbc)
        i, j = neighbor_list("ij", atoms, touching_radii(system))
        pieces = connected_components(coo_array((np.ones(len(i)), (i, j)), (len(atoms),) * 2))[0]
        collapsed = len(neighbor_list("i", atoms, CLOSEST * system.radii))
        expected.append(pieces == 1 and not collapsed and positions[len(slab) :, 2].min() > top)
    assert 5 < sum(expected) < 55
    assert Validity(system)(batch).tolist() == expected


def test_troughs_are_on_the_upper_side_and_the_image_of_the_underside_is_not():
    slab = fcc110("Cu", (2, 3, 4), vacuum=8, periodic=True)
    floor, ceiling = upper_side(build_system("Cu2", support=slab))
    assert floor == pytest.approx(slab.positions[slab.get_tags() == 2, 2].mean())
    assert slab.positions[:, 2].max() + 10 < ceiling < slab.positions[:, 2].min() + slab.cell[2, 2] - 2


def test_loose_atoms_that_formed_molecules_are_named():
    dimer = create_s22_system("Ammonia_dimer")
    hydrogen = Atoms("H2", dimer.positions.max(0) + np.array([[1, 1, 1], [1, 1, 1.77]]))
    atoms = dimer + hydrogen
    assert fragments(build_system(atoms), atoms.positions) == {"NH3": 2, "H2": 1}
