"""Optional: scripts/test_exports.sh installs these libraries."""

import numpy as np
import pytest
import torch
from scipy import stats

from tests.export.cases import (
    CASES,
    HORSESHOE,
    LOW_RANK,
    NON_CENTERED,
    SPIKE_AND_SLAB,
    WRAPPED,
    assert_same_law,
)

LATENT = {"horseshoe": HORSESHOE, "spike-and-slab": SPIKE_AND_SLAB}
WITH_DENSITY = CASES | {"low rank": LOW_RANK}


def latent_density(values):
    unit = stats.norm.logpdf(values["unit"]).sum()
    if "local" in values:
        return unit + stats.halfcauchy.logpdf(values["local"]).sum()
    return unit + stats.bernoulli(0.3).logpmf(values["kept"]).sum()


@pytest.mark.parametrize("name", [*WITH_DENSITY, "wrapped"])
def test_pyro(name):
    pyro, case = pytest.importorskip("pyro"), WITH_DENSITY.get(name, WRAPPED)
    prior = case.run("pyro")["prior"]
    found = prior.log_prob(torch.from_numpy(case.points()))
    np.testing.assert_allclose(found, case.expected(), rtol=1e-12)
    assert_same_law(prior.sample((4000,)), case)
    kernel = pyro.infer.NUTS(lambda: pyro.sample("theta", prior), max_tree_depth=2)
    chain = pyro.infer.MCMC(kernel, 2, 2, disable_progbar=True)
    chain.run()
    assert chain.get_samples()["theta"].shape == (2, *case.event)


@pytest.mark.parametrize("name", LATENT)
def test_pyro_with_latent_variables(name):
    pyro = pytest.importorskip("pyro")
    prior = LATENT[name].run("pyro")["prior"]
    trace = pyro.poutine.trace(prior).get_trace()
    values = {site: trace.nodes[site]["value"].numpy() for site in trace.stochastic_nodes}
    assert float(trace.log_prob_sum()) == pytest.approx(latent_density(values), rel=1e-12)
    with pyro.plate("draws", 4000):
        assert_same_law(prior(), LATENT[name])


@pytest.mark.parametrize("name", WITH_DENSITY)
def test_numpyro(name, numpyro):
    from jax import random

    case = WITH_DENSITY[name]
    prior = case.run("numpyro")["prior"]
    np.testing.assert_allclose(prior.log_prob(case.points()), case.expected(), rtol=1e-12)
    assert_same_law(prior.sample(random.key(0), (4000,)), case)
    start = numpyro.infer.util.initialize_model(random.key(0), lambda: numpyro.sample("w", prior))
    assert start.param_info.z_grad["w"].shape == case.event


@pytest.mark.parametrize("name", LATENT)
def test_numpyro_with_latent_variables(name, numpyro):
    from jax import random

    prior = LATENT[name].run("numpyro")["prior"]
    draws = numpyro.infer.Predictive(prior, num_samples=4000)(random.key(0))
    assert_same_law(draws.pop("theta"), LATENT[name])
    values = {site: value[0] for site, value in draws.items()}
    found = numpyro.infer.util.log_density(prior, (), {}, values)[0]
    assert float(found) == pytest.approx(latent_density(values), rel=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_pymc(name):
    pytest.importorskip("pymc")
    case = CASES[name]
    model = case.run("pymc")["model"]
    log_density, (variable,) = model.compile_logp(mode="FAST_COMPILE"), model.value_vars
    points = case.points() if variable.name == "theta" else case.points().swapaxes(1, 2)
    found = [log_density({variable.name: point}) for point in points]
    np.testing.assert_allclose(found, case.expected(), rtol=1e-12)


@pytest.mark.parametrize("name", LATENT)
def test_pymc_with_latent_variables(name):
    pymc = pytest.importorskip("pymc")
    prior = LATENT[name].run("pymc")["prior"]
    assert_same_law(pymc.draw(prior, 4000, random_seed=0, mode="FAST_COMPILE"), LATENT[name])


@pytest.mark.parametrize("name", NON_CENTERED)
def test_pymc_non_centered(name):
    pymc, case = pytest.importorskip("pymc"), NON_CENTERED[name]
    names = case.run("pymc")
    assert all(variable.name.startswith("unit") for variable in names["model"].free_RVs)
    assert_same_law(pymc.draw(names["prior"], 4000, random_seed=0, mode="FAST_COMPILE"), case)


@pytest.mark.parametrize("name", NON_CENTERED)
def test_numpyro_non_centered(name, numpyro):
    from jax import random

    model = NON_CENTERED[name].run("numpyro")["sample_theta"]
    draws = numpyro.infer.Predictive(model, num_samples=4000)(random.key(0))
    assert_same_law(draws["theta"], NON_CENTERED[name])
