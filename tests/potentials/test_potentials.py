import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from scipy.optimize import minimize

from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen, TorchPotential, as_potential
from funnel_bo.relax import lbfgs
from funnel_bo.relax.requests import Relax, relax
from funnel_bo.relax.scales import find_units
from funnel_bo.structure import read_structures

from clusters import ModelCalculator, torch_lennard_jones

GOLD = Gupta(A=0.2061, xi=1.79, p=10.229, q=4.036, r0=2.884)
FORMULAS = {
    LennardJones(2.0, 1.1): lambda r: (4 * ((1.1 / r) ** 12 - (1.1 / r) ** 6)).sum((-1, -2)),
    Morse(14): lambda r: ((u := torch.exp(14 * (1 - r))) * (u - 2)).sum((-1, -2)) / 2,
    SuttonChen(9, 6, 39.432): lambda r: (0.5 * (r**-9).sum(-1) - 39.432 * (r**-6).sum(-1).sqrt()).sum(-1),
    GOLD: lambda r: (
        0.2061 * torch.exp(-10.229 * (r / 2.884 - 1)).sum(-1)
        - 1.79 * torch.exp(-8.072 * (r / 2.884 - 1)).sum(-1).sqrt()
    ).sum(-1),
}


def shaken(shells, distance, count=1, noise=0.05):
    positions = Icosahedron("Cu", shells, latticeconstant=2**0.5).positions
    return distance * (
        positions - positions.mean(0) + np.random.default_rng(0).normal(0, noise, (count, *positions.shape))
    )


@pytest.mark.parametrize("potential", FORMULAS)
@pytest.mark.parametrize("n", [2, 7, 55])
def test_compiled_potentials_match_their_formulas_under_autograd(potential, n):
    positions = torch.tensor(shaken(3, potential.length_hint, 6)[:, :n]).view(2, 3, n, 3).requires_grad_()
    others = torch.tensor([[j for j in range(n) if j != i] for i in range(n)])
    exact = FORMULAS[potential]((positions[..., others, :] - positions[..., None, :]).norm(dim=-1))
    expected = exact, torch.autograd.grad(exact.sum(), positions)[0]
    torch.testing.assert_close(potential.energy_and_gradient(positions), expected, rtol=1e-11, atol=1e-9)


def test_published_structures_have_their_published_energies(data):
    for frame in read_structures(data / "clusters/lj_minima.xyz"):
        assert LennardJones()(frame.positions).item() == pytest.approx(frame.get_potential_energy(), abs=2e-6)
    (gold,) = read_structures(data / "clusters/gupta_Au55.txt")
    assert GOLD(gold.positions).item() == pytest.approx(-191.0308528, abs=1e-6)


def test_a_potential_sits_in_a_graph_and_refuses_a_second_derivative():
    positions = torch.tensor(shaken(2, 1.1, 2)).requires_grad_()
    assert torch.autograd.gradcheck(LennardJones(), positions)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hessian(LennardJones(), positions[0])


@pytest.mark.parametrize(
    "energy",
    [
        torch_lennard_jones,
        lambda x: torch_lennard_jones(x).sum(),
        lambda x: (4 * ((r := torch.pdist(x)) ** -12 - r**-6)).sum(),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_torch_functions_of_a_batch_or_of_one_structure(energy, count):
    positions, potential = shaken(2, 1.1, count), TorchPotential(energy)
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(
                potential.energy_and_gradient(positions), LennardJones().energy_and_gradient(positions)
            )


def test_a_calculator_is_told_the_changes_that_ase_would_find():
    class Listening(EMT):
        def calculate(self, atoms, properties, system_changes):
            heard.append(sorted(system_changes))
            super().calculate(atoms, properties, system_changes)

    def forces_by(ask):
        calculator = Listening()
        forces = ask(calculator)
        first = [forces(structure) for structure in structures[:3]]
        calculator.get_forces(Atoms("Ag13", structures[0]))  # someone else uses it meanwhile
        return [*first, *map(forces, structures[3:])]

    def ours(calculator):
        potential = as_potential(calculator, Atoms("Cu6Au7"))
        return lambda structure: -potential.evaluate(structure[None])[1][0]

    heard, structures = [], shaken(2, 2.7, count=5)
    expected = forces_by(lambda calculator: lambda structure: calculator.get_forces(Atoms("Cu6Au7", structure)))
    assert np.array_equal(forces_by(ours), expected) and heard[:6] == heard[6:]


def test_a_calculator_gives_ases_own_numbers():
    atoms = Atoms("Cu6Au7", shaken(2, 2.7)[0], calculator=EMT())
    energy, gradient = as_potential(EMT(), atoms).energy_and_gradient(atoms.positions)
    assert energy.item() == pytest.approx(atoms.get_potential_energy())
    np.testing.assert_allclose(gradient, -atoms.get_forces(), atol=1e-12)


@pytest.mark.parametrize("source", [LennardJones(), torch_lennard_jones, ModelCalculator()])
def test_relaxation_reaches_scipys_minimum_in_fewer_calls(source):
    potential, start = as_potential(source, Atoms("Ar55")), shaken(3, 1.0, noise=0.06)[0]
    units = find_units(potential, 55, 1.0, np.zeros(3)).units
    ours = relax(potential, units, Relax(start, 1e-10, 500))

    def objective(flat):
        energy, gradient = LennardJones().evaluate(flat.reshape(1, -1, 3))
        return energy[0], gradient.ravel()

    theirs = minimize(objective, units.length * start.ravel(), jac=True, method="L-BFGS-B", tol=1e-12)
    assert ours.status == lbfgs.CONVERGED and ours.calls < theirs.nfev
    assert units.zero + units.energy * ours.energy == pytest.approx(theirs.fun, abs=1e-7)


@pytest.mark.parametrize(
    ("epsilon", "sigma", "offset"), [(1, 1, 0), (0.0104, 3.4, -5e4), (1.6e-21, 3.4e-10, 0), (120, 340, 9)]
)
def test_scales_follow_any_units(epsilon, sigma, offset):
    calculator = ModelCalculator(epsilon, sigma, offset)
    calibration = find_units(as_potential(calculator, Atoms("Ar38")), 38, 2.0, np.zeros(3))
    assert calibration.units.length / sigma == pytest.approx(1.105, rel=0.01)
    assert calibration.units.energy / epsilon == pytest.approx(0.9, rel=0.15)
    assert calibration.calls == calculator.calls < 80


def test_forces_of_the_wrong_size_are_named():
    class Halved(LennardJones):
        def evaluate(self, positions):
            energy, gradient = super().evaluate(positions)
            return energy, gradient / 27.2

    with pytest.raises(ValueError, match="gradients do not match"):
        find_units(Halved(), 13, 1.0, np.zeros(3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Morse(rho=0), "rho must be positive"),
        (lambda: SuttonChen(9.5, 6, 1), "n must be a whole number"),
        (lambda: Gupta(1, 1, 2, 4, 1), "p > q"),
        (lambda: LennardJones().energy_and_gradient(np.zeros((4, 2))), "shape"),
        (lambda: as_potential(EMT), "call it first"),
        (lambda: as_potential("emt"), "must be a Potential"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
