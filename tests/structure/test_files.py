import bz2
import gzip
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from ase import Atoms, units
from ase.constraints import FixAtoms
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
    "nuclear charges": CLEAN.replace("Cu", "Cu 29.0").replace("Au", "Au 79.0"),
    "nuclear charges and keys": CLEAN.replace("Cu", "Cu 29").replace("Au", "Au 79").replace("comment", "step=1"),
    "a word after one row": CLEAN.replace("0.05", "0.05 fixed"),
    "typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "pandas": ",element,x,y,z\n0,Cu,0.0,0.0,0.05\n1,Au,1.5,-2.25,0.0\n",
    "columns in any order": 'Z,z,note,y,x\n29,0.05,,0,0\n79,0,"a, b",-2.25,1.5\n',
    "units": "A title\nKind;x (pm);y (pm);z (pm)\nCu;0;0;5,0\nAu;150;-225;0\n",
    "header as a comment": "# id q x y z name\n1 0.5 0 0 0.05 Cu\n2 0.25 1.5 -2.25 0 Au\n",
    "index and label": "1 Cu 0 0 0.05\n2 Au 1.5 -2.25 0\n",
    "label last": "0 0 0.05 Cu\n1.5 -2.25 0 Au\n",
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
        (CLEAN.replace("Cu", "Cu 11.0").replace("Au", "Au 19.0"), "line 3.*header"),
        (CLEAN.replace("Au", "Au 79.0"), "line 4.*same columns"),
        ("".join(f"{k} 1 {k}.5 0.5 0.5\n" for k in range(4)), "line 1.*header"),
        ("".join(f"Cu 63.546 {k}.5 0.5 0.5\n" for k in range(4)), "line 1.*header"),
        ("element,x,y,z\nCu,0.0,,0.1\nAu,1,2,3\n", "line 2"),
        ("element,x,y,z\nCu,0,5,0,1\nAu,1,2,3\n", "line 2"),
        ("Cu 0.0 O.5 0.1\nAu 1 2 3\n", "line 1.*title"),
        ("0.0 0.1\n1 2 3\n", "line 1.*title"),
        ("LJ 13 -44.3 0.001\n" + "0.5 1.5 2.5\n" * 2, "line 1"),
        ("LJ 13 -44.3 0.001\n" + "Ar 0.5 1.5 2.5\n" * 4, "line 1.*title"),
        ("4 -44.3 0.001\n" + "0.5 1.5 2.5\n" * 4, "line 1.*title"),
        ("Cu,#DIV/0!,0.5,0.1\nAu,1,2,3\n", "line 1.*title"),
        ("element,x,y,z\nCu,0,0,1\nAu,1,2,3\nTotal,1,2,4\n", "line 4"),
        ("element,x,y,z\nCu,0,0,1\nAu.,1,2,3\n", "line 3.*label"),
        ("id,type,x,y\n1,1,0.5,0.5\n", "line 1.*names"),
        (CLEAN.encode("utf-16-le").decode(), "not UTF-8"),
    ],
)
def test_faults_are_named(text, message, tmp_path):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_structures(tmp_path / "a.xyz")


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [*CLEAN.split(), "\n", "\n", " ", ",", "=", '"', "Lattice=", "Properties=", "#", "\0", "²", *"xyz>;"]
        )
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


def read(folder, name, text, **options):
    (folder / name).write_text(text)
    return read_structures(folder / name, **options)


DUMP = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS ff ff ff\n0 9\n0 9\n0 9\nITEM: ATOMS "
TYPED = {
    "a.csv": "id,type,x,y,z\n1,1,0,0,0.05\n2,1,1.5,-2.25,0\n",
    "a.xyz": "2\nAtoms. Timestep: 0\n1 0 0 0.05\n1 1.5 -2.25 0\n",
    "types.lammpstrj": DUMP + "id type x y z\n1 1 0 0 0.05\n2 1 1.5 -2.25 0\n",
    "none.lammpstrj": DUMP.replace("\n", "\r\n") + "id x y z\n1 0 0 0.05\n2 1.5 -2.25 0\n",
}


@pytest.mark.parametrize("name", TYPED)
def test_a_type_is_neither_an_element_nor_x(name, tmp_path):
    (atoms,) = read(tmp_path, name, TYPED[name])
    assert (str(atoms.symbols), atoms.positions.tolist()) == ("X2", POSITIONS)


