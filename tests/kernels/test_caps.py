"""Choosing each coordinate's options under the ball, against a linear program."""

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.testing import assert_close

import torchbounds as tb
from tests.kernels.cases import weights
from torchbounds.kernels import dispatch
from torchbounds.numerics.primitives import LookupTable
from torchbounds.priors.independent import caps

SHARES = torch.logspace(-2, 0, 9, dtype=torch.float64)


def options(size):
    """Gaussian Q at each curvature, under priors whose variance depends on the weight's size."""
    prior = 0.1 + size.square()
    variance = 1 / (1 / prior + 30 * SHARES.view(-1, *(1,) * size.ndim))
    kl = (variance / prior - 1 - (variance / prior).log()) / 2
    return torch.stack([kl, 15 * variance], 1).flatten(0, 1)


def by_linear_program(row):
    kl, cost = (options(row.abs())[k::2].T.numpy() for k in (0, 1))
    n, m = kl.shape
    each = np.kron(np.eye(n), np.ones(m))
    within_cap = np.c_[each * cost.ravel(), -np.ones(n)], np.zeros(n)
    return optimize.linprog([*kl.ravel(), 1], *within_cap, np.c_[each, np.zeros(n)], np.ones(n)).fun


def option_of(theta):
    kl, cost = options(theta.abs()).unflatten(0, (-1, 2)).unbind(1)
    return (
        kl,
        cost,
        lambda j: [x.gather(0, j.long().expand(theta.shape)[None])[0] for x in (kl, cost)],
    )


@pytest.mark.parametrize("n", [2, 19, 150])
@pytest.mark.parametrize("search", ["sorting", "selection"])
def test_the_cap_is_the_best_one(n, search):
    theta = weights((12, n))  # with ties: many zeros, and a row of nothing else
    kl, cost, option = option_of(theta)
    if search == "sorting":
        found = caps.capped(option, caps.first_within_cap(kl, cost, SHARES))
    else:
        limits = LookupTable(torch.from_numpy(caps.price_limits(SHARES.numpy())))
        found = caps.least_capped(option, SHARES.new_full((1, 1), len(SHARES)), limits)
    expected = [by_linear_program(row) for row in theta]
    np.testing.assert_allclose(found.value[:, 0], expected, rtol=1e-7)


def test_any_choice_of_options_is_valid():
    theta = weights((12, 5))
    found = caps.capped(option_of(theta)[2], torch.randint(len(SHARES), theta.shape))
    best = torch.tensor([by_linear_program(row) for row in theta])
    assert (found.value[:, 0] >= best - 1e-9).all()


@pytest.mark.parametrize("horizon", [0, 1e-12, 1e12])
def test_the_search_ends_where_the_options_hardly_differ(horizon):
    arguments = tb.Horseshoe(1.0), weights((8, 5)), tb.Design.ball(horizon, tb.Linear())
    with dispatch.using("cpu"):
        found = tb.regret_bound(*arguments).value
    assert_close(found, tb.regret_bound(*arguments).value, rtol=1e-5, atol=1e-6)
