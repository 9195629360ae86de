"""FunnelModel beside stock BoTorch and scikit-learn, in one run.

    python benchmarks/surrogate.py [--n 497] [--d 5] [--device cpu] [--only WORD ...]

Stock is a SingleTaskGP with an RBF kernel on the square roots of the shares, which are taken outside the
timing. Its greedy batches cost the same for each further pick or more, so `--stock-picks K` times only its
first K and scales up, which flatters it.
"""

import harness  # isort: skip

import argparse
import statistics
import time
import warnings

import gpytorch
import numpy as np
import torch
from botorch import acquisition as stock
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from funnel_bo import FunnelModel, FunnelModelBatch
from funnel_bo.acquisition import qExpectedImprovement

LENGTH_SCALE = 0.15
AMPLITUDE = 20.0
NOISE = 0.01
PICKS = 48


class Problem:
    def __init__(self, options):
        self.options = options
        self.rng = np.random.default_rng(options.seed)
        self.x = self.table(options.n)
        self.y = self.energy(self.x)
        self.ours = self.our_model()
        self.stock = stock_model(self.x, self.y)

    def table(self, *shape):
        return torch.from_numpy(self.rng.dirichlet(np.ones(self.options.d), shape)).to(self.options.device)

    def energy(self, x):
        return -396 + 8 * torch.sin(5 * x[..., 0]) + 6 * (x[..., 1] - 0.4) ** 2

    def our_model(self):
        model = FunnelModel(LENGTH_SCALE, AMPLITUDE, NOISE, device=self.options.device)
        model.observe(self.x, self.y)
        return model


def stock_model(x, y):
    batch = x.shape[:-2]
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    mean = gpytorch.means.ConstantMean(batch_shape=batch)
    model = SingleTaskGP(x.sqrt(), y[..., None], None, likelihood, kernel, mean, outcome_transform=None)
    kernel.base_kernel.lengthscale = y.new_tensor(LENGTH_SCALE)
    kernel.outputscale = y.new_tensor(AMPLITUDE**2)
    likelihood.noise = y.new_tensor(NOISE**2)
    mean.constant = y.mean(-1)
    return model.eval().requires_grad_(False)


def stock_predict(model, roots):
    with gpytorch.settings.fast_pred_var():
        latent = model(roots)
        return latent.mean, latent.variance.sqrt()


def scikit(x, y):
    peer = GaussianProcessRegressor(AMPLITUDE**2 * RBF(LENGTH_SCALE), alpha=NOISE**2, optimizer=None)
    return peer.fit(x.sqrt().cpu().numpy(), (y - y.mean()).cpu().numpy())


def gap(first, second):
    return max((a - b).abs().max().item() for a, b in zip(first, second, strict=True))


# Each job returns the contenders by name, and the largest difference between our answers and stock's.
# A list of contenders is several spellings, of which the fastest counts.


def observe_and_predict(problem, n_models=None, same_table=False):
    lead = () if n_models is None else (n_models,)
    x = problem.table(*lead, problem.options.n + 1)
    y = problem.energy(x)
    queries = problem.table(256)
    roots = queries.sqrt()
    held = stock_model(x[..., :-1, :], y[..., :-1])
    stock_predict(held, roots)
    state = {"left": 0}

    def prepare():
        # Every timed call adds a new site; a fresh model every 16 keeps the size near n.
        if state["left"] == 0:
            model = (FunnelModelBatch if lead else FunnelModel)(*lead, LENGTH_SCALE, AMPLITUDE, NOISE, device=x.device)
            model.observe(x[..., :-1, :], y[..., :-1])
            state.update(model=model, left=16)
        state["left"] -= 1
        new = x[..., -1, :] if state["left"] == 15 else problem.table(*lead, 1)[..., 0, :]
        state["row"] = new, problem.energy(new)
        state["table"] = queries if same_table or state["left"] == 15 else problem.table(256)

    def ours():
        state["model"].observe(*state["row"])
        return state["model"].predict(state["table"])

    def rebuilt():
        rebuilt_model.set_train_data(x.sqrt(), y, strict=False)
        rebuilt_model.mean_module.constant = y.mean(-1)
        return stock_predict(rebuilt_model, roots)

    def conditioned():
        with gpytorch.settings.fast_pred_var():
            return stock_predict(held.get_fantasy_model(x[..., -1:, :].sqrt(), y[..., -1:]), roots)

    def solved():
        rebuilt_model.set_train_data(x.sqrt(), y, strict=False)
        latent = rebuilt_model(roots)
        return latent.mean, latent.variance.sqrt()

    rebuilt_model = stock_model(x, y)
    prepare()
    difference = gap(ours(), rebuilt())
    ours.prepare = prepare
    contenders = {"ours": ours, "stock": [rebuilt, conditioned, solved]}
    if not lead:
        contenders["scikit"] = lambda: scikit(x, y).predict(roots.cpu().numpy(), return_std=True)
    return contenders, difference


