"""A fit's export is the fitted model. Integrating its density shows that without a sampler."""

import math
import sys
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions

import torchbounds as tb
from tests.export.fits import FITS, Fit, flat_slopes, study, tilted
from tests.tasks import samples
from torchbounds.export.targets import TARGETS, export
from torchbounds.runs.stored import Stored


class Trace:
    """The part of Pyro that the code uses, to give the log density at chosen latent values."""

    def __init__(self, monkeypatch):
        module = types.SimpleNamespace(sample=self.sample, factor=self.factor)
        module.deterministic, module.distributions = self.deterministic, distributions
        monkeypatch.setitem(sys.modules, "pyro", module)
        monkeypatch.setitem(sys.modules, "pyro.distributions", distributions)
        monkeypatch.setattr(distributions.Distribution, "_validate_args", False)
        monkeypatch.setattr(distributions.Distribution, "to_event", lambda law, _: law, False)

    def sample(self, name, law, obs=None):
        if name == "choice" and isinstance(law, distributions.Uniform):
            return law.mean
        if obs is None:
            count = law.batch_shape.numel()
            obs = self.latent[self.used : self.used + count].reshape(law.batch_shape)
            self.used += count
        self.factor(name, law.log_prob(obs).sum())
        return obs

    def factor(self, name, value):
        self.total = self.total + value

    def deterministic(self, name, value):
        self.values[name] = value
        return value

    def __call__(self, model, latent):
        self.latent, self.used, self.total, self.values = latent, 0, 0.0, {}
        model()
        return self.total, self.values["theta"]

    def size(self, model):
        self(model, torch.zeros(1000).double())
        return self.used

    def on_a_grid(self, model, *axes):
        """The log of the density's integral, and the mean of θ."""
        points = torch.cartesian_prod(*axes)
        heights, theta = torch.vmap(lambda point: self(model, point))(points)
        cell = sum(math.log(axis[1] - axis[0]) for axis in axes)
        mean = torch.tensordot(heights.softmax(0), theta, 1)
        return float(heights.logsumexp(0)) + cell, mean


@pytest.fixture
def trace(monkeypatch):
    return Trace(monkeypatch)


def axis(reach, count):
    return torch.linspace(-reach, reach, count, dtype=torch.float64)


