import pytest
import torch

import torchbounds as tb
from torchbounds.kernels import dispatch
from torchbounds.tuning import workload

STANDARDIZED = tb.Design.standardized(200, tb.Logistic())
EACH = torch.linspace(0.5, 2, 4, dtype=torch.float64)
PRIORS = {
    "gaussian": tb.Gaussian(EACH, EACH - 1),
    "laplace": tb.Laplace(2.0),
    "laplace by feature": tb.Laplace(EACH),
    "spike-and-slab": tb.SpikeAndSlab(0.3, 1.0),
    "scale-mixture": tb.ScaleMixture([0.5, 0.5], [0.1, 1.0]),
}


class Passes:
    def __init__(self, theta):
        self.theta, self.count = theta, 0

    def __iter__(self):
        self.count += 1
        yield from self.theta.split(4000)


def weights_with_zeros():
    theta = tb.StudentT(4.0, 0.7).sample((20_000, 4), torch.Generator().manual_seed(0))
    return torch.where(torch.rand(theta.shape) < 0.2, 0.0, theta)


def true_mean(prior, theta, design, shares):
    with dispatch.using("reference"):
        return tb.regret_bound(prior, theta, design, method="tight").value @ shares / shares.sum()


@pytest.mark.parametrize("name", PRIORS)
def test_two_passes_reach_the_optimum_on_the_weights_themselves(name):
    theta, shares = weights_with_zeros(), torch.rand(20_000, dtype=torch.float64)
    source, options = Passes(theta), {"method": "tight", "memory": 400_000}
    tuned = tb.tune(PRIORS[name], source, STANDARDIZED, **options)
    assert source.count == 3  # one more counts the rows
    tuned = tb.tune(PRIORS[name], theta, STANDARDIZED, weights=shares, **options)
    module = tb.Tunable(tuned.prior)
    value = true_mean(module(), theta, STANDARDIZED, shares)
    initial = true_mean(PRIORS[name], theta, STANDARDIZED, shares)
    assert tuned.objective == pytest.approx(value.item(), rel=1e-9)
    assert -1e-12 < tuned.initial / initial - 1 < 1e-6
    slopes = torch.autograd.grad(value, [*module.parameters()])
    assert max(slope.abs().max() for slope in slopes) < 1e-6 * value


def test_a_given_prior_finer_than_the_bins_is_measured_on_the_weights():
    theta = weights_with_zeros()
    theta[::2] *= 1e-7
    theta[1::4] *= 1e4
    prior = tb.ScaleMixture([0.5, 0.5], [1e-8, 1e4])
    design = tb.Design.standardized(1e18, tb.Linear())
    theta[:, 1:] = theta[:, 1:].abs() + 1  # which sets the typical size
    tuned = tb.tune(prior, theta, design, method="tight", max_steps=1)
    initial = true_mean(prior, theta, design, torch.ones(20_000, dtype=torch.float64))
    assert tuned.initial == pytest.approx(initial.item(), rel=1e-8)


@pytest.mark.filterwarnings("ignore:the largest")
def test_where_many_rows_gain_by_shrinking_few_steps_read_the_weights(monkeypatch):
    monkeypatch.setattr(workload, "_SAMPLE_ROWS", 1000)
    theta = torch.randn(20_000, 4) * (0.7 * torch.randn(20_000, 1)).exp()
    source, design = Passes(theta), tb.Design.standardized(20, tb.Logistic())
    tuned = tb.tune(tb.Laplace(1.0), source, design, method="tight", memory=400_000)
    assert source.count <= 7  # of which three count the rows, check them and bound the given prior
    scales = tuned.prior.scale * torch.tensor([0.99, 1, 1.01], dtype=torch.float64)
    below, at, above = (
        tb.regret_bound(tb.Laplace(scale), theta.double(), design, method="tight").value.mean()
        for scale in scales
    )
    assert tuned.converged
    assert tuned.objective == pytest.approx(at.item(), rel=1e-6)
    assert at < min(below, above)
