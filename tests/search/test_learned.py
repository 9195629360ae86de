"""The learned search, on the smallest clusters and with a fraction of its usual work."""

import signal

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.optimize import BFGS
from scipy.spatial.distance import pdist

from funnel_bo.potentials import LennardJones
from funnel_bo.rff import LocalRFFModel
from funnel_bo.search import SearchInterrupted, find_minimum
from funnel_bo.search.learned import rounds, search
from funnel_bo.search.learned.basins import Call, Verdict
from funnel_bo.search.learned.guards import forbidden_closeness
from funnel_bo.search.learned.settings import Settings

from clusters import LJ_MINIMA, ModelCalculator


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    quick = Settings(n_cosines=96, work=12, shortlist=3, patience=6, patience_per_atom=0)
    monkeypatch.setattr(search, "Settings", lambda: quick)


def relaxed_energy(atoms):
    atoms = atoms.copy()
    atoms.calc = EMT()
    BFGS(atoms, logfile=None).run(fmax=1e-4)
    return atoms.get_potential_energy()


CU13 = relaxed_energy(Icosahedron("Cu", 2))


class Faulty(EMT):
    """EMT whose results go through ``fault(call number, atoms, results)``."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.count = 0

    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.count += 1
        self.fault(self.count, self.atoms, self.results)
        self.results["free_energy"] = self.results["energy"]


def test_it_is_the_default_and_reports_only_converged_true_minima(tmp_path):
    result = find_minimum(EMT(), "Cu13", budget=18, window=2, out=tmp_path)
    assert result.method == "learned" and result.evaluations == len(result.calls) <= 18
    assert result.energy == pytest.approx(CU13, abs=1e-4) and result.isomers[0].first_call <= 10
    paid = {call.get_potential_energy() for call in result.calls}
    for isomer in result.isomers:
        assert isomer.converged and isomer.energy in paid
        assert isomer.energy == pytest.approx(relaxed_energy(isomer.atoms), abs=5e-3)
    assert len(result.isomers) > 1 and np.diff([isomer.energy for isomer in result.isomers]).min() > 1e-3
    assert LocalRFFModel.load(tmp_path / "model.zip")(result.atoms).item() == pytest.approx(result.energy, abs=0.02)


@pytest.mark.parametrize(
    ("potential", "arguments", "method"),
    [
        (EMT(), {"budget": 1000, "stop_at": 10}, "direct"),
        (EMT(), {"budget": 60, "learn": False}, "direct"),
        (EMT(), {"budget": 1000, "stop_at": 10, "learn": True}, "learned"),
        (LennardJones(), {"budget": 60}, "direct"),
    ],
)
def test_the_price_of_a_call_chooses_the_search(potential, arguments, method):
    assert find_minimum(potential, "Cu4", **arguments).method == method


@pytest.mark.parametrize(("budget", "q"), [(1, 1), (2, 1), (7, 4)])
def test_the_budget_holds_for_any_batch(budget, q):
    calculator = Faulty(lambda *_: None)
    assert find_minimum(calculator, "Cu2Au2", budget, q=q).evaluations == calculator.count <= budget


def test_with_no_budget_it_ends_once_calls_stop_paying():
    result = find_minimum(EMT(), "Cu3")
    assert result.stopped_by == "stalled" and result.converged and result.evaluations < 25
    assert np.ptp(pdist(result.atoms.positions)) < 0.01


def test_an_interrupted_run_ends_as_the_unbroken_one(tmp_path):
    def interrupt(progress):
        if progress.evaluations >= 5:
            signal.raise_signal(signal.SIGTERM)

    def paid_for(result):
        return [call.positions.tobytes() for call in result.calls]

    with pytest.raises(SearchInterrupted):
        find_minimum(EMT(), "Cu3Au2", 12, q=2, out=tmp_path, progress=interrupt)
    resumed = find_minimum(EMT(), "Cu3Au2", 12, q=2, out=tmp_path, resume=True)
    assert paid_for(resumed) == paid_for(find_minimum(EMT(), "Cu3Au2", 12, q=2))
    for checkpoint in tmp_path.glob("checkpoint*"):
        checkpoint.unlink()
    extended = find_minimum(EMT(), "Cu3Au2", 16, q=2, out=tmp_path, resume=True)
    assert extended.energy <= resumed.energy and len(extended.model.learner.observations.rows) >= len(resumed.calls)


def failing(count, atoms, results):
    if count in (1, 2, 5) or count % 4 == 0:
        raise RuntimeError("SCF did not converge")


def noisy(count, atoms, results):
    rng = np.random.default_rng(count)
    results["energy"] += 1e-3 * rng.normal()
    results["forces"] = results["forces"] + 1e-3 * rng.normal(size=(len(atoms), 3))


def absurd_at_first(count, atoms, results):
    if count == 1:
        results.update(energy=-1e6, forces=0 * results["forces"])


def too_low_at(call, depth):
    def fault(count, atoms, results):
        results["energy"] -= depth * (count == call)

    return fault


def holed(count, atoms, results):
    """A bottomless pit for pairs within 2.25, which the first structures already feel."""
    apart = atoms.positions[:, None] - atoms.positions
    r = np.linalg.norm(apart, axis=-1) + 9 * np.eye(len(atoms))
    depth = (2.25 - r).clip(0)
    results["energy"] -= 2_000 * (depth**3).sum() / 2
    results["forces"] = results["forces"] - (6_000 * (depth**2 / r)[..., None] * apart).sum(1)


@pytest.mark.parametrize("fault", [failing, noisy, absurd_at_first, too_low_at(1, 12), too_low_at(5, 3), holed])
def test_a_faulty_potential_neither_stalls_nor_misleads(fault):
    result = find_minimum(
        Faulty(fault), "Cu13", budget=24, max_isomers=1, stop_at=CU13 + 0.01 if fault is noisy else None
    )
    assert result.converged and result.energy == pytest.approx(CU13, abs=5e-3)


def test_a_walk_into_failures_retreats_to_what_is_known(monkeypatch):
    monkeypatch.setattr(rounds, "_RETREAT_AFTER", 2)
    known = []

    def fails_on_anything_new(count, atoms, results):
        if count <= 10:
            known.append(atoms.positions.copy())
        elif min(np.abs(atoms.positions - positions).max() for positions in known) > 0.3:
            raise RuntimeError("SCF did not converge")

    result = find_minimum(Faulty(fails_on_anything_new), "Cu3", budget=24, max_isomers=1)
    outcomes = "".join("x" if "failed" in call.info else "." for call in result.calls)
    assert "xx." in outcomes and "xxx" not in outcomes


def test_two_lost_calls_with_crushed_atoms_forbid_more_but_no_bond_seen_at_rest():
    def call(closest, energy=np.nan):
        verdict = Verdict.GOOD if np.isfinite(energy) else Verdict.FAILED
        return Call(np.zeros((2, 3)), energy, np.zeros((2, 3)), 0, verdict=verdict, closest=closest)

    assert forbidden_closeness([call(1.05, 0.0), call(0.7), call(0.98), call(1.0)]) == 0
    assert 0.75 < forbidden_closeness([call(1.05, 0.0), call(0.7), call(0.75)]) < 0.9
    assert forbidden_closeness([call(1.05, 0.0), call(0.79, 0.0), call(0.7), call(0.75)]) == 0


def test_a_potential_that_never_works_is_refused_with_its_own_error():
    with pytest.raises(ValueError, match="first 8 calls.*No EMT-potential for Fe"):
        find_minimum(EMT(), "Fe4")


@pytest.mark.parametrize(
    ("potential", "composition", "unit"),
    [(LennardJones(), 7, 1), (ModelCalculator(0.0104, 3.4, -700), "Ar7", 0.0104), (ModelCalculator(), "Ar7", 1)],
)
def test_other_sizes_and_units_are_found_when_angstrom_and_ev_fail(potential, composition, unit):
    zero = getattr(potential, "offset", 0)
    result = find_minimum(potential, composition, 70, learn=True, stop_at=zero + unit * (LJ_MINIMA[7] + 0.05))
    assert (result.energy - zero) / unit == pytest.approx(LJ_MINIMA[7], abs=2e-3)


def test_a_start_is_called_first_and_a_model_is_gone_on_from():
    start = Icosahedron("Cu", 2)
    first = find_minimum(EMT(), "Cu13", 6, start=Atoms("Cu13", start.positions))
    assert pdist(first.calls[0].positions) == pytest.approx(pdist(start.positions), abs=0.02)
    second = find_minimum(EMT(), "Cu12", 4, model=first.model, start=first.atoms[1:])
    assert len(second.model.learner.observations.rows) == first.evaluations + second.evaluations
    assert len(first.model.learner.observations.rows) == first.evaluations


def test_no_call_reaches_the_walls_or_the_images_of_a_box():
    result = find_minimum(EMT(), Atoms("Au6", cell=[11.5] * 3, pbc=True), 10, q=3)
    assert all(call.positions.min() > 2 and call.positions.max() < 9.5 for call in result.calls)
