import math
import random

import pytest
import torch
from scipy import integrate, optimize, special, stats
from torch import nn
from torch.nn.functional import embedding
from torch.utils import data as loading

import torchbounds as tb
from torchbounds.nn import Stochastic, certify_risk


def kl_inverse(q, epsilon):
    def excess(p):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - epsilon

    return optimize.brentq(excess, q, 1 - 1e-15, xtol=1e-15)


def maurer(error, kl, count, delta):
    return kl_inverse(error, (kl + math.log(2 * math.sqrt(count) / delta)) / count)


@pytest.mark.parametrize(("samples", "share"), [(10, 0.5), (100, 0.1), (10**6, 0.01)])
@pytest.mark.parametrize("error", [0.0, 0.05])
def test_risk_bound_pays_for_sampling(error, samples, share):
    raised = kl_inverse(error, -math.log(0.05 * share) / samples)
    found = tb.risk_bound(error, 6.0, 1000, samples=samples)
    assert found.item() == pytest.approx(maurer(raised, 6.0, 1000, 0.05 * (1 - share)), rel=1e-10)
    with pytest.raises(ValueError, match="samples must be"):
        tb.risk_bound(error, 6.0, 1000, samples=0)


def linear_task(count, outputs=1, width=0.2):
    layer, x = nn.Linear(5, outputs, bias=False), torch.randn(count, 5)
    model = Stochastic(layer, tb.Gaussian(0.5), width)
    nn.init.zeros_(layer.weight)
    layer.weight.data[-1, 0] = 1
    return model, x, (x[:, 0] + 0.1 * torch.randn(count) > 0).long()


@pytest.mark.parametrize("count", [100, 20_000])
@pytest.mark.parametrize(("outputs", "width"), [(1, 0.01), (1, 3.0), (2, 0.2)])
def test_a_linear_classifier_against_its_closed_form(count, outputs, width):
    model, x, y = linear_task(count, outputs, width)
    margins = (2 * y - 1) * x[:, 0] / (width * math.sqrt(outputs) * x.norm(dim=1))
    error, move = stats.norm.cdf(-margins).mean(), model.module.weight - model.origin_0
    kl = ((move**2 + width**2) / 0.5 - 0.5 + math.log(0.5 / width)).sum().item()
    found = certify_risk(model, (x, y))
    assert (found.kl, found.samples) == (pytest.approx(kl, rel=1e-5), 200_000)
    assert found.empirical == pytest.approx(error, abs=4 * math.sqrt(error / 200_000))
    assert 0 < found.risk - maurer(error, kl, count, 0.05) < 0.01
    assert found.risk == tb.risk_bound(found.empirical, found.kl, count, samples=200_000)


class Uses(nn.Module):
    """One weight w ~ N(1, 1), used in some way on x = 1."""

    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(1, 1, bias=False), use
        nn.init.ones_(self.layer.weight)

    def forward(self, x):
        return self.use(self.layer, x)


NEGATIVE, NEAR_ZERO = stats.norm.cdf(-1), stats.norm.cdf(0) - stats.norm.cdf(-2)


def swallowing(f, x):
    try:
        return f(f(x)) - x
    except Exception:
        return x


USES = {
    "once": (lambda f, x: f(x.to(f.weight.dtype)), NEGATIVE),
    "twice": (lambda f, x: f(f(x)) - x, NEAR_ZERO),
    "twice, under a try": (swallowing, NEAR_ZERO),
    "a sequence": (lambda f, x: f(x[:, None].expand(-1, 9, -1)).mean(1), NEGATIVE),
    "tied": (lambda f, x: f(x) @ f.weight.T - x, NEAR_ZERO),
    "a convolution": (lambda f, x: torch.conv1d(x[:, None], f.weight[None]), NEGATIVE),
    "a branch": (lambda f, x: x if f(x) > 0 else -x, NEGATIVE),
    "a branch on the input": (
        lambda f, x: f(x) if x > 1.5 else f(f(x)) - x,
        (NEGATIVE + NEAR_ZERO) / 2,
    ),
    "a token that recurs": (
        lambda f, x: embedding(x.long().mul(0).expand(1, 9), f.weight).sum(1),
        NEGATIVE,
    ),
    "an input that is written to": (lambda f, x: f(x.sub_(0.5)), NEGATIVE),
    "torch's randomness": (
        lambda f, x: f(x) * (1 if torch.rand(()) < 0.8 else 0),
        0.2 + 0.8 * NEGATIVE,
    ),
    "Python's randomness": (lambda f, x: f(x) * (random.random() < 0.8), 0.2 + 0.8 * NEGATIVE),
}


@pytest.mark.parametrize("name", USES)
def test_each_example_gets_draws_of_its_own_however_the_weight_is_used(name):
    use, error = USES[name]
    random.seed(0)
    model, x = Stochastic(Uses(use), tb.Gaussian(1.0)), torch.linspace(1, 2, 100)[:, None]
    found = certify_risk(model, (x, torch.ones(100)), passes=20)
    assert found.empirical == pytest.approx(error, abs=0.04)


