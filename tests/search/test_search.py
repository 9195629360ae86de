import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms

from funnel_bo._support.policies import SEARCH_POLICIES
from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen
from funnel_bo.search import SearchFailed, find_minimum
from funnel_bo.structure import ptm_fractions

from clusters import LJ_MINIMA, ModelCalculator, same_run, torch_lennard_jones, true_energy


@pytest.mark.parametrize("n", LJ_MINIMA)
def test_published_lennard_jones_minima(n):
    result = find_minimum(LennardJones(), n, stop_at=LJ_MINIMA[n])
    assert result.stopped_by == "stop_at" and result.charged > result.evaluations
    assert result.energy == pytest.approx(LJ_MINIMA[n], abs=1e-6)
    assert true_energy(result.atoms) == pytest.approx(result.energy, abs=1e-9)
    assert np.abs(result.atoms.get_forces()).max() < 1e-3


@pytest.mark.parametrize(
    ("potential", "composition", "energy"),  # from the Cambridge Cluster Database
    [
        (Morse(14), 38, -144.321054),
        (SuttonChen(9, 6, 39.432), 55, -13217.8963),
        (Gupta(0.2061, 1.79, 10.229, 4.036, 2.884), "Au55", -191.030853),
    ],
)
def test_other_published_minima(potential, composition, energy):
    assert find_minimum(potential, composition, stop_at=energy).energy == pytest.approx(energy, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"policy": policy} for policy in SEARCH_POLICIES),
        *({"descriptor": d} for d in ("cna", "ptm", ptm_fractions)),
    ],
)
def test_every_policy_and_descriptor_finds_lj38(options):
    result = find_minimum(LennardJones(), 38, 20_000, stop_at=LJ_MINIMA[38], **options)
    assert result.stopped_by == "stop_at"


def test_lj7_has_its_four_known_isomers():
    energies = [isomer.energy for isomer in find_minimum(LennardJones(), 7).isomers]
    assert energies == pytest.approx([-16.505384, -15.935043, -15.593211, -15.533060], abs=1e-6)


@pytest.mark.parametrize("budget", [400, 2500])
def test_every_call_is_counted_and_the_budget_is_used_but_not_exceeded(budget):
    calculator = ModelCalculator()
    result = find_minimum(calculator, "Ar30", budget, learn=False)
    assert 0.75 * budget < result.evaluations == calculator.calls <= budget


@pytest.mark.parametrize("budget", [1, 7, 20, 26, 50, 120])
def test_a_small_budget_is_kept_and_what_is_unconverged_says_so(budget):
    calculator = ModelCalculator()
    for potential, composition in ((LennardJones(), 55), (calculator, "Ar55")):
        result = find_minimum(potential, composition, budget, learn=False)
        assert result.evaluations <= budget and true_energy(result.atoms) == pytest.approx(result.energy)
        assert result.converged == result.atoms.info["converged"] == result.summary()["converged"]
        assert result.isomers[0].largest_force < 0.02 if result.converged else result.isomers[0].largest_force > 1e-4
    assert result.evaluations == calculator.calls == len(result.calls)


def test_a_seed_gives_one_result_and_leaves_global_generators_alone():
    before = np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    first, again, other = (find_minimum(LennardJones(), 30, 800, seed) for seed in (1, 1, 2))
    assert same_run(first, again) and not same_run(first, other)
    assert before == (np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist())


def test_an_offset_and_other_units_leave_the_cost_alone():
    def cost(epsilon, sigma, offset):
        target = epsilon * LJ_MINIMA[19] + offset
        results = [
            find_minimum(ModelCalculator(epsilon, sigma, offset), "Ar19", 5000, s, stop_at=target) for s in range(12)
        ]
        assert all(result.stopped_by == "stop_at" for result in results)
        return sum(result.evaluations for result in results)

    plain = cost(1, 1, 0)
    # Rounding sends runs along different paths, so twelve seeds agree only to their spread.
    assert 0.6 < cost(1, 1, 1e4) / plain < 1.6 and 0.6 < cost(0.0104, 0.34, -700) / plain < 1.6


@pytest.mark.parametrize("fault", ["raise", "nan", "hole", "dip", "collapse"])
@pytest.mark.parametrize("seed", range(2))
def test_one_faulty_call_in_ten_gives_no_wrong_structure(fault, seed):
    result = find_minimum(ModelCalculator(fault=fault), "Ar19", 1500, seed)
    assert result.failures > 100 and result.energy == pytest.approx(LJ_MINIMA[19], abs=1e-5)
    assert all(true_energy(isomer.atoms) == pytest.approx(isomer.energy, abs=1e-8) for isomer in result.isomers)


