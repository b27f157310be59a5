import numpy as np
import pytest
import torch

import torchbounds as tb
from tests.export.cases import (
    CASES,
    GROUPS,
    LOW_RANK,
    NON_CENTERED,
    SPIKE_AND_SLAB,
    WRAPPED,
    Case,
    assert_same_law,
)

EVERY = CASES | {"wrapped": WRAPPED, "spike-and-slab": SPIKE_AND_SLAB, "low rank": LOW_RANK}


@pytest.mark.parametrize("name", EVERY)
def test_densities_and_draws(name):
    case = EVERY[name]
    prior = case.run("torch")["prior"]
    assert prior.event_shape == prior.sample().shape == case.event
    found = prior.log_prob(torch.from_numpy(case.points()))
    np.testing.assert_allclose(found, case.expected(), rtol=1e-12)
    assert_same_law(prior.sample((4000,)), case)


@pytest.mark.parametrize("name", NON_CENTERED)
def test_draws_where_a_spread_is_nearly_zero(name):
    assert_same_law(NON_CENTERED[name].run("torch")["prior"].sample((4000,)), NON_CENTERED[name])


def test_a_low_rank_prior_needs_no_square_matrix():
    case = Case(tb.LowRankGaussian(torch.randn(5000, 2).double(), 0.5), None, (5000,))
    theta = torch.randn(5000).double()
    found = case.run("torch")["prior"].log_prob(theta)
    assert float(found) == pytest.approx(float(case.prior.log_prob(theta)), rel=1e-10)
    assert all(len(case.code(target)) < 400_000 for target in ("torch", "pymc", "stan", "brms"))


def test_the_spike_has_its_mass():
    theta = np.array([0.0, 1.5, 0.0])
    found = SPIKE_AND_SLAB.run("torch")["prior"].log_prob(torch.from_numpy(theta))
    assert float(found) == pytest.approx(SPIKE_AND_SLAB.log_density(theta), rel=1e-12)


def test_a_level_that_has_collapsed():
    """The covariance is singular in float64, but its factor is not."""
    case = Case(tb.HierarchicalGaussian([1e-9, 1.0, 1e-9], GROUPS[:1]), None, (4, 3))
    theta = case.run("torch")["prior"].sample((2000,))
    assert float((theta[:, 0] - theta[:, 2]).std()) == pytest.approx(2**0.5 * 1e-9, rel=0.05)
    assert float((theta[:, 0] - theta[:, 1]).std()) == pytest.approx(2**0.5, rel=0.05)


@pytest.mark.parametrize("count", [1, 500])
def test_every_digit_survives_at_any_length(count):
    scale = torch.randn(count, dtype=torch.float64).mul(20).exp()
    case = Case(tb.Gaussian(scale, -scale), None, (count,))
    prior = case.run("torch")["prior"]
    assert prior.base_dist.scale.tolist() == scale.tolist() == (-prior.mean).tolist()
    assert max(map(len, case.code("torch").splitlines())) <= 100
