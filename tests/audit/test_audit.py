import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import torchbounds as tb
from tests import oracles
from tests.families import ALL, wide
from torchbounds.audit import trials
from torchbounds.audit.games import Games
from torchbounds.audit.learners import (
    FINEST,
    IntegratedLearner,
    center_and_spread,
    learner_for,
    over_all_weights,
)

LIKELIHOODS = [tb.Linear(0.7), tb.Logistic(), tb.Softmax()]


def design_of(kind, likelihood, horizon=60):
    if kind == "inputs":
        return tb.Design.from_inputs(torch.ones(horizon, 1), likelihood)
    return (
        tb.Design.ball(horizon, likelihood, 1.5)
        if kind == "ball"
        else tb.Design.standardized(horizon, likelihood)
    )


def verdict(played, method):
    return played.judge(lambda *game: tb.regret_bound(*game, method=method).value)


@pytest.mark.parametrize(
    "name", [name for name in ALL if name not in ("gaussian", "student-t", "laplace")]
)
@pytest.mark.parametrize("kind", ["ball", "standardized", "inputs"])
def test_no_bound_undercuts_a_real_learner(name, kind):
    prior = ALL[name]
    for likelihood in LIKELIHOODS:
        shape = (2, 1) if prior._event_axes == 2 or likelihood.name == "softmax" else (1, 2)
        played = trials.play(
            prior, design_of(kind, likelihood), shape, horizons=1, count=4, steps=20
        )
        for method in "closed", "exact", "tight":
            found = verdict(played, method)
            assert found["violations"] == 0, (likelihood, method, found["closest"])
            assert found["trials"] >= 3


@pytest.mark.parametrize("likelihood", [tb.Logistic(), tb.Softmax(), tb.Poisson()])
@pytest.mark.parametrize("name", ["gaussian", "student-t", "laplace"])
def test_the_losss_own_curvature_is_neither_undercut_nor_loose(name, likelihood):
    shape, design = (
        (2, 1) if likelihood.name == "softmax" else (1, 2),
        design_of("inputs", likelihood, 9),
    )
    played = trials.play(ALL[name], design, shape, horizons=2, count=3, steps=20)
    assert played.design.inputs.any(-1).sum(-1).tolist() == [1, 1, 1, 9, 9, 9]
    found = verdict(played, "tight")
    assert (found["violations"], found["unresolved"]) == (0, 0)
    assert found["tightness"] > (0.7 if name == "laplace" else 0.9)


@pytest.mark.parametrize(
    "prior", [tb.Gaussian(1.0), tb.HierarchicalGaussian([1, 1, 0.5], [[0, 0, 1]])]
)
def test_the_trace_form_with_three_classes(prior):
    played = trials.play(
        prior, tb.Design.ball(30, tb.Softmax()), (3, 1), horizons=1, count=3, steps=25
    )
    found = verdict(played, "tight")
    assert (found["violations"], found["unresolved"]) == (0, 0)
    assert found["tightness"] > 0.85


@pytest.mark.parametrize(
    "name", ["gaussian", "laplace", "spike-and-slab", "horseshoe", "hierarchical"]
)
def test_the_adversary_attains_every_tight_bound(name):
    prior, design = ALL[name], tb.Design.standardized(100, tb.Linear())
    played = trials.play(
        prior, design, (2, 1) if prior._event_axes == 2 else (1, 2), horizons=1, steps=100
    )
    bounds = tb.regret_bound(played.prior, played.theta, played.design, method="tight").value
    assert (played.regret[0] / bounds).min() > 0.999


def test_it_catches_the_printed_lasso_bound_unaided():
    played = trials.play(tb.Laplace(1.0), tb.Design.ball(100, tb.Linear()), (1, 2))

    def lasso(**options):
        return lambda prior, theta, design: (
            tb.paper.lasso_regret(theta, design.horizon, 1, 1, **options).value
        )

    assert played.judge(lasso())["violations"] == 0
    with pytest.warns(UserWarning, match="as printed"):
        assert played.judge(lasso(as_printed=True))["violations"] > 0


@pytest.mark.parametrize("kind", ["ball", "standardized"])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_the_adversary_keeps_to_the_design(kind, likelihood):
    shape = (2, 1) if likelihood.name == "softmax" else (1, 2)
    played = trials.play(
        tb.Gaussian(1.0), design_of(kind, likelihood, 7), shape, horizons=2, count=2, steps=5
    )
    games = played.games
    assert games.counts.sum(-1).tolist() == [1, 1, 7, 7]
    squares, counts = games.inputs.square(), games.counts[:, None]
    if kind == "ball":
        assert squares.sum(-1).max() <= 1.5**2 + 1e-12
    else:
        assert ((squares * counts[..., None]).sum(-2) <= counts.sum(-1, keepdim=True) + 1e-12).all()
    if likelihood.name != "linear":
        torch.testing.assert_close(games.targets * counts, (games.targets * counts).round())


def one_game(likelihood, theta, inputs, counts, targets):
    return Games(likelihood, wide([[theta]]), wide([[inputs]]), wide([counts]), wide([[targets]]))


def test_the_linear_learner_against_closed_forms():
    game = one_game(tb.Linear(), [5.0], [[1.0]], [10], [5.0])
    for prior, evidence in (
        (tb.Laplace(1.0), oracles.laplace_evidence(1.0)),
        # `Learner` would only approximate this one.
        (tb.Wrapped(torch.distributions.Laplace(0.0, 1.0)), oracles.laplace_evidence(1.0)),
        (tb.Horseshoe(0.3), oracles.horseshoe_evidence(0.3)),
    ):
        assert learner_for(prior, game, FINEST)(game).item() == pytest.approx(
            -evidence(5.0, 10), rel=1e-8
        )


@pytest.mark.parametrize(
    "name",
    ["student-t per feature", "laplace per feature", "spike-and-slab", "multivariate-gaussian"],
)
def test_the_two_linear_learners_agree(name):
    prior = over_all_weights(trials.small_copy(ALL[name], 1, 2), (1, 2))
    game = one_game(tb.Linear(0.8), [0.5, -1.0], [[1.0, 0.2], [-0.3, 0.9]], [4, 3], [0.7, -1.5])
    integrated = IntegratedLearner(prior, game, *center_and_spread(prior, (1, 2)), 150).regret(game)
    assert learner_for(prior, game, FINEST)(game).item() == pytest.approx(
        integrated.item(), rel=1e-7
    )


def test_the_logistic_learner_against_scipy():
    def likelihood(w):
        return stats.logistic.cdf(w) ** 7 * stats.logistic.sf(w) ** 3

    evidence = sum(
        integrate.quad(lambda w: stats.laplace.pdf(w) * likelihood(w), *ends)[0]
        for ends in [(-np.inf, 0), (0, np.inf)]
    )
    game = one_game(tb.Logistic(), [0.4], [[1.0]], [10], [0.7])
    found = learner_for(tb.Laplace(1.0), game, FINEST)(game).item()
    assert found == pytest.approx(math.log(likelihood(0.4) / evidence), rel=1e-7)
