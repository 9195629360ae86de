import logging
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.io import read
from ase.optimize import BFGS

from funnel_bo.rff.labels import force_field, read_labels
from funnel_bo.rff.labels.files import read_frames
from funnel_bo.rff.labels.keys import choose_keys
from funnel_bo.rff.labels.units import parse_unit

from molecules import frames

CASES = Path(__file__).with_name("training")


def relabelled(structures, energy=1.0, force=1.0, length=1.0, **info):
    copies = [Atoms(atoms.numbers, length * atoms.positions, info=info) for atoms in structures]
    for copy, atoms in zip(copies, structures, strict=True):
        labels = {"energy": energy * atoms.get_potential_energy(), "forces": force * atoms.get_forces()}
        copy.calc = SinglePointCalculator(copy, **labels)
    return copies


def assert_same(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert not ours.pbc.any() and ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy())
        np.testing.assert_allclose(ours.get_forces(), theirs.get_forces(), atol=1e-6)
        np.testing.assert_allclose(ours.get_all_distances(), theirs.get_all_distances(), atol=1e-7)


@pytest.mark.parametrize(
    ("name", "complaint", "cure"),
    [
        ("smeared.xyz", None, {}),
        ("declared_kcal.xyz", None, {}),
        ("with_isolated_atom.xyz", None, {}),
        ("vacuum_box.xyz", None, {}),
        ("dataset.npz", None, {}),
        ("energy_alone.xyz", None, {}),
        ("last_frame_no_forces.xyz", "frame 30 has no forces", {"skip_unlabelled": True}),
        ("two_label_sets.xyz", "more than one set", {"energy_key": "REF_energy"}),
        ("gradients_as_forces.xyz", "sign is wrong", {"gradients": True}),
        ("atomic_units.xyz", "1.89 times", {"energy_unit": "hartree", "forces_unit": "hartree/bohr"}),
    ],
)
def test_each_file_gives_the_plain_frames_or_names_its_cure(name, complaint, cure):
    structures = read_frames(CASES / name)
    if complaint:
        with pytest.raises(ValueError, match=complaint) as error:
            read_labels(structures)
        assert all(f"{option}={value!r}".replace("'", '"') in str(error.value) for option, value in cure.items())
    assert_same(read_labels(structures, **cure).frames, read(CASES / "plain.xyz", ":"))


@pytest.mark.parametrize(
    ("scalars", "vectors", "given", "expected"),
    [
        ("energy kinetic_energy", "forces momenta", {}, "energy forces"),
        ("REF_energy", "dft_forces", {}, "REF_energy dft_forces"),
        ("dft_energy dft_free_energy", "dft_forces", {}, "dft_free_energy dft_forces"),
        ("TotEnergy", "force", {}, "TotEnergy force"),
        ("dft_energy normal_mode_energy", "dft_forces", {}, "dft_energy dft_forces"),
        ("energy REF_energy", "forces REF_forces", {"forces_key": "REF_forces"}, "REF_energy REF_forces"),
        ("energy REF_energy", "forces", {"energy_key": "REF_energy"}, "cannot tell"),
        ("energy", "forces gradient", {}, "more than one set"),
        ("energy", "extra_columns", {}, "has no forces"),
    ],
)
def test_energies_are_paired_with_their_own_forces(scalars, vectors, given, expected):
    arguments = scalars.split(), vectors.split(), given.get("energy_key"), given.get("forces_key")
    try:
        assert " ".join(choose_keys(*arguments)) == expected
    except ValueError as error:
        assert expected in str(error) and "_key" in str(error)


@pytest.mark.parametrize(
    ("text", "size"),
    [("Ha/Bohr", 51.42207), ("a.u.", 51.42207), ("kcal mol^-1 Ang^-1", 0.0433641), ("kJ/mol/nm", 0.00103643)],
)
def test_spellings_of_units(text, size):
    assert parse_unit("forces", text).size == pytest.approx(size, rel=1e-5)


