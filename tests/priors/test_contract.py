"""What every family must do alike."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributions import constraints
from torch.testing import assert_close

import torchbounds as tb
from tests.families import ALL, CORE, row_shape
from torchbounds.priors.base import FAMILIES
from torchbounds.priors.common import blocks

METHODS = "closed", "exact", "tight"
BALL = tb.Design.ball(30, tb.Logistic())
REFERENCE = json.loads((Path(__file__).parent / "reference_bounds.json").read_text())


def weights(prior, rows=5):
    return torch.randn(rows, *row_shape(prior), dtype=torch.float64)


def test_every_shipped_family_is_listed():
    shipped = {kind for kind in FAMILIES.values() if kind.__module__.startswith("torchbounds.")}
    assert shipped == {type(prior) for prior in ALL.values()}


@pytest.mark.parametrize("name", ALL)
def test_the_shared_contract(name):
    tb.testing.check_prior(ALL[name])


@pytest.mark.parametrize("case", REFERENCE, ids=lambda c: f"{c['prior']}-{c['method']}")
def test_values_computed_in_scipy(case, device):
    likelihood = tb.Linear() if case["likelihood"] == "linear" else tb.Softmax()
    design = getattr(tb.Design, case["design"])(case["horizon"], likelihood)
    prior = getattr(tb, case["prior"])(**case["parameters"])
    for dtype, tolerance in (torch.float64, 1e-9), (torch.float32, 1e-6):
        theta = torch.tensor(case["theta"], dtype=dtype, device=device)
        bound = tb.regret_bound(prior, theta, design, method=case["method"])
        assert (bound.value.dtype, bound.value.device.type) == (dtype, device.type)
        assert bound.value.item() == pytest.approx(case["value"], rel=tolerance)
        if "phi" in case:
            assert bound.phi.item() == pytest.approx(case["phi"], abs=1e-5)


@pytest.mark.parametrize("name", CORE)
@pytest.mark.parametrize("method", ["closed", "exact"])
def test_every_part_is_twice_differentiable(name, method):
    prior = CORE[name]
    leaves, structure = torch.utils._pytree.tree_flatten((prior, weights(prior, 1)))

    def parts(horizon, phi, *values):
        prior, theta = torch.utils._pytree.tree_unflatten(values, structure)
        best = tb.regret_bound(prior, theta, tb.Design.ball(horizon, tb.Linear()), method=method)
        return best.value, best.kl, best.phi, tb.kl_divergence(prior, theta, phi, method=method)

    extra = torch.tensor(7.0, dtype=torch.float64), torch.full((3,), 0.4, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (*extra, *leaves)]
    assert torch.autograd.gradcheck(parts, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(parts, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ALL)
def test_transforms_reach_the_priors_own_tensors(name):
    prior = ALL[name]
    theta = weights(prior)

    def total(prior, theta):
        return tb.regret_bound(prior, theta, BALL).value.sum()

    leaves, structure = torch.utils._pytree.tree_flatten(prior)
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    rebuilt = dataclasses.replace(torch.utils._pytree.tree_unflatten(leaves, structure))
    expected = torch.autograd.grad(total(rebuilt, theta), leaves)
    each_row = torch.func.vmap(torch.func.grad(total), in_dims=(None, 0))(prior, theta)
    assert_close([g.sum(0) for g in torch.utils._pytree.tree_leaves(each_row)], list(expected))


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "aot_eager") for name in CORE if "feature" not in name), ("laplace", "inductor")],
)
def test_compiles_to_one_graph(name, backend):
    torch._dynamo.reset()
    prior = CORE[name]
    theta = weights(prior).requires_grad_()

    def bound(theta):
        design = tb.Design.ball(30, tb.Linear(2.0))
        return tb.regret_bound(dataclasses.replace(prior), theta, design).value

    found, expected = torch.compile(bound, fullgraph=True, backend=backend)(theta), bound(theta)
    assert_close(found, expected, rtol=1e-10, atol=0)
    assert_close(*(torch.autograd.grad(x.sum(), theta) for x in (found, expected)))


def test_a_bad_value_under_compile_is_nan_and_not_a_low_bound():
    def bound(horizon):
        design = tb.Design.ball(horizon, tb.Linear())
        return tb.regret_bound(tb.Gaussian(1.0), torch.ones(3), design).value

    assert torch.compile(bound, fullgraph=True, backend="eager")(torch.tensor(-1.0)).isnan()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("method", METHODS)
def test_results_stay_on_thetas_device(name, method):
    prior = ALL[name]
    theta = weights(prior).to("meta", torch.float16)
    for design in BALL, tb.Design.from_inputs(torch.randn(5, 3), tb.Linear(2.0)):
        value = tb.regret_bound(prior, theta, design, method=method).value
        assert (value.device.type, value.dtype, value.shape) == ("meta", torch.float32, (5,))


@pytest.mark.parametrize("name", [name for name in ALL if name != "wrapped"])
def test_cpu_hyperparameters_follow_a_fake_gpu(name):
    # Unlike meta tensors, fake ones refuse to mix devices. Wrapped's search needs real autograd.
    prior, device = ALL[name], "cuda" if torch.backends.cuda.is_built() else "meta"
    with FakeTensorMode(allow_non_fake_inputs=True):
        theta = torch.empty(5, *row_shape(prior), device=device)
        assert tb.regret_bound(prior, theta, BALL).value.device.type == device


@pytest.mark.parametrize("name", ALL)
def test_blocks_of_rows_change_nothing(name, monkeypatch):
    prior = ALL[name]
    theta = weights(prior, 4).requires_grad_()
    design = tb.Design.ball(torch.arange(4.0).view(4, *(1,) * (theta.ndim - 1)) + 1, tb.Linear())

    def derivatives():
        value = tb.regret_bound(prior, theta, design).value
        (slope,) = torch.autograd.grad(value.sum(), theta, create_graph=True)
        return value, slope, torch.autograd.grad(slope.square().sum(), theta)[0]

    whole = derivatives()
    monkeypatch.setitem(blocks._BLOCK, "cpu", 7)
    assert_close(derivatives(), whole)


@pytest.mark.parametrize("name", [name for name in ALL if "spike" not in name])
def test_draws_follow_the_density(name):
    """Weighting draws by another density over the prior's must average to 1."""
    prior, random = ALL[name], torch.Generator().manual_seed(0)
    shape = row_shape(prior)
    draws = prior.sample((100_000, *shape), random)
    if len(shape) == 2:
        other = dataclasses.replace(prior, scales=0.85 * prior.scales).log_prob(draws)
    else:
        other = torch.from_numpy(stats.norm(0.1, 0.45).logpdf(draws)).sum(-1)
    ratios = (other - prior.log_prob(draws)).exp()
    error = ratios.std().item() / np.sqrt(len(ratios))
    assert error < 0.03
    assert ratios.mean().item() == pytest.approx(1, abs=4 * error)


