"""The molecular model as a torch module: its weights train, and every way of storing it keeps them."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from funnel_bo._support import storage
from funnel_bo.rff import RFFModel
from funnel_bo.rff.pairs import pair_images
from funnel_bo.rff.schema import _permutations_behind

from molecules import SHAPE, frames, stacked

VERSION_1 = Path(__file__).parents[1] / "stored" / "1" / "RFFModel.zip"
X = stacked(frames(20, seed=1))[0]


@pytest.fixture
def model():
    return RFFModel.fit(frames(40), n_features=15, steps=2)


def test_an_optimiser_moves_energies_and_gradients_together(model):
    assert [name for name, _ in model.named_parameters()] == ["weights"]
    target = model(X).detach() + 0.3 * (X[:, 0] - X[:, 4]).norm(dim=-1) - 0.4
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        (value := (model(X) - target).square().mean()).backward()
        return value.detach()

    assert optimiser.step(loss) > 20 * loss()
    energy, gradient = model.energy_and_gradient(X)
    torch.testing.assert_close((energy, gradient), (model(X), torch.vmap(torch.func.grad(model))(X)))
    assert not gradient.requires_grad


def test_forces_can_be_matched_through_positions_that_have_a_graph(model):
    x = X[:3].clone().requires_grad_()
    (slow,) = torch.autograd.grad(model(1.2 * x).sum(), x, create_graph=True)
    fast = 1.2 * model.energy_and_gradient(1.2 * x)[1]
    torch.testing.assert_close(*(torch.autograd.grad(g.square().sum(), model.weights) for g in (slow, fast)))


def test_trained_weights_survive_every_copy(model, tmp_path):
    untrained = copy.deepcopy(model)
    model.weights.data += 1e-3
    model.save(tmp_path / "model.pt")
    torch.save(torch.nn.Sequential(model).state_dict(), tmp_path / "state.pt")
    holder = torch.nn.Sequential(RFFModel())
    holder.load_state_dict(torch.load(tmp_path / "state.pt"))
    for twin in (RFFModel.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model)), holder[0]):
        torch.testing.assert_close((twin(X), twin.variance(X)), (model(X), model.variance(X)), rtol=1e-12, atol=0)
    assert (copy.deepcopy(model).float()(X) - model(X)).abs().max() < 1e-4 < (untrained(X) - model(X)).abs().max()

    parameter = model.weights
    for either in (model, untrained):
        either.add_frames(frames(5, seed=2))
    assert model.weights is parameter and (model.weights - untrained.weights).tolist() == pytest.approx([1e-3] * 15)


def test_version_1_opens_with_the_wall_that_it_had(tmp_path):
    from_file = RFFModel.load(VERSION_1)
    from_state_dict = RFFModel()
    # Version 1's state_dict held the same tree as its file, and nothing else.
    from_state_dict.load_state_dict({"_extra_state": storage.load(VERSION_1, storage.Format("RFFModel"))})
    from_file.save(tmp_path / "again.pt")
    for model in (from_file, from_state_dict, RFFModel.load(tmp_path / "again.pt")):
        energy, gradient = model.energy_and_gradient(1.3 * SHAPE)
        # As version 1 gave them, with 15 eV from the wall.
        assert (energy.item(), gradient[1, 0].item()) == pytest.approx((-3978.089859485522, 56.811219099722), abs=1e-6)
        assert torch.func.grad(model)(torch.tensor(1.3 * SHAPE))[1, 0].item() == pytest.approx(56.811219099722)
        assert model.add_frames(frames(5, seed=3)).n_permutations == 6 and model(X).isfinite().all()


@pytest.mark.parametrize("frozen", [[0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1, 1, 0, 0]])
def test_version_1s_images_of_pairs_give_back_their_permutations(frozen):
    frozen = np.array(frozen, bool)
    permutations = np.tile(np.arange(len(frozen)), (2, 1))
    permutations[1, ~frozen] = np.roll(permutations[0, ~frozen], 1)
    assert (_permutations_behind(pair_images(frozen, permutations), frozen) == permutations).all()
