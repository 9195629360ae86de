import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron

from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen, TorchPotential, as_potential
from funnel_bo.structure import read_structures

from clusters import torch_lennard_jones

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
    positions = shaken(2, 1.1, count)
    potential = TorchPotential(energy)
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(
                potential.energy_and_gradient(positions), LennardJones().energy_and_gradient(positions)
            )


def test_a_calculator_gives_ases_own_numbers():
    atoms = Atoms("Cu6Au7", shaken(2, 2.7)[0], calculator=EMT())
    energy, gradient = as_potential(EMT(), atoms).energy_and_gradient(atoms.positions)
    assert energy.item() == pytest.approx(atoms.get_potential_energy())
    np.testing.assert_allclose(gradient, -atoms.get_forces(), atol=1e-12)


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
