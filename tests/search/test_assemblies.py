"""Direct searches with supports, molecules, charge and spin."""

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.tip3p import TIP3P
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from ase.optimize import BFGS

from funnel_bo.potentials import LennardJones
from funnel_bo.search import find_minimum
from funnel_bo.system.build import build_system
from funnel_bo.system.starts import in_order_of


def small_slab():
    slab = fcc111("Pt", (2, 2, 2), vacuum=8)
    slab.set_constraint(FixAtoms(mask=slab.get_tags() == 2))
    return slab


def test_an_adatom_has_its_two_hollows_and_the_free_layer_relaxes(tmp_path):
    slab = small_slab()
    hollows = []
    for site in ("fcc", "hcp"):
        atoms = slab.copy()
        add_adsorbate(atoms, "Cu", 2.0, site)
        atoms.calc = EMT()
        BFGS(atoms, logfile=None).run(fmax=1e-4)
        hollows.append(atoms.get_potential_energy())
    result = find_minimum(EMT(), "Cu", 250, support=slab, learn=False, out=tmp_path)
    assert [isomer.energy for isomer in result.isomers] == pytest.approx(sorted(hollows), abs=1e-4)
    assert [isomer.point_group for isomer in result.isomers] == ["C3v", "C3v"]
    for call in result.calls:
        np.testing.assert_allclose(call.positions[:4], slab.positions[:4], atol=1e-12)
    saved = ase.io.read(tmp_path / "best.extxyz")
    assert saved.constraints[0].index.tolist() == [0, 1, 2, 3] and np.array_equal(saved.pbc, slab.pbc)

    resumed = find_minimum(EMT(), "Cu", 260, out=tmp_path, resume=True)
    assert resumed.energy == pytest.approx(result.energy, abs=1e-6)
    slab.positions[0, 2] += 0.2
    with pytest.raises(ValueError, match="another support"):
        find_minimum(EMT(), "Cu", 300, support=slab, out=tmp_path, resume=True)


def test_a_fixed_core_is_decorated_under_a_built_in_potential():
    core = Icosahedron("Cu", 2, latticeconstant=1.082 * 2**0.5)
    core = Atoms("X13", core.positions + 7, constraint=FixAtoms(range(13)))
    result = find_minimum(LennardJones(), 2, 1000, support=core)
    np.testing.assert_allclose(result.atoms.positions[:13], core.positions, atol=1e-12)
    assert result.isomers[0].point_group == "C2v"  # on two adjacent faces, as in LJ15
    assert result.isomers[0].largest_force < 1e-4


class FlexibleWater(TIP3P):
    """TIP3P, with springs in place of its constraints."""

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        for first in range(0, len(atoms), 3):
            for i, j, length in ((0, 1, 0.9572), (0, 2, 0.9572), (1, 2, 1.5139)):
                bond = atoms.positions[first + i] - atoms.positions[first + j]
                excess = np.linalg.norm(bond) - length
                self.results["energy"] += 25 * excess**2
                pull = 50 * excess * bond / np.linalg.norm(bond)
                self.results["forces"][[first + i, first + j]] += [-pull, pull]


def test_the_water_dimer_has_its_published_bond():
    result = find_minimum(FlexibleWater(rc=20), "(H2O)2", 300, learn=False)
    # Rigid TIP3P binds by 6.5 kcal/mol at 2.75 A (Jorgensen et al. 1983); the springs give a little more.
    assert result.energy == pytest.approx(-0.29, abs=0.012)
    assert result.atoms.get_distance(0, 3) == pytest.approx(2.74, abs=0.03)
    summary = result.summary()
    assert (summary["read_as"], summary["fragments"], summary["point_group"]) == ("2 H2O kept whole", {"H2O": 2}, "Cs")


def test_a_start_in_any_order_is_matched_to_the_support_and_the_molecules():
    system = build_system("Cu(CH3OH)(CO)", support=small_slab())
    atoms = small_slab() + Atoms("Cu", [[0, 0, 13]])
    for name, height in (("CH3OH", 15), ("CO", 18)):
        atoms += Atoms(molecule(name).numbers, molecule(name).positions + np.array([0, 0, height]))
    atoms.wrap()
    (start,) = in_order_of(system, [atoms[np.random.default_rng(0).permutation(len(atoms))]])
    assert np.array_equal(start.numbers, system.numbers)
    np.testing.assert_allclose(start.positions[:8], system.support.positions, atol=1e-9)
    for each in system.molecules:
        lengths = [
            np.linalg.norm(np.subtract(*x[each.bonds.T]), axis=1) for x in (start.positions[each.atoms], each.shape)
        ]
        np.testing.assert_allclose(*lengths, atol=0.02)
    atoms.positions[-1, 2] -= 1
    with pytest.raises(ValueError, match="lacks a whole CO"):
        in_order_of(system, [atoms])


def test_charge_and_spin_reach_a_real_calculator():
    tblite = pytest.importorskip("tblite.ase")
    result = find_minimum(tblite.TBLite(verbosity=0), "Li3", 60, charge=1, spin=3, learn=False)
    told, neutral = (
        tblite.TBLite(verbosity=0, **electrons).get_potential_energy(Atoms("Li3", result.atoms.positions))
        for electrons in ({"charge": 1, "multiplicity": 3}, {})
    )
    assert result.energy == pytest.approx(told, abs=1e-4) and abs(told - neutral) > 1
    with pytest.raises(ValueError, match="charge of its own"):
        find_minimum(tblite.TBLite(charge=0), "Li3", 60, charge=1)


@pytest.mark.parametrize(
    ("composition", "options", "message"),
    [
        ("Cu6Au7", {}, "cannot tell Cu, Au all apart"),
        ("(N2)4", {}, "no chemical bonds"),
        ("Pt3", {"support": small_slab()}, "no periodic images"),
        ("Ar4", {"charge": 1}, "no electrons"),
    ],
)
def test_a_built_in_potential_refuses_what_it_has_no_terms_for(composition, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        find_minimum(LennardJones(), composition, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
