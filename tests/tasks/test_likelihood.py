"""Estimates and posteriors against the marginal likelihood, integrated on plain grids."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import torchbounds as tb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Z = np.linspace(-7, 7, 281)
LOG_MASS = special.log_softmax(-(Z**2) / 2)


def fit(formula, frame, likelihood, **options):
    return tb.fit(tb.Tasks.from_formula(formula, frame), likelihood, **options)


def log_prob(likelihood, y, eta):
    if likelihood == "logistic":
        return y * eta - np.logaddexp(0, eta)
    return y * eta - np.exp(eta) - special.gammaln(y + 1)


def draw(likelihood, eta, random):
    if likelihood == "logistic":
        return 1 * (random.random(eta.shape) < special.expit(eta))
    return random.poisson(np.exp(eta))


@pytest.mark.parametrize(
    ("likelihood", "rows", "spread"),
    [("logistic", 2, 2.5), ("logistic", 3, 7), ("poisson", 2, 1.2)],
)
def test_short_tasks_get_the_maximum_likelihood_and_a_valid_bound(likelihood, rows, spread):
    random, x = np.random.default_rng(1), np.arange(rows) % 2
    y = draw(likelihood, -1.5 + x + spread * random.normal(size=(600, 1)), random)
    patterns, counts = np.unique(y, axis=0, return_counts=True)

    def loss(p):
        each = log_prob(likelihood, patterns[..., None], (p[0] + p[1] * x)[:, None] + p[2] * Z)
        return -counts @ special.logsumexp(each.sum(1) + LOG_MASS, axis=1)

    best = optimize.minimize(loss, [-1, 1, spread], method="Nelder-Mead", tol=1e-7)
    frame = {"y": y.ravel(), "x": np.tile(x, 600), "g": np.repeat(np.arange(600), rows)}
    result = fit("y ~ x + (1 | g)", frame, likelihood)
    found = result.spreads["g"]["intercept"]
    assert result.converged
    assert_allclose([*result.loc, found["estimate"]], best.x, rtol=5e-3)
    assert result.log_loss >= loss([*result.loc.numpy(), found["estimate"]])
    for end in found["low"], found["high"]:
        held = optimize.minimize(lambda p, end=end: loss([*p, end]), best.x[:2])
        assert 2 * (held.fun - best.fun) == pytest.approx(3.84, abs=0.25)


def test_nested_intercepts_get_the_maximum_likelihood():
    random, z, log_mass = np.random.default_rng(2), Z[::5], special.log_softmax(-(Z[::5] ** 2) / 2)
    eta = 0.5 + 1.5 * random.normal(size=(150, 1)) + 2 * random.normal(size=(150, 3))
    y = draw("logistic", np.repeat(eta[..., None], 2, 2), random)

    def loss(p):
        eta = p[0] + p[1] * z[:, None] + p[2] * z
        by_count = [k * eta - 2 * np.logaddexp(0, eta) + log_mass for k in range(3)]
        inner = special.logsumexp(by_count, axis=2)[y.sum(2)]
        return -special.logsumexp(inner.sum(1) + log_mass, axis=1).sum()

    best = optimize.minimize(loss, [0.5, 1.5, 2]).x
    frame = {"y": y.ravel(), "a": np.arange(900) // 6, "b": np.arange(900) // 2}
    result = fit("y ~ 1 + (1 | a/b)", frame, "logistic")
    spreads = [float(x.sqrt()) for x in result.level_covariances.values()]
    assert_allclose([*result.loc, *spreads], best, rtol=5e-3)


def test_four_varying_weights_are_estimated_without_a_grid():
    """Each weight has two rows to itself, so the likelihood is a product of four."""
    random = np.random.default_rng(3)
    y = draw("logistic", np.repeat(0.7 + 2 * random.normal(size=(400, 4, 1)), 2, 2), random)

    def loss(p, counts):
        each = np.arange(3)[:, None] * (p[0] + p[1] * Z) - 2 * np.logaddexp(0, p[0] + p[1] * Z)
        return -counts @ special.logsumexp(each + LOG_MASS, axis=1)

    best = [optimize.minimize(loss, [0, 2], (np.bincount(own),)).x for own in y.sum(2).T]
    frame = {"y": y.ravel(), "k": np.arange(3200) // 2 % 4, "g": np.arange(3200) // 8}
    result = fit("y ~ 0 + factor(k) + (0 + factor(k) || g)", frame, "logistic")
    found = np.c_[result.loc[1:], result.covariance.diagonal()[1:].sqrt()]
    assert_allclose(found, best, rtol=0.03)


def test_tasks_that_are_all_alike_within_are_called_separable():
    frame = {"g": np.arange(300) // 3, "y": np.arange(300) // 3 % 3 == 0}
    assert "separable" in fit("y ~ 1 + (1 | g)", frame, "logistic").message


@pytest.mark.parametrize("likelihood", ["linear", "logistic"])
@pytest.mark.parametrize("groups", ["g", "a/g"])
def test_many_shared_effects_give_what_dense_algebra_gives(likelihood, groups, monkeypatch):
    random, g = np.random.default_rng(0), np.arange(600) // 20
    eta = random.normal(size=30)[g] + random.normal(size=10)[g // 3]
    y = eta + random.normal(size=600) if likelihood == "linear" else draw(likelihood, eta, random)
    frame = pd.DataFrame({"g": g, "a": g // 3, "k": random.integers(0, 17, 600), "y": y})

    def answers():
        result = fit(f"y ~ factor(k) + (1 | {groups})", frame, likelihood)
        errors = [x["standard_error"] for x in result.coefficients.values()]
        found = result.predict(frame[:40])
        return np.r_[result.log_loss, result.loc, errors, found.mean, found.deviation]

    quick = answers()
    monkeypatch.setattr("torchbounds.inference.few_varying._FEWEST_WEIGHTS", 1000)
    assert_allclose(quick, answers(), atol=2e-4)


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_a_softmax_whose_tasks_do_not_differ_gives_the_pooled_fit(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=2000)
    y = (0.5 * x[:, None] * [0, 1, -1] + random.gumbel(size=(2000, 3))).argmax(1)
    result = fit("y ~ x + (1 | g)", {"g": np.arange(2000) // 100, "x": x, "y": y}, "softmax")

    def loss(p):
        logits = np.c_[0 * x, p[:2] + p[2:] * x[:, None]]
        return -special.log_softmax(logits, 1)[np.arange(2000), y].sum()

    assert result.converged
    assert result.covariance.abs().max() < 1
    assert -2 < result.log_loss - optimize.minimize(loss, np.zeros(4)).fun < 0.01


def estimates(values, errors):
    return tb.Tasks.from_coefficients(np.c_[values], standard_errors=np.c_[errors])


@pytest.mark.parametrize(("df", "value", "error"), [(8, 900, 80), (60, 500, 12), (3, 1e7, 1e3)])
def test_a_student_t_finds_an_outliers_mode(df, value, error):
    precision = np.exp(np.arange(-60, 10, 0.01))
    terms = stats.gamma.logpdf(precision, df / 2, scale=2 / df) + np.log(precision * 0.01)
    terms += stats.norm.logpdf(value, 0, np.sqrt(1 / precision + error**2))
    found = tb.certify(tb.StudentT(float(df), 1.0), estimates([value], [error]))
    assert found.exact
    assert 0 <= found.log_loss + special.logsumexp(terms) + 1e-9 < 1e-4


@pytest.mark.parametrize("family", ["student-t", "laplace"])
def test_a_standard_error_is_the_familys_own(family):
    shape = stats.t(2.5) if family == "student-t" else stats.laplace()
    frame = {"y": shape.ppf((np.arange(300) + 0.5) / 300), "se": np.full(300, 0.01)}
    tasks = tb.Tasks.from_formula("y ~ 1", frame, standard_error="se")
    found = tb.fit(tasks, "linear", prior=family).coefficients["intercept"]["standard_error"]
    information = 3.5 / 5.5 if family == "student-t" else 1.0
    assert found == pytest.approx((300 * information) ** -0.5, rel=0.06)


@pytest.mark.parametrize(
    ("prior", "weights", "scales"),
    [
        (tb.ScaleMixture([0.75, 0.25], [0.0625, 2.0]), [0.75, 0.25], [0.0625, 2.0]),
        (tb.SpikeAndSlab(0.75, 2.0), [0.75, 0.25], [0.0, 2.0]),
    ],
)
def test_a_few_sparse_weights_are_summed_exactly(prior, weights, scales):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(5, 2)), random.normal(size=5)
    design, mass = np.c_[np.ones(5), x], 0
    for picks in map(list, itertools.product(range(2), repeat=3)):
        covariance = design * np.square(scales)[picks] @ design.T + np.eye(5)
        mass += np.prod(np.array(weights)[picks]) * stats.multivariate_normal.pdf(
            y, None, covariance
        )
    found = tb.certify(prior, tb.Tasks.from_arrays(x, y, np.zeros(5)), tb.Linear(1.0))
    assert found.exact
    assert found.log_loss == pytest.approx(-np.log(mass), abs=1e-7)


@pytest.mark.parametrize(
    "prior", [tb.SpikeAndSlab(0.875, 3.0), tb.Laplace(0.5), tb.Horseshoe(0.25)], ids=repr
)
def test_sparse_intervals_are_the_posteriors_own_quantiles(prior):
    values, grid = np.array([0.3, 2.0, 2.8, 6.0]), (np.arange(-6000, 6000) + 0.5) / 500
    tasks = estimates(values, np.ones(4))
    frozen = ["scale", "spike"] if prior.family == "spike-and-slab" else ["scale"]
    found = tb.fit(tasks, "linear", prior=prior, freeze=frozen).posterior(tasks).interval()
    mass = prior.log_prob(torch.from_numpy(grid)[:, None]).exp().numpy() / 500
    mass[6000] += 0.875 * (prior.family == "spike-and-slab")
    passed = np.cumsum(mass * stats.norm.pdf(values[:, None] - grid), axis=1)
    expected = [grid[(passed < x * passed[:, -1:]).sum(1)] for x in (0.025, 0.975)]
    assert_allclose(np.squeeze(found), expected, atol=0.01)


def test_a_named_spike_is_at_zero_in_the_tables_units():
    random, g = np.random.default_rng(0), np.arange(1800) // 6
    weights = (random.random((300, 2)) < 0.25) * random.normal(4, 1, (300, 2))
    x = 1 + random.normal(size=1800)
    frame = {
        "g": g,
        "x": x,
        "y": weights[g, 0] + weights[g, 1] * x + 0.3 * random.normal(size=1800),
    }
    result = fit("y ~ x + (1 + x || g)", frame, "linear", prior="spike-and-slab")
    assert np.abs(result.posterior(frame).mean.numpy()[weights == 0]).mean() < 0.02
