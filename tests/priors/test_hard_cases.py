"""Priors at which a bound is easily too low, or needlessly high."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as d
from torch.testing import assert_close

import torchbounds as tb
from tests.families import ALL, LOC, SCALES, TRIL, row_shape

BALL = tb.Design.ball(100, tb.Linear())


@pytest.mark.parametrize(
    "given",
    [
        d.VonMises(0.0, 2.0),
        d.TransformedDistribution(d.Exponential(2.0), [d.AffineTransform(-1.0, 1.0)]),
        d.TransformedDistribution(d.Gamma(3.0, 1.0), [d.AffineTransform(1.0, -2.0)]),
        d.TransformedDistribution(d.Uniform(0.0, 1.0), [d.AffineTransform(-1.0, 2.0)]),
    ],
)
def test_a_density_that_is_not_on_the_whole_line_is_refused(given):
    with pytest.raises(ValueError, match="no bound can be given"):
        tb.regret_bound(tb.Wrapped(given), [-3.0], BALL)


def test_narrow_detail_away_from_the_center_is_not_missed():
    parts = d.Normal(torch.tensor([0.0, 2.3]), torch.tensor([1.0, 0.002]))
    given = d.MixtureSameFamily(d.Categorical(torch.tensor([0.5, 0.5])), parts)
    w = np.linspace(-3, 7, 200_001)
    density = 0.5 * stats.norm.pdf(w) + 0.5 * stats.norm.pdf(w, 2.3, 0.002)
    q = stats.norm(2, 0.5)
    expected = -np.trapezoid(q.pdf(w) * np.log(density), w) - q.entropy()
    assert -1e-6 < tb.kl_divergence(tb.Wrapped(given), [2.0], 0.5).item() - expected < 1e-3


def test_an_inverted_transform_can_be_wrapped():
    given = d.TransformedDistribution(d.Uniform(0.0, 1.0), [d.SigmoidTransform().inv])
    q = stats.norm(-0.7, 0.4)
    expected = -q.expect(stats.logistic.logpdf, lb=-6, ub=5) - q.entropy()
    assert tb.kl_divergence(tb.Wrapped(given), [-0.7], 0.4).item() == pytest.approx(
        expected, abs=1e-5
    )


def test_the_search_for_phi_finds_a_narrow_spike():
    parts = d.Normal(torch.zeros(2), torch.tensor([0.003, 2.0]))
    prior = tb.Wrapped(d.MixtureSameFamily(d.Categorical(torch.tensor([0.8, 0.2])), parts))
    # With Q on the spike, the KL is at most that of choosing it.
    assert tb.regret_bound(prior, [0.0], BALL).value < -math.log(0.8) + 100 * 0.003**2 / 2 + 1e-5


def test_a_mixtures_spike_cannot_lower_the_kl_of_a_gaussian():
    prior = tb.Mixture([0.3, 0.7], [tb.SpikeAndSlab(0.8, 2.0), tb.Gaussian(2.0)])
    found = tb.kl_divergence(prior, [0.0], 2.0).item()
    assert found == pytest.approx(-math.log(0.3 * 0.2 + 0.7), abs=1e-6)


def test_a_component_with_an_infinite_kl_drops_out():
    prior = tb.Mixture([0.75, 0.25], [tb.Wrapped(d.Gumbel(0.0, 1.0)), tb.Gaussian(40.0)])
    assert tb.kl_divergence(prior, [0.0], 40.0).item() == pytest.approx(math.log(4), abs=1e-6)


def test_a_mixture_costs_a_softmax_no_more_than_its_weight():
    theta, design = 5 + torch.randn(3, 2), tb.Design.ball(500, tb.Softmax())
    mixture = tb.Mixture([0.25, 0.75], [tb.Gaussian(1.0), tb.MultivariateGaussian(torch.eye(6))])
    whole, part = (
        tb.regret_bound(x, theta, design, method="tight").value for x in (mixture, tb.Gaussian(1.0))
    )
    assert whole <= part + math.log(4) + 1e-5


def test_all_of_a_softmaxs_classes_are_drawn_from_one_component():
    prior = tb.Mixture([0.5, 0.5], [tb.Gaussian(1.0, torch.full((4, 2), 60.0)), tb.Gaussian(1.0)])
    assert set((prior.sample((200, 4, 2)) > 30).sum((1, 2)).tolist()) == {0, 8}


@pytest.mark.parametrize("name", ALL)
def test_every_family_defines_its_kl(name):
    prior = ALL[name]
    theta = torch.randn(5, *row_shape(prior), dtype=torch.float64)
    phi = torch.full_like(theta, 0.3)
    assert_close(prior.kl(theta, phi), tb.kl_divergence(prior, theta, phi), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("scale", [SCALES, 0.4])
def test_a_low_rank_kl_is_that_of_torch_distributions(scale):
    theta, phi = torch.randn(6, 3).double(), torch.rand(6, 3).double() + 0.1
    dense = TRIL[:, :2] @ TRIL[:, :2].T + torch.diag(scale**2 * torch.ones(3).double())
    q = d.MultivariateNormal(theta, scale_tril=phi.diag_embed())
    expected = d.kl_divergence(q, d.MultivariateNormal(LOC, dense))
    assert_close(
        tb.kl_divergence(tb.LowRankGaussian(TRIL[:, :2], scale, LOC), theta, phi), expected
    )


def test_a_vast_kl_gives_a_risk_of_one():
    assert tb.risk_bound(1 - 1e-9, 1e300, 1) == 1


def test_the_horseshoes_density_has_a_finite_slope_at_its_pole():
    weights = torch.tensor([0.0, 1e-200, 0.3, -0.3], dtype=torch.float64, requires_grad=True)
    tb.Horseshoe(0.1).log_prob(weights).backward()
    assert weights.grad[:2].tolist() == [0, 0]
    assert weights.grad[2] == -weights.grad[3] < 0
