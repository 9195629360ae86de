"""BoTorch's own tools on a FunnelModel, each against a stock model."""

import gc

import numpy as np
import pytest
import torch
from botorch.acquisition import (
    ExpectedImprovement,
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
    qLowerBoundMaxValueEntropy,
    qMaxValueEntropy,
)
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds
from botorch.fit import fit_gpytorch_mll
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from botorch.utils.datasets import SupervisedDataset
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.priors import NormalPrior

from funnel_bo import FunnelModel

from counting import counted
from witnesses import GIVEN, assert_matches_dense, compositions, landscape, stock_twin, table, trained

pytestmark = pytest.mark.filterwarnings("ignore")
NEGATE = ScalarizedPosteriorTransform(torch.tensor([-1.0], dtype=torch.float64))


def sampler(count=64):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def on_both(function, atol=1e-6, **options):
    model = trained(30, length_scale=0.25, amplitude=6.0, noise=0.1, **options)
    results = []
    assert isinstance(model, ExactGP)
    for each in (model, stock_twin(model)):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            results.append(function(each))
    torch.testing.assert_close(*results, rtol=0, atol=atol)
    return results[0]


@pytest.mark.parametrize("shape", [(7,), (3, 4), (2, 3, 1), (200,), (2, 150)])
@pytest.mark.parametrize("noise", [False, True, "tensor"])
def test_posterior(shape, noise):
    points = table(int(np.prod(shape))).view(*shape, 5)
    noise = torch.full((*shape, 1), 0.3, dtype=torch.float64) if noise == "tensor" else noise

    def moments(model):
        if isinstance(noise, torch.Tensor) and not isinstance(model, FunnelModel):
            latent = model.posterior(points)
            covariance = latent.distribution.covariance_matrix + torch.diag_embed(noise[..., 0])
            return latent.mean, latent.variance + noise, covariance
        posterior = model.posterior(points, observation_noise=noise)
        return posterior.mean, posterior.variance, posterior.distribution.covariance_matrix

    on_both(moments, atol=1e-8)


ACQUISITIONS = {
    "qLogEI": lambda m: qLogExpectedImprovement(m, 400.0, sampler(), posterior_transform=NEGATE, X_pending=table(2)),
    "qLogNEI": lambda m: qLogNoisyExpectedImprovement(m, m.train_inputs[0], sampler(), posterior_transform=NEGATE),
    "qMES": lambda m: qMaxValueEntropy(m, table(200), maximize=False),
    "qMES pending": lambda m: qMaxValueEntropy(m, table(200), maximize=False, X_pending=table(2)),
    "GIBBON": lambda m: qLowerBoundMaxValueEntropy(m, table(200), maximize=False, X_pending=table(3)),
    "GIBBON Thompson": lambda m: qLowerBoundMaxValueEntropy(m, table(200), maximize=False, use_gumbel=False),
}


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_acquisition_values_and_gradients(name):
    def value_and_gradient(model):
        points = table(6, seed=3).unsqueeze(1).requires_grad_()
        value = ACQUISITIONS[name](model)(points)
        return value, torch.autograd.grad(value.sum(), points)[0]

    on_both(value_and_gradient, atol=1e-4)


def log_ei(model):
    return LogExpectedImprovement(model, model.train_targets.min(), maximize=False)


def box_optimum(model):
    bounds = torch.tensor([[0.0] * 5, [1.0] * 5], dtype=torch.float64)
    return optimize_acqf(log_ei(model), bounds, q=1, num_restarts=4, raw_samples=64, options={"seed": 0})


def test_optimize_acqf():
    on_both(box_optimum, atol=1e-4, metric="euclidean")


def test_optimize_acqf_on_compositions():
    # The square root is not smooth on the faces, so rounding sends two optimisers along different paths.
    model = trained()
    point, value = box_optimum(model)
    stock = log_ei(stock_twin(model))
    assert value.item() == pytest.approx(stock(point).item(), abs=1e-8)
    assert value > stock(table(500)[:, None]).max()


def test_optimize_acqf_discrete_with_pending_points():
    on_both(lambda model: optimize_acqf_discrete(ACQUISITIONS["GIBBON"](model), 4, table(50, seed=4)))


def test_knowledge_gradient():
    def value_and_gradient(model):
        points = table(3 * 10).view(3, 10, 5).requires_grad_()
        value = qKnowledgeGradient(model, 8, sampler(8), posterior_transform=NEGATE)(points)
        return value, torch.autograd.grad(value.sum(), points)[0]

    on_both(value_and_gradient)


