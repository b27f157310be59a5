"""Likelihoods with no closed form: the bound is above the truth, and close to it."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, optimize, special, stats

import torchbounds as tb
from tests.tasks.oracles import designs, quadrature, row_losses
from tests.tasks.samples import COLUMNS, fitted, moments, table, tasks_of
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.inference.population import Population


def expected_softplus(mean, variance):
    return tb.Logistic()._expected_loss(0 * mean, mean[:, None], variance[:, None, None])


def test_the_softplus_bound_holds_at_every_point():
    x = torch.cat([torch.linspace(-60, 60, 240_001), torch.tensor([-1e4, 1e4])]).double()
    excess = expected_softplus(x, 0 * x)[0].numpy() - np.logaddexp(0, x.numpy())
    assert 0 < excess.min() < excess.max() < 1.1e-8


@pytest.mark.parametrize("width", [0.1, 3, 100, 1e4])
def test_a_wide_q_does_not_defeat_the_logistic_expectation(width):
    def hump(x):
        return np.log1p(np.exp(-abs(x))) * stats.norm.pdf(x, 1.5, width)

    ramp = 1.5 * stats.norm.cdf(1.5 / width) + width * stats.norm.pdf(1.5 / width)
    truth = ramp + integrate.quad(hump, -50, 50, points=[0, 1.5], epsabs=1e-12, limit=200)[0]
    mean, variance = torch.tensor([[1.5], [width**2]], dtype=torch.float64)
    assert 0 < expected_softplus(mean, variance)[0] - truth < 2e-8


@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
def test_certificates_posteriors_and_predictions(likelihood):
    result, new = fitted(table(likelihood, tasks=80), likelihood), table(likelihood, 12, seed=1)
    assert result.converged
    assert result.noise is None
    found, after = tb.certify(result, new), result.posterior(new)
    asked = new.drop_duplicates("shop")
    guess, gaps = result.predict(asked, given=new), []
    for at, (x, y) in enumerate(designs(new, **COLUMNS)):
        truth, weights, mass = quadrature(likelihood, x, y, *moments(result), nodes=15)
        gaps.append(found.per_task[at].item() - truth)
        width = after.covariance[at].diagonal().sqrt().numpy()
        assert (np.abs(after.mean[at].numpy() - mass @ weights) < 0.05 * width).all()
        link = special.expit if likelihood == "logistic" else np.exp
        assert guess.mean[at].item() == pytest.approx(mass @ link(weights @ x[0]), rel=0.03)
    assert 0 < min(gaps) < np.mean(gaps) < 0.03
    assert found.log_loss == pytest.approx(found.per_task.sum().item())
    assert not found.exact


def test_the_logistic_fit_is_near_the_true_likelihoods_minimum():
    frame = table("logistic", tasks=60, rows=(5, 20))
    result = fitted(frame, "logistic", features=[])
    ones, rows = (frame.groupby("shop").y.agg(how).to_numpy()[:, None] for how in ("sum", "size"))
    z, mass = special.roots_hermitenorm(80)

    def truth(p):
        eta = p[0] + p[1] * z
        return -np.log(np.exp(ones * eta - rows * np.logaddexp(0, eta)) @ mass / mass.sum()).sum()

    best = optimize.minimize(truth, [0, 1])
    assert truth([result.loc.item(), result.covariance.sqrt().item()]) < best.fun + 1e-3
    assert best.fun < result.log_loss < best.fun + 0.1


@pytest.mark.parametrize("prior", ["gaussian", "student-t", "laplace"])
def test_wide_priors_on_separable_tasks_are_never_too_low(prior):
    past = table("logistic", rows=(8, 12), scales=(4, 0, 0))
    result = fitted(past, "logistic", features=[], prior=prior, covariance="scalar")
    loc, width = result.loc.item(), result.covariance.sqrt().item()
    assert width > 3
    density = {
        "gaussian": lambda: stats.norm(loc, width),
        "student-t": lambda: stats.t(result.prior.df.item(), loc, result.prior.scale.item()),
        "laplace": lambda: stats.laplace(loc, width / np.sqrt(2)),
    }[prior]()
    new = pd.DataFrame({"shop": [0] + [1] * 50 + [2] * 4, "y": [1] + [0] * 50 + [0, 1, 1, 1]})
    w = np.linspace(-400, 400, 80_001)
    each = designs(new, "shop", "y", [])
    for bound, task in zip(tb.certify(result, new).per_task, each, strict=True):
        mass = np.exp(-row_losses("logistic", *task, w[:, None])) * density.pdf(w)
        assert 0 < bound + np.log(integrate.trapezoid(mass, w)) < 0.3


def test_softmax_is_bounded_and_predicts_probabilities(monkeypatch):
    # The bound loosens as the prior widens, so its gap is pinned at its own best prior.
    monkeypatch.setattr("torchbounds.inference.quadrature.MOST_AXES", 0)
    frame = table("softmax", tasks=30, rows=(5, 15))
    named = frame.assign(y=np.array(["ash", "elm", "oak"])[frame.y])
    result = fitted(named, "softmax", features=["a"], covariance="diagonal")
    assert (result.classes, result.loc.shape) == (["ash", "elm", "oak"], (3, 2))
    # A shift common to the classes changes nothing, so the truth needs only their differences.
    contrast = np.kron(np.eye(3) - 1 / 3, np.eye(2))
    loc, covariance = moments(result)
    few = frame.shop.isin(frame.shop.unique()[:4])
    found = tb.certify(result, named[few])
    guess = result.predict(named[few].drop_duplicates("shop"), given=named[few])
    for at, (x, y) in enumerate(designs(frame[few], "shop", "y", ["a"])):
        truth, weights, mass = quadrature("softmax", x, y, loc, contrast @ covariance @ contrast)
        assert 0 < found.per_task[at] - truth < 0.15
        chances = mass @ special.softmax(weights.reshape(-1, 3, 2) @ x[0], 1)
        np.testing.assert_allclose(guess.mean[at], chances, atol=0.02)


def test_nested_logistic_is_a_close_upper_bound():
    frame = table("logistic", tasks=48, rows=(5, 15), scales=(1.5, 0, 0))
    result = fitted(frame, "logistic", task="region/shop", features=[])
    region, shop = (level.sqrt().item() for level in result.level_covariances.values())
    assert min(region, shop) > 0.1
    z, mass = special.roots_hermitenorm(80)
    eta, mass = result.loc.item() + region * z[:, None] + shop * z, mass / mass.sum()
    bounds = tb.certify(result, frame).per_task
    for bound, (_, rows) in zip(bounds, frame.groupby("region", sort=False), strict=True):
        shops = [
            np.exp(y.sum() * eta - len(y) * np.logaddexp(0, eta)) @ mass
            for _, y in rows.groupby("shop").y
        ]
        assert 0 < bound + np.log(np.prod(shops, 0) @ mass) < 0.06


def test_the_estimate_that_compare_uses_is_closer_than_the_bound():
    frame = table("logistic", tasks=15)
    result = fitted(frame, "logistic")
    model = result._model.mixed
    wide = Population(model.encoding.isotropic(2.5))
    dataset = Dataset(tasks_of(frame), model.encoding, torch.device("cpu"))
    matrix = model.encoding.to_table()[0]
    truths = [
        quadrature("logistic", *task, np.zeros(3), 6.25 * matrix @ matrix.T, nodes=25)[0]
        for task in designs(frame, **COLUMNS)
    ]
    assert abs(np.mean(dataset.estimates(wide, 0, 1e-10) - truths)) < 0.005
    assert np.mean(dataset.losses_and_means(wide, 0)[0] - truths) > 0.02


def test_huge_counts_do_not_overflow():
    frame = table("poisson")
    frame["y"] = np.random.default_rng(0).poisson(1e6 * (1 + frame.shop))
    result = fitted(frame, "poisson", covariance="diagonal")
    assert result.converged
    own = result.posterior(frame[frame.shop == 9])
    assert (own.mean[0] @ torch.tensor([1, 50, 0.0]).double()).exp() == pytest.approx(1e7, rel=1e-3)
