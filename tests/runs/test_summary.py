"""The summary tells the truth."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.optimize import BFGS

from funnel_bo.potentials import Factory, LennardJones
from funnel_bo.runs.figure import draw
from funnel_bo.search import find_minimum
from funnel_bo.search.minimum import are_related
from funnel_bo.system.starts import reduced_start

from calculators import Troubled
from clusters import ModelCalculator, torch_lennard_jones


def direct(potential, composition, budget, **options):
    return find_minimum(potential, composition, budget, learn=False, **options)


def test_every_listed_isomer_is_a_minimum_of_its_own():
    result = direct(EMT(), "Au20", 500)
    assert len(result.isomers) > 1 and np.diff([isomer.energy for isomer in result.isomers]).min() > 1e-4
    for isomer in result.isomers:
        atoms = isomer.atoms.copy()
        atoms.calc = EMT()
        assert isomer.converged and isomer.largest_force < 0.01
        BFGS(atoms, logfile=None).run(fmax=2e-3)
        assert atoms.get_potential_energy() == pytest.approx(isomer.energy, abs=1e-3)


def test_noise_does_not_make_copies_of_an_isomer():
    result = direct(Troubled(noise=1e-4, force_noise=1e-4), "Cu13", 600)
    assert result.converged and sum(isomer.morphology["ico"] > 0 for isomer in result.isomers) == 1


@pytest.mark.parametrize("potential", [ModelCalculator(), torch_lennard_jones])
def test_the_first_call_is_where_the_ledger_reaches_the_energy(potential):
    result = direct(potential, "Ar23", 600)
    gaps = np.array([call.get_potential_energy() for call in result.calls]) - result.energy
    assert gaps[result.isomers[0].first_call - 1] < 2e-3 and gaps[: result.isomers[0].first_call - 1].min() > 1e-6
    assert all(gaps[int(call) - 1] < energy - result.energy + 2e-3 for call, energy in result.history)


def test_only_descents_of_other_stock_are_independent():
    finder = (0, 5, 9)
    assert all(are_related(finder, other) for other in [finder, (0, 5, 9, 12), (0, 5, 10), (0, 5, 11, 14), (0, 5)])
    assert not any(are_related(finder, other) for other in [(0, 6, 10), (7,), (7, 8, 13, 15)])


def test_coming_back_to_the_start_is_no_new_find():
    """Lennard-Jones 38 is hard to reach from disorder, and easy to regrow from itself. 7 is reached from anywhere."""
    start = find_minimum(LennardJones(), 38, stop_at=-173.928427).atoms
    assert find_minimum(LennardJones(), 38, 2000, start=start).times_found <= 2
    assert find_minimum(LennardJones(), 7, 2000).times_found > 3


def test_the_settings_tell_methods_apart():
    pytest.importorskip("tblite")
    for method in ("GFN1-xTB", "GFN2-xTB"):
        result = direct(Factory("tblite.ase:TBLite", {"method": method, "verbosity": 0}), "Si2", 2, out=method)
        settings = json.loads(Path(method, "settings.json").read_text())["settings"]
        assert settings["potential_settings"]["calculators"][0]["parameters"]["method"] == method
        assert result.potential == f"TBLite ({method})"


@pytest.mark.parametrize(("scale", "is_kept"), [(1, True), (1.1, True), (1.89, False), (0.1, False)])
def test_a_ring_is_rescaled_only_from_other_units(scale, is_kept):
    angles = np.arange(10) * np.pi / 5
    ring = Atoms("C10", 2.07 * scale * np.c_[np.cos(angles), np.sin(angles), np.zeros(10)])
    start = 1.55 * reduced_start(ring, 1.55, 0.5, np.random.default_rng(0))
    assert np.allclose(start, ring.positions) == is_kept and 1.2 < np.linalg.norm(start[0] - start[1]) < 1.6


@pytest.mark.parametrize(
    ("potential", "composition", "budget", "titles", "has_bonds"),
    [
        (LennardJones(), 75, 600, ["Best energy", "Lowest of each morphology", "75 atoms"], False),
        (EMT(), "Cu4", 60, ["Best energy", "Cu4"], True),
        (EMT(), "Cu4", 1, ["Cu4"], True),
    ],
)
def test_the_figure_has_units_and_only_panels_with_something_to_show(potential, composition, budget, titles, has_bonds):
    result = direct(potential, composition, budget)
    panels = [axes for axes in draw(result).axes if axes.get_title()]
    assert [axes.get_title().partition(":")[0] for axes in panels] == titles and bool(panels[-1].lines) == has_bonds
    assert all(
        axes.get_ylabel() == f"energy ({result.energy_unit or 'units of the potential'})" for axes in panels[:-1][:1]
    )
