import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import torchbounds as tb
from tests.families import ALL, LOC, SCALES
from tests.inference.learning import rows_of, taught

EXACT = [name for name in ALL if not name.startswith(("laplace", "horse", "wrapped", "mixture"))]
LIKELIHOODS = [tb.Linear(0.7), tb.Logistic(), tb.Poisson(), tb.Softmax()]
FLAT = ["gaussian", "student-t", "laplace per feature", "spike-and-slab", "mixture", "horseshoe"]


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=lambda x: x.name)
@pytest.mark.parametrize("name", [*FLAT, "wrapped"])
def test_the_loss_is_that_of_its_own_predictions_for_each_task_alone(name, likelihood):
    classes = 3 if likelihood._has_classes else None
    x, y = rows_of(likelihood, (2, 2), 3, classes=classes or 1)
    learner, total = tb.Learner(ALL[name], likelihood, 3, classes=classes), 0
    for row, target in zip(x, y, strict=True):
        predicted = learner.predict(row)
        total -= predicted.log_prob(target)
        learner.update(row, target)
    torch.testing.assert_close(learner.log_loss, total)
    assert predicted.sample((5,)).shape == (5, 2, 2)
    assert learner.predict(x).batch_shape == (3, 2, 2)
    assert learner.exact == (likelihood.name == "linear" and name in EXACT)
    alone = taught(tb.Learner(ALL[name], likelihood, 3, classes=classes), x[:, 1, 0], y[:, 1, 0])
    torch.testing.assert_close(alone.log_loss, learner.log_loss[1, 0])


@pytest.mark.parametrize(
    ("prior", "likelihood", "slack"),
    [
        (tb.Gaussian(1.5), tb.Logistic(), 0.1),
        (tb.Gaussian(1.0), tb.Poisson(), 0.15),
        (tb.Gaussian(1.0), tb.Softmax(), 0.15),
        (tb.StudentT(3.0, 1.0), tb.Logistic(), 0.1),
        (tb.Laplace(0.7), tb.Linear(), 0.1),
        (tb.Horseshoe(0.5), tb.Logistic(), 0.4),
        (ALL["wrapped"], tb.Linear(), 1.2),  # No Gaussian foresees a Cauchy's first rows.
    ],
    ids=lambda x: getattr(x, "family", getattr(x, "name", "")),
)
def test_approximations_lose_little_to_the_bayesian_learner(prior, likelihood, slack):
    shape = (3, 1) if likelihood._has_classes else (1, 2)
    x, y = rows_of(likelihood, (30,), 15, shape[1], weights=prior.sample((30, *shape)).clamp(-3, 3))
    classes = 3 if likelihood._has_classes else None
    learner = taught(tb.Learner(prior, likelihood, shape[1], classes=classes), x, y)
    draws = prior.sample((12_000, shape[0] * shape[1])).view(-1, *shape)
    fits = sum(
        likelihood.log_prob(target, torch.einsum("skn,bn->sbk", draws, row))
        for row, target in zip(x, y, strict=True)
    )
    excess = learner.log_loss + fits.logsumexp(0) - math.log(len(draws))
    assert abs(excess.mean()) < slack
    assert excess.abs().median() < 2 * slack


@pytest.mark.parametrize("prior", [tb.SpikeAndSlab(0.9, 3.0), tb.Horseshoe(0.2), tb.Laplace(0.3)])
def test_sparse_priors_beat_the_best_gaussian_on_sparse_weights(prior):
    weights = 3 * (torch.arange(30) < 3).double().expand(4, 1, -1)
    x, y = rows_of(tb.Linear(), (4,), 40, 30, weights=weights)
    sparse, plain = (taught(tb.Learner(p, "linear", 30), x, y) for p in (prior, tb.Gaussian(0.95)))
    assert not sparse.exact
    assert sparse.log_loss.mean() < plain.log_loss.mean() - 4


def test_the_widest_parts_of_a_student_t_do_not_spoil_counts():
    x, y = rows_of(tb.Poisson(), (10,), 20, 5)
    heavy, plain = (
        taught(tb.Learner(prior, "poisson", 5), x, y).log_loss
        for prior in (tb.StudentT(3.0, 1.0), tb.Gaussian(1.0))
    )
    assert (heavy - plain).abs().max() < 3


class OnlyKl(tb.Prior, listed=False):
    """N(1, 2²), of which the learner is told nothing else."""

    def kl(self, theta, phi):
        return (((theta - 1).square() + phi.square()) / 8 - (phi / 2).log() - 0.5).sum(-1)


@pytest.mark.parametrize(
    ("prior", "same"),
    [
        (tb.Wrapped(torch.distributions.Laplace(0.0, 1.0), SCALES, LOC), tb.Laplace(SCALES, LOC)),
        (OnlyKl(), tb.Gaussian(2.0, 1.0)),
    ],
)
def test_a_density_or_a_kl_is_enough(prior, same):
    x, y = rows_of(tb.Linear(), rounds=6)
    found, expected = (
        taught(tb.Learner(p, "linear", 3), x, y).predict(x[0]) for p in (prior, same)
    )
    torch.testing.assert_close(found.mean, expected.mean, atol=0.05, rtol=0)
    torch.testing.assert_close(found.stddev, expected.stddev, atol=0.05, rtol=0)


@pytest.mark.parametrize(("count", "scale"), [(0, 1.0), (3, 0.01), (40, 2.0), (10**6, 3.0)])
def test_a_counts_chance_against_scipy(count, scale):
    found = tb.Learner(tb.Gaussian(scale), "poisson", 1).predict([1.0])
    grid = np.linspace(-8 * scale, 8 * scale, 200_001)
    heights = stats.norm(0, scale).logpdf(grid) + stats.poisson.logpmf(count, np.exp(grid))
    expected = special.logsumexp(heights) + math.log(grid[1] - grid[0])
    assert float(found.log_prob(torch.tensor(count))) == pytest.approx(expected, abs=1e-6)
    assert float(found.mean) == pytest.approx(math.exp(scale**2 / 2))


def test_one_binary_row_gives_the_posteriors_moments():
    def moment(power):
        return integrate.quad(
            lambda w: w**power * stats.norm.pdf(w, 1, 2) * special.expit(-w), -30, 30
        )[0]

    learner = taught(tb.Learner(tb.Gaussian(2.0, 1.0), "logistic", 1), [[1.0]], [0])
    state, mean = learner.state_dict(), moment(1) / moment(0)
    found = [float(x) for x in (learner.log_loss, state["0.mean"], state["0.factor"] ** 2)]
    assert found == pytest.approx([-math.log(moment(0)), mean, moment(2) / moment(0) - mean**2])
