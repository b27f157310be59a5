"""Many unequal scales."""

import itertools

import mpmath as mp
import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from torchbounds.kernels import dispatch


def scales(spread, n=120):
    return spread ** torch.linspace(-0.5, 0.5, n, dtype=torch.float64)


def kl_by_mpmath(theta, phi, df, scale):
    n, df = len(theta), mp.mpf(df)
    pairs = [(mp.mpf(t / s) ** 2, mp.mpf(phi / s) ** 2) for t, s in zip(theta, scale, strict=True)]

    def integrand(log_u):
        a = mp.exp(log_u) / df
        log_m = -mp.fsum(mp.log1p(2 * a * v) / 2 + a * q / (1 + 2 * a * v) for q, v in pairs)
        return -mp.expm1(log_m) * mp.exp(-a * df)

    expectation = mp.fsum(integrand(mp.mpf(k) / 4) for k in range(-200, 20)) / 4
    constant = mp.loggamma(df / 2) - mp.loggamma((df + n) / 2) + n * (mp.log(df / 2) - 1) / 2
    return float(constant - mp.fsum(mp.log(v) for _, v in pairs) / 2 + (df + n) / 2 * expectation)


@pytest.mark.parametrize(("spread", "df"), [(1, 3), (4, 0.1), (30, 1e8)])
def test_the_kl_against_mpmath(spread, df):
    theta, scale = torch.randn(60, dtype=torch.float64), scales(spread, 60)
    with mp.workdps(30):
        expected = kl_by_mpmath(theta.tolist(), 0.7, df, scale.tolist())
    found = tb.kl_divergence(tb.StudentT(df, scale), theta, 0.7).item()
    assert found == pytest.approx(expected, rel=1e-10)


def test_the_kernels_match_the_reference_at_the_extremes():
    theta = torch.randn(6, 120, dtype=torch.float64) * torch.logspace(-6, 6, 6)[:, None]
    theta[0], theta[3, 1:], theta[4, :-1] = 0, 0, 0
    for spread, unit, df, horizon in itertools.product(
        [3, 500], [1e-5, 1, 1e5], [0.1, 1e8], [0, 50, 1e12]
    ):
        prior, design = tb.StudentT(df, unit * scales(spread)), tb.Design.ball(horizon, tb.Linear())
        expected = tb.regret_bound(prior, theta, design)
        with dispatch.using("cpu"):
            found = tb.regret_bound(prior, theta, design)
        assert_close(found.value, expected.value, rtol=1e-10, atol=1e-10)
        assert_close(found.phi, expected.phi, rtol=1e-7, atol=0)


@pytest.mark.parametrize("spread", [1, 5])
def test_two_derivatives_in_the_scales(spread):
    theta, design = torch.randn(2, 40, dtype=torch.float64), tb.Design.ball(90, tb.Linear())

    def value(scale):
        return tb.regret_bound(tb.StudentT(3.0, scale), theta, design).value

    scale = scales(spread, 40).requires_grad_()
    assert torch.autograd.gradcheck(value, scale, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, scale, fast_mode=True)


@pytest.mark.parametrize("df", [0.1, 1e4, 1e8])
@pytest.mark.parametrize("method", ["exact", "tight"])
def test_the_table_for_many_rows_is_as_exact_at_any_df(df, method):
    theta, design = torch.rand(2**13, 8) * 2 - 1, tb.Design.ball(1000, tb.Logistic())
    found = []
    for rows in theta, theta[:50].double():
        scale = torch.tensor(0.6, dtype=torch.float64, requires_grad=True)
        value = tb.regret_bound(tb.StudentT(df, scale), rows, design, method=method).value[:50]
        found.append([value.double(), *torch.autograd.grad(value.mean(), scale)])
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-6, atol=0)
    torch.testing.assert_close(found[0][1], found[1][1], rtol=1e-4, atol=1e-4)


def test_tuning_on_many_light_tailed_rows_says_that_df_runs_away():
    theta, design = torch.rand(20_000, 8) * 2 - 1, tb.Design.ball(1000, tb.Logistic())
    tuned = tb.tune(tb.StudentT(4.0, 1.0, loc=0.0), theta, design)
    assert (tuned.converged, tuned.boundary) == (False, ("df",))
