"""Bounds that use the loss's shape, against the real learner's regret on every sequence."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize, special
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.counting import counting
from tests.families import ALL, row_shape, wide
from torchbounds.audit.games import Games
from torchbounds.audit.learners import FINE, learner_for
from torchbounds.audit.trials import small_copy
from torchbounds.kernels import dispatch, jacobi
from torchbounds.priors.tight import full_q, known_inputs, shrinking, unknown_inputs

LIKELIHOODS = {"logistic": tb.Logistic(), "softmax": tb.Softmax(), "poisson": tb.Poisson()}
NODES, MASSES = np.polynomial.hermite_e.hermegauss(120)
MASSES = MASSES / MASSES.sum()


def tight(prior, theta, design, **options):
    return tb.regret_bound(prior, theta, design, method="tight", **options).value


def known(x, likelihood="logistic"):
    return tb.Design.from_inputs(x, LIKELIHOODS[likelihood])


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def worst_regret(prior, theta, x, name):
    """Over every sequence of targets, or of counts up to 12. θ is (K, n) and x is (T, n)."""
    likelihood, rows = LIKELIHOODS[name], len(x)
    if name == "softmax":
        labels = torch.tensor(list(itertools.product(range(len(theta)), repeat=rows)))
        targets = torch.nn.functional.one_hot(labels).mT.double()
    else:
        values = range(2 if name == "logistic" else 13)
        targets = wide(list(itertools.product(values, repeat=len(theta) * rows)))
    games = [
        Games(likelihood, theta[None], x[None, None], x.new_ones(1, rows), y.view(1, -1, rows))
        for y in targets
    ]
    learner = learner_for(prior, games[0], FINE)
    return max(learner(game).item() for game in games)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("name", ALL)
def test_no_sequence_of_targets_passes_the_bound(name, likelihood):
    several = ALL[name]._event_axes == 2 or likelihood == "softmax"
    shape = (2, 1) if several else (1, 2)
    prior = small_copy(ALL[name], *shape)
    for rows, size in (1, 3.0), (1 if likelihood == "poisson" else 3, 0.7):
        x, theta = normal(rows, shape[1]).clamp(-1, 1), size * normal(*shape).clamp(-0.6, 0.6)
        worst, weights = worst_regret(prior, theta, x, likelihood), theta if several else theta[0]
        assert worst - 1e-6 <= tight(prior, weights, known(x, likelihood)) < math.inf
        if likelihood != "poisson":
            radius = x.norm(dim=-1).max()
            for design in (
                tb.Design.ball(rows, LIKELIHOODS[likelihood], radius),
                tb.Design.standardized(rows, LIKELIHOODS[likelihood]),
            ):
                assert worst - 1e-6 <= tight(prior, weights, design)


@pytest.mark.parametrize("name", ["gaussian", "hierarchical", "laplace"])
def test_three_classes(name):
    prior, x, theta = ALL[name], wide([[-2.0]]), wide([[1.5], [0.0], [-2.0]])
    assert worst_regret(prior, theta, x, "softmax") <= tight(prior, theta, known(x, "softmax"))


def best_gaussian_q(covariance, x, theta, partition):
    """The bound, minimised directly over the Cholesky factor of Q's covariance."""
    x, theta, n = x.numpy(), theta.numpy(), len(theta)
    z, precision, lower = x @ theta, np.linalg.inv(covariance), np.tril_indices(n)

    def bound(entries):
        root = np.zeros((n, n))
        root[lower] = entries
        spread = z[:, None] + np.linalg.norm(x @ root, axis=1)[:, None] * NODES
        ratio = precision @ root @ root.T
        kl = (np.trace(ratio) - n - np.linalg.slogdet(ratio)[1]) / 2
        return (partition(spread) @ MASSES - partition(z)).sum() + kl

    width = optimize.minimize(bound, 0.3 * np.eye(n)[lower]).fun
    return width + z @ np.linalg.pinv(x @ covariance @ x.T, 1e-12) @ z / 2


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
def test_a_gaussian_gets_the_best_full_q(likelihood, rows):
    x, theta, factor = normal(rows, 3), 0.3 * normal(3), 0.5 * normal(3, 1)
    covariance = factor @ factor.T + 0.64 * torch.eye(3, dtype=torch.float64)
    partition = np.exp if likelihood == "poisson" else lambda z: np.logaddexp(0, z)
    expected = best_gaussian_q(covariance.numpy(), x, theta, partition)
    for prior in (
        tb.LowRankGaussian(factor, 0.8),
        tb.MultivariateGaussian(torch.linalg.cholesky(covariance)),
    ):
        assert tight(prior, theta, known(x, likelihood)).item() == pytest.approx(expected, rel=1e-6)