def test_fantasies_of_fantasies():
    def moments(model):
        model.posterior(table(1))
        fantasy = model.fantasize(table(2), sampler(3)).fantasize(table(3, seed=2)[:, None], sampler(4))
        posterior = fantasy.posterior(table(5, seed=3), observation_noise=True)
        assert fantasy.batch_shape == (4, 3)
        return posterior.mean, posterior.variance, fantasy.train_targets, fantasy.train_inputs[0]

    on_both(moments)


def test_a_fantasy_outlives_changes_to_its_parent():
    model = trained()
    fantasy = model.condition_on_observations(table(2), torch.full((2, 1), -400.0))
    before = fantasy.posterior(table(4, seed=2)).mean
    model.observe(table(3, seed=3), [-410.0] * 3)
    model.length_scale = 0.4
    assert torch.equal(fantasy.posterior(table(4, seed=2)).mean, before)


def test_500_fantasy_rounds_keep_no_tensors():
    model = trained()
    draws = sampler(4)
    counts = []
    for step in range(500):
        points = table(2, seed=step).requires_grad_()
        model.fantasize(points, draws).posterior(table(3)).mean.sum().backward()
        if step in (20, 499):
            gc.collect()
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_fit_gpytorch_mll():
    x = compositions(60)
    fitted = []
    y = landscape(x) + np.random.default_rng(0).normal(0, 0.3, 60)
    model = FunnelModel(0.3, 5.0, 0.5)
    model.observe(x, y)
    version = model.version
    for each in (model, stock_twin(model)):
        mll = fit_gpytorch_mll(ExactMarginalLogLikelihood(each.likelihood, each))
        fitted.append(mll.train()(each(*each.train_inputs), each.train_targets).item())
    assert fitted[0] == pytest.approx(fitted[1], abs=1e-3)
    assert model.version > version and model.length_scale != 0.3
    assert_matches_dense(model, x, y, compositions(9, seed=1))


def test_fit_gpytorch_mll_from_the_defaults():
    model = trained(60)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    queries = compositions(50, seed=1)
    errors = [np.abs(m.predict(queries)[0].numpy() - landscape(queries)).mean() for m in (model, trained(60))]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("metric", ["hellinger", "euclidean"])
def test_pathwise_samples_have_the_posterior_moments(metric):
    model = trained(25, metric=metric, length_scale=0.25)
    points = table(6) * 1.1
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        samples = draw_matheron_paths(model, torch.Size([4000]))(points)
    stock = stock_twin(model).posterior(points)
    std = stock.variance.sqrt().detach().squeeze(-1)
    assert ((samples.mean(0) - stock.mean.squeeze(-1)).abs() < 0.08 * std).all()  # five standard errors
    assert ((samples.std(0) / std - 1).abs() < 0.15).all()  # 1,024 random features


def test_analytic_ei_agrees_with_ours():
    model = trained()
    stock = ExpectedImprovement(stock_twin(model), model.train_targets.min(), maximize=False)
    torch.testing.assert_close(model.expected_improvement(table(20)), stock(table(20)[:, None]), rtol=0, atol=1e-8)


