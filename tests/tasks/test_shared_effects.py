"""Shared effects under every prior, against integrals over a plain grid of the departures."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import torchbounds as tb
from tests.tasks.oracles import linear_loss
from tests.tasks.test_any_prior import OwnGaussian

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STEPS = np.linspace(-12, 12, 600)
U = np.sinh(STEPS) / 100  # close together near 0, and far apart in the tails


def log_masses(family):
    """Of the family with unit scale, at the departures U."""
    density = stats.laplace.pdf(U) if family == "laplace" else special.hyperu(1, 1, U**2 / 2)
    widths = np.cosh(STEPS)
    return np.log(density * widths / (density @ widths) + 1e-300)


def fit(formula, frame, likelihood="linear", **options):
    return tb.fit(tb.Tasks.from_formula(formula, frame), likelihood, **options)


def sparse_table(tasks=40, rows=5):
    """Most intercepts are exactly 3, and most slopes of z exactly 0."""
    random, g = np.random.default_rng(0), np.arange(tasks * rows) // rows
    u = (random.random((tasks, 2)) < 0.3) * random.normal(0, 2, (tasks, 2))
    x, z, noise = random.normal([[5], [0], [0]], 1, (3, len(g)))
    y = 3 + u[g, 0] - 0.5 * x + noise / 2
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": y, "both": y + u[g, 1] * z})


def standard_errors(loss, at, step=1e-3):
    moves = step * np.eye(len(at))
    hessian = [
        [loss(at + a + b) - loss(at + a - b) - loss(at - a + b) + loss(at - a - b) for a in moves]
        for b in moves
    ]
    return np.sqrt(np.linalg.inv(np.array(hessian) / (4 * step**2)).diagonal())


def table_of(result):
    return np.array([list(x.values()) for x in result.coefficients.values()], dtype=float).T


def test_a_spike_and_slab_intercept_is_fitted_predicted_stored_and_learned():
    frame = sparse_table()
    result = fit("y ~ x + (1 | g)", frame, prior="spike-and-slab", run="r")
    x, y = frame.x.to_numpy().reshape(40, 5), frame.y.to_numpy().reshape(40, 5)

    def parts(p):
        """Each task's log mass in the spike and in the slab, and its departure in the slab."""
        residuals, spike, slab, noise = y - p[0] - p[1] * x, special.expit(p[2]), *np.exp(p[3:])
        laws = (stats.multivariate_normal(cov=noise**2 * np.eye(5) + v) for v in (0, slab**2))
        masses = np.log([[spike], [1 - spike]]) + [law.logpdf(residuals) for law in laws]
        return masses, residuals.sum(1) / (5 + (noise / slab) ** 2)

    def loss(p):
        return -special.logsumexp(parts(p)[0], 0).sum()

    best = optimize.minimize(loss, [3, -0.5, 0, 0, -1])
    estimates, errors = table_of(result)
    assert result.log_loss == pytest.approx(best.fun, abs=1e-5)
    assert_allclose(estimates, best.x[:2], atol=1e-4)
    assert_allclose(errors, standard_errors(loss, best.x)[:2], rtol=0.03)
    assert result.prior.spike.item() == pytest.approx(special.expit(best.x[2]), abs=1e-3)

    masses, in_the_slab = parts(best.x)
    intercepts = best.x[0] + special.softmax(masses, 0)[1] * in_the_slab
    stored = tb.Fitted.load("r")
    assert_allclose(stored.posterior(frame).mean[:, 0], intercepts, atol=1e-3)
    assert_allclose(
        stored.predict(frame).mean, intercepts[frame.g] + best.x[1] * frame.x, atol=1e-3
    )
    low, high = stored.posterior(frame).interval()
    assert_allclose((high - low)[:, 1], 2 * 1.96 * errors[1], rtol=1e-3)

    learner, certificate = tb.Learner(stored), tb.certify("r", frame)
    for row in range(5):
        learner.save("learner")
        learner = tb.Learner.load("learner")
        learner.update({"x": x[:, row]}, y[:, row])
    assert certificate.exact
    assert learner.exact
    assert_allclose(learner.log_loss, certificate.per_task, atol=1e-8)
    assert_allclose(certificate.per_task, -special.logsumexp(masses, 0), atol=2e-3)

    document = json.loads(Path("r/prior.json").read_text())
    del document["fit"]["standardized_prior"]["loc"]
    Path("r/prior.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="damaged"):
        tb.certify("r", frame)


@pytest.mark.parametrize(
    ("prior", "formula"),
    [
        (OwnGaussian(1.0), "both ~ x + (1 + z || g)"),
        (tb.Gaussian([1.0, 1.0]), "both ~ x + z + (1 + z || g)"),
        (tb.Gaussian(1.0, loc=0.0), "y ~ I(x + 2000) + (1 | g)"),
        ("low-rank-gaussian", "both ~ x + (1 + z | g)"),
    ],
    ids=["own", "per feature", "with a mean", "low rank"],
)
def test_any_gaussian_gives_the_mixed_models_likelihood(prior, formula):
    frame = sparse_table(20)
    result = fit(formula, frame, prior=prior)
    columns = [frame.eval(name.removeprefix("I")) for name in result.features[1:]]
    x = np.column_stack([np.ones(100), *columns]).reshape(20, 5, -1)
    y = frame[formula.split()[0]].to_numpy().reshape(20, 5)
    shared, covariance = (
        [name in result.coefficients for name in result.features],
        result.covariance.numpy(),
    )
    precisions = np.linalg.inv(x @ covariance @ x.swapaxes(1, 2) + result.noise**2 * np.eye(5))
    weighted = x[..., shared].swapaxes(1, 2) @ precisions
    inverse = np.linalg.inv((weighted @ x[..., shared]).sum(0))
    by_least_squares = inverse @ (weighted @ y[..., None]).sum(0)[:, 0]
    assert_allclose(table_of(result), [by_least_squares, inverse.diagonal() ** 0.5], rtol=1e-3)
    dense = sum(
        linear_loss(*t, result.loc.numpy(), covariance, result.noise)
        for t in zip(x, y, strict=True)
    )
    assert result.log_loss == pytest.approx(dense, abs=1e-5)


@pytest.mark.parametrize(("family", "rows", "scale"), [("laplace", 2, 2.0), ("horseshoe", 4, 1.0)])
def test_short_binary_tasks_get_the_maximum_likelihood_and_a_valid_bound(family, rows, scale):
    random, x, masses = np.random.default_rng(0), np.arange(rows) % 2, log_masses(family)
    u = random.choice(U, (300, 1), p=np.exp(masses))
    y = 1 * (scale * u + x - 1 + random.logistic(size=(300, rows)) > 0)

    def each(p):
        eta = (p[0] + p[1] * x)[:, None] + p[2] * U
        return -special.logsumexp(y @ eta - np.logaddexp(0, eta).sum(0) + masses, axis=1)

    best = optimize.minimize(lambda p: each(p).sum(), [-1, 1, scale]).x
    frame = {"y": y.ravel(), "x": np.tile(x, 300), "g": np.repeat(np.arange(300), rows)}
    result = fit("y ~ x + (1 | g)", frame, "logistic", prior=family)
    (estimates, errors), fitted_scale = table_of(result), result.prior.scale[0].item()
    assert result.converged
    assert_allclose([*estimates, fitted_scale], best, rtol=0.03)
    assert_allclose(errors, standard_errors(lambda p: each(p).sum(), best)[:2], rtol=0.03)
    assert (tb.certify(result, frame).per_task.numpy() >= each([*estimates, fitted_scale])).all()


def test_two_linear_weights_under_a_horseshoe_get_the_maximum_likelihood():
    """Given its two scales, a task's rows are Gaussian."""
    frame, logs = sparse_table(30), np.linspace(-7, 6, 27)
    x, z, y = (frame[name].to_numpy().reshape(30, 1, 1, 5) for name in ("x", "z", "both"))
    masses = special.log_softmax(-np.log(np.cosh(logs)))

    def each(p):
        a, b = np.meshgrid(*[np.exp(-2 * (logs + p[2] - p[3]))] * 2, indexing="ij")
        r = (y - p[0] - p[1] * x) / np.exp(p[3])
        aa, ab, bb, ra, rb = a + 5, z.sum(-1), b + (z * z).sum(-1), r.sum(-1), (r * z).sum(-1)
        determinant = aa * bb - ab**2
        misfit = (r * r).sum(-1) - (bb * ra**2 - 2 * ab * ra * rb + aa * rb**2) / determinant
        heights = masses[:, None] + masses - (misfit + np.log(determinant / a / b)) / 2
        return 5 * (p[3] + np.log(2 * np.pi) / 2) - special.logsumexp(heights, axis=(1, 2))

    best = optimize.minimize(lambda p: each(p).sum(), [3, -0.5, -1, -1]).x
    result = fit("both ~ x + (1 + z || g)", frame, prior=tb.Horseshoe(1.0))
    found = [*result.loc[:2].tolist(), result.prior.scale.item(), result.noise]
    assert_allclose(found, [*best[:2], *np.exp(best[2:])], rtol=0.03)
    assert (
        tb.certify(result, frame).per_task.numpy() >= each([*found[:2], *np.log(found[2:])])
    ).all()


def test_forty_varying_weights_are_estimated_without_the_bounds_bias():
    """By importance sampling, no stretch of the fitted prior does better."""
    random, names = np.random.default_rng(0), [f"x{at}" for at in range(40)]
    x = random.normal(size=(16, 50, 40))
    y = 1 * ((x @ random.normal(0, 0.5, (16, 40, 1)))[..., 0] + random.logistic(size=(16, 50)) > 0)
    frame = pd.DataFrame(x.reshape(-1, 40), columns=names).assign(
        y=y.ravel(), g=np.arange(800) // 50
    )
    result = fit(f"y ~ 0 + (0 + {' + '.join(names)} || g)", frame, "logistic", covariance="scalar")
    q, z = result.posterior(frame), random.normal(size=(16, 8000, 40))
    root = 1.05 * np.linalg.cholesky(q.covariance[:, 1:, 1:].numpy())
    w = q.mean[:, None, 1:].numpy() + z @ root.swapaxes(1, 2)
    losses = np.logaddexp(0, w @ x.swapaxes(1, 2) * (1 - 2 * y[:, None])).sum(-1)
    squares = (w**2 / result.covariance.diagonal()[1:].numpy()).sum(-1)

    def loss(stretch):
        heights = ((z**2).sum(-1) - squares / stretch**2) / 2 - 40 * np.log(stretch) - losses
        return -special.logsumexp(heights, 1).sum()

    assert optimize.minimize_scalar(loss, bounds=(0.5, 2)).x == pytest.approx(1, abs=0.03)


def test_a_softmax_keeps_each_classs_shared_effects():
    """With two classes, and so narrow a prior, it is a pooled logistic regression."""
    frame = sparse_table(12).assign(y=lambda rows: rows.y > 0.5)
    prior = tb.ScaleMixture([0.5, 0.5], [1e-4, 2e-4])
    result = fit("y ~ x + (1 | g)", frame, "softmax", prior=prior, freeze=["scales", "weights"])

    def loss(p):
        return np.logaddexp(0, (1 - 2 * frame.y) * (p[0] + p[1] * frame.x)).sum()

    best = optimize.minimize(loss, [0, 0])
    assert_allclose(result.loc[1] - result.loc[0], best.x, rtol=2e-3)
    assert result.log_loss == pytest.approx(best.fun, abs=1e-3)
    chance = tb.Learner(result).predict([1.0, 4.0]).probs[1]
    assert chance == pytest.approx(special.expit(best.x @ [1, 4]), abs=1e-3)


def test_a_sparse_prior_shrinks_slopes_to_zero_but_not_the_intercept():
    frame = sparse_table(60).assign(y=lambda rows: 100 + rows.both + rows.x / 2)
    tasks = tb.Tasks.from_frame(frame, task="g", target="y", features=["z"])
    result = tb.fit(tasks, "linear", prior="spike-and-slab", covariance="diagonal", noise="pooled")
    assert result.loc.tolist() == pytest.approx([103, 0], abs=0.1)
    assert result.coefficients["z"] == {"estimate": 0, "standard_error": None}
    assert 0.02 < result.coefficients["intercept"]["standard_error"] < 0.06
    assert result.prior.spike.item() == pytest.approx(0.7, abs=0.1)


def test_compare_scores_a_sparse_prior_with_its_shared_effects():
    tasks = tb.Tasks.from_formula("y ~ x + (1 | g)", sparse_table())
    losses = [
        {
            x["name"]: x["log_loss"]
            for x in tb.compare(tasks, "linear", prior=prior, folds=2).results
        }
        for prior in ("spike-and-slab", "gaussian")
    ]
    assert losses[0]["fitted"] < losses[1]["fitted"] < losses[0]["N(0, 1)"]


def test_a_prior_of_the_wrong_shape_is_told_which_weights_vary():
    with pytest.raises(ValueError, match="2 varying weights, intercept, z"):
        fit("both ~ x + (1 + z || g)", sparse_table(), prior=tb.Horseshoe(torch.ones(3)))