def test_two_classes_are_logistic_regression_on_their_difference():
    x, theta = normal(12, 4), normal(2, 4)
    expected = tight(tb.Gaussian(2**0.5), theta[1] - theta[0], known(x))
    for prior in (
        tb.Gaussian(1.0),
        tb.HierarchicalGaussian([3.0, 1.0]),
        tb.Gaussian(wide([[0.2], [1.4]])),
    ):
        assert_close(tight(prior, theta, known(x, "softmax")), expected, rtol=1e-6, atol=0)


def test_a_hierarchy_is_one_gaussian_over_all_tasks():
    x, theta = normal(3, 4, 2), 0.4 * normal(3, 2)
    covariance = torch.kron(0.25 * torch.eye(3) + 1, torch.eye(2)).double()
    flat = tb.MultivariateGaussian(torch.linalg.cholesky(covariance))
    expected = tight(flat, theta.flatten(), known(torch.block_diag(*x), "poisson"))
    assert_close(tight(tb.HierarchicalGaussian([1.0, 0.5]), theta, known(x, "poisson")), expected)


@pytest.mark.parametrize("df", [1.0, 4.0, 1e6])
def test_a_student_t_is_just_above_the_mixture_of_its_gaussians(df):
    x, theta = normal(6, 10), normal(10) / 4
    log_s = torch.linspace(-20, 6, 400, dtype=torch.float64) * min(1, 3 / df**0.5)
    density = df / 2 * (log_s - log_s.exp() + math.log(df / 2)) - math.lgamma(df / 2)
    each = tight(tb.Gaussian((-log_s / 2).exp()[:, None]), theta, known(x, "poisson"))
    expected = -special.logsumexp(density - each, b=float(log_s[1] - log_s[0]))
    found = tight(tb.StudentT(df, 1.0), theta, known(x, "poisson"))
    assert expected - 1e-6 <= found <= expected + (0.06 if df < 100 else 1e-3)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("prior", [tb.Gaussian(1.0), tb.StudentT(4.0, 1.0), tb.Laplace(1.0)])
def test_what_the_inputs_cannot_see_is_free(prior, likelihood):
    x, theta = normal(3, 6) * (torch.arange(6) < 3), 0.2 * normal(2, 6) * (torch.arange(6) < 3)
    hidden = theta + 50 * (torch.arange(6) >= 3)
    expected = tight(prior, theta, known(x, likelihood))
    assert_close(tight(prior, hidden, known(x, likelihood)), expected)
    for padding in 1, 9:  # in the space of rows, and in that of features
        padded = known(torch.cat([x, x.new_zeros(padding, 6)]), likelihood)
        assert_close(tight(prior, hidden, padded), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-7, 1e-9, 1e-13])