def test_units_are_declared_for_all_frames_or_named():
    plain = frames(20)
    kcal = units.mol / units.kcal
    in_bohr = relabelled(plain, 1 / units.Hartree, units.Bohr / units.Hartree, 1 / units.Bohr, e_unit="Ha", r_unit="a0")
    assert_same(read_labels(in_bohr).frames, plain)
    undeclared = relabelled(plain, kcal, kcal)
    assert_same(read_labels(undeclared, energy_unit="kcal/mol").frames, plain)
    with pytest.raises(ValueError, match="too large for eV"):
        read_labels(undeclared)
    with pytest.raises(ValueError, match="different energy units"):
        read_labels(relabelled(plain, kcal, kcal, units="kcal/mol") + plain)
    with pytest.raises(ValueError, match="unknown energy unit 'joule'"):
        read_labels(plain, energy_unit="joule")


def test_a_molecule_wrapped_across_its_box_is_made_whole():
    boxed = relabelled(plain := frames(8))
    for atoms in boxed:
        results = atoms.calc.results
        atoms.cell = [[12, 0, 0], [3, 12, 0], [0, 2, 11]]
        atoms.pbc = True
        atoms.wrap()
        atoms.calc = SinglePointCalculator(atoms, **results)
    assert boxed[0].get_all_distances().max() > 8
    assert_same(read_labels(boxed).frames, plain)


def test_what_is_left_out_is_reported(caplog):
    structures = frames(12)
    structures[3].calc.results["energy"] = np.nan
    structures[5].calc = None
    structures[5].info["failed"] = "SCF did not converge"
    with caplog.at_level(logging.WARNING):
        assert len(read_labels(structures, skip_unlabelled=True).frames) == 10
    assert "left out 1 of 11 frames" in caplog.text and "frame 3 has NaN" in caplog.text


@pytest.fixture(scope="module")
def relaxations():
    """Steps and ends of relaxations of two sizes: honest labels that a crude force field finds hard."""
    steps = []
    ends = []
    for seed in range(8):
        atoms = Icosahedron("Cu", 2)[: 9 + 4 * (seed % 2)]
        atoms.symbols[:4] = "Au"
        atoms.calc = EMT()
        atoms.rattle(0.25, seed)
        steps += [relabelled([atoms])[0] for _ in BFGS(atoms, logfile=None).irun(0.05, 15)]
        ends.append(steps[-1])
    return steps, ends


def test_honest_labels_pass_and_spoilt_ones_do_not(relaxations):
    for honest in (*relaxations, frames(10), frames(60)):
        read_labels(honest)
    for honest in (relaxations[0], frames(30)):
        with pytest.raises(ValueError, match="sign is wrong"):
            read_labels(relabelled(honest, force=-1))
        with pytest.raises(ValueError, match="a unit is wrong"):
            read_labels(relabelled(honest, force=units.Bohr / units.Hartree))
        read_labels(relabelled(honest, force=-1), check_forces=False)


def test_real_molecules_in_atomic_units_are_refused(data):
    for name in ("ethanol_rmd17_train", "acac_train_300K"):
        honest = read(data / "forces" / f"{name}.extxyz", ":100")
        read_labels(honest)
        with pytest.raises(ValueError, match="hartree/bohr"):
            read_labels(relabelled(honest, 1 / units.Hartree, units.Bohr / units.Hartree))


def test_the_force_fields_gradients_are_those_of_its_values():
    x = molecule("CH3OH").positions
    kinds = np.array([1, 2, 0, 0, 0, 0])
    angles = np.array([[0, 1, 2], [0, 2, 4], [1, 0, 3]])
    shift = 1e-6 * np.random.default_rng(0).normal(size=x.shape)
    for terms in (
        lambda y: force_field.radial_terms(y, kinds, 3),
        lambda y: force_field.angle_terms(y, angles, np.eye(3)),
    ):
        difference = (terms(x + shift)[0] - terms(x - shift)[0]) / 2
        np.testing.assert_allclose(np.tensordot(shift, terms(x)[1]), difference, atol=1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"F": None}, "no forces"),
        ({"E": np.zeros(29)}, "shapes must be"),
        ({"z": np.array([29, 29, 500])}, "atomic numbers"),
        ({"z": np.array([29, 29, None])}, "allow_pickle"),
    ],
)
def test_bad_arrays_are_named(change, message, tmp_path):
    arrays = {**np.load(CASES / "dataset.npz"), **change}
    np.savez(tmp_path / "set.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=message):
        read_frames(tmp_path / "set.npz")
