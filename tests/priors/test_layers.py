"""The KL of a layer, with a φ for each weight: never low, and at most 1e-4 nats a weight high."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import torchbounds as tb
from scripts.benchmarks.families import families, layer, shaped
from torchbounds.kernels import dispatch
from torchbounds.priors import scale_mixture
from torchbounds.priors.independent import mixture_kl

MIXTURE = [0.5, 0.3, 0.2], [0.01, 0.5, 20.0]


def horseshoe(w):
    x = w * w / 2
    scaled = math.exp(x) * special.exp1(x) if x < 500 else (1 - 1 / x + 2 / x**2) / x
    return math.log(scaled) - math.log(2 * math.pi**3) / 2


def mixture(w):
    weights, scales = map(np.array, MIXTURE)
    terms = np.log(weights / scales) - (w / scales) ** 2 / 2
    return np.logaddexp.reduce(terms) - math.log(2 * math.pi) / 2


INDEPENDENT = {
    "gaussian": (tb.Gaussian(1.0), lambda w: -(w * w + math.log(2 * math.pi)) / 2),
    "laplace": (tb.Laplace(1.0), lambda w: -abs(w) - math.log(2)),
    "horseshoe": (tb.Horseshoe(1.0), horseshoe),
    "scale-mixture": (tb.ScaleMixture(*MIXTURE), mixture),
    "wrapped": (
        tb.Wrapped(torch.distributions.Cauchy(0.0, 1.0)),
        lambda w: -math.log(math.pi * (1 + w * w)),
    ),
}


def by_quadrature(log_density, mean, deviation):
    def integrand(z):
        return -log_density(mean + deviation * z or 1e-300) * math.exp(-z * z / 2)

    cuts = (np.array([0, *np.outer([-1, 1], 10.0 ** np.arange(-4, 3)).flat]) - mean) / deviation
    cross = integrate.quad(integrand, -10, 10, points=cuts[abs(cuts) < 10], limit=400, epsabs=1e-9)
    return cross[0] / math.sqrt(2 * math.pi) - stats.norm.entropy(scale=deviation)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_each_weights_kl_against_quadrature(fused, name):
    prior, log_density = INDEPENDENT[name]
    mean = torch.randn(64, 1) * 10 ** (5 * torch.rand(64, 1) - 4.5)
    deviation = 10 ** (5.5 * torch.rand(64, 1) - 5)
    mean[:4] = 0
    pairs = zip(mean.flatten().tolist(), deviation.flatten().tolist(), strict=True)
    true = torch.tensor([by_quadrature(log_density, *pair) for pair in pairs], dtype=torch.float64)
    rows = (x.repeat(1, 64).to(fused) for x in (mean, deviation))
    excess = tb.kl_divergence(prior, *rows, check=False).cpu().double() / 64 - true
    assert excess.min() >= -1e-8
    assert excess.max() <= 1e-4


@pytest.mark.parametrize(
    ("weights", "scales", "most"),
    [
        (*MIXTURE, 1e-4),
        ([0.05] * 20, np.logspace(-3, 1, 20), 1e-4),
        (
            [1 - 1e-8, 1e-8],
            [1e-3, 1.0],
            0.1,
        ),  # These meet in a kink, which a GPU's table must cover.
        ([1.0, 1e-30], [1e-3, 1.0], 1.0),
    ],
)
def test_a_mixtures_table_against_quadrature(weights, scales, most, device, monkeypatch):
    monkeypatch.setattr(mixture_kl, "is_cheap_to_read", lambda device: False)
    monkeypatch.setattr(scale_mixture, "FEWEST_TERMS", 1)
    logs, scales = np.log(weights) - np.log(scales) - math.log(2 * math.pi) / 2, np.array(scales)
    crossing = scales[0] * math.sqrt(2 * abs(logs[0] - logs[1]))
    size = torch.cat(
        [crossing * (0.05 * torch.randn(40, 1)).exp(), 10 ** (7 * torch.rand(40, 1) - 7)]
    )
    mean, deviation = size * torch.randn(80, 1).sign(), size * 10 ** (3.5 * torch.rand(80, 1) - 3)
    z = np.linspace(-8, 8, 40001)
    true = []
    for m, s in zip(mean.flatten().tolist(), deviation.flatten().tolist(), strict=True):
        density = np.logaddexp.reduce(logs - ((m + s * z)[:, None] / scales) ** 2 / 2, 1)
        true.append(-np.average(density, weights=np.exp(-z * z / 2)) - stats.norm.entropy(scale=s))
    rows = (x.repeat(1, 64).to(device) for x in (mean, deviation))
    found = tb.kl_divergence(tb.ScaleMixture(weights, scales), *rows, check=False)
    excess = found.cpu().double() / 64 - torch.tensor(true)
    assert 0 <= excess.min() <= excess.max() <= most


@pytest.mark.parametrize("weights", [MIXTURE[0], [1 - 2e-8, 1e-8, 1e-8]])
def test_a_large_layer_of_a_mixture_keeps_its_accuracy_and_its_gradients(weights):
    def with_gradients(dtype):
        inputs = [
            *layer((64, 400), dtype),
            *(torch.tensor(x).double() for x in (weights, MIXTURE[1])),
        ]
        inputs = [x.requires_grad_() for x in inputs]
        kl = tb.kl_divergence(tb.ScaleMixture(*inputs[2:]), *inputs[:2])
        return [x.double() for x in (kl, *torch.autograd.grad(kl.sum(), inputs))]

    (found, *gradients), (true, *expected) = map(with_gradients, (torch.float32, torch.float64))
    assert 0 <= (found - true).min() <= (found - true).max() <= 400 * 1e-4
    for one, other in zip(gradients, expected, strict=True):
        assert (one - other).norm() <= 2e-3 * other.norm()


@pytest.mark.parametrize("name", families(1))
def test_a_layer_against_the_reference(fused, name):
    prior = families(64)[name]

    def with_gradients(inputs):
        inputs = [shaped(prior, x).requires_grad_() for x in inputs]
        kl = tb.kl_divergence(prior, *inputs)
        return [x.cpu().double() for x in (kl, *torch.autograd.grad(kl.sum(), inputs))]

    found = with_gradients(x.to(fused) for x in layer((64, 64)))
    with dispatch.using("reference"):
        true = with_gradients(x.double() for x in layer((64, 64)))
    excess = (found[0] - true[0]) / true[1][0].numel()
    assert excess.min() >= -1e-9
    assert excess.max() <= 1e-4
    for gradient, wanted in zip(found[1:], true[1:], strict=True):
        assert ((gradient - wanted).norm(dim=-1) <= 2e-3 * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("df", [0.5, 4.0, 1e4])
@pytest.mark.parametrize("n", [2, 40, 1000])
def test_the_student_t_series_holds_for_short_rows_and_wide_posteriors(df, n):
    theta = torch.randn(200, n) * 10 ** (3 * torch.rand(200, 1) - 3)
    phi = 10 ** (3 * torch.rand(200, 1) - 2.5) * torch.randn(200, n).mul(0.5).exp()
    with dispatch.using("cpu"):
        found = tb.kl_divergence(tb.StudentT(df, 1.0), theta, phi, check=False)
    with dispatch.using("reference"):
        true = tb.kl_divergence(tb.StudentT(df, 1.0), theta.double(), phi.double())
    assert (found - true).min() >= 0
    assert (found - true).max() <= 1e-4 * n
