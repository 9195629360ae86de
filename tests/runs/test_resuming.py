import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron

from funnel_bo.potentials import LennardJones
from funnel_bo.search import SearchFailed, SearchInterrupted, find_minimum

from calculators import Troubled
from clusters import MACKAY, ModelCalculator, same_run

VERSION_1 = Path(__file__).with_name("version_1")  # 400 calls on Cu4Au3 under EMT, in a box, with a charge


def resumed(potential, composition, budget, **options):
    return find_minimum(potential, composition, budget, out="run", resume=True, learn=False, **options)


def contents():
    return {path: path.read_bytes() for path in Path("run").glob("[!.]*")}


def interrupted(*arguments, **options):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(SearchInterrupted):
        resumed(*arguments, progress=interrupt, **options)


@pytest.mark.parametrize("deleted", ["checkpoint*", "[cs][hu]*", "[cis][hsu]*"])
@pytest.mark.parametrize("potential", [LennardJones, ModelCalculator])
def test_a_result_is_never_replaced_by_a_worse_one(potential, deleted):
    """The checkpoints are deleted; then the summary as well; then the list of isomers too."""
    first = resumed(potential(), "Ar26", 400)
    for path in Path("run").glob(deleted):
        path.unlink()
    for budget in (20, 100, 460):
        result = resumed(potential(), "Ar26", budget)
        assert result.converged and result.energy <= first.energy + 1e-9
        assert ase.io.read("run/best.extxyz").get_potential_energy() == result.energy
        assert np.diff([isomer.energy for isomer in result.isomers]).min(initial=1) > 1e-7


def test_a_finished_run_makes_no_more_calls():
    calculator = ModelCalculator()
    first = resumed(calculator, "Ar13", 200)
    assert same_run(resumed(calculator, "Ar13", 200), first) and calculator.calls == first.evaluations


def test_another_potential_is_refused_however_early_the_run_was_stopped():
    interrupted(Troubled(), "Cu7", 200)
    before = contents()
    with pytest.raises(ValueError, match="another potential"):
        resumed(Troubled(shift=5), "Cu7", 200)
    assert contents() == before


def test_noise_is_not_taken_for_another_potential():
    for budget in range(80, 104, 3):
        result = resumed(Troubled(noise=1e-3), "Cu4", budget)
    assert result.evaluations == Path("calls.log").stat().st_size


def test_a_new_start_is_used_once():
    assert resumed(LennardJones(), 55, 50).energy > -278
    first, again = (resumed(LennardJones(), 55, 200, start=MACKAY) for _ in range(2))
    assert first.energy == pytest.approx(-279.248470, abs=1e-6) and same_run(first, again)


def test_the_box_and_charge_of_the_first_start_are_kept():
    class Watchful(EMT):
        def calculate(self, atoms, *arguments):
            assert atoms.cell[0, 0] == 20 and atoms.info["charge"] == 1 and atoms.get_initial_charges().sum() == 1
            super().calculate(atoms, *arguments)

    start = Atoms("Cu7", Icosahedron("Cu", 2).positions[:7], cell=[20] * 3, charges=np.eye(7)[0], info={"charge": 1})
    resumed(Watchful(), "Cu7", 40, start=start)
    result = resumed(Watchful(), "Cu7", 100)
    assert result.evaluations > 40 and result.failures == 0 and result.atoms.info["charge"] == 1
    start.info["charge"] = -1
    with pytest.raises(ValueError, match="charge is 1, not -1"):
        resumed(Watchful(), "Cu7", 200, start=start)


def test_failures_that_ended_a_run_do_not_end_it_again():
    for budget, after, ending in ((200, 2, ValueError), (600, 100, SearchFailed)):
        with pytest.raises(ending, match="SCF"):
            resumed(ModelCalculator(fault="raise", rate=1, after=after), "Ar7", budget)
        assert resumed(ModelCalculator(), "Ar7", budget).stopped_by == "budget"


def test_a_request_that_is_refused_leaves_no_folder():
    with pytest.raises(ValueError, match="No EMT-potential"):
        resumed(EMT(), "Fe7", 100)
    assert not Path("run").exists()


@pytest.mark.parametrize("deleted", ["none", "checkpoint*"])
def test_a_version_1_folder_opens_whole_and_goes_on(deleted):
    shutil.copytree(VERSION_1, "run")
    for path in Path("run").glob(deleted):
        path.unlink()
    summary = json.loads((VERSION_1 / "summary.json").read_text())
    frames = ase.io.read(VERSION_1 / "isomers.extxyz", ":")
    minima = [frame.get_potential_energy() for frame in frames if np.abs(frame.get_forces()).max() < 1e-3]
    with pytest.raises(ValueError, match="seed is 2"):
        resumed(EMT(), "Cu4Au3", 100, q=4)
    with pytest.raises(ValueError, match="another potential"):
        resumed(type("EMT", (Troubled,), {})(shift=0.1), "Cu4Au3", 500, seed=2, q=4)
    opened = resumed(EMT(), "Cu4Au3", 100, seed=2, q=4)
    assert opened.evaluations == summary["evaluations"] and opened.atoms.info["charge"] == 1
    assert len(minima) > 1 and all(min(abs(each.energy - e) for each in opened.isomers) < 1e-6 for e in minima)
    extended = resumed(EMT(), "Cu4Au3", 520, seed=2, q=4)
    assert 480 < extended.evaluations == summary["evaluations"] + len(extended.calls) <= 520
    assert extended.energy <= summary["energy"] + 1e-9 and extended.calls[0].cell[0, 0] == 20
