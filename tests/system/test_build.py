import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms, FixBondLength, FixedPlane
from ase.formula import Formula

from funnel_bo.system.build import build_system
from funnel_bo.system.molecules import known_molecules
from funnel_bo.system.naming import composition_of, fragments, reading
from funnel_bo.system.validity import Validity


@pytest.mark.parametrize(
    ("formula", "read"),
    [
        ("(H2O)6", "6 H2O kept whole"),
        ("(OH2)2", "2 H2O kept whole"),
        ("Cu13(CO)2", "13 Cu as loose atoms and 2 CO kept whole"),
        ("H12O6", "12 H, 6 O as loose atoms"),
        ("(MgO)6", "6 Mg, 6 O as loose atoms"),
        ("(NaCl)4", "4 Na, 4 Cl as loose atoms"),
        ("(SiO2)3(SiO)", "4 Si, 7 O as loose atoms"),
        ("(Mg(OH)2)3", "3 Mg as loose atoms and 6 OH kept whole"),
        ("((H2O)2)3", "6 H2O kept whole"),
        ("(CH3OH)2(NH3)", "2 CH3OH, 1 NH3 kept whole"),
        ("2Cu+Au3Cu", "3 Cu, 3 Au as loose atoms"),
    ],
)
def test_a_formula_is_read_as_a_chemist_would(formula, read):
    system = build_system(formula)
    assert reading(system) == read
    assert system.template.symbols.formula.count() == Formula(formula).count()
    assert reading(build_system(composition_of(system))) == read


def test_every_known_molecule_is_one_valid_piece():
    for name in known_molecules():
        system = build_system(f"({name})")
        shape = system.molecules[0].shape
        assert Validity(system)(shape), name
        assert fragments(system, shape) == {name: 1}


def test_a_molecule_from_a_file_is_matched_by_name_or_formula(tmp_path):
    wrapped = molecule("CH3CH2OH", cell=[9, 9, 9], pbc=True)
    wrapped.wrap()
    ase.io.write(tmp_path / "ethanol.extxyz", wrapped)
    for formula in ("(ethanol)2", "(C2H6O)2"):
        first, second = build_system(formula, molecules=tmp_path / "ethanol.extxyz").molecules
        assert (first.name, len(first.bonds), second.atoms.tolist()) == ("ethanol", 8, list(range(9, 18)))
    assert len(build_system("(NaCl)3", molecules=molecule("NaCl")).molecules) == 3


def slab(vacuum=8.0, constraint=None, **options):
    atoms = fcc111("Pt", (3, 3, 2), vacuum=vacuum, **options)
    atoms.set_constraint(constraint)
    return atoms


@pytest.mark.parametrize(
    ("composition", "options", "message"),
    [
        ("cu13", {}, "mind the capitals"),
        ("(H2O", {}, "mind the capitals"),
        ("(H2SO4)2", {}, r"\(H2SO4\) is not a known molecule"),
        ("(water)2", {}, "neither a formula nor a known molecule"),
        ("(C2H6O)2", {}, "could be .*CH3OCH3"),
        ("(H2O)999999999999", {}, "at most 2,000"),
        ("Cu4", {"molecules": molecule("CO")}, "CO is not in"),
        ("(H2)2", {"molecules": Atoms("H2", [[0, 0, 0], [0, 0, 1.4]])}, "2 pieces"),
        ("Cu4", {"support": bulk("Pt", cubic=True)}, "no room above"),
        ("Cu13", {"support": slab(2.5, periodic=True)}, "no room above"),
        ("Cu4", {"support": slab(0.5)}, "no room above"),
        ("Cu4", {"support": slab(constraint=FixBondLength(0, 1))}, "FixBondLengths"),
        ("Cu4", {"support": slab(constraint=FixedPlane(0, [0, 0, 1]))}, "FixedPlane"),
        (4, {"support": slab()}, "name their elements"),
        (Atoms("Cu3", constraint=FixAtoms([0])), {}, "FixAtoms"),
        ("Na8", {"spin": 0}, "multiplicity"),
        ("Na8", {"spin": 1, "charge": 1}, "87 electrons"),
        (13, {"charge": 1}, "real elements"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(composition, options, message):
    with pytest.raises(ValueError, match=message) as refusal:
        build_system(composition, **options)
    assert "\n" not in str(refusal.value)


def test_a_support_keeps_its_cell_tags_and_fixed_atoms():
    support = slab(None, FixAtoms(range(9)))
    system = build_system("Cu(CO)", support=support)
    assert np.array_equal(system.template.positions[:18], support.positions)
    assert np.array_equal(system.template.cell, support.cell)
    assert system.template.get_tags()[:18].tolist() == support.get_tags().tolist()
    assert np.flatnonzero(system.fixed).tolist() == list(range(9))
    assert (system.loose.tolist(), system.molecules[0].atoms.tolist()) == ([18], [19, 20])
    assert len(support) == 18


def test_a_core_in_a_periodic_box_is_no_slab_and_is_unwrapped():
    core = Icosahedron("Au", 2)
    core.set_cell([16, 16, 16])
    core.pbc = True
    core.wrap()
    system = build_system("Cu4", support=core)
    assert system.up is None
    assert np.ptp(system.support.positions, axis=0).max() < 6


@pytest.mark.parametrize("size", [3, 7, 49])
def test_charge_and_spin_sum_exactly_after_a_round_trip(size, tmp_path):
    ase.io.write(tmp_path / "ion.extxyz", build_system(f"Na{size}", charge=-1, spin=3).template)
    atoms = ase.io.read(tmp_path / "ion.extxyz")
    assert (atoms.get_initial_charges().sum(), atoms.get_initial_magnetic_moments().sum()) == (-1, 2)
    assert (atoms.info["charge"], atoms.info["spin"]) == (-1, 3)
