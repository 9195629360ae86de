"""Where the molecular model stops being right, it must say so or hold the structure back."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from scipy.optimize import minimize

from funnel_bo.hmc import sample, temper
from funnel_bo.rff import RFFModel
from funnel_bo.rff.symmetry import has_too_many_orders

from molecules import SHAPE, frames, labelled, stacked, true_energy


@pytest.fixture(scope="module")
def fitted():
    return RFFModel.fit(frames(200), n_features=60, steps=60)


@pytest.fixture(scope="module")
def hot():
    """Three times the temperature of the frames."""
    return stacked(labelled(SHAPE + np.random.default_rng(1).normal(0, 0.087, (1000, 5, 3))))


def test_the_wall_leaves_hot_frames_alone(fitted, hot):
    trained, tested = (torch.cdist(x, x)[:, 0, 1:4] for x in (stacked(frames(200))[0], hot[0]))
    assert (tested.log() - trained.log().max()).max() > 0.05 and (trained.log().min() - tested.log()).max() > 0.15
    assert (fitted.wall_energy(hot[0]) > 0).double().mean() < 0.003


def test_intervals_widen_for_hot_frames(fitted, hot):
    x, *truths = hot
    for predicted, variance, truth in zip(fitted.energy_and_gradient(x), fitted.variance(x), truths, strict=True):
        assert ((predicted - truth).abs() < 1.96 * variance.sqrt()).double().mean() > 0.85


def test_the_wall_closes_holes_that_the_plain_model_has(fitted):
    def deepest(model):
        def objective(flat):
            energy, gradient = model.energy_and_gradient(flat.reshape(5, 3))
            return energy.item(), gradient.numpy().ravel()

        starts = SHAPE + np.random.default_rng(0).normal(0, 0.4, (20, 5, 3))
        options = {"maxfun": 80}
        return min(minimize(objective, x.ravel(), jac=True, method="L-BFGS-B", options=options).fun for x in starts)

    lowest = true_energy(torch.tensor(SHAPE)).item()
    assert deepest(RFFModel.fit(frames(200), n_features=60, steps=10, wall=False)) < lowest - 1
    assert deepest(fitted) > lowest - 0.01


def test_the_closed_form_holds_on_the_floor_and_beyond_the_shell():
    model = RFFModel.fit(frames(40), n_features=10, steps=2)
    model.weights.data *= -1  # upside down, so that the floor has to act
    x = torch.tensor(SHAPE + np.random.default_rng(0).normal(0, 0.25, (200, 5, 3)))
    assert (model.wall_energy(x) > 0.01).double().mean() > 0.1
    expected = model(x), torch.vmap(torch.func.grad(model))(x)
    for got in (model.energy_and_gradient(x), torch.vmap(model.energy_and_gradient)(x)):
        torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-8)


@pytest.fixture(scope="module")
def ordered():
    structures = [molecule("CH3CH2OH", calculator=EMT()) for _ in range(60)]
    for seed, atoms in enumerate(structures):
        atoms.rattle(0.03, seed)
    return RFFModel.fit(structures, n_features=60, steps=3), structures[0]


@pytest.mark.parametrize("lines", [[4, 5], [3, 6], [4, 7], [0, 1], [2, 8]])
def test_atoms_in_another_order_are_refused_and_can_be_reordered(ordered, lines):
    model, atoms = ordered
    order = np.arange(9)
    order[lines] = lines[::-1]
    wrong = atoms[order]
    wrong.calc = model.calculator()
    for use in (lambda: sample(model, [atoms, wrong], 0.01), lambda: temper(model, wrong, [1, 2]), wrong.get_forces):
        with pytest.raises(ValueError, match="order"):
            use()
    assert model(model.reordered(wrong)).item() == pytest.approx(model(atoms).item(), abs=1e-8)
    assert model.reordered(atoms) == atoms


def rattled(atoms, count=12):
    structures = [atoms.copy() for _ in range(count)]
    for seed, structure in enumerate(structures):
        structure.rattle(0.04, seed)
        structure.calc = EMT()
    return structures


def test_a_cluster_is_refused_or_invariant():
    options = {"n_features": 10, "steps": 1}
    large = rattled(Icosahedron("Cu", 2))
    with pytest.raises(ValueError, match="Cu13 can trade places.*LocalRFFModel"):
        RFFModel.fit(large, **options)
    assert RFFModel.fit(large, fixed_order=True, **options).is_built
    for atoms in large:
        atoms.constraints = FixAtoms(range(10))
    assert RFFModel.fit(large, **options).n_permutations == 6

    # A chain's frames never show its ends in the middle.
    small = rattled(Atoms("Cu3Au", [[0, 0, 0], [2.3, 0, 0], [4.4, 1, 0], [6.8, 1, 0]]))
    model = RFFModel.fit(small, **options)
    assert model(small[0][[1, 0, 2, 3]]).item() == pytest.approx(model(small[0]).item(), abs=1e-9)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("Si10", True),
        ("Mg4O4", True),
        ("Ar7", True),
        ("Cu13CO", True),
        ("C6H6", False),
        ("N2O4", False),
        ("SF6", False),
    ],
)
def test_which_atoms_can_trade_places(formula, expected):
    numbers = Atoms(formula).numbers
    assert has_too_many_orders(numbers, np.zeros(len(numbers), bool)) == expected
