import threading

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from funnel_bo import FunnelModel
from funnel_bo.gp import EuclideanKernel, HellingerKernel

from witnesses import GIVEN, assert_matches_dense, compositions, kernel_matrix, landscape, table, trained


@pytest.mark.parametrize("kernel", [HellingerKernel(), EuclideanKernel()])
def test_kernels_match_their_formulas(kernel):
    kernel = kernel.double()
    kernel.lengthscale = torch.tensor(0.3, dtype=torch.float64)
    a, b = table(6) * 3, table(6, seed=2)
    exact = kernel_matrix(a.numpy(), b.numpy(), 0.3, 1.0, kernel.metric)
    np.testing.assert_allclose(kernel(a, b).to_dense().detach(), exact, atol=1e-13)
    np.testing.assert_allclose(kernel(a, b, diag=True).detach(), exact.diagonal(), atol=1e-13)


@pytest.mark.parametrize("count", [1, 2, 17, 800, 801])
def test_matches_a_dense_solve_under_gpytorch_defaults(count):
    x = compositions(count)
    queries = compositions(30, seed=1)
    # GPyTorch's own defaults switch to iterative solves above 800 points; importing BoTorch hides them.
    with gpytorch.settings.max_cholesky_size(800), gpytorch.settings.fast_computations():
        model = trained(count)
        assert_matches_dense(model, x, landscape(x), queries)
        latent = model(torch.from_numpy(queries))
        torch.testing.assert_close((latent.mean, latent.stddev), model.predict(queries), rtol=0, atol=1e-9)


def test_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    y = rng.normal(size=60)
    queries = rng.normal(size=(20, 3))
    model = FunnelModel.new_euclidean(0.8, 2.0, 0.1)
    model.observe(x, y)
    model.set_prior_mean(0)
    peer = GaussianProcessRegressor(4.0 * RBF(0.8), alpha=0.01, optimizer=None).fit(x, y)
    np.testing.assert_allclose(model.predict(queries), peer.predict(queries, return_std=True), atol=1e-10)


@pytest.mark.parametrize(("offset", "spread"), [(1e7, 1.0), (0.0, 1e5)])
def test_euclidean_keeps_its_digits_far_from_the_origin(offset, spread):
    x = offset + spread * np.random.default_rng(0).random((30, 2))
    model = FunnelModel.new_euclidean(**GIVEN)
    model.observe(x, np.arange(30.0))
    assert_matches_dense(model, x, np.arange(30.0), x + 0.01)


@given(st.lists(st.lists(st.tuples(st.integers(0, 24), st.integers(-50, 50)), min_size=1), min_size=1, max_size=6))
def test_any_history_keeps_the_lowest_energy_at_each_site(batches):
    sites = compositions(25)
    model = FunnelModel(**GIVEN)
    lowest = {}
    for batch in batches:
        model.observe([sites[i] * (1 + abs(e)) for i, e in batch], [e for _, e in batch])
        for i, e in batch:
            lowest[i] = min(e, lowest.get(i, e))
    assert (len(model), model.incumbent) == (len(lowest), min(lowest.values()))
    assert_matches_dense(model, sites[list(lowest)], np.array(list(lowest.values()), float), compositions(5, seed=1))


def test_5000_appends_and_lowered_energies_equal_a_rebuild():
    rng = np.random.default_rng(0)
    sites = compositions(700)
    model = FunnelModel(**GIVEN)
    lowest = np.full(700, np.inf)
    for index in [*range(700), *rng.integers(700, size=4300)]:
        energy = landscape(sites[index]) + rng.normal()
        model.observe(sites[index], energy)
        lowest[index] = min(lowest[index], energy)
    assert_matches_dense(model, sites, lowest, compositions(50, seed=1))
    direct = model.expected_improvement(sites).max()
    torch.testing.assert_close(model.max_expected_improvement_at_data(), direct, rtol=0, atol=1e-8)


