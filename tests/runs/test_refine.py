import json
import shutil

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.optimize import BFGS
from scipy.optimize import minimize

from funnel_bo.cli import run
from funnel_bo.potentials import LennardJones, Morse
from funnel_bo.search import find_minimum, refine


@pytest.fixture(scope="module")
def argon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("argon")
    find_minimum(LennardJones(), 8, 1500, out=folder)
    return folder


@pytest.fixture(scope="module")
def copper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copper")
    find_minimum(EMT(), "Cu7", 250, learn=False, max_isomers=3, out=folder)
    return folder


def other_copper():
    return MorsePotential(epsilon=0.35, r0=2.55, rho0=4.0, rcut1=5, rcut2=6)


def test_each_isomer_goes_to_scipys_minimum_and_names_its_origin(argon, tmp_path):
    before = {file.name: file.read_bytes() for file in argon.iterdir()}
    potential = Morse(rho=9, r0=2.5)
    result = refine(argon, potential, out=tmp_path)

    def objective(flat):
        energy, gradient = potential.evaluate(flat.reshape(1, -1, 3))
        return energy[0], gradient.ravel()

    starts = ase.io.read(argon / "isomers.extxyz", ":")
    expected = [minimize(objective, start.positions.ravel() * 2.5 / 1.12, jac=True).fun for start in starts]
    ours = {origin: isomer.energy for isomer in result.isomers for origin in isomer.origins}
    assert len(starts) > 4 and [ours[rank + 1] for rank in range(len(starts))] == pytest.approx(expected, abs=1e-6)
    assert np.ravel(ase.io.read(tmp_path / "best.extxyz").info["origins"]).tolist() == [np.argmin(expected) + 1]
    assert (tmp_path / "ranking.png").exists()
    assert before == {file.name: file.read_bytes() for file in argon.iterdir()}


def test_isomers_that_meet_are_listed_once(argon):
    result = refine(argon, Morse(rho=2.5))
    origins = sorted(origin for isomer in result.isomers for origin in isomer.origins)
    assert origins == list(range(1, len(ase.io.read(argon / "isomers.extxyz", ":")) + 1))
    assert len(result.isomers) < len(origins) and (np.diff([each.energy for each in result.isomers]) > 1e-6).all()


def test_a_calculator_takes_fewer_calls_than_bfgs_and_resuming_repeats_none(copper, tmp_path):
    energies = []
    calls = 0
    for atoms in ase.io.read(copper / "isomers.extxyz", ":"):
        atoms.calc = other_copper()
        optimiser = BFGS(atoms, logfile=None)
        optimiser.run(fmax=0.02)
        energies.append(atoms.get_potential_energy())
        calls += optimiser.nsteps + 1
    cut = refine(copper, other_copper(), 2, tmp_path)
    assert cut.evaluations == 2 and cut.stopped_by == "budget" and "3" in cut.notes["left_out"]
    result = refine(copper, other_copper(), out=tmp_path, resume=True)
    assert [each.energy for each in result.isomers] == pytest.approx(sorted(energies), abs=2e-3)
    assert all(each.largest_force < 0.02 for each in result.isomers) and result.evaluations < calls / 2
    distinct = {call.positions.tobytes() for call in result.calls}
    assert len(distinct) >= result.evaluations - 1  # one call checks that the potential is the same


def test_the_command_prints_the_ranking_and_refuses_what_is_no_run(argon, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(argon, "first")
    assert run(["refine", "first", "--potential", "morse", "--max-isomers", "2", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert sorted(row["origins"] for row in printed["ranking"]) == [[1], [2]]
    assert ase.io.read(printed["structure"]).get_potential_energy() == pytest.approx(printed["energy"])
    for words, message in ((["nowhere"], "folder of a search"), (["first", "--out", "first", "--resume"], "another")):
        assert run(["refine", *words, "--potential", "morse"]) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "first-refined"]