@pytest.mark.parametrize("given", [{}, GIVEN], ids=["defaults", "given"])
def test_fit_gpytorch_mll_gives_the_same_fit_at_any_scale(given):
    x = compositions(40)
    fits = []
    y = landscape(x) + np.random.default_rng(0).normal(0, 0.3, 40)
    for unit in (1.0, 1e-3, 1e5):
        model = FunnelModel(**given)
        model.observe(x, unit * y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        fits.append(np.r_[model.hyperparameters.length_scale, model.amplitude / unit, model.noise / unit])
    np.testing.assert_allclose(fits[1:], [fits[0]] * 2, rtol=1e-5)
    assert 0.1 < fits[0][0] < 2


def test_fit_gpytorch_mll_honours_frozen_parameters_and_priors():
    model = trained(noise=0.25)
    model.likelihood.requires_grad_(False)
    model.covar_module.base_kernel.register_prior("narrow", NormalPrior(0.21, 1e-4), "lengthscale")
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert (model.noise, model.length_scale) == (0.25, pytest.approx(0.21, abs=1e-3))


@pytest.mark.parametrize("known", [False, True])
def test_batch_cross_validation_equals_fitting_each_fold(known):
    x = torch.from_numpy(np.random.default_rng(0).random((14, 2)))
    y = torch.sin(4 * x[:, :1]) + x[:, 1:]
    folds = gen_loo_cv_folds(x, y, torch.full_like(y, 1e-3) if known else None)
    result = batch_cross_validation(FunnelModel, ExactMarginalLogLikelihood, folds, observation_noise=True)
    assert result.posterior.mean.shape == (14, 1, 1) and (result.posterior.mean - folds.test_Y).abs().mean() < 0.1
    alone = FunnelModel.new_euclidean()
    alone.observe(x[1:], y[1:], 1e-3**0.5 if known else None)
    expected = alone.posterior(x[:1], observation_noise=True)
    torch.testing.assert_close(
        (result.posterior.mean[0], result.posterior.variance[0]), (expected.mean, expected.variance)
    )


def test_a_model_built_as_ax_builds_it_keeps_its_data_when_it_loads_a_state():
    x = 10 * table(30)[:, :2]
    y = torch.sin(x[:, :1])

    def built(count, **options):
        data = SupervisedDataset(x[:count], y[:count], feature_names=["a", "b"], outcome_names=["y"])
        return FunnelModel(**FunnelModel.construct_inputs(data, **options), input_transform=Normalize(2))

    whole = built(30)
    fold = built(20)
    fold.load_state_dict(whole.state_dict())
    assert (len(fold), fold.metric, fold.repeats) == (20, "euclidean", "mean")
    torch.testing.assert_close(fold.length_scale, whole.length_scale)
    torch.testing.assert_close(built(30, length_scale=0.5).length_scale, 0.5 * (x.amax(0) - x.amin(0)))
    assert FunnelModel(train_X=table(9), train_Y=y[:9]).metric == "hellinger"
    with pytest.raises(ValueError, match="distort compositions"):
        built(30, metric="hellinger")


def test_ax_takes_it_as_a_surrogate():
    pytest.importorskip("ax", reason="Ax is not among the development dependencies")
    from ax.adapter.cross_validation import cross_validate
    from ax.adapter.registry import Generators
    from ax.api.client import Client
    from ax.api.configs import RangeParameterConfig
    from ax.generation_strategy.generation_strategy import GenerationNode, GenerationStrategy
    from ax.generation_strategy.generator_spec import GeneratorSpec
    from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec

    client = Client(random_seed=0)
    client.configure_experiment([RangeParameterConfig(name, (-5.0, 5.0), "float") for name in "ab"])
    client.configure_optimization("-energy")
    surrogate = SurrogateSpec(model_configs=[ModelConfig(botorch_model_class=FunnelModel)])
    spec = GeneratorSpec(Generators.BOTORCH_MODULAR, generator_kwargs={"surrogate_spec": surrogate})
    strategy = GenerationStrategy(nodes=[GenerationNode("ours", [spec])])
    client.set_generation_strategy(strategy)
    energies = []
    for step, (a, b) in enumerate(np.random.default_rng(0).uniform(-5, 5, (12, 2)).tolist()):
        point = {"a": a, "b": b}
        ((index, point),) = client.get_next_trials(1).items() if step >= 8 else [(client.attach_trial(point), point)]
        energies.append((point["a"] - 1) ** 2 + (point["b"] + 2) ** 2)
        client.complete_trial(index, {"energy": energies[-1]})
    model = strategy.adapter.generator.surrogate.model
    assert isinstance(model, FunnelModel) and len(model) == 11 and min(energies) < min(energies[:8])
    assert len(cross_validate(strategy.adapter)) == 11


def test_settings_through_gpytorch_are_honoured_or_refused():
    model = trained()
    far = [[1.0, 0, 0, 0, 0]]
    model.mean_module.constant = -300.0
    assert model.hyperparameters.prior_mean == -300 and model.predict(far)[0] > -320
    for name, value in (("input_transform", Normalize(5)), ("outcome_transform", Standardize(1))):
        with pytest.raises(TypeError, match=f"{name} cannot be set"):
            setattr(model, name, value)
    for name in ("mean_module", "covar_module", "likelihood"):
        with pytest.raises(TypeError, match=f"{name} cannot be replaced"):
            setattr(model, name, getattr(trained(), name))


def test_gpytorchs_setters_are_noticed_without_reading_values(monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "is_cpu", False, raising=False)  # as on a GPU
    model = trained()
    model.covar_module.base_kernel.lengthscale = 0.25
    assert model.length_scale == pytest.approx(0.25)
    model.covar_module.outputscale = 4.0
    assert model.amplitude == pytest.approx(2)
    model.likelihood.noise = 0.25
    assert model.noise == pytest.approx(0.5)
    assert counted(lambda: model.hyperparameters).reads == 0


def test_pathwise_samples_follow_separate_length_scales_and_known_noise():
    x = compositions(20)
    points = table(5)
    model = FunnelModel([0.2, 0.5, 2.0, 2.0, 2.0], 6.0, 0.01)
    model.observe(x, landscape(x), noise=np.linspace(0.1, 4, 20))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        samples = draw_matheron_paths(model, torch.Size([4000]))(points)
    mean, std = model.predict(points)
    assert ((samples.mean(0) - mean).abs() < 0.08 * std).all() and ((samples.std(0) / std - 1).abs() < 0.15).all()