def predict(problem, count):
    queries = problem.table(count)
    peer = scikit(problem.x, problem.y)
    roots = queries.sqrt()
    on_host = roots.cpu().numpy()
    contenders = {
        "ours": lambda: problem.ours.predict(queries),
        "stock": lambda: [stock_predict(problem.stock, part) for part in roots.split(4096)],
        "scikit": lambda: peer.predict(on_host, return_std=True),
    }
    difference = gap(problem.ours.predict(queries[:4096]), stock_predict(problem.stock, roots[:4096]))
    if count > 512:
        in_cache = lambda: [stock_predict(problem.stock, part) for part in roots.split(512)]  # noqa: E731
        contenders["stock"] = [contenders["stock"], in_cache]
    return contenders, difference


def ei_at_data(problem):
    acquisition = stock.ExpectedImprovement(problem.stock, problem.y.min(), maximize=False)
    sites = problem.x.sqrt()[:, None]
    ours = problem.ours.max_expected_improvement_at_data

    def theirs():
        return acquisition(sites).max()

    return {"ours": ours, "stock": theirs}, gap([ours()], [theirs()])


def scaled_up(pick, picks):
    """Run the first picks, and return what the others would add at the same rate. Set-up is not scaled."""
    started = time.process_time()
    pick()
    return harness.Unrun(1e3 * (time.process_time() - started) * (PICKS / picks - 1))


def gibbon(problem, count):
    choices = problem.table(count)
    picks = problem.options.stock_picks
    candidates = list(enumerate(choices.cpu().numpy()))
    roots = choices.sqrt()

    def theirs():
        with gpytorch.settings.fast_pred_var():
            acquisition = stock.qLowerBoundMaxValueEntropy(problem.stock, roots, 64, maximize=False)
            return scaled_up(lambda: optimize_acqf_discrete(acquisition, picks, roots, unique=False), picks)

    # The two draw different minima, so compare the values given the same ones. Stock's lose digits past
    # gamma = 6, where the information is below 1e-8 anyway.
    minima = problem.ours.sample_minima(choices, 64)
    oracle = stock.qLowerBoundMaxValueEntropy(problem.stock, roots[:8], maximize=False)
    oracle.posterior_max_values = -minima[:, None]
    total = 0
    for index in range(PICKS):
        oracle.X_pending = roots[:index] if index else None
        total += oracle(roots[index][None, None])
    contenders = {"ours": lambda: problem.ours.assign_gibbon(candidates, PICKS, 3, 64), "stock": theirs}
    return contenders, gap([problem.ours.gibbon_batch(choices[:PICKS], minima)], [total])


def q_ei(problem, count):
    choices = problem.table(count)
    picks = problem.options.stock_picks
    negate = stock.GenericMCObjective(lambda samples, X=None: -samples[..., 0])

    def theirs():
        sampler = SobolQMCNormalSampler(torch.Size([512]), seed=0)
        acquisition = stock.qExpectedImprovement(problem.stock, -problem.y.min(), sampler, negate)
        return scaled_up(lambda: optimize_acqf_discrete(acquisition, picks, choices.sqrt()), picks)

    return {"ours": lambda: qExpectedImprovement(problem.ours).select(choices, PICKS), "stock": theirs}, None


def build(problem):
    point = problem.table(1)
    return {
        "ours": lambda: problem.our_model().predict(point),
        "stock": lambda: stock_predict(stock_model(problem.x, problem.y), point.sqrt()),
        "scikit": lambda: scikit(problem.x, problem.y).predict(point.sqrt().cpu().numpy(), return_std=True),
    }, None


def through_botorch(problem, call, *shape):
    """The same BoTorch call on each model."""
    points = problem.table(*shape)

    def on(model, inputs):
        def job():
            with torch.random.fork_rng(), torch.enable_grad():
                torch.manual_seed(0)
                call(model, inputs.clone())

        return job

    return {"ours": on(problem.ours, points), "stock": on(problem.stock, points.sqrt())}, None


def differentiate(build_acquisition):
    return lambda model, points: build_acquisition(model)(points.requires_grad_()).sum().backward()


