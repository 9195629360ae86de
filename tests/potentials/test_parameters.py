"""Parameters for each pair of elements, and parameters that are tensors."""

import pickle

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.cluster import Icosahedron

from funnel_bo.potentials import Gupta, LennardJones, Morse, SuttonChen, as_potential

ATOMS = Atoms("CuAuAgAu4Cu3Ag3")
PAIRS = ["Cu-Cu", "Cu-Au", "Cu-Ag", "Au-Au", "Ag-Au", "Ag-Ag"]
TYPICAL = {
    LennardJones: {"epsilon": 0.7, "sigma": 0.9},
    Morse: {"rho": 6.0, "epsilon": 1.3, "r0": 1.0},
    SuttonChen: {"n": 9, "m": 6, "c": 39.4, "epsilon": 0.01, "a": 1.4},
    Gupta: {"A": 0.1, "xi": 1.3, "p": 10.5, "q": 3.0, "r0": 1.0},
}
FORMULAS = {
    LennardJones: lambda r, epsilon, sigma: (2 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)).sum(-1),
    Morse: lambda r, rho, epsilon, r0: (epsilon * (u := torch.exp(rho * (1 - r / r0))) * (u - 2)).sum(-1) / 2,
    SuttonChen: lambda r, n, m, c, epsilon, a: (
        (epsilon * (a / r) ** n).sum(-1) / 2 - ((c * epsilon) ** 2 * (a / r) ** m).sum(-1).sqrt()
    ),
    Gupta: lambda r, A, xi, p, q, r0: (
        (A * torch.exp(-p * (r / r0 - 1))).sum(-1) - (xi**2 * torch.exp(-2 * q * (r / r0 - 1))).sum(-1).sqrt()
    ),
}


def structures():
    ideal = Icosahedron("Cu", 2, latticeconstant=2**0.5).positions
    return torch.tensor(ideal + np.random.default_rng(0).normal(0, 0.05, (2, 3, 13, 3)))


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=isinstance(value, float))


@pytest.mark.parametrize("family", TYPICAL)
@pytest.mark.parametrize("by_pair", [False, True])
def test_energies_and_all_derivatives_match_the_formula_under_autograd(family, by_pair):
    rng = np.random.default_rng(1)
    given = {}
    leaves = []
    matrices = {}
    others = [[j for j in range(13) if j != i] for i in range(13)]
    for name, typical in TYPICAL[family].items():
        values = [typical * rng.uniform(0.9, 1.1) if name not in "nm" else typical + k % 2 for k in range(6)]
        tensors = [leaf(value) for value in values] if by_pair else [leaf(values[0])] * 6
        given[name] = dict(zip(PAIRS, tensors, strict=True)) if by_pair else tensors[0]
        leaves += [tensor for tensor in tensors if tensor.requires_grad]
        lookup = {frozenset(pair.split("-")): tensor for pair, tensor in zip(PAIRS, tensors, strict=True)}
        rows = [[lookup[frozenset(ATOMS.symbols[[i, j]])] for j in others[i]] for i in range(13)]
        matrices[name] = torch.stack([torch.stack(row) for row in rows])
    positions = structures().requires_grad_()
    distances = (positions[..., others, :] - positions[..., None, :]).norm(dim=-1)
    exact = FORMULAS[family](distances, **matrices).sum(-1)
    ours = as_potential(family(**given), ATOMS)(positions)
    torch.testing.assert_close(ours, exact, rtol=1e-11, atol=1e-9)
    weights = torch.tensor(rng.normal(size=(2, 3)))
    derivatives = [torch.autograd.grad(energy, [positions, *leaves], weights) for energy in (ours, exact)]
    torch.testing.assert_close(*derivatives, rtol=1e-9, atol=1e-9)


def test_an_optimiser_recovers_a_parameter_that_it_changes_in_place():
    positions = structures()
    target = LennardJones(0.7, 0.9)(positions)
    epsilon = torch.nn.Parameter(torch.tensor([1.0]))
    potential = LennardJones(epsilon, 0.9)
    optimiser = torch.optim.SGD([epsilon], lr=2e-4)
    for _ in range(40):
        optimiser.zero_grad()
        (potential(positions) - target).square().mean().backward()
        optimiser.step()
    assert epsilon.item() == pytest.approx(0.7, abs=1e-5)
    torch.testing.assert_close(potential.energy_and_gradient(positions)[0], target, rtol=1e-4, atol=0)
    assert potential.name == LennardJones(epsilon.item(), 0.9).name
    epsilon.data.neg_()
    with pytest.raises(ValueError, match="epsilon must be positive"):
        potential(positions)


def test_the_derivative_of_a_force_by_a_parameter_raises_and_is_not_zero():
    epsilon = leaf(1.0)
    positions = structures().requires_grad_()
    (gradient,) = torch.autograd.grad(LennardJones(epsilon)(positions).sum(), positions, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum() + epsilon, epsilon)


def test_one_potential_serves_many_compositions_and_survives_pickling():
    mixture = LennardJones(sigma={"Ar-Ar": 0.9, "Kr-Ar": 0.95, ("Kr", "Kr"): 1.0})
    positions = structures()
    mixed = pickle.loads(pickle.dumps(as_potential(mixture, Atoms("Ar6Kr7"))))
    assert (mixed(positions) != LennardJones()(positions)).all()
    assert torch.equal(as_potential(mixed, Atoms("Kr13"))(positions), LennardJones()(positions))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Morse(r0={"CuAu": 1}), "pairs of elements"),
        (lambda: Morse(r0={}), "no pairs"),
        (lambda: Morse(r0={"Cu-Au": 1, "Au-Cu": 2}), "two values for Au-Cu"),
        (lambda: Morse(r0={"Cu-Au": -1}), "r0 of Au-Cu must be positive"),
        (lambda: Gupta(1, 1, {"Cu-Cu": 9, "Cu-Au": 2}, 3, 1), "p > q"),
        (lambda: SuttonChen(leaf(9.0), 6, 1), "cannot carry a gradient"),
        (lambda: Morse(r0={"Cu-Cu": 1})(structures()), "needs to know the atoms"),
        (lambda: as_potential(Morse(r0={"Cu-Cu": 1, "Au-Au": 1}), Atoms("CuAu")), "r0 has no value for Au-Cu"),
        (lambda: as_potential(Morse(r0=dict.fromkeys(PAIRS, 1)), Atoms("CuAu"))(structures()), "must hold 2 atoms"),
    ],
)
def test_bad_parameters_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
