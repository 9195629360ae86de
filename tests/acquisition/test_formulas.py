import mpmath as mp
import pytest
import torch

from funnel_bo.acquisition import formulas

GAMMAS = [-1e6, -300, -50.5, -49.5, -40, -20, -5.5, -1, 0, 0.5, 3, 6, 9, 12, 20, 30]


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def entropy(gamma):
    return formulas.max_value_entropy(gamma, torch.ones_like(gamma), tensor(0))


def gibbon(gamma):
    return formulas.gibbon_information(gamma, torch.ones_like(gamma), 1e-4, tensor(0))


def log_ei(z):
    return formulas.log_expected_improvement(-z, torch.ones_like(z), 0.0)


EXACT = {
    entropy: lambda g: g * mp.npdf(g) / (2 * mp.ncdf(g)) - mp.log(mp.ncdf(g)),
    gibbon: lambda g: -mp.log(1 - (r := mp.npdf(g) / mp.ncdf(g)) * (g + r) / (1 + mp.mpf(1e-4))) / 2,
    log_ei: lambda z: mp.log(mp.npdf(z) + z * mp.ncdf(z)),
}


@pytest.mark.parametrize("function", EXACT)
@pytest.mark.parametrize("gamma", GAMMAS)
def test_values_and_slopes_match_mpmath(function, gamma):
    point = tensor(gamma).requires_grad_()
    value = function(point)
    with mp.workdps(260):
        exact = float(EXACT[function](mp.mpf(gamma)))
        slope = float(mp.diff(EXACT[function], gamma))
    assert value.item() == pytest.approx(exact, rel=1e-9, abs=0)
    assert torch.autograd.grad(value, point)[0].item() == pytest.approx(slope, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("function", [entropy, gibbon])
def test_information_is_positive_and_decreasing_in_the_upper_tail(function):
    values = function(tensor(9, 12, 30))
    assert values[0] > values[1] > values[2] > 0


def test_log_ei_is_ordered_where_ei_underflows():
    assert (log_ei(tensor(-41, -40, -39)).diff() > 0).all()


def test_ei_is_the_exponential_of_log_ei():
    z = torch.linspace(-30, 60, 91, dtype=torch.float64)
    torch.testing.assert_close(formulas.expected_improvement(-z, z**0, 0.0), log_ei(z).exp(), rtol=1e-9, atol=0)