def test_a_hole_at_short_range_is_never_the_best():
    def soft(positions):
        r = torch.pdist(positions)
        return ((u := torch.exp(4 * (1 - r))) * (u - 2) - 1e3 * torch.exp(-((r / 0.47) ** 4))).sum()

    result = find_minimum(soft, 13, 1500, length_scale=0.95)
    assert torch.pdist(torch.from_numpy(result.atoms.positions)).min() > 0.8 and result.failures > 0


def test_repeated_failure_ends_with_the_real_error_and_the_results_so_far(tmp_path):
    with pytest.raises(SearchFailed, match="SCF did not converge") as failure:
        find_minimum(ModelCalculator(fault="raise", rate=1, after=600), "Ar13", 10_000, out=tmp_path)
    assert isinstance(failure.value.__cause__, RuntimeError) and (tmp_path / "best.extxyz").exists()
    assert failure.value.result.energy == pytest.approx(LJ_MINIMA[13], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_torch_module_is_relaxed_in_batches(dtype, device):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.depth = torch.nn.Parameter(torch.ones((), dtype=dtype, device=device))
            self.batches = []

        def forward(self, positions):
            assert (positions.dtype, positions.device) == (dtype, self.depth.device)
            self.batches.append(len(positions))
            return self.depth * torch_lennard_jones(positions)

    module = Module()
    assert find_minimum(module, 19, 1500).energy == pytest.approx(LJ_MINIMA[19], abs=1e-4)
    assert max(module.batches) in (11, 12) and module.depth.grad is None


def test_an_alloy_finds_its_best_ordering():
    # Of the 13-atom icosahedra, the one with the small atom at the centre is lowest by far.
    result = find_minimum(EMT(), "Au6NiAu6", 500, learn=False)
    atoms = result.atoms.copy()
    atoms.calc = EMT()
    assert atoms.get_potential_energy() == pytest.approx(result.energy, abs=1e-8)
    assert atoms[np.linalg.norm(atoms.positions - atoms.positions.mean(0), axis=1).argmin()].symbol == "Ni"


@pytest.mark.parametrize("scale", [0.43, 1.0, 1e-10])
def test_a_start_in_any_units_is_kept(scale):
    start = Icosahedron("Cu", 3).positions * scale
    assert find_minimum(LennardJones(), 55, 60, start=start).energy == pytest.approx(-279.248470, abs=1e-6)


@pytest.mark.parametrize("overlap", ["pair", "all"])
def test_overlapping_starting_atoms(overlap):
    start = Icosahedron("Cu", 2).positions * (0.43 if overlap == "pair" else 0)
    start[1] = start[0]
    assert find_minimum(LennardJones(), 13, 1000, start=start).energy == pytest.approx(LJ_MINIMA[13], abs=1e-6)


def test_box_charge_and_spin_reach_the_calculator():
    class Watchful(ModelCalculator):
        def calculate(self, atoms=None, *arguments):
            assert atoms.info["charge"] == 1 and atoms.get_initial_magnetic_moments().sum() == 7
            assert atoms.pbc.all() and np.abs(atoms.positions.mean(0) - 15).max() < 1
            super().calculate(atoms, *arguments)

    template = Atoms("Ar7", cell=[30, 30, 30], pbc=True, magmoms=np.ones(7), info={"charge": 1})
    result = find_minimum(Watchful(), template, 300, learn=False)
    assert result.failures == 0 and result.atoms.cell[0, 0] == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"composition": 1}, "size must be at least 2"),
        ({"composition": "Cu999999999999"}, "at most 2,000"),
        ({"composition": 7.5}, "whole number"),
        ({"composition": "Qq7"}, "formula"),
        ({"budget": -1}, "budget must be at least 1"),
        ({"policy": "greedy"}, "unknown policy"),
        ({"q": 0}, "q must be at least 1"),
        ({"length_scale": 0}, "length_scale must be positive"),
        ({"descriptor": lambda x: [-1, 2]}, "counts or shares"),
        ({"resume": True}, "needs out"),
        ({"potential": EMT()}, "elements"),
        ({"start": np.zeros((5, 3))}, "search is for 13 atoms"),
        ({"composition": "Au13", "start": Icosahedron("Cu", 2)}, "is Cu13, but the search is for Au13"),
        ({"composition": Atoms("Ar3", constraint=FixAtoms([0]))}, "constraints"),
        ({"potential": EMT(), "composition": bulk("Cu").repeat(3)}, "periodic"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_minimum(**{"potential": LennardJones(), "composition": 13, **arguments})