def optimise(model, points):
    # A fixed number of steps, because the two models see different coordinates.
    acquisition = stock.LogExpectedImprovement(model, model.train_targets.min(), maximize=False)
    bounds = torch.stack([torch.zeros_like(points[0]), torch.ones_like(points[0])])
    options = {"maxfun": 15, "maxiter": 15}
    optimize_acqf(acquisition, bounds, 1, 8, 256, options=options, retry_on_optimization_warning=False)


def marginal_likelihood(model, _):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model).train().requires_grad_()
    mll(model(*model.train_inputs), model.train_targets).backward()
    mll.eval().requires_grad_(False)


def jobs(options):
    log_ei = differentiate(lambda m: stock.qLogExpectedImprovement(m, -390.0))
    noisy_ei = differentiate(lambda m: stock.qLogNoisyExpectedImprovement(m, m.train_inputs[0][:32]))
    entropy = differentiate(lambda m: stock.qMaxValueEntropy(m, m.train_inputs[0][:32]))
    knowledge = differentiate(lambda m: stock.qKnowledgeGradient(m, 16))
    large = options.table
    return {
        "observe one, predict 256": (observe_and_predict,),
        "observe one, predict 256, the same each time": (observe_and_predict, None, True),
        "predict one point": (predict, 1),
        "predict 4,096": (predict, 4096),
        "highest EI at the data": (ei_at_data,),
        "GIBBON, 48 of 256": (gibbon, 256),
        "GIBBON, 48 of 2,048": (gibbon, 2048),
        "Monte Carlo q-EI, 48 of 256": (q_ei, 256),
        f"{options.models:,} models: observe one, predict 256": (observe_and_predict, options.models),
        f"{options.models:,} models: observe one, predict 256, the same each time": (
            observe_and_predict,
            options.models,
            True,
        ),
        "build from nothing": (build,),
        f"large table: predict {large:,}": (predict, large),
        f"large table: GIBBON, 48 of {large:,}": (gibbon, large),
        f"large table: Monte Carlo q-EI, 48 of {large:,}": (q_ei, large),
        "BoTorch: posterior of one point": (through_botorch, lambda m, x: m.posterior(x).variance, 1),
        "BoTorch: posterior of 4,096": (through_botorch, lambda m, x: m.posterior(x).variance, 4096),
        "BoTorch: qLogEI and gradient": (through_botorch, log_ei, 32, 4),
        "BoTorch: qLogNEI and gradient": (through_botorch, noisy_ei, 32, 4),
        "BoTorch: qMES and gradient": (through_botorch, entropy, 32, 1),
        "BoTorch: knowledge gradient": (through_botorch, knowledge, 4, 17),
        "BoTorch: optimize_acqf": (through_botorch, optimise, 1),
        "BoTorch: 16 sample paths": (
            through_botorch,
            lambda m, x: draw_matheron_paths(m, torch.Size([16]))(x),
            256,
        ),
        "BoTorch: marginal likelihood and gradient": (through_botorch, marginal_likelihood, 1),
    }


def timed(contender, device):
    spellings = contender if isinstance(contender, list) else [contender]
    clock = harness.clock_for(device)
    runs = [harness.measure(job, clock=clock, prepare=getattr(job, "prepare", None)) for job in spellings]
    return min(runs, key=statistics.median)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in dict(n=497, d=5, models=64, table=20_000, seed=0, device="cpu").items():  # noqa: C408
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--stock-picks", type=int, default=PICKS)
    parser.add_argument("--only", nargs="*", default=[""], help="jobs whose name holds one of these")
    parser.add_argument("--skip", nargs="*", default=[])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    harness.describe_machine("torch", "botorch", "gpytorch", "scikit-learn")
    print(f"n = {options.n}, d = {options.d}, {options.device}; milliseconds\n")
    harness.header("job", "ours", "stock BoTorch", "speed-up", "scikit-learn", "largest difference")
    # Above this size GPyTorch would switch to approximate solves, whose answers differ.
    with gpytorch.settings.max_cholesky_size(10**6):
        for name, (job, *arguments) in jobs(options).items():
            if any(word in name for word in options.only) and not any(word in name for word in options.skip):
                contenders, difference = job(Problem(options), *arguments)
                times = {who: timed(contender, options.device) for who, contender in contenders.items()}
                ratio = statistics.median(times["stock"]) / statistics.median(times["ours"])
                cells = {who: harness.spread(values) for who, values in times.items()}
                agreement = "" if difference is None else f"{difference:.0e}"
                speed_up = f"{harness.figure(ratio)}x"
                harness.row(name, cells["ours"], cells["stock"], speed_up, cells.get("scikit", ""), agreement)


if __name__ == "__main__":
    main()