@pytest.mark.parametrize("spacing", [0.0, 1e-7])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_crowded_sites_and_tiny_noise_stay_finite(spacing, one_by_one):
    model = trained(10, noise=1e-6)
    crowd = np.full((50, 5), 0.2) + spacing * np.arange(50)[:, None] * [1, -1, 0, 0, 0]
    for rows in np.split(crowd, 50 if one_by_one else 1):
        model.observe(rows, np.full(len(rows), -400.0))
    assert len(model) == (60 if spacing else 11)
    point = torch.tensor(crowd[:3], requires_grad=True)
    values = [
        *model.predict(point),
        model.log_expected_improvement(point),
        model.gibbon_batch(point, [-401.0]),
    ]
    assert all(value.isfinite().all() for value in values)
    assert torch.autograd.grad(sum(value.sum() for value in values), point)[0].isfinite().all()
    np.testing.assert_allclose(values[0].detach(), -400, atol=1e-6)


def test_gradients_are_right_inside_and_finite_on_the_boundary():
    model = trained()
    assert torch.autograd.gradcheck(model.predict, table(3).requires_grad_())
    awkward = torch.tensor([[1, 0, 0, 0, 0], [0.5, 0.5, 0, 0, 0], compositions(1)[0].tolist()], dtype=torch.float64)
    for function in (lambda x: sum(model.predict(x)), model.log_expected_improvement):
        assert torch.autograd.grad(function(awkward.requires_grad_()).sum(), awkward)[0].isfinite().all()


def test_backward_after_observe_is_of_the_posterior_that_was_queried():
    model = trained(20)
    point = table(2).requires_grad_()
    expected = torch.autograd.grad(sum(model.predict(point)).sum(), point)[0]
    value = sum(model.predict(point)).sum()
    model.observe(point.detach() + 0.01, [-420.0, -380.0])
    torch.testing.assert_close(torch.autograd.grad(value, point)[0], expected, rtol=0, atol=1e-12)


def test_gradient_after_first_use_in_inference_mode():
    with torch.inference_mode():
        model = trained()
        model.length_scale = 0.2
        model.predict(table(3))
    assert torch.autograd.gradcheck(model.predict, table(2).requires_grad_())


def test_two_extensions_of_one_snapshot_do_not_share_rows():
    x = table(22)
    queries = table(9, seed=5)
    model = FunnelModel(**GIVEN)
    model.observe(x[:20], landscape(x.numpy())[:20])
    branch = model.snapshot().observe(x[20:21], x.new_tensor([-380.0]))
    before = branch.predict(queries)
    model.observe(x[21], -410.0)
    torch.testing.assert_close(branch.predict(queries), before, rtol=0, atol=0)
    assert_matches_dense(model, model.train_inputs[0].numpy(), model.train_targets.numpy(), queries.numpy())


def test_readers_always_see_a_whole_posterior():
    x = compositions(150)
    queries = table(4)
    reference = FunnelModel(**GIVEN)
    wholes = []
    for row in x:
        reference.observe(row, landscape(row))
        wholes.append(torch.cat(reference.predict(queries)))
    model = trained(1)
    seen = []
    writer = threading.Thread(target=lambda: [model.observe(row, landscape(row)) for row in x])
    writer.start()
    while writer.is_alive() or not seen:
        seen.append(torch.cat(model.predict(queries)))
    assert torch.cdist(torch.stack(seen), torch.stack(wholes), p=torch.inf).amin(-1).max() < 1e-9


def test_chunked_prediction_equals_small_queries():
    model = trained(300)
    queries = table(3000)
    pieces = [torch.stack(model.predict(part)) for part in queries.split(100)]
    torch.testing.assert_close(torch.stack(model.predict(queries)), torch.cat(pieces, 1), rtol=0, atol=1e-10)
    assert model.predict(queries.view(3, 10, 100, 5))[1].shape == (3, 10, 100)
    assert torch.autograd.grad(model.predict(queries.requires_grad_())[1].sum(), queries)[0].any(-1).all()


def test_float32_input_is_factorised_in_float64():
    x = table(200).float()
    model = FunnelModel(**GIVEN).float()
    model.observe(x, landscape(x.numpy()))
    assert model.predict(x)[0].dtype == torch.float64
    assert_matches_dense(model, x.double().numpy(), landscape(x.numpy()).astype(float), compositions(9))
