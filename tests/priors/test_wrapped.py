"""Wrapped densities that are hard on a quadrature."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

import torchbounds as tb
from tests.families import wide


def kl_on_a_fine_mesh(density, centers, mean, phi):
    """Gauss–Legendre on thousands of panels, which shrink towards each centre."""
    near = np.geomspace(1e-7, 100, 300)
    edges = [mean + phi * np.linspace(-12, 12, 4000), *(c + np.r_[-near, 0, near] for c in centers)]
    edges = np.unique(np.concatenate(edges).clip(mean - 12 * phi, mean + 12 * phi))
    nodes, weights = np.polynomial.legendre.leggauss(20)
    halves = np.diff(edges)[:, None] / 2
    w, q = edges[:-1, None] + halves * (1 + nodes), stats.norm(mean, phi)
    return -(halves * weights * q.pdf(w) * density.log_prob(wide(w)).numpy()).sum() - q.entropy()


def excess(density, centers, mean, phi):
    expected = kl_on_a_fine_mesh(density, centers, mean, phi)
    found = tb.kl_divergence(tb.Wrapped(density), wide([mean]), phi).item()
    return (found - expected) / max(1, expected)


def mixture(family, weights, centers, scales):
    parts = family(wide(centers), wide(scales))
    return distributions.MixtureSameFamily(distributions.Categorical(wide(weights)), parts)


@pytest.mark.parametrize(("mean", "phi"), [(0, 1), (18, 6), (50, 10), (100, 15.4)])
def test_a_very_thin_tail(mean, phi):
    expected = mean + math.exp(phi**2 / 2 - mean) - math.log(2 * math.pi * math.e * phi**2) / 2
    found = tb.kl_divergence(tb.Wrapped(distributions.Gumbel(0.0, 1.0)), [mean], phi)
    assert float(found) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("family", [distributions.Normal, distributions.Laplace])
@pytest.mark.parametrize("scale", [0.1, 1e-3])
def test_a_narrow_peak_away_from_zero(family, scale):
    for place in np.linspace(0.5, 1.5, 8):
        density = mixture(family, [0.3, 0.7], [0, place], [1, scale])
        assert -1e-12 <= excess(density, [0, place], 0.7, 1.0) <= 1e-9


def test_a_cusp_between_peaks_wherever_it_falls_among_the_nodes():
    for weight in np.linspace(0.05, 0.95, 8):
        for scale in 0.02, 0.0201, 0.0202:
            density = mixture(distributions.Normal, [weight, 1 - weight], [-2, 2], [0.02, scale])
            cusp = -2 + 4 * 0.02 / (0.02 + scale)
            assert -1e-12 <= excess(density, [-2, cusp, 2], 0.3, 1.0) <= 1e-4


def test_a_kink_that_a_transform_has_moved():
    base = distributions.Laplace(wide(1.0), wide(0.01))
    density = distributions.TransformedDistribution(base, distributions.AffineTransform(0.5, -2.0))
    assert abs(excess(density, [-1.5], -1.0, 1.0)) <= 1e-9


@pytest.mark.parametrize("whose", ["the caller's", "the prior's"])
def test_a_table_never_outlives_its_distributions_parameters(whose):
    width = torch.tensor(1.0, dtype=torch.float64)
    prior = tb.Wrapped(torch.distributions.Normal(torch.zeros_like(width), width))
    theta = torch.full((64, 64), 2.0, dtype=torch.float64)
    tb.kl_divergence(prior, theta, 0.1)
    (width if whose == "the caller's" else prior.distribution.scale).mul_(0.5)
    same = tb.Gaussian(1.0 if whose == "the caller's" else 0.5)
    for rows in theta, theta[:1]:
        found, true = (tb.kl_divergence(x, rows, 0.1) for x in (prior, same))
        torch.testing.assert_close(found, true, rtol=0, atol=64e-4)
