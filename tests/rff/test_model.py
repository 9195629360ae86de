import copy
import pickle

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from scipy.spatial.transform import Rotation

from funnel_bo.rff import InverseDistanceKernel, RFFModel

from molecules import SHAPE, SYMBOLS, frames, stacked

KERNEL = InverseDistanceKernel(3.0, 0.7)


@pytest.fixture(scope="module")
def fitted():
    return RFFModel.fit(frames(200), n_features=60, steps=60)


@pytest.fixture(scope="module", params=["build", "fit"])
def model(request, fitted):
    return fitted if request.param == "fit" else RFFModel().build(KERNEL, frames(200), 300)


def test_intervals_cover_held_out_errors(model):
    x, *truths = stacked(frames(1500, seed=1))
    for predicted, variance, truth in zip(model.energy_and_gradient(x), model.variance(x), truths, strict=True):
        assert (predicted - truth).abs().mean() < 0.02 * truth.std()
        assert 0.88 <= ((predicted - truth).abs() < 1.96 * variance.sqrt()).double().mean() <= 0.98


def test_derivatives_and_vmap_inside_and_against_the_wall(model):
    x = (stacked(frames(2))[0] * torch.tensor([1, 1.3])[:, None, None]).requires_grad_()
    assert torch.autograd.gradcheck(model, x, eps=1e-5, atol=1e-4) and torch.autograd.gradgradcheck(model, x, atol=1e-4)
    expected = torch.vmap(model)(x), torch.vmap(torch.func.grad(model))(x)
    torch.testing.assert_close(model.energy_and_gradient(x), expected, rtol=1e-9, atol=1e-8)
    assert torch.func.hessian(model)(x[0]).abs().max() > 1


def test_fit_finds_the_permutations_and_the_energy_respects_them(fitted):
    x = frames(1)[0].positions
    moved = Rotation.from_rotvec([1, 2, 3]).apply(x[[0, 3, 1, 2, 4]]) + 5
    assert fitted.n_permutations == 6 and fitted(moved).item() == pytest.approx(fitted(x).item(), abs=1e-9)


def test_the_wall_leaves_the_data_alone_and_closes_the_holes(fitted):
    x, energies, _ = stacked(frames(200))
    assert not fitted.wall_energy(x).any() and fitted.wall_energy(2 * x).all()
    for seed in range(10):
        atoms = Atoms(
            SYMBOLS, SHAPE + np.random.default_rng(seed).normal(0, 0.4, (5, 3)), calculator=fitted.calculator()
        )
        BFGS(atoms, logfile=None).run(0.01, 200)
        assert atoms.get_potential_energy() > energies.min() - 0.5


def test_adding_frames_equals_building_on_all():
    train = frames(40)
    x = stacked(frames(5, seed=1))[0]
    grown = RFFModel().build(KERNEL, train[:3], 100).add_frames(train[3:])
    whole = RFFModel().build(KERNEL, train, 100)
    torch.testing.assert_close(grown.energy_and_gradient(x), whole.energy_and_gradient(x), rtol=0, atol=1e-6)
    torch.testing.assert_close(grown.variance(x), whole.variance(x), rtol=1e-3, atol=0)


def test_single_precision_keeps_the_offset(model):
    x = stacked(frames(600, seed=1))[0].view(2, 300, 5, 3)
    single = copy.deepcopy(model).float()
    energy, gradient = single.energy_and_gradient(x)
    assert (energy.dtype, gradient.dtype) == (torch.float64, torch.float32)
    assert (energy - model(x)).abs().max() < 2e-4 and torch.equal(single.double()(x), model(x))


def test_copies_are_whole(model, tmp_path):
    x = stacked(frames(3))[0]
    blank = RFFModel()
    model.save(tmp_path / "model.pt")
    blank.load_state_dict(model.state_dict())
    for twin in (RFFModel.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model)), blank):
        torch.testing.assert_close((twin(2 * x), twin.variance(x)), (model(2 * x), model.variance(x)))


def test_fixatoms_freezes_and_other_keys_are_found():
    train = frames(20)
    for atoms in train:
        atoms.info["REF_energy"] = atoms.get_potential_energy()
        atoms.arrays["dft_forces"] = atoms.get_forces()
        atoms.calc = None
        atoms.constraints = FixAtoms([0, 4])
    x = stacked(frames(2))[0]
    model = RFFModel().build(KERNEL, train, 50)
    same = RFFModel().build(KERNEL, frames(20), 50, frozen=[0, 4])
    assert torch.equal(model(x), same(x)) and not model.energy_and_gradient(x)[1][:, [0, 4]].any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda atoms: atoms.set_chemical_symbols("FH3C"), "frame 7 has the atoms FH3C"),
        (lambda atoms: atoms.calc.results.pop("forces"), "frame 7 has no forces"),
        (lambda atoms: atoms.calc.results.update(energy=np.nan), "frame 7 has NaN or infinity in its energy"),
        (
            lambda atoms: [a.set_positions(SHAPE[[0, 1, 2, 2, 4]]) for a in (atoms, atoms.calc.atoms)],
            "frame 7 has coincident atoms: 2 and 3",
        ),
        (lambda atoms: atoms.set_pbc(True), "frame 7 is periodic"),
    ],
)
def test_a_bad_frame_is_named_and_changes_nothing(spoil, message):
    model = RFFModel().build(KERNEL, frames(5), 20)
    train = frames(12)
    before = model(SHAPE)
    spoil(train[7])
    for call in (RFFModel.fit, model.add_frames, KERNEL.fit):
        with pytest.raises(ValueError, match=message):
            call(train)
    assert model(SHAPE) == before


def test_misuse_is_named(fitted):
    with pytest.raises(RuntimeError, match="not built"):
        RFFModel()(SHAPE)
    with pytest.raises(ValueError, match=r"shape \(..., 5, 3\)"):
        fitted(SHAPE[:4])
    with pytest.raises(ValueError, match="in that order"):
        Atoms("FH3C", SHAPE, calculator=fitted.calculator()).get_forces()


def tour(device):
    train = FRAMES
    built = RFFModel(device).build(InverseDistanceKernel().fit(train[:5], device=device), train, 40)
    trained = RFFModel.fit(train, n_features=20, steps=3, device=device)
    return [t.cpu() for m in (built, trained) for t in (m(SHAPE), *m.energy_and_gradient(SHAPE), *m.variance(SHAPE))]


FRAMES = frames(20)


def test_nothing_is_made_on_the_default_device():
    expected = tour("cpu")
    with torch.device("meta"):
        got = tour("cpu")
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(fitted):
    torch.testing.assert_close(tour("cuda"), tour("cpu"), rtol=0.05, atol=0.05)  # training runs in float32
    x = stacked(frames(3))[0]
    moved = copy.deepcopy(fitted).cuda()
    torch.testing.assert_close(moved.energy_and_gradient(x)[1].cpu(), fitted.energy_and_gradient(x)[1])
    assert torch.autograd.gradgradcheck(moved, x.cuda().requires_grad_(), atol=1e-4)