def test_spike_and_slab_draws():
    draws = tb.SpikeAndSlab(0.7, 2.0).sample((50_000, 2), torch.Generator().manual_seed(0))
    assert (draws == 0).double().mean().item() == pytest.approx(0.7, abs=0.01)
    assert stats.kstest(draws[draws != 0] / 2, "norm").pvalue > 0.01


def test_priors_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        tb.Gaussian(1.0).scale = 2.0


def test_check_prior_catches_a_kl_that_is_too_low():
    class Optimistic(tb.Prior):
        scale: torch.Tensor = tb.hyperparameter(constraints.positive, units="scale")

        def kl(self, theta, phi):
            ratio = (phi / self.scale).square()
            return (ratio - 1 - ratio.log() + 0.9 * (theta / self.scale).square()).sum(-1) / 2

        def log_prob(self, theta):
            return torch.distributions.Normal(0.0, self.scale).log_prob(theta).sum(-1)

    with pytest.raises(AssertionError, match="below the learner's regret"):
        tb.testing.check_prior(Optimistic(1.0))


@pytest.mark.parametrize("design", [BALL, tb.Design.standardized(30, tb.Linear())])
def test_a_prior_with_only_a_kl_gets_the_best_phi(design):
    class Plain(tb.Prior):
        factorized = True
        scale: torch.Tensor = tb.hyperparameter(constraints.positive, units="scale")

        def kl(self, theta, phi):
            return tb.kl_divergence(tb.Laplace(self.scale), theta, phi)

    theta = torch.randn(7, 3, dtype=torch.float64) * torch.logspace(-3, 3, 7)[:, None]
    found, expected = (tb.regret_bound(kind(0.7), theta, design) for kind in (Plain, tb.Laplace))
    assert_close((found.value, found.phi), (expected.value, expected.phi))