def assert_gaussian_posterior(trace, fit):
    """The log density is quadratic, so its gradient and Hessian give the posterior."""
    model = fit.run("pyro", model=True)["regression"](fit.new)
    zero = torch.zeros(trace.size(model)).double()
    gradient, slope = torch.autograd.functional.jacobian(lambda z: trace(model, z), zero)
    covariance = -torch.autograd.functional.hessian(lambda z: trace(model, z)[0], zero).inverse()
    expected = fit.fitted.posterior(fit.new)
    height, mean = trace(model, covariance @ gradient)
    np.testing.assert_allclose(mean, expected.mean, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(slope @ covariance @ slope.mT, expected.covariance, 1e-6, 1e-12)
    evidence = height + (2 * math.pi * covariance).logdet() / 2
    assert float(-evidence) == pytest.approx(tb.certify(fit.fitted, fit.new).log_loss, rel=1e-8)


@pytest.mark.parametrize("name", ["singular", "nested", "rooted", "formula", "meta-analysis"])
def test_gaussian_models(name, trace):
    assert_gaussian_posterior(trace, FITS[name])


@pytest.mark.parametrize(
    "text",
    [
        "log(y) ~ 0 + sector + scale(a):I(b > 0) + I(-a^2 / 2^-1) + (0 + b | region:shop)",
        "y ~ sqrt(abs(b)) + (1 + sector || region/shop)",
    ],
)
def test_formulas_are_computed_as_the_fit_computed_them(text, trace):
    assert_gaussian_posterior(trace, Fit(study, {"formula": text}))


def test_a_task_covariate_is_shared(trace):
    fit = Fit(
        lambda: flat_slopes().assign(b=lambda rows: rows.shop % 3),
        {"covariance": None, "features": ["b"]},
    )
    assert_gaussian_posterior(trace, fit)
    assert "Every task has the fitted value, for ['b']" in fit.code("stan")
    assert "(1 || shop)" in fit.code("brms", model=True)


@pytest.mark.parametrize(
    ("text", "likelihood", "weights"),
    [
        ("cbind(wins, n - wins) ~ a + (1 | shop)", "logistic", "w"),
        ("I(wins / n) ~ a + (1 | shop)", "logistic", "n"),
        ("deaths ~ a + offset(log(n)) + (1 | shop)", "poisson", "w"),
    ],
)
def test_counts_with_their_trials_offsets_and_weights(text, likelihood, weights, trace):
    """The certificate's Gaussian Q is nearly the posterior, so it is only just above the truth."""
    fit = Fit(study, {"formula": text, "weights": weights}, likelihood=likelihood)
    model = fit.run("pyro", True)["regression"](fit.one)
    points = axis(6, 1001)
    heights = torch.vmap(lambda point: trace(model, point)[0])(points[:, None])
    evidence = float(heights.logsumexp(0) + (points[1] - points[0]).log())
    assert 0 < tb.certify(fit.fitted, fit.one).log_loss + evidence < 0.01


def test_a_weighted_target_of_0_or_1_is_no_share(trace):
    options = {"formula": "I(wins / n) ~ 1 + (1 | shop)", "weights": "w"}
    fit = Fit(lambda: study().assign(w=lambda rows: rows.n), options, likelihood="logistic")
    rows = fit.run("pyro", True)["read"](
        pd.DataFrame({"wins": [0, 4, 3, 1], "n": 4, "w": [0.5, 2.5, 4, 0]})
    )
    assert np.c_[rows.y, rows.trials, rows.weight].tolist() == [[0, 1, 0.5], [1, 1, 2.5], [3, 4, 1]]


ONE_SLOPE = {"features": ["a"], "fallback": 0.1}
THIN = Fit(flat_slopes, ONE_SLOPE, tilted)


@pytest.mark.parametrize("task", [0, 1, 2])
def test_a_singular_prior_and_its_fallback(task, trace):
    """The tasks are typical, on the border between the components, and wild."""
    rows = THIN.new[THIN.new.shop == task]
    expected = tb.certify(THIN.fitted, rows).log_loss
    evidence, _ = trace.on_a_grid(THIN.run("pyro", True)["regression"](rows), *[axis(20, 201)] * 2)
    assert -evidence == pytest.approx(expected, abs=1e-6)

    names, (x, y) = THIN.run("pyro"), map(torch.tensor, THIN.in_its_units(rows)[:2])

    def model():
        law = distributions.Normal(x @ names["sample_theta"](), names["sample_noise"]())
        trace.sample("y", law, y)

    evidence, mean = trace.on_a_grid(model, *[axis(20, 201)] * 2, axis(7, 16))
    assert -evidence == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(mean, THIN.fitted.posterior(rows).mean[0], rtol=1e-6)


def test_noise_per_task_with_a_wide_prior_and_its_fallback(trace):
    options = ONE_SLOPE | {"noise": "per-task", "covariance": "scalar"}
    fit = Fit(lambda: samples.table(tasks=24, rows=(8, 14), spread=0.6), options)
    assert fit.fitted.noise_spread > 0.2
    model = fit.run("pyro", True)["regression"](fit.one)
    evidence, mean = trace.on_a_grid(model, axis(6, 31), *[axis(8, 121)] * 2)
    assert -evidence == pytest.approx(tb.certify(fit.fitted, fit.one).log_loss, abs=1e-4)
    np.testing.assert_allclose(mean, fit.fitted.posterior(fit.one).mean, rtol=1e-3)
    noise = fit.run("torch")["noise_prior"]
    assert (noise.loc.exp(), noise.scale) == pytest.approx(
        (fit.fitted.noise, fit.fitted.noise_spread)
    )


def test_standardized_weights_come_back_in_the_tables_units(trace):
    options = ONE_SLOPE | {"prior": "laplace", "covariance": "diagonal", "max_steps": 3}
    fit = Fit(lambda: samples.table("logistic", tasks=12), options, likelihood="logistic")
    model = fit.run("pyro", True)["regression"](fit.one)
    evidence, mean = trace.on_a_grid(model, *[axis(40, 601)] * 2)
    draws, weights = fit.weighted_draws(fit.one)
    expected = weights @ draws
    deviation = np.sqrt(weights @ (draws - expected) ** 2)
    assert np.abs((mean.numpy() - expected) / deviation).max() < 0.02
    assert 0 < tb.certify(fit.fitted, fit.one).log_loss + evidence < 0.3


def test_shared_effects_beside_a_sparse_prior_and_its_fallback(trace):
    prior = tb.ScaleMixture([0.5, 0.5], [1.0, 3.0])
    options = {"formula": "y ~ a + (1 | shop)", "prior": prior, "freeze": ["scales", "weights"]}
    fit = Fit(study, options | {"fallback": 0.2})
    expected, points = tb.certify(fit.fitted, fit.one).log_loss, axis(12, 2001)[:, None]
    whole, names = fit.run("pyro", True)["regression"](fit.one), fit.run("pyro")
    x, y = map(torch.tensor, fit.in_its_units(fit.one)[:2])

    def with_the_prior_alone():
        trace.sample("y", distributions.Normal(x @ names["prior"](), fit.fitted.noise), y)

    for model in whole, with_the_prior_alone:
        heights, theta = torch.vmap(lambda point, model=model: trace(model, point))(points)
        assert -(heights.logsumexp(0) + math.log(0.012)) == pytest.approx(expected, abs=1e-6)
        mean = torch.tensordot(heights.softmax(0), theta, 1).flatten()
        np.testing.assert_allclose(mean, fit.fitted.posterior(fit.one).mean[0], rtol=1e-6)
    assert "departures from the shared effects" in fit.code("torch")
    assert "vector[2] theta" in fit.code("stan")
    with pytest.raises(ValueError, match="has shared effects"):
        fit.code("sklearn")


def test_new_rows_are_read_as_the_fit_reads_them(trace):
    fit = FITS["singular"]
    read = fit.run("pyro", True)["read"]
    rows = read(pd.concat([fit.new, fit.new[:1].assign(a=np.nan)]))
    assert fit.fitted.features[-1] == "sector=Catholic"
    np.testing.assert_array_equal(rows.x, fit.inputs(fit.new))
    assert rows.names == fit.fitted.posterior(fit.new).names
    assert not read(fit.one.drop(columns="shop")).task.any()
    with pytest.raises(ValueError, match=r"'sector' has \['Private'\]"):
        read(fit.new.assign(sector="Private"))


def test_brms_priors_name_their_coefficients():
    code = FITS["singular"].code("brms")
    assert '"constant(tuned_theta[3])", class = "b", coef = "sectorCatholic"' in code
    assert f'"constant({FITS["singular"].fitted.noise!r})", class = "sigma"' in code


def test_scikit_learn_is_given_the_fitted_noise():
    fit = Fit(flat_slopes, {"prior": tb.Gaussian(1.0), "covariance": None})
    x, y = fit.inputs(fit.one), fit.one.y
    found = fit.run("sklearn")["prior"].fit(x, y).coef_
    np.testing.assert_allclose(found, fit.fitted.posterior(fit.one).mean[0], rtol=1e-8)


REFUSED = {
    "horseshoe": {"torch": "exponential integral"},
    "spike-and-slab": {"torch": "closed form", "stan": "point mass", "brms": "point mass"},
    "rooted": dict.fromkeys(set(TARGETS) - {"bambi"}, "pass --model"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_every_family_is_exported_or_refused(name):
    for target in TARGETS[:-1]:
        if reason := REFUSED.get(name, {}).get(target):
            with pytest.raises(ValueError, match=f"{target} cannot express.*{reason}"):
                FITS[name].code(target)
        elif target not in ("stan", "brms"):
            compile(FITS[name].code(target), target, "exec")
            compile(FITS[name].code(target, model=target != "torch"), target, "exec")
        else:
            assert "theta" in FITS[name].code(target)


def test_brms_has_no_group_level_fallback():
    with pytest.raises(ValueError, match="--fallback 0"):
        THIN.code("brms", model=True)


def test_a_fit_of_coefficients_has_a_prior_but_no_model():
    tasks = tb.Tasks.from_coefficients([[0.2], [0.9], [-0.4], [2.0]], standard_errors=[[0.2]] * 4)
    fitted = tb.fit(tasks, "logistic", covariance="diagonal", run="run")
    names = {}
    exec(export(Stored.read("run"), "torch"), names)
    assert float(names["prior"].log_prob(fitted.loc)) == pytest.approx(
        float(fitted.prior.log_prob(fitted.loc))
    )
    with pytest.raises(ValueError, match="fitted on coefficients"):
        export(Stored.read("run"), "stan", model=True)
