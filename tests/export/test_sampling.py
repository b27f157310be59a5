"""Optional: each Python library samples a fit's export. scripts/test_exports.sh installs them."""

import numpy as np
import pytest
import torch
from scipy import stats

from tests.export.fits import CONTINUOUS, FITS, FORMULAS

ONE_TASK = ["singular", "fallback", "wide fallback", "student-t"]
QUIET = {"random_seed": 0, "chains": 2, "cores": 1, "progressbar": False, "draws": 2000}
QUIET |= {"compute_convergence_checks": False}


@pytest.fixture
def pymc():
    return pytest.importorskip("pymc")


def numpyro_draws(numpyro, model):
    from jax import random

    chain = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=1000, num_samples=20_000, progress_bar=False
    )
    chain.run(random.key(0))
    return np.asarray(chain.get_samples()["theta"])


def pyro_draws(pyro, model):
    chain = pyro.infer.MCMC(pyro.infer.NUTS(model), 2000, 300, disable_progbar=True)
    chain.run()
    return pyro.infer.Predictive(model, chain.get_samples(), return_sites=["theta"])()["theta"]


@pytest.mark.parametrize("name", FITS)
def test_pymc_model(name, pymc):
    fit = FITS[name]
    theta = pymc.sample(model=fit.run("pymc", True)["regression"](fit.new), **QUIET).posterior.theta
    assert list(theta.task) == fit.fitted.posterior(fit.new).names
    fit.assert_sampled(theta, fit.new)


@pytest.mark.parametrize("name", ONE_TASK)
def test_pymc_prior(name, pymc):
    fit = FITS[name]
    (x, y, to_table), names = fit.in_its_units(fit.one), fit.run("pymc")
    with names["model"]:
        pymc.Normal("y", x @ names["prior"], names["noise"], observed=y)
        fit.assert_sampled(to_table(pymc.sample(**QUIET).posterior.theta.to_numpy()), fit.one)


@pytest.mark.parametrize("name", ["fallback", "wide fallback"])
def test_pymc_prior_predictive_draws_see_the_fallback(name, pymc):
    fit = FITS[name]
    theirs = pymc.draw(fit.run("pymc")["prior"], 4000, random_seed=0)
    ours = fit.fitted.prior.sample((4000, 3)).numpy()
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4


@pytest.mark.parametrize("name", CONTINUOUS)
def test_numpyro_model(name, numpyro):
    fit = FITS[name]
    model = fit.run("numpyro", True)["regression"](fit.new)
    fit.assert_sampled(numpyro_draws(numpyro, model), fit.new)


@pytest.mark.parametrize("name", ONE_TASK)
def test_numpyro_prior(name, numpyro):
    fit = FITS[name]
    (x, y, to_table), names = fit.in_its_units(fit.one), fit.run("numpyro")

    def model():
        law = numpyro.distributions.Normal(x @ names["sample_theta"](), names["sample_noise"]())
        numpyro.sample("y", law, obs=y)

    fit.assert_sampled(to_table(numpyro_draws(numpyro, model)), fit.one)


@pytest.mark.parametrize("name", ["nested fallback", "student-t", "scale-mixture", "rates"])
def test_pyro_model(name):
    pyro, fit = pytest.importorskip("pyro"), FITS[name]
    fit.assert_sampled(pyro_draws(pyro, fit.run("pyro", True)["regression"](fit.new)), fit.new)


def test_pyro_prior():
    pyro, fit = pytest.importorskip("pyro"), FITS["singular"]
    (x, y, _), names = fit.in_its_units(fit.one), fit.run("pyro")

    def model():
        eta = torch.tensor(x) @ names["sample_theta"]()
        law = pyro.distributions.Normal(eta, names["sample_noise"]()).to_event(1)
        pyro.sample("y", law, obs=torch.tensor(y))

    fit.assert_sampled(pyro_draws(pyro, model), fit.one)


@pytest.mark.parametrize(
    "name", ["singular", "noise", "nested fallback", "given laplace", *FORMULAS]
)
def test_bambi(name):
    """The weights are put together from Bambi's own terms, as its predictions are."""
    pytest.importorskip("bambi")
    fit = FITS[name]
    names = fit.run("bambi")
    draws = names["regression"](fit.new).fit(**QUIET).posterior
    weights, tasks = [], np.zeros(len(fit.fitted.posterior(fit.new).names))
    for term in names["terms"]:
        by_task = draws.get(f"{term.replace('Intercept', '1')}|{names['group']}", tasks)
        weights.append(draws[term].to_numpy()[..., None] + np.asarray(by_task))
    fit.assert_sampled(np.stack(weights, -1), fit.new)


def test_bambi_refuses_a_softmax():
    pytest.importorskip("bambi")
    with pytest.raises(ValueError, match="reference class"):
        FITS["softmax"].code("bambi")


def test_bambi_with_one_task_has_the_names_that_bambi_builds():
    bambi, arviz, fit = *map(pytest.importorskip, ["bambi", "arviz"]), FITS["singular"]
    own = bambi.Model(
        "y ~ a + sector", fit.table().assign(sector=lambda x: x.sector.cat.as_ordered())
    )
    own.build()
    draws = own.prior_predictive(4, var_names=["Intercept", "a", "sector"])
    built = arviz.summary(
        draws, group="prior", var_names=["Intercept", "a", "sector"], kind="stats"
    )
    model = fit.run("bambi")["regression"](fit.one.drop(columns="shop"))
    draws = model.fit(**QUIET)
    theta = np.stack([draws.posterior[name] for name in built.index], -1)
    fit.assert_sampled(theta, fit.one)
    model.predict(draws)
    np.testing.assert_allclose(draws.posterior.mu, theta @ fit.inputs(fit.one).T)
