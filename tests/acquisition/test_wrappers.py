import numpy as np
import pytest
import torch
from botorch import acquisition as stock
from botorch.exceptions import UnsupportedError
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf_discrete
from botorch.sampling import SobolQMCNormalSampler

from funnel_bo import FunnelModel
from funnel_bo.acquisition import (
    ExpectedImprovement,
    Gibbon,
    LogExpectedImprovement,
    MaxValueEntropy,
    optimize_on_simplex,
    qExpectedImprovement,
)

from witnesses import stock_twin, table, trained

pytestmark = pytest.mark.filterwarnings("ignore")
BUILDERS = {
    "ei": lambda model, _: ExpectedImprovement(model),
    "log ei": lambda model, _: LogExpectedImprovement(model),
    "q-ei": lambda model, _: qExpectedImprovement(model),
    "mes": lambda model, points: MaxValueEntropy(model, points, seed=0),
    "gibbon": lambda model, points: Gibbon(model, points, seed=0),
}
WITH_PENDING = ["q-ei", "mes", "gibbon"]


@pytest.mark.parametrize("name", BUILDERS)
def test_same_values_on_a_stock_model_and_right_gradients(name):
    model = trained(noise=0.2)
    points = table(8, seed=2)[:, None]
    ours, theirs = (BUILDERS[name](each, table(50)) for each in (model, stock_twin(model)))
    for pending in (None, table(2, seed=3)) if name in WITH_PENDING else (None,):
        ours.set_X_pending(pending)
        theirs.set_X_pending(pending)
        torch.testing.assert_close(ours(points), theirs(points), rtol=0, atol=1e-6)
        assert torch.autograd.gradcheck(ours, points[:2].clone().requires_grad_(), atol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("ours", [True, False])
def test_every_acquisition_prefers_the_low_end(name, ours):
    x = torch.linspace(0.1, 0.9, 7, dtype=torch.float64)[:, None]
    if ours:
        model = FunnelModel.new_euclidean(0.3, 1.0, 0.01)
        model.observe(x, x - 396)
    else:
        model = SingleTaskGP(x, x - 396)  # standardises its targets
    low, high = BUILDERS[name](model, x)(x.new_tensor([[[0.0]], [[1.0]]]))
    assert low > high


def test_wrappers_share_the_models_formulas():
    model = trained()
    points = table(6, seed=2)
    entropy = MaxValueEntropy(model, table(50))
    gibbon = Gibbon(model, table(50))
    torch.testing.assert_close(entropy(points[:, None]), model.max_value_entropy(points, entropy.minima))
    whole = model.gibbon_batch(points, gibbon.minima)
    torch.testing.assert_close(gibbon(points)[0], whole)
    gibbon.set_X_pending(points[:4])
    torch.testing.assert_close(gibbon(points[4:])[0], whole - model.gibbon_batch(points[:4], gibbon.minima))


def test_monte_carlo_ei_matches_analytic_ei_and_botorch_near_minus_396():
    model = trained()
    points = table(12, seed=2)
    ours = qExpectedImprovement(model, n_samples=2**14)
    torch.testing.assert_close(ours(points[:, None]), model.expected_improvement(points), rtol=0, atol=3e-3)
    theirs = stock.qExpectedImprovement(
        stock_twin(model),
        -model.train_targets.min(),
        SobolQMCNormalSampler(torch.Size([2**14]), seed=1),
        objective=stock.GenericMCObjective(lambda samples, X=None: -samples[..., 0]),
    )
    torch.testing.assert_close(ours(points.view(3, 4, 5)), theirs(points.view(3, 4, 5)), rtol=0, atol=1e-2)


@pytest.mark.parametrize("name", WITH_PENDING)
@pytest.mark.parametrize("noise", [1e-6, 0.01])
def test_one_point_pending_three_times(name, noise):
    model = trained(noise=noise)
    acquisition = BUILDERS[name](model, table(30))
    for point in (table(1), model.train_inputs[0][:1]):
        acquisition.set_X_pending(point.repeat(3, 1))
        value = acquisition(point.requires_grad_())
        assert value.isfinite() and torch.autograd.grad(value, point)[0].isfinite().all()


@pytest.mark.parametrize("name", ["q-ei", "gibbon"])
@pytest.mark.parametrize("twin", [False, True])
def test_select_equals_botorchs_sequential_greedy(name, twin):
    model = trained(noise=0.3)
    choices = table(60, seed=2)
    acquisition = BUILDERS[name](stock_twin(model) if twin else model, choices)
    acquisition.set_X_pending(table(2, seed=3))
    index, values = acquisition.select(torch.cat([choices * torch.nan, choices]), 7)
    torch.testing.assert_close((choices[index - 60], values), optimize_acqf_discrete(acquisition, 7, choices))


def test_q_ei_falls_back_on_log_ei_when_no_sample_improves():
    model = trained()
    choices = table(20)
    ranking = LogExpectedImprovement(model, -900.0)(choices[:, None]).argsort(descending=True)
    assert qExpectedImprovement(model, -900.0).select(choices, 3)[0].tolist() == ranking[:3].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_simplex_optimum_beats_a_dense_table(seed):
    acquisition = LogExpectedImprovement(trained(60, seed=seed))
    point, value = optimize_on_simplex(acquisition, d=5, seed=seed)
    assert point.shape == (1, 5) and point.min() >= 0 and point.sum().item() == pytest.approx(1)
    dense = torch.from_numpy(np.random.default_rng(0).dirichlet(np.full(5, 0.3), 50_000))
    assert value == acquisition(point)[0] >= acquisition(dense[:, None]).max() - 1e-6


@pytest.mark.parametrize("name", WITH_PENDING)
def test_simplex_batches_are_spread_and_leave_pending_points_alone(name):
    acquisition = BUILDERS[name](trained(), table(50))
    points, value = optimize_on_simplex(acquisition, d=5, q=3, n_restarts=3, n_samples=64)
    assert torch.pdist(points).min() > 0.01 and value.shape == () and acquisition.X_pending is None


REGIONS = {
    "a bound": ({"bounds": [[0] * 5, [0.3, 1, 1, 1, 1]]}, lambda p: p[:, 0] <= 0.3 + 1e-9),
    "a sliver": ({"bounds": [[0.19] * 5, [0.21] * 5]}, lambda p: (np.abs(p - 0.2) <= 0.01 + 1e-9).all(1)),
    "an absent component": ({"bounds": [[0] * 5, [1, 1, 0, 1, 1]]}, lambda p: p[:, 2] <= 1e-9),
    "a sum": (
        {"inequality_constraints": [(torch.tensor([0, 1]), torch.tensor([-1.0, -2.0]), -0.5)]},
        lambda p: p[:, 0] + 2 * p[:, 1] <= 0.5 + 1e-9,
    ),
    "a ratio": ({"equality_constraints": [([0, 1], [1, -1], 0)]}, lambda p: np.abs(p[:, 0] - p[:, 1]) <= 1e-9),
}


@pytest.mark.parametrize("name", REGIONS)
def test_the_optimum_in_a_region_lies_in_it_and_beats_a_dense_table(name):
    options, holds = REGIONS[name]
    acquisition = LogExpectedImprovement(trained(60))
    rng = np.random.default_rng(0)
    point, value = optimize_on_simplex(acquisition, d=5, n_restarts=4, **options)
    assert holds(point.numpy()) and point.min() >= 0 and point.sum().item() == pytest.approx(1, abs=1e-12)
    dense = rng.dirichlet(np.full(5, 3000 if name == "a sliver" else 0.4), 20_000)
    dense[:, 2] *= name != "an absent component"
    dense[:, 1] = dense[:, 0 if name == "a ratio" else 1]
    dense /= dense.sum(1, keepdims=True)
    assert value >= acquisition(torch.from_numpy(dense[holds(dense)])[:, None]).max() - 1e-6


def test_a_region_of_one_point_or_of_none():
    acquisition = qExpectedImprovement(trained())
    points, _ = optimize_on_simplex(acquisition, 5, 2, bounds=[[0] * 5, [0.2] * 5], n_restarts=1, n_samples=8)
    np.testing.assert_allclose(points, 0.2)
    with pytest.raises(ValueError, match="no composition satisfies"):
        optimize_on_simplex(acquisition, 5, bounds=[[0] * 5, [0.1] * 5])
    with pytest.raises(ValueError, match="indices below 5"):
        optimize_on_simplex(acquisition, 5, inequality_constraints=[([5], [1.0], 0.1)])


def test_misuse_is_named():
    with pytest.raises(UnsupportedError, match="one point at a time"):
        optimize_on_simplex(LogExpectedImprovement(trained()), d=5, q=2)
    with pytest.raises(ValueError, match="no observation"):
        ExpectedImprovement(FunnelModel())
    with pytest.raises(ValueError, match="q must be at most 3"):
        Gibbon(trained(), table(3)).select(table(3), 4)
