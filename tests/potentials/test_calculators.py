import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.calculators.socketio import PySocketIOClient, SocketIOCalculator
from ase.cluster import Icosahedron

from funnel_bo.potentials import Factory, as_potential
from funnel_bo.search import find_minimum

from calculators import Salt, Troubled
from clusters import ModelCalculator

ICOSAHEDRON = Icosahedron("Cu", 2)
EMT_CU13 = 9.3614  # by ASE's BFGS from that icosahedron


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def direct(calculator, composition, budget=80, **options):
    return find_minimum(calculator, composition, budget, learn=False, **options)


def test_a_calculator_is_attached_and_asked_as_ase_does_it():
    class Attached(EMT):
        checks = 0

        def set_atoms(self, atoms):
            self.attached = atoms

        def check_state(self, atoms):
            self.checks += 1
            return super().check_state(atoms)

        def calculate(self, atoms, *arguments):
            assert atoms is self.attached
            super().calculate(atoms, *arguments)

    result = direct(calculator := Attached(), "Cu4", 40)
    assert result.failures == 0 and calculator.checks >= result.evaluations


def test_asap():
    asap3 = pytest.importorskip("asap3")
    result = direct(asap3.EMT(), "Cu13", 300)
    atoms = result.atoms.copy()
    atoms.calc = EMT(asap_cutoff=True)
    assert result.converged and result.failures == 0
    assert atoms.get_potential_energy() == pytest.approx(result.energy, abs=0.01)  # two programs, one model


def test_an_energy_may_be_an_array():
    result = direct(Troubled(as_array=True), "Cu13", start=ICOSAHEDRON)
    assert result.energy == pytest.approx(EMT_CU13, abs=1e-4)


def test_no_structure_is_more_symmetric_than_the_next():
    """GPAW takes the symmetry of the first structure for that of all."""

    class Strict(ModelCalculator):
        def calculate(self, atoms, *arguments):
            assert len(set(np.round(atoms.get_all_distances()[np.triu_indices(4, 1)], 7))) == 6 or self.calls > 10
            super().calculate(atoms, *arguments)

    assert direct(Strict(), "Ar4", 40).failures == 0


class FailsOnce(BaseCalculator):
    """It has no ``reset``, and keeps its bad results as it would good ones."""

    implemented_properties = ("energy", "forces")
    calls = 0

    def calculate(self, atoms, *_):
        self.calls += 1
        self.results = {"energy": np.nan if self.calls == 1 else 1.0, "forces": np.zeros((len(atoms), 3))}


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: SumCalculator([SumCalculator([inner])])])
def test_a_retry_does_not_get_the_cached_failure(wrap):
    potential = as_potential(wrap(FailsOnce()), ICOSAHEDRON)
    first, second = potential.evaluate(np.array([ICOSAHEDRON.positions] * 2))[0]
    assert np.isnan(first) and second == 1


def test_tblite_starts_afresh_after_a_failed_scf():
    tblite = pytest.importorskip("tblite.ase")
    atoms = Atoms("Si4", [[0, 0, 0], [2.3, 0, 0], [1.1, 2.0, 0], [1.1, -2.0, 0.1]])
    calculator = tblite.TBLite(method="GFN1-xTB", verbosity=0, max_iterations=30)
    potential = as_potential(calculator, atoms)
    fresh = potential.evaluate(atoms.positions[None])[0]
    with pytest.raises(Exception, match="SCF|diagonali"):
        potential.evaluate(atoms.positions[None] * [[3], [3], [0.2], [3.2]] * 2)
    assert potential.evaluate(atoms.positions[None])[0] == pytest.approx(fresh, abs=1e-10)


def test_a_state_that_is_spoilt_until_a_reset_gives_no_wrong_structure():
    class Spoilt(ModelCalculator):
        is_spoilt = False

        def reset(self):
            super().reset()
            self.is_spoilt = False

        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.is_spoilt |= self.calls % 37 == 0
            self.results["energy"] -= 300 * self.is_spoilt

    assert direct(Spoilt(), "Ar7", 400).energy == pytest.approx(-16.505384, abs=1e-6)


@pytest.mark.parametrize("formula", ["Na16Cl16", "Na32Cl32"])
def test_a_salt_can_be_searched(formula):
    result = direct(Salt(), formula, 200)
    assert result.failures == 0 and result.energy < -3.5 * len(result.atoms)


def test_a_calculator_keeps_its_torch_threads():
    class Counting(ModelCalculator):
        def calculate(self, *arguments):
            threads.add(torch.get_num_threads())
            super().calculate(*arguments)

    threads = set()
    torch.set_num_threads(2)
    try:
        direct(Counting(), "Ar13", 200)
    finally:
        torch.set_num_threads(1)
    assert threads == {2}


def test_a_socket_client_that_the_search_started_is_ended(tmp_path):
    def launch(*arguments, **options):
        clients.append(PySocketIOClient(EMT)(*arguments, **options))
        return clients[-1]

    clients = []
    calculator = SocketIOCalculator(launch_client=launch, unixsocket=f"funnel-bo-{abs(hash(tmp_path))}")
    result = direct(calculator, Atoms("Cu4", cell=[20, 20, 20]), 40)
    assert result.failures == 0 and len(clients) == 1 and clients[0].poll() is not None


class Closing(EMT):
    closed = 0

    def close(self):
        Closing.closed += 1


def test_only_a_calculator_that_the_search_built_is_closed(monkeypatch):
    monkeypatch.setattr("calculators.Closing", Closing, raising=False)
    direct(Closing(), "Cu4", 5)
    assert Closing.closed == 0
    direct(Factory("calculators:Closing"), "Cu4", 5)
    assert Closing.closed == 1


@pytest.mark.parametrize("as_start", [False, True])
def test_tags_and_other_arrays_reach_the_calculator(as_start):
    class Watchful(EMT):
        def calculate(self, atoms, *arguments):
            assert atoms.get_tags().sum() == 78 and atoms.arrays["mol-id"].all()
            super().calculate(atoms, *arguments)

    atoms = ICOSAHEDRON.copy()
    atoms.set_tags(range(13))
    atoms.new_array("mol-id", np.ones(13, int))
    result = direct(Watchful(), "Cu13", 30, start=atoms) if as_start else direct(Watchful(), atoms, 30)
    assert result.failures == 0 and result.atoms.has("mol-id")


def test_a_box_that_is_too_small_is_refused_before_any_call():
    calculator = ModelCalculator()
    with pytest.raises(ValueError, match="box is 6 across.*enlarge"):
        direct(calculator, Atoms("Na4", cell=[6, 12, 12]))
    assert calculator.calls == 0
