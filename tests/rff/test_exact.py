import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel

from funnel_bo.rff import ExactGP, InverseDistanceKernel, RFFModel

from molecules import frames, stacked

FIRST, SECOND = np.triu_indices(5, 1)
SCALES = {"C-H": 0.5, "H-H": 0.3, "F-C": 0.7, "F-H": 0.4}
KERNEL = InverseDistanceKernel(2.0, SCALES, 1.5)
PAIR_SCALES = torch.tensor([0.5, 0.5, 0.5, 0.7, 0.3, 0.3, 0.4, 0.3, 0.4, 0.4], dtype=torch.float64)


def test_the_kernel_is_gpytorchs_rbf_at_l_over_root_two():
    rbf = RBFKernel(ard_num_dims=10).double()
    rbf.lengthscale = PAIR_SCALES / 2**0.5
    a, b = frames(2)
    first, second = (1 / torch.pdist(torch.tensor(atoms.positions))[None] for atoms in (a, b))
    assert KERNEL(a, b) == pytest.approx(1.5**2 + 4 * rbf(first, second).to_dense().item())


@pytest.mark.parametrize("frozen", [[], [0, 4]])
def test_the_exact_gp_is_a_dense_solve_on_autograds_derivatives(frozen):
    moving = [atom for atom in range(5) if atom not in frozen]
    counted = torch.tensor([not (i in frozen and j in frozen) for i, j in zip(FIRST, SECOND, strict=True)])

    def inverse(x):
        return 1 / (x[FIRST] - x[SECOND]).norm(dim=-1)

    def k(a, b):
        return 1.5**2 + 4 * torch.exp(-(((inverse(a) - inverse(b)) / PAIR_SCALES)[counted] ** 2).sum())

    def with_gradient(function, x):
        jacobian = torch.autograd.functional.jacobian(function, x, create_graph=True)[..., moving, :]
        return torch.cat([function(x)[..., None], jacobian.flatten(-2)], -1)

    x, energies, gradients = stacked(frames(4))
    blocks = [[with_gradient(lambda q, p=p: with_gradient(lambda r: k(r, q), p), b) for b in x] for p in x]
    full = torch.cat([torch.cat(line, 1) for line in blocks]).detach()
    rows = 1 + 3 * len(moving)
    noise = torch.diag(x.new_tensor([1e-6] + [1e-4] * (rows - 1)).repeat(3))
    weights = torch.linalg.solve(full[:-rows, :-rows] + noise, full[:-rows, -rows:])
    targets = torch.cat([(energies - energies[:3].mean())[:, None], gradients[:, moving].flatten(1)], 1)
    mean = targets[:3].flatten() @ weights
    variance = (full[-rows:, -rows:] - full[-rows:, :-rows] @ weights).diagonal()

    gp = ExactGP(KERNEL, frames(4)[:3], frozen=frozen)
    for (first, second), expected, shift in (
        (gp.energy_and_gradient(x[3]), mean, energies[:3].mean()),
        (gp.variance(x[3]), variance, 0),
    ):
        torch.testing.assert_close(
            torch.cat([first[None] - shift, second[moving].flatten()]), expected, rtol=0, atol=1e-7
        )
        assert not second[frozen].any()


@pytest.mark.parametrize("frozen", [None, [0, 4]])
def test_build_converges_to_the_exact_gp(frozen):
    train = frames(6)
    x = stacked(frames(30, seed=1))[0]
    noises = (1e-3, 1e-2)
    exact = ExactGP(KERNEL, train, *noises, frozen)
    small, large = (RFFModel().build(KERNEL, train, count, *noises, frozen) for count in (150, 2400))

    def gap(model, gp):
        return (model.energy_and_gradient(x)[1] - gp.energy_and_gradient(x)[1]).abs().mean()

    assert gap(large, exact) < gap(small, exact) / 2
    for ours, theirs in zip(large.variance(x, calibrated=False), exact.variance(x), strict=True):
        assert (ours.sum() / theirs.sum()).item() == pytest.approx(1, abs=0.15)


def test_frequencies_have_the_variance_of_an_exponent_without_a_half():
    # With no trust in the data, a gradient's variance is the prior's: 2 magnitude^2 |dphi/dx / l|^2.
    (atoms,) = frames(1)
    model = RFFModel().build(KERNEL, [atoms], 2000, noise_var=1e12, grad_noise_var=1e12)
    slopes = torch.autograd.functional.jacobian(
        lambda x: 1 / torch.pdist(x) / PAIR_SCALES, torch.tensor(atoms.positions)
    )
    prior = model.variance(atoms, calibrated=False)[1]
    torch.testing.assert_close(prior, 2 * 4 * slopes.square().sum(0), rtol=0.2, atol=0)  # five standard errors


def test_fitting_the_kernel_improves_the_exact_gp():
    train = frames(25)
    (x, _, gradients) = stacked(frames(50, seed=1))
    poor = InverseDistanceKernel(1.0, 0.2)
    before = (ExactGP(poor, train).energy_and_gradient(x)[1] - gradients).abs().mean()
    assert (ExactGP(poor.fit(train), train).energy_and_gradient(x)[1] - gradients).abs().mean() < before / 3
    assert poor.length_scales.keys() == {"C-H", "H-H", "C-F", "F-H"}