@pytest.mark.parametrize("is_trainable", [True, False])
def test_a_parameter_that_escapes_its_draw_is_refused(is_trainable):
    module = Uses(lambda f, x: x * kept[0])
    kept, x = [module.layer.weight], torch.ones(9, 1)
    model = Stochastic(module, tb.Gaussian(1.0)).requires_grad_(is_trainable)
    with pytest.raises(ValueError, match="not drawn"):
        certify_risk(model, (x, x))


def test_half_precision_is_certified_as_it_rounds():
    """w = 1 + ε/256 is above 1 in bfloat16 only where ε > 1."""
    model = Stochastic(Uses(lambda f, x: f(x).float() - 1).bfloat16(), tb.Gaussian(2**-8))
    found = certify_risk(model, (torch.ones(5000, 1), torch.ones(5000)), passes=1)
    assert found.empirical == pytest.approx(stats.norm.cdf(1), abs=0.02)


def test_two_layers_against_an_integral():
    layers = nn.Sequential(Uses(lambda f, x: f(x)), nn.Tanh(), Uses(lambda f, x: f(x) - 0.3))

    def wrong(w):
        return stats.norm.pdf(w - 1) * stats.norm.cdf((0.3 - math.tanh(w)) / abs(math.tanh(w)))

    error = integrate.quad(wrong, -8, 0)[0] + integrate.quad(wrong, 0, 10)[0]
    found = certify_risk(Stochastic(layers, tb.Gaussian(1.0)), (torch.ones(7, 1), torch.ones(7)))
    assert found.empirical == pytest.approx(error, abs=0.005)


@pytest.mark.parametrize("scores", [[0.0], [math.nan], [1.0, 1.0], [math.nan, 1.0], [0, math.nan]])
def test_a_tie_or_nan_is_an_error(scores):
    model = Stochastic(Uses(lambda f, x: 0 * f(x) + torch.tensor(scores)), tb.Gaussian(1.0))
    assert certify_risk(model, (torch.ones(4, 1), torch.arange(4) % 2), passes=2).risk == 1


def test_a_loader_is_one_sample_and_modes_change_nothing():
    model, x, y = linear_task(103, width=1e-9)
    rows = loading.TensorDataset(x.double(), y)
    with torch.inference_mode(), torch.autocast("cpu"):
        found = certify_risk(model, loading.DataLoader(rows, 10), passes=3)
    assert (found.samples, found.empirical) == (309, ((x[:, 0] > 0) != y).sum().item() / 103)
    assert certify_risk(model, (x.numpy(), 2.0 * y.numpy() - 1), passes=3) == found
    fewer = certify_risk(model, loading.DataLoader(rows, 10, True, drop_last=True), passes=3)
    assert (fewer.examples, fewer.samples) == (100, 300)
    with pytest.raises(ValueError, match="no examples"):
        certify_risk(model, loading.DataLoader(rows, 200, drop_last=True))


def test_batch_norm_keeps_its_statistics_and_dropout_is_off():
    module, x = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.9)), torch.rand(20, 1) + 1
    model = Stochastic(module, tb.Gaussian(1e-3))
    model(x)
    model.train()(x)
    assert certify_risk(model, (x, torch.ones(20)), passes=5).empirical == 0
    assert [part.training for part in module] == [False, True]
    module.train()(x)
    with pytest.raises(ValueError, match=r"0\.num_batches_tracked has changed"):
        certify_risk(model, (x, torch.ones(20)))
    batchwise = Stochastic(nn.BatchNorm1d(1, track_running_stats=False), tb.Gaussian(1.0))
    with pytest.raises(ValueError, match="each batch's own statistics"):
        certify_risk(batchwise, (x, torch.ones(20)))


def test_a_prior_that_follows_the_posterior_is_paid_for():
    def price(steps):
        tunable = tb.Tunable(tb.Gaussian(1.0))
        model = Stochastic(nn.Linear(5, 1), tunable, width=math.exp(steps / 1024))
        tunable.raw_scale.data.fill_((steps + 0.3) / 1024)
        return certify_risk(model, linear_task(9)[1:], passes=1).kl

    # At the nearest point of the grid the KL is 0, which leaves the price alone.
    shares = [math.exp(-price(steps)) for steps in range(-4, 5)]
    assert shares[4] == pytest.approx(1 / 2)
    assert sum(shares) == pytest.approx(1 - 1.5 / 11)  # The rest of the series is 3/(2 (2·4 + 3)).
    assert price(-3000) == pytest.approx(math.log(6001 * 6003 / 1.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"delta": 1.0}, "delta must be"),
        ({"passes": 0.5}, "passes must be"),
        ({"model": nn.Linear(5, 1)}, "must be a Stochastic"),
        ({"data": torch.ones(2, 5)}, "must be a pair"),
        ({"data": (torch.ones(0, 5), torch.ones(0))}, "no examples"),
        ({"data": (torch.ones(3, 5), torch.ones(3, 2))}, "one label for each row"),
        ({"data": (torch.ones(3, 5), torch.tensor([0, 1, 2]))}, "labels must be"),
        ({"data": (torch.ones(3, 5), torch.tensor([0, 1, 0.5]))}, "labels must be"),
        ({"data": (torch.ones(3, 4, 5), torch.ones(3))}, "tensor of scores"),
    ],
)
def test_bad_arguments(change, message):
    model, x, y = linear_task(9, outputs=2)
    with pytest.raises(ValueError, match=message):
        certify_risk(**{"model": model, "data": (x, y)} | change)
