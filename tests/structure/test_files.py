import numpy as np
import pytest
from ase import Atoms
from hypothesis import given, settings
from hypothesis import strategies as st

from funnel_bo.potentials import LennardJones
from funnel_bo.structure import read_structures
from funnel_bo.structure.writing import write_structures

POSITIONS = [[0.0, 0.0, 0.05], [1.5, -2.25, 0.0]]
CLEAN = "2\ncomment\nCu 0.0 0.0 0.05\nAu 1.5 -2.25 0.0\n"
FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n\n" + CLEAN.replace("\nAu", "\n\nAu") + "\n\n",
    "title": "My best cluster\n" + CLEAN,
    "blank comment": CLEAN.replace("comment", ""),
    "no comment": CLEAN.replace("comment\n", ""),
    "numbers in the comment": CLEAN.replace("comment", "1.0 2.0 3.0"),
    "stray quote": CLEAN.replace("comment", 'E="-3'),
    "capitals": CLEAN.upper(),
    "numbered labels": CLEAN.replace("Cu", "cu1").replace("Au", "au2"),
    "atomic numbers": CLEAN.replace("Cu", "29").replace("Au", "79"),
    "commas": CLEAN.replace(" ", ","),
    "decimal commas": CLEAN.replace(".", ",").replace(" ", ";"),
    "fortran": CLEAN.replace("0.05", "5.0D-02"),
    "no count": "element x y z\n" + CLEAN.partition("comment\n")[2],
    "extended": CLEAN.replace("comment", "properties=species:S:1:pos:R:3 energy=-1").replace("Cu", "CU"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_people_save(form, tmp_path):
    (tmp_path / "a.xyz").write_bytes(FORMS[form].encode())
    (atoms,) = read_structures(tmp_path / "a.xyz")
    assert (atoms.get_chemical_symbols(), atoms.positions.tolist()) == (["Cu", "Au"], POSITIONS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no atoms"),
        ("hello\n", "no atoms"),
        (CLEAN.replace("2\n", "5\n", 1), "line 1 announces 5 atoms"),
        (CLEAN.replace("2\n", "3\n", 1), "line 1 announces 3 atoms"),
        (CLEAN + "Au 3 3 3\n", "line 5 should hold a number of atoms"),
        (CLEAN.replace("1.5", "one"), "line 4"),
        (CLEAN.replace("1.5", "nan"), "not finite"),
    ],
)
def test_faults_are_named(text, message, tmp_path):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_structures(tmp_path / "a.xyz")


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*CLEAN.split(), "\n", "\n", " ", ",", "=", '"', "Lattice=", "Properties=", "#", "\0", "²"])
    )
)
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzz.xyz"
    path.write_text(" ".join(pieces), encoding="utf-8")
    try:
        assert all(np.isfinite(atoms.positions).all() for atoms in read_structures(path))
    except ValueError as error:
        assert str(error).startswith("cannot read")


@pytest.mark.parametrize("name", ["a.traj", "a.pdb", "a.xyz.gz", "a@1.xyz"])
def test_ases_formats(name, tmp_path):
    Atoms("CuAu", POSITIONS).write(tmp_path / name)
    np.testing.assert_allclose(read_structures(tmp_path / name)[0].positions, POSITIONS)


def test_users_text_in_a_header_stays_text(tmp_path):
    write_structures(tmp_path / "a.extxyz", [Atoms("CuAu", POSITIONS, info={"note": 'a" pbc="T T T\n3'})])
    (atoms,) = read_structures(tmp_path / "a.extxyz")
    assert atoms.info["note"] == 'a" pbc="T T T 3' and not atoms.pbc.any()


@pytest.mark.parametrize(
    ("name", "formula", "frames", "energy"),
    [
        ("ase_Au55_icosahedron.xyz", "Au55", 1, None),
        ("cluskit_au40cu40.xyz", "Au40Cu40", 1, None),
        ("gmin_lj38_best.xyz", "X38", 1, -173.92842),
        ("gmin_lj38_coords", "X38", 1, None),
        ("gmin_lj38_lowest", "X38", 2, -173.92843),
        ("pele_coords", "X12", 1, -10.089499),
        ("pele_lj75_gmin.xyz", "X75", 1, -397.492331),
        ("raffy_Si63_periodic_3frames.xyz", "Si63", 3, None),
        ("sapphire_Au561.xyz", "Au561", 1, None),
    ],
)
def test_real_files(data, name, formula, frames, energy):
    structures = read_structures(data / "clusters/files" / name)
    assert (structures[0].get_chemical_formula(), len(structures)) == (formula, frames)
    assert energy is None or LennardJones()(structures[0].positions).item() == pytest.approx(energy, abs=1e-5)
