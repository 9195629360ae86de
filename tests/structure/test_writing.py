import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from hypothesis import example, given
from hypothesis import strategies as st

from funnel_bo.structure import read_structures
from funnel_bo.structure.writing import write_structures

READERS = [lambda path: read_structures(path)[0], ase.io.read]
POSITIONS = np.random.default_rng(0).normal(size=(3, 3))


@pytest.mark.parametrize("read", READERS)
def test_numbers_of_any_size_arrays_and_fixed_atoms_come_back(read, tmp_path):
    info = {"steps": 3, "ok": False, "row": np.array([1.5, 2.0]), "tree": {"a": [1, None]}}
    atoms = Atoms("CuXAu", 1e-10 * POSITIONS, cell=1e-9 * POSITIONS, pbc=[1, 0, 1], tags=[3, 0, 1], info=info)
    atoms.set_constraint(FixAtoms([1]))
    atoms.calc = SinglePointCalculator(atoms, energy=-1.6e-21, forces=1e-11 * POSITIONS)
    write_structures(tmp_path / "a.extxyz", [atoms])
    back = read(tmp_path / "a.extxyz")
    assert back == atoms and back.get_tags().tolist() == [3, 0, 1] and back.constraints[0].index.tolist() == [1]
    np.testing.assert_equal((back.info, back.calc.results), (info, atoms.calc.results))


@given(st.text(st.characters(exclude_categories=["Cs"]), max_size=12) | st.text("\\\"' =T1,{[_", max_size=6))
@example("")
@example("C:\\new\\")
@example("007")
@example("_JSON [1]")
@example('Lattice="1 0 0 0 1 0 0 0 1"')
def test_text_stays_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("text") / "a.extxyz"
    write_structures(path, [Atoms("Cu3", POSITIONS, info={"note": text, "after": 1})])
    for read in READERS:
        assert read(path).info == {"note": " ".join(text.splitlines()), "after": 1} and not read(path).cell.any()
