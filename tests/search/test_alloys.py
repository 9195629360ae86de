"""Searches under built-in potentials that have parameters for each pair of elements."""

import json

import pytest

from funnel_bo.cli import run
from funnel_bo.potentials import Gupta, LennardJones
from funnel_bo.search import find_minimum


def copper_gold(*values):
    return dict(zip(("Cu-Cu", "Cu-Au", "Au-Au"), values, strict=True))


GUPTA = Gupta(
    A=copper_gold(0.0855, 0.1539, 0.2061),
    xi=copper_gold(1.224, 1.5605, 1.790),
    p=copper_gold(10.960, 11.05, 10.229),
    q=copper_gold(2.278, 3.0475, 4.036),
    r0=copper_gold(2.556, 2.556, 2.884),
)
MIXTURE = LennardJones(sigma={"Ar-Ar": 1.0, "Ar-Kr": 1.15, "Kr-Kr": 1.3})


@pytest.mark.parametrize(
    ("potential", "formula", "energy", "group"),
    [
        (GUPTA, "Cu6Au32", -130.799948, "D6h"),
        (GUPTA, "Cu19Au19", -122.991484, "Cs"),
        (MIXTURE, "Ar13Kr25", -191.184019, "C1"),
    ],
)
def test_published_alloy_minima_are_reached(potential, formula, energy, group):
    result = find_minimum(potential, formula, 30_000, seed=1, stop_at=energy)
    assert result.energy == pytest.approx(energy, abs=2e-6)
    assert result.isomers[0].point_group == group


def test_the_command_line_and_gin_take_the_same_pairs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pairs = [word for pair, sigma in MIXTURE.sigma.items() for word in ("--param", f"sigma.{pair}={sigma}")]
    (tmp_path / "mixture.gin").write_text(
        f"find_minimum.potential = @LennardJones()\nLennardJones.sigma = {MIXTURE.sigma}\n"
    )
    expected = find_minimum(MIXTURE, "ArKr6", 400).energy
    for words in (["--potential", "lj", *pairs], ["mixture.gin"]):
        assert run(["search", "ArKr6", *words, "--budget", "400", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["energy"] == expected
    assert run(["search", "ArKr6", "--potential", "lj", *pairs[:4]]) == 2
    assert "sigma has no value for Kr-Kr" in capsys.readouterr().err