def test_nearly_equal_inputs_still_pay_for_what_tells_them_apart(gap, likelihood, padding):
    """θ* separates two inputs that the learner cannot. So it is no worse off than with x₁ twice."""
    x, theta = wide([[1, 0], [1, gap], *[[0, 0]] * padding]), wide([-2, 4 / gap])
    log_prob = LIKELIHOODS[likelihood].log_prob
    y, w = wide([0, 1 if likelihood == "logistic" else 7]), wide(NODES)[:, None, None]
    evidence = log_prob(y, w.expand(-1, 2, 1)).sum(-1).exp() @ wide(MASSES)
    regret = log_prob(y, wide([[-2], [2]])).sum() - evidence.log()
    assert tight(tb.Gaussian(1.0), theta, known(x, likelihood)) >= regret > 1


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_an_unconverged_solve_is_higher(likelihood, monkeypatch):
    arguments = tb.Gaussian(3.0), normal(4, 3, 5), known(normal(8, 5), likelihood)
    converged, values = tight(*arguments), []
    for steps in range(5):
        monkeypatch.setattr(full_q, "_MOST_STEPS", steps)
        values.append(tight(*arguments))
    assert (torch.stack(values) >= converged * (1 - 1e-10)).all()
    assert (values[0] > 1.001 * converged).any()


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("name", [name for name in ALL if name != "wrapped"])
def test_batches_gradients_and_the_order_of_methods(name, likelihood, monkeypatch):
    prior, shape = ALL[name], row_shape(ALL[name])
    if likelihood == "softmax" and len(shape) == 1:
        shape = (3, 1) if "rank" in name or "multi" in name else (2, 3)
        prior = prior._map(
            lambda n, v, d: v[:, None] if shape == (3, 1) and not d.is_matrix and v.ndim else v
        )
    tasks = (1,) * (len(shape) - (likelihood == "softmax") - 1)
    theta, x = normal(2, *shape), normal(2, *tasks, 2, shape[-1])
    found = tight(prior, theta, known(x, likelihood))
    assert (found <= tb.regret_bound(prior, theta, known(x, likelihood)).value * (1 + 1e-8)).all()
    monkeypatch.setattr(known_inputs, "_BLOCKS", 1e-9)  # a row at a time
    module, step = tb.Tunable(prior), wide(0.0).requires_grad_()
    turns = 0.1 * normal(*theta.shape), 0.1 * normal(*x.shape)

    def along(t):
        moved = module()._map(lambda _, v, d: v * (1 + t) if d.units == "scale" else v)
        return tight(moved, theta + t * turns[0], known(x + t * turns[1], likelihood))

    assert_close(rows := along(step), found, rtol=1e-7, atol=0)
    with torch.no_grad():
        difference = (along(1e-5) - along(-1e-5)).sum() / 2e-5
    assert_close(torch.autograd.grad(rows.sum(), step)[0], difference, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("design", [known(normal(4, 3)), tb.Design.ball(4, tb.Logistic())])
@pytest.mark.parametrize("name", ["gaussian", "student-t", "laplace"])
def test_unchecked_calls_vmap_and_bad_rows(name, design):
    prior, theta = ALL[name], normal(3, 3) * wide([[0.1], [3], [100]])
    expected = tight(prior, theta, design)
    assert_close(torch.func.vmap(lambda row: tight(prior, row, design))(theta), expected)
    assert (expected <= 4 * math.log(2) + tight(prior, 0 * theta, design) + 1e-9).all()
    theta[1, 0] = math.inf
    unchecked = tight(prior, theta, design, check=False)
    assert unchecked[1].isnan()
    assert_close(unchecked[::2], expected[::2])
    for call in tight, lambda *arguments: tb.evaluate(*arguments, method="tight"):
        with pytest.raises(ValueError, match="row 1 holds inf"):
            call(prior, theta, design)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("name", ["gaussian", "student-t", "laplace"])
def test_an_unchecked_call_waits_for_nothing(name, likelihood, device, monkeypatch):
    monkeypatch.setattr(jacobi, "is_cheap_to_read", lambda device: False)
    design = known(normal(2, 3).to(device), likelihood)
    arguments = ALL[name].to(device), normal(2, 3).to(device), design
    expected = tight(*arguments)
    with dispatch.using("reference"), counting(device.type) as counts:
        found = tight(*arguments, check=False)
    assert not counts.reads
    assert not {"_linalg_svd", "_linalg_eigh", "_linalg_check_errors"} & {*counts.operations}
    assert_close(found, expected)


def test_poisson_needs_its_inputs():
    with pytest.raises(ValueError, match="from_inputs"):
        tb.Design.ball(10, tb.Poisson())


@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_the_loss_of_shrinking_is_rounded_up(classes):
    factors, losses, *_ = shrinking._table(classes, torch.device("cpu"))
    u = np.linspace(0, 60, 200001) - math.log(classes - 1)
    for factor in 1e-9, 1e-4, 0.0371, 0.5, 0.97, 0.99999:
        shifted = factor * (u + math.log(classes - 1)) - math.log(classes - 1)
        largest = (np.logaddexp(0, -shifted) - np.logaddexp(0, -u)).max()
        assert largest <= shrinking._interpolate(wide([factor]), factors, losses) <= largest + 1e-6


def test_shrinking_is_near_what_orthogonal_inputs_attain():
    """Each input holds 7 of the 768 weights, so the learner guesses, and θ* is right."""
    attained = 100 * (math.log(2) - math.log1p(math.exp(-(7.68**0.5))))
    found = tight(tb.Gaussian(1.0), torch.ones(768), tb.Design.ball(100, tb.Logistic()))
    assert attained < found < 1.03 * attained


@pytest.mark.parametrize(
    "prior",
    [
        tb.Laplace(1.0, 0.3),
        tb.StudentT(0.5, 1.0),
        tb.StudentT(30.0, 0.5),
        tb.SpikeAndSlab(0.5, 2.0),
    ],
)
def test_no_factor_that_is_passed_over_would_have_gained(prior, monkeypatch):
    theta = normal(120, 5) * torch.logspace(-1, 2, 120)[:, None]
    design = tb.Design.standardized(wide([[3], [30], [300]]).repeat(40, 1), tb.Logistic())
    rows = []

    def counting_rows(is_needed, *arguments):
        rows.append(int(is_needed.sum()))
        return shrinking.where_needed(is_needed, *arguments)

    monkeypatch.setattr(unknown_inputs, "where_needed", counting_rows)
    spared, tried = tight(prior, theta, design), sum(rows)
    monkeypatch.setattr(type(prior), "_most_saved", tb.Prior._most_saved)
    monkeypatch.setattr(unknown_inputs, "_below_concave", lambda factor, *_: factor - math.inf)
    assert_close(spared, tight(prior, theta, design), rtol=1e-10, atol=0)
    assert tried < sum(rows) - tried


def test_a_softmax_meets_any_prior_through_the_trace():
    theta, trace = torch.zeros(30, 8), tb.Design.ball(1e4 * (1 - 1 / 30), tb.Linear())
    expected = tb.regret_bound(tb.Laplace(1.0), theta.flatten(), trace).value
    assert_close(tight(tb.Laplace(1.0), theta, tb.Design.ball(1e4, tb.Softmax())), expected)


@pytest.mark.parametrize(
    "prior", [tb.Gaussian(0.7), tb.Gaussian(wide([0.5, 2, 0.6, 2, 2])), tb.StudentT(3.0, 0.7)]
)
def test_few_inputs_in_a_ball_attain_the_bound_along_the_widest_directions(prior):
    x, likelihood = torch.eye(5, dtype=torch.float64)[[1, 3, 4]], tb.Linear(0.3)
    attained = tight(prior, x[0] * 0, tb.Design.from_inputs(x, likelihood))
    assert_close(tight(prior, x[0] * 0, tb.Design.ball(3, likelihood)), attained)


@pytest.mark.parametrize("rows", [1, 3000])  # by the reference, and by kernels
def test_a_softmaxs_contrasts_each_span_as_many_directions_as_there_are_inputs(rows):
    theta, design = torch.zeros(rows, 4, 9).double(), tb.Design.ball(2, tb.Softmax(), radius=3.0)
    expected = 3 * 2 / 2 * math.log1p(9 / 4)
    for prior in tb.Gaussian(1.0), tb.HierarchicalGaussian([2.0, 1.0]), tb.StudentT(1e9, 1.0):
        assert tight(prior, theta, design)[0].item() == pytest.approx(expected)


def test_a_hierarchy_counts_the_inputs_of_all_its_tasks():
    prior, design = tb.HierarchicalGaussian([1.0, 0.5]), tb.Design.ball(2, tb.Linear(0.3))
    values = [tight(prior, normal(3, n) * 0, design).item() for n in (5, 6, 50)]
    assert values[0] < values[1] == pytest.approx(values[2])


@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
def test_tuning_and_evaluating_with_inputs_for_each_row(likelihood):
    x = normal(30, 6, 40) / 6
    theta, design = (normal(30, 1, 6) @ x)[:, 0], known(x, likelihood)
    scales = torch.logspace(-0.5, 0.7, 25, dtype=torch.float64)
    means = tight(tb.Gaussian(scales.view(-1, 1, 1)), theta, design).mean(1)
    options = {"method": "tight", "memory": 1e6}
    tuned = tb.tune(tb.Gaussian(0.01), theta, design, **options)
    assert tuned.converged
    # Where a row turns to shrinking the mean has a slight kink, so the optimum is a local one.
    assert means.min() * 0.99 < tuned.objective < means.min() * 1.0005
    assert tuned.objective == pytest.approx(tight(tuned.prior, theta, design).mean().item())
    swept = tb.evaluate(tb.Gaussian(1.0), theta, design, grid={"scale": scales[:3]}, **options)
    assert_close(torch.as_tensor(swept.mean).double(), means[:3])
