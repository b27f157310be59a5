"""Any prior fits, certifies and predicts; and so does a likelihood of one's own."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats
from torch.distributions import constraints

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.families import ALL
from tests.tasks.oracles import designs, linear_loss, row_losses
from tests.tasks.samples import fitted, table, tasks_of
from torchbounds.likelihoods import base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLAT = [name for name in ALL if "hierarchical" not in name]


class OwnGaussian(tb.Prior):
    factorized = True
    scale: torch.Tensor = tb.hyperparameter(constraints.positive, units="scale")

    def kl(self, theta, phi):
        return ((theta**2 + phi**2) / self.scale**2 / 2 - 0.5 + (self.scale / phi).log()).sum(-1)


def plain(likelihood, tasks=6, rows=(2, 6)):
    """Near the scale of the priors in `ALL`."""
    frame = table(likelihood, tasks, rows)
    frame = frame.assign(a=(frame.a - 50) / 10, b=frame.b * 7)
    return frame.assign(y=(frame.y - 20) / 3) if likelihood == "linear" else frame


@pytest.mark.parametrize("likelihood", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize("name", FLAT)
def test_a_certificate_is_above_the_log_loss_by_monte_carlo(name, likelihood):
    frame, prior = plain(likelihood), ALL[name]
    found = tb.certify(prior, tasks_of(frame), likelihood)
    weights = prior.sample((40_000, 3), torch.Generator().manual_seed(0)).double().numpy()
    for bound, (x, y) in zip(found.per_task, designs(frame, "shop", "y", ["a", "b"]), strict=True):
        if likelihood == "linear":
            chances = stats.norm.pdf(y, weights @ x.T).prod(1)
        else:
            chances = np.exp(-row_losses(likelihood, x, y, weights))
        truth, error = -np.log(chances.mean()), 5 * stats.sem(chances) / chances.mean()
        assert truth - error < bound < truth + error + (0 if found.exact else 2)


@pytest.mark.parametrize("name", [x for x in FLAT if "per feature" not in x])
def test_a_fit_improves_on_its_start_and_keeps_its_family(name):
    frame = plain("linear", 12, (5, 9))
    start = ALL[name]._map(lambda _, x, field: 3 * x if field.units == "scale" else x)
    result = tb.fit(tasks_of(frame), "linear", prior=start, max_steps=8)
    assert (type(result.prior), result.fallback, result.units) == (type(start), 0, "table")
    again, before = (
        tb.certify(prior, tasks_of(frame), tb.Linear(result.noise))
        for prior in (result.prior, start)
    )
    assert result.log_loss == pytest.approx(again.log_loss, abs=1e-5)
    assert result.log_loss < before.log_loss
    posterior = result.posterior(frame[frame.shop == 0])
    low, high = posterior.interval() if name in ("laplace", "mixture") else (-math.inf, math.inf)
    assert ((low < posterior.mean) & (posterior.mean < high)).all()


def test_a_family_of_ones_own_reaches_the_marginal_likelihood_and_is_stored():
    frame = plain("linear", 20, (5, 9))
    tasks = list(designs(frame, "shop", "y", ["a", "b"]))

    def loss(x):
        return sum(linear_loss(*t, np.zeros(3), np.eye(3) * x[0] ** 2, x[1]) for t in tasks)

    best = optimize.minimize(loss, [1.0, 1.0], method="Nelder-Mead", tol=1e-7)
    result = tb.fit(tasks_of(frame), "linear", prior=OwnGaussian(5.0), run="r")
    assert [result.prior.scale.item(), result.noise] == pytest.approx(abs(best.x), rel=1e-3)
    assert tb.certify("r", frame).log_loss == pytest.approx(best.fun, abs=1e-5)
    assert tb.Fitted.load("r").coefficients["a"]["standard_error"] is None


def test_a_frozen_field_stays_and_a_wrong_shape_is_refused():
    tasks = tasks_of(plain("logistic", 12))
    result = tb.fit(tasks, "logistic", prior=tb.Laplace(0.3, torch.zeros(3)), freeze="scale")
    assert result.prior.scale.item() == pytest.approx(0.3)
    assert result.prior.loc.abs().max() > 0.05
    with pytest.raises(ValueError, match="3 weights, intercept, a, b"):
        tb.fit(tasks, "logistic", prior=tb.Laplace(torch.ones(5)))
    with pytest.raises(ValueError, match="needs a likelihood"):
        tb.certify(tb.Laplace(1.0), tasks)


def test_a_hierarchical_prior_matches_a_dense_covariance():
    frame = plain("linear", 12)
    prior = tb.HierarchicalGaussian([0.7, 0.4, 0.3], [[0, 0, 1]])
    found = tb.certify(prior, tasks_of(frame, task="region/shop"), tb.Linear(0.5))
    x, region, shop = np.c_[np.ones(len(frame)), frame[["a", "b"]]], *frame.to_numpy().T[:2]
    shared = 0.49 + 0.16 * (region[:, None] == region) + 0.09 * (shop[:, None] == shop)
    dense = stats.multivariate_normal(cov=x @ x.T * shared + 0.25 * np.eye(len(x)))
    assert found.log_loss == pytest.approx(-dense.logpdf(frame.y), abs=1e-7)


@pytest.fixture(scope="module")
def sparse():
    random = np.random.default_rng(0)
    effects = random.normal(0, 3, (5000, 1)) * (random.random((5000, 1)) < 0.1)
    return effects, random.normal(effects)


def test_spike_and_slab_recovers_sparse_effects(sparse):
    (effects, seen), errors = sparse, []
    tasks = tb.Tasks.from_coefficients(seen, standard_errors=np.ones_like(seen))
    for prior in tb.Gaussian(1.0), tb.SpikeAndSlab(0.5, 1.0):
        result = tb.fit(tasks, "linear", prior=prior)
        errors.append(np.sqrt(np.mean((result.posterior(tasks).mean.numpy() - effects) ** 2)))
    assert result.warnings == ()
    assert errors == pytest.approx([0.68, 0.46], abs=0.03)
    spike, slab = result.prior.spike.item(), math.hypot(1, result.prior.scale.item())
    density = spike * stats.norm.pdf(seen) + (1 - spike) * stats.norm.pdf(seen, 0, slab)
    assert result.log_loss == pytest.approx(-np.log(density).sum(), abs=1e-6)


@pytest.mark.parametrize("name", ["laplace", "horseshoe", "scale-mixture"])
def test_estimates_get_their_exact_posterior(name):
    prior, seen, error = ALL[name], np.array([[0.0], [0.7], [-2.5], [9.0]]), 0.8
    tasks = tb.Tasks.from_coefficients(seen, standard_errors=np.full_like(seen, error))
    frozen = [field for field, _, _ in prior._hyperparameters()][1:]
    result = tb.fit(tasks, "linear", prior=prior, freeze=frozen)
    found, posterior = tb.certify(result, tasks), result.posterior(tasks)
    # Each family as a mixture of Gaussians, over the log of their deviation.
    logs, prior = np.linspace(-25, 25, 20_001), result.prior
    if name == "scale-mixture":
        scales, masses = prior.scales.numpy(), prior.weights.numpy()
    else:
        scales, square = prior.scale.item() * np.exp(logs), np.exp(2 * logs)
        masses = square * np.exp(-square / 2) if name == "laplace" else 1 / np.cosh(logs)
    joint = masses / masses.sum() * stats.norm.pdf(seen, 0, np.hypot(scales, error))
    mean = (joint * seen * scales**2 / (scales**2 + error**2)).sum(1) / joint.sum(1)
    assert found.exact
    np.testing.assert_allclose(found.per_task, -np.log(joint.sum(1)), atol=1e-6)
    np.testing.assert_allclose(posterior.mean[:, 0], mean, atol=1e-6)


@pytest.mark.parametrize("prior", ["spike-and-slab", "scale-mixture", "low-rank-gaussian"])
def test_the_command_takes_every_family(prior, capsys):
    plain("linear", 10).to_csv("t.csv", index=False)
    line = f"t.csv --task shop --target y --features a --covariance scalar --prior {prior}"
    result = run_json(capsys, "fit", *line.split(), "--max-steps", 6, "--run", "r")
    assert tb.load_prior("r").components[0].family == prior
    assert run_json(capsys, "certify", "r", "t.csv")["log_loss"] == pytest.approx(
        result["log_loss"]
    )
    assert prior != "spike-and-slab" or run(capsys, "report", "r")[0] == 0


def test_a_prior_can_be_compared():
    found = tb.compare(
        tasks_of(plain("linear", 24, (8, 12))), "linear", prior=ALL["laplace"], folds=2
    )
    losses = {entry["name"]: entry["log_loss"] for entry in found.results}
    assert losses["fitted"] < min(losses["complete pooling"], losses["N(0, 2.5²)"])


def test_a_separable_softmax_under_laplace_is_never_below_the_truth():
    x = np.random.default_rng(3).normal(size=400)
    frame = pd.DataFrame({"shop": np.arange(400) // 8, "a": x, "y": np.digitize(x, [-0.5, 0.5])})
    loc = torch.tensor([[0.0, -30], [15, 0], [0, 30]])
    prior = tb.Laplace(torch.tensor([[1e-6, 9.0], [4.0, 1e-7], [1e-5, 20.0]]), loc)
    found = tb.certify(prior, tasks_of(frame, features=["a"]), "softmax").per_task
    weights = prior.sample((4000, 3, 2), torch.Generator().manual_seed(0)).double().flatten(1)
    for bound, task in zip(found, designs(frame, "shop", "y", ["a"]), strict=True):
        chances = np.exp(-row_losses("softmax", *task, weights.numpy()))
        assert bound >= max(0, -np.log(chances.mean() + 5 * stats.sem(chances)))


def test_the_better_of_two_optima_is_found():
    seen = np.r_[np.tile([0.02, -0.02, 0.0], 4), np.tile([2.0, -2.0], 3)]
    errors, spreads = np.r_[[0.02] * 12, [0.5] * 6], np.logspace(-5, 1, 20_000)[:, None]
    profile = -stats.norm.logpdf(seen, 0, np.hypot(errors, spreads)).sum(1)
    assert (np.diff(np.sign(np.diff(profile))) < 0).any()  # a ridge between two basins
    tasks = tb.Tasks.from_coefficients(seen[:, None], standard_errors=errors[:, None])
    assert tb.fit(tasks, "linear", fallback=0).log_loss == pytest.approx(profile.min(), abs=1e-4)


def test_an_optimum_at_infinite_spread_is_not_called_converged():
    frame = table("logistic", 16, (20, 21))
    result = fitted(frame.assign(y=frame.shop % 2), "logistic", features=[])
    assert not result.converged
    assert "separable" in result.message


def test_noise_a_millionth_of_the_spread():
    random = np.random.default_rng(0)
    y = random.normal(random.normal(size=(12, 1)), 1e-6, (12, 5))
    within, between = y.var(1, ddof=1).mean(), 5 * y.mean(1).var()
    best = (48 * np.log(within) + 12 * np.log(between) + 60 * np.log(2 * np.pi * np.e)) / 2
    frame = pd.DataFrame({"shop": np.arange(60) // 5, "y": y.ravel()})
    assert fitted(frame, features=[]).log_loss == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("likelihood", [tb.Linear(0.5), tb.Logistic(), tb.Poisson(), tb.Softmax()])
def test_likelihoods_score_and_sample_as_scipy_does(likelihood):
    eta = torch.tensor([0.4, -1.0, 1.2][: 3 if likelihood.name == "softmax" else 1]).double()
    truth = {
        "linear": stats.norm(0.4, 0.5),
        "logistic": stats.bernoulli(special.expit(eta[0].item())),
        "poisson": stats.poisson(math.exp(eta[0])),
        "softmax": stats.rv_discrete(values=(range(len(eta)), special.softmax(eta.numpy()))),
    }[likelihood.name]
    y = likelihood.sample(eta.expand(4000, -1), torch.Generator().manual_seed(0))
    expected = truth.logpdf(y) if likelihood.name == "linear" else truth.logpmf(y)
    np.testing.assert_allclose(likelihood.log_prob(y, eta.expand(4000, -1)), expected, atol=1e-7)
    assert [y.mean(), y.std()] == pytest.approx([truth.mean(), truth.std()], abs=0.06)


def test_a_new_likelihood_needs_three_methods(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Unit(base.Likelihood):
        name = "unit"

        def log_prob(self, y, eta):
            return torch.distributions.Normal(eta[..., 0], 1.0).log_prob(y)

        def sample(self, eta, generator=None):
            return torch.normal(eta[..., 0], 1.0, generator=generator)

        def _curvature(self):
            return torch.ones((), dtype=torch.float64)

    monkeypatch.setitem(base.LIKELIHOODS, "unit", Unit)
    frame = plain("linear", 20, (5, 9))
    result = fitted(frame, "unit", features=["a"])
    loc, covariance = result.loc.numpy(), result.covariance.numpy()
    dense = sum(linear_loss(*t, loc, covariance, 1) for t in designs(frame, "shop", "y", ["a"]))
    assert result.log_loss == pytest.approx(dense, abs=1e-6)
    guess = result.predict(pd.DataFrame({"a": [0.0]}))
    assert guess.mean.item() == pytest.approx(loc[0], abs=0.15)
    low, high = guess.interval(0.68)
    assert (high - low).item() / 2 == pytest.approx(math.sqrt(1 + covariance[0, 0]), rel=0.2)