def test_lammps_files_keep_elements_only_if_they_give_them(tmp_path):
    (atoms,) = read(tmp_path, "a.lammpstrj", DUMP + "id element x y z\n1 Cu 0 0 0.05\n2 Au 1.5 -2.25 0\n")
    for masses, symbols in (True, "CuAu"), (False, "X2"):
        atoms.write(tmp_path / "data", format="lammps-data", masses=masses)
        assert str(read_structures(tmp_path / "data", "lammps-data")[0].symbols) == symbols


@pytest.mark.parametrize(("name", "between"), [("xtbopt.log", ""), ("scan.allxyz", ">\n"), ("mysql.out", "")])
def test_xyz_is_known_by_its_content(name, between, tmp_path):
    assert [atoms.positions.tolist() for atoms in read(tmp_path, name, CLEAN + between + CLEAN)] == [POSITIONS] * 2


def test_a_misleading_name_is_blamed_and_a_format_mends_it(tmp_path):
    with pytest.raises(ValueError, match="gaussian-out.*--format"):
        read(tmp_path, "a.log", "Cu 0 0 0\n")
    assert len(read(tmp_path, "a.log", "Cu 0 0 0\n", format="xyz")) == 1
    with pytest.raises(ValueError, match="unknown format"):
        read_structures(tmp_path / "a.log", "xzy")


@pytest.mark.parametrize(
    ("comment", "info"),
    [
        ("-1.51 converged=true", {"comment_energy": -1.51, "converged": True}),
        (" energy: -1.50 gnorm: 0.02", {"comment_energy": -1.5}),
        ("step 1 E -1.5e2", {"comment_energy": -150}),
        ("Energy of minimum  1=  -173.9 first found at step 108", {"comment_energy": -173.9}),
        ("relaxed charge=1 spin=2", {"relaxed": True, "charge": 1, "spin": 2}),
        ("10.0 10.0 10.0", {}),
        ("7", {}),
    ],
)
def test_the_comment_is_kept_and_no_unit_is_assumed(comment, info, tmp_path):
    (atoms,) = read(tmp_path, "a.xyz", CLEAN.replace("comment", comment))
    assert atoms.info == info and atoms.calc is None


def test_keys_and_further_columns_need_no_properties(tmp_path):
    text = '2\nenergy=-3 Lattice="4 0 0 1 5 0 0 0 6"\nH 0 0 0 1 2 3\nH 1 0 0 4 5 6\n'
    (atoms,) = read(tmp_path, "a.xyz", text)
    assert (atoms.get_potential_energy(), atoms.cell[1].tolist(), atoms.pbc.all()) == (-3, [1, 5, 0], True)
    assert atoms.arrays["extra_columns"].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(("flag", "fixed"), [("", []), ("f", [[1]])])
def test_turbomole_has_a_constraint_only_if_an_atom_is_fixed(flag, fixed, tmp_path):
    (atoms,) = read(tmp_path, "coord", f"$coord\n0 0 0 cu\n4 0 0 cu {flag}\n$end\n")
    assert [each.index.tolist() for each in atoms.constraints if isinstance(each, FixAtoms)] == fixed
    assert atoms.get_distance(0, 1) == pytest.approx(4 * units.Bohr)


def test_a_database_is_never_written_to(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE samples (name)")
    Atoms("CuAu", POSITIONS).write(tmp_path / "ase.db")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="another program's database"):
        read_structures(tmp_path / "other.db")
    assert read_structures(tmp_path / "ase.db")[0].positions.tolist() == POSITIONS
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("suffix", "module", "stream"), [("gz", gzip, gzip.GzipFile), ("bz2", bz2, bz2.BZ2File)])
def test_a_packed_file_is_read_in_one_pass(suffix, module, stream, tmp_path, monkeypatch):
    packed = module.compress(50 * CLEAN.replace("Cu", "cu1").encode())
    (file := tmp_path / f"a.xyz.{suffix}").write_bytes(packed)
    seeks = []
    seek = stream.seek
    monkeypatch.setattr(stream, "seek", lambda *arguments: seeks.append(arguments) or seek(*arguments))
    assert len(read_structures(file)) == 50 and len(seeks) < 10  # each seek backwards unpacks from the start
    file.write_bytes(packed[:-9])
    with pytest.raises(ValueError, match="cannot read"):
        read_structures(file)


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
