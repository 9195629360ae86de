import json

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT

from funnel_bo.cli import run
from funnel_bo.moves.general import assemble
from funnel_bo.moves.neighbouring import carried_over
from funnel_bo.moves.placing import Bodies
from funnel_bo.potentials import LennardJones, Morse
from funnel_bo.runs.scan.series import read_series
from funnel_bo.search import SearchInterrupted, scan
from funnel_bo.system.build import build_system

LJ = {12: -37.967600, 13: -44.326801, 14: -47.845157}  # Wales and Doye (1997)


@pytest.mark.parametrize(
    ("text", "compositions", "is_exchange"),
    [
        ("9..7", ("7", "8", "9"), False),
        ("Cu13(CO)0..1", ("Cu13(CO)0", "Cu13(CO)1"), False),
        ("Na1..2Cl1..2", ("Na1Cl1", "Na2Cl2"), False),
        ("Cu2..0Au0..2", ("Cu0Au2", "Cu1Au1", "Cu2Au0"), True),
    ],
)
def test_ranges_step_together(text, compositions, is_exchange):
    series = read_series(text)
    assert (series.compositions, series.is_exchange) == (compositions, is_exchange)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Cu13", "must hold a range"),
        ("Cu1..3Au1..2", "equally long"),
        ("2..999999999", "2,000 compositions"),
        ("1..3", "at least 2"),
        ("Ar0..2Kr3", "cannot tell"),
    ],
)
def test_a_bad_series_is_refused_before_any_search(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        scan(LennardJones(), text, out=tmp_path / "scan")
    assert not (tmp_path / "scan").exists()


@pytest.mark.parametrize(
    ("source", "target", "kept"), [("Cu5(CO)2", "Cu5(CO)3", 9), ("Cu5(CO)2", "Cu4(CO)2", 8), ("Cu5Au", "Cu4Au2", 6)]
)
def test_a_seed_keeps_all_that_it_can_of_its_neighbour(source, target, kept):
    rng = np.random.default_rng(0)
    source = Bodies(build_system(source))
    target = Bodies(build_system(target))
    positions = assemble(source, rng)
    seed = carried_over(source, positions, target, rng)
    assert (seed[:, None] == positions).all(2).sum() == kept
    for molecule in target.system.molecules:
        assert np.linalg.norm(np.subtract(*seed[molecule.atoms])) == pytest.approx(1.15, abs=0.01)


def test_the_command_finds_the_magic_size(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(["scan", "12..14", "--budget", "400", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    points = printed["points"]
    assert [point["energy"] for point in points] == pytest.approx(list(LJ.values()), abs=1e-6)
    assert [point["second_difference"] for point in points] == [None, pytest.approx(2.840845, abs=1e-5), None]
    assert points[1]["point_group"] == "Ih" and max(point["evaluations"] for point in points) <= 400
    assert [len(atoms) for atoms in ase.io.read(printed["structures"], ":")] == [12, 13, 14]
    assert run(["scan", "12..14", "--out", "12-14-scan"]) == 2 and "resume it" in capsys.readouterr().err


def test_mixing_energies_count_the_unlike_bonds_of_a_tetrahedron():
    result = scan(LennardJones(epsilon={"Ar-Ar": 1, "Ar-Kr": 1.5, "Kr-Kr": 1}), "Ar0..4Kr4..0", 150)
    assert result.measure[1] == pytest.approx([0, -1.5, -2, -1.5, 0], abs=1e-6)


def test_an_interrupted_scan_goes_on_to_the_same_result(tmp_path):
    def interrupt(step):
        if step.searches_done == 1:
            raise KeyboardInterrupt

    with pytest.raises(SearchInterrupted) as stop:
        scan(LennardJones(), "12..13", 300, 4, tmp_path, progress=interrupt)
    assert [point.count for point in stop.value.result.points] == [12]
    with pytest.raises(ValueError, match="its potential is"):
        scan(Morse(), "12..13", out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="its seed is 4"):
        scan(LennardJones(), "12..13", seed=5, out=tmp_path, resume=True)
    resumed = scan(LennardJones(), "12..13", out=tmp_path, resume=True)
    unbroken = scan(LennardJones(), "12..13", 300, 4)
    assert resumed.summary()["points"] == unbroken.summary()["points"]


def test_learned_searches_hand_on_their_model(tmp_path):
    from funnel_bo.rff import LocalRFFModel

    result = scan(EMT(), "Cu4..5", 8, out=tmp_path)
    seen = [len(LocalRFFModel.load(tmp_path / name / "model.zip").learner.observations.rows) for name in ("Cu4", "Cu5")]
    assert seen[0] <= result.points[0].evaluations < seen[1] <= result.evaluations <= 16
    again = scan(EMT(), "Cu4..5", out=tmp_path, resume=True)
    assert [point.energy for point in again.points] == [point.energy for point in result.points]
    assert again.evaluations <= result.evaluations + 1
