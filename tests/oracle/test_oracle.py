import numpy as np
import pytest
import torch
from ase import Atoms
from ase.cluster import Icosahedron

from funnel_bo.oracle.opening import open_oracle
from funnel_bo.oracle.oracle import Stopped
from funnel_bo.potentials import LennardJones, as_potential

from clusters import ModelCalculator, torch_lennard_jones

ATOMS = Atoms("Ar13")
STRUCTURES = 0.44 * Icosahedron("Cu", 2).positions + np.random.default_rng(0).normal(0, 0.02, (8, 13, 3))
ENERGIES = LennardJones().evaluate(STRUCTURES)[0]


def opened(source, **options):
    return open_oracle(source, as_potential(source, ATOMS), ATOMS, **options)


def test_a_structure_is_paid_for_once_unless_a_second_opinion_is_asked():
    with opened(calculator := ModelCalculator()) as oracle:
        calls = oracle.evaluate(STRUCTURES[[0, 1, 0]]) + oracle.evaluate(STRUCTURES[[1, 2]])
        assert [call.number for call in calls] == [1, 2, 1, 2, 3] and calculator.calls == oracle.spent == 3
        assert [call.energy for call in calls] == ENERGIES[[0, 1, 0, 1, 2]].tolist()
        assert oracle.evaluate(STRUCTURES[2:3], again=True)[0].number == calculator.calls == 4


@pytest.mark.parametrize("source", [ModelCalculator(), torch_lennard_jones])
def test_the_budget_stops_a_batch_and_its_answers_are_replayed(source, tmp_path):
    with opened(source, budget=5, ledger_file=tmp_path / "calls.extxyz") as oracle:
        with pytest.raises(Stopped, match="budget"):
            oracle.evaluate(STRUCTURES)
        assert (oracle.spent, oracle.left) == (5, 0)
    with opened(calculator := ModelCalculator(), budget=8, ledger_file=tmp_path / "calls.extxyz") as oracle:
        assert (oracle.spent, oracle.total) == (0, 5)
        assert [call.energy for call in oracle.evaluate(STRUCTURES)] == pytest.approx(ENERGIES)
        assert (calculator.calls, oracle.spent) == (3, 8)


def test_calls_that_a_replay_passes_by_still_count(tmp_path):
    with opened(ModelCalculator(), ledger_file=tmp_path / "calls.extxyz") as oracle:
        oracle.evaluate(STRUCTURES[:3])
    with opened(ModelCalculator(), budget=4, ledger_file=tmp_path / "calls.extxyz") as oracle:
        oracle.evaluate(STRUCTURES[3:4])
        assert oracle.left == 0 and oracle.evaluate(STRUCTURES[1:2])[0].number == 2


def test_an_energy_that_is_too_good_gets_a_second_opinion():
    class WrongOnce(ModelCalculator):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["energy"] -= 9000 * (self.calls == 4)

    with opened(WrongOnce()) as oracle:
        oracle.evaluate(STRUCTURES[:3])
        assert oracle.evaluate(STRUCTURES[3:4])[0].energy == ENERGIES[3]
        assert oracle.spent == 5 and "too low" in oracle.calls[3].error


def test_a_batch_that_does_not_fit_in_memory_is_not_tried_again():
    def energy(positions):
        sizes.append(len(positions))
        if len(positions) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch_lennard_jones(positions)

    sizes = []
    with opened(energy) as oracle:
        for _ in range(2):
            assert [call.energy for call in oracle.evaluate(STRUCTURES, again=True)] == pytest.approx(ENERGIES)
    assert sizes == [8, 4] + [2] * 8


def test_the_real_error_of_a_torch_function_is_told():
    def energy(positions):
        _batch, _n, _ = positions.shape
        raise RuntimeError("weights are missing")

    with opened(energy) as oracle:
        assert "weights are missing" in oracle.evaluate(STRUCTURES[:1])[0].error
