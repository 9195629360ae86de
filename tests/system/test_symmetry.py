import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, molecule
from ase.cluster import Decahedron, Icosahedron, Octahedron
from ase.constraints import FixAtoms
from scipy.spatial.transform import Rotation
from scipy.stats import ortho_group

from funnel_bo.system import sameness
from funnel_bo.system.build import build_system
from funnel_bo.system.point_groups import point_group
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.superposition import partners_of

MIRROR_Z = np.diag([1.0, 1, -1])
MIRROR_Y = np.diag([1.0, -1, 1])


def orbits(rotations, improper=None):
    """Three generic orbits of a group, which have its symmetry and no more."""
    group = Rotation.create_group(rotations).as_matrix()
    if improper is not None:
        group = np.concatenate([group, group @ improper])
    seeds = np.array([[9.0, 2.1, 4.3], [-3.2, 12.4, 7.7], [4.4, -6.9, 15.2]])
    return Atoms(np.tile([6, 7, 8], len(group)), (seeds @ group).reshape(-1, 3))


def turn_about_z(degrees):
    return Rotation.from_euler("z", degrees, degrees=True).as_matrix()


KNOWN = [
    *[(name, orbits(name)) for name in ("C2", "C5", "D2", "D3", "D6", "T", "O", "I")],
    ("Ci", orbits("C1", -np.eye(3))),
    ("Th", orbits("T", -np.eye(3))),
    ("C2h", orbits("C2", MIRROR_Z)),
    ("C3h", orbits("C3", MIRROR_Z)),
    ("C4v", orbits("C4", MIRROR_Y)),
    ("D10h", orbits("D10", MIRROR_Z)),
    ("S4", orbits("C2", MIRROR_Z @ turn_about_z(90))),
    ("S6", orbits("C3", -np.eye(3))),
    ("Ih", Icosahedron("Cu", 3)),
    ("Oh", Octahedron("Cu", 4, 1)),
    ("D5h", Decahedron("Cu", 2, 2, 1)),
    ("C2v", molecule("H2O")),
    ("C3v", molecule("NH3")),
    ("Td", molecule("CH4")),
    ("D6h", molecule("C6H6")),
    ("D3d", molecule("C2H6")),
    ("D2h", molecule("C2H4")),
    ("D2d", molecule("C3H4_D2d")),
    ("Cs", molecule("CH3OH")),
    ("Dinfh", molecule("CO2")),
    ("Cinfv", molecule("HCN")),
]


@pytest.mark.parametrize(("symbol", "atoms"), KNOWN, ids=[symbol for symbol, _ in KNOWN])
def test_point_groups_and_sameness_survive_turning_relabelling_and_noise(symbol, atoms):
    rng = np.random.default_rng(0)
    same = Sameness(build_system(atoms))
    order = np.arange(len(atoms))
    for number in set(atoms.numbers):
        order[atoms.numbers == number] = rng.permutation(order[atoms.numbers == number])
    moved = atoms.positions[order] @ ortho_group.rvs(3, random_state=1) + 5 + rng.normal(0, 0.002, (len(atoms), 3))
    assert point_group(same, moved) == symbol
    assert same(atoms.positions, moved)
    moved[-1] += 0.6 * (moved[-1] - moved[0]) / np.linalg.norm(moved[-1] - moved[0])
    assert not same(atoms.positions, moved)


def test_two_orderings_of_one_geometry_differ():
    positions = Icosahedron("Cu", 2).positions
    same = Sameness(build_system("Cu11Au2"))
    by_distance = np.argsort(np.linalg.norm(positions[1:] - positions[12], axis=1)) + 1
    ortho, ortho_again, meta, para = (
        positions[[*(i for i in range(12) if i != other), other, 12]] for other in by_distance[[1, 2, 6, 11]]
    )
    assert [same(ortho, other) for other in (ortho_again, meta, para)] == [True, False, False]
    assert [point_group(same, x) for x in (ortho, meta, para)] == ["C2v", "C2v", "D5d"]


@pytest.mark.parametrize("fixed", [range(32), range(16), []])
def test_sites_that_differ_by_a_lattice_translation_are_one(fixed):
    def adsorbed(site, offset):
        atoms = fcc111("Pt", (4, 4, 2), vacuum=8)
        add_adsorbate(atoms, "Cu", 2.0, site, offset)
        return atoms.positions

    slab = fcc111("Pt", (4, 4, 2), vacuum=8)
    slab.set_constraint(FixAtoms(fixed))
    same = Sameness(build_system("Cu", support=slab))
    assert same(adsorbed("fcc", (0, 0)), adsorbed("fcc", (1, 7)))
    assert not same(adsorbed("fcc", (0, 0)), adsorbed("hcp", (0, 0)))
    assert [point_group(same, adsorbed(site, (1, 2))) for site in ("fcc", "bridge")] == ["C3v", "Cs"]


@pytest.mark.parametrize("has_vacancy", [False, True])
def test_a_large_slabs_symmetries_take_few_comparisons(has_vacancy, monkeypatch):
    slab = fcc111("Pt", (12, 12, 2), vacuum=8)
    if has_vacancy:
        del slab[-1]
    slab.set_constraint(FixAtoms(range(len(slab))))
    system = build_system("Cu", support=slab)
    here, there = (np.vstack([slab.positions, slab.positions[atom] + [0, 0, 2.2]]) for atom in (200, 213))
    comparisons = []
    monkeypatch.setattr(sameness, "partners_of", lambda *given: comparisons.append(1) or partners_of(*given))
    assert Sameness(system)(here, there) != has_vacancy
    assert len(comparisons) < 100
