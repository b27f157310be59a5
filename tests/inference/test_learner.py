import copy
import itertools
import math
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torchbounds as tb
from tests.families import ALL, LOC, SCALES, TRIL, wide
from tests.inference.learning import rows_of, taught

TWO = tb.Mixture([0.8, 0.2], [tb.Gaussian(0.5, LOC), tb.MultivariateGaussian(3 * TRIL)])


def evidence(x, y, covariance, loc=None, noise=0.7):
    """−ln p(y | X) for one task."""
    x, y, covariance = (np.asarray(a) for a in (x, y, covariance))
    mean = 0 * y if loc is None else x @ np.asarray(loc)
    return -stats.multivariate_normal(
        mean, x @ covariance @ x.T + noise**2 * np.eye(len(y))
    ).logpdf(y)


def mixed(weights, losses):
    return -special.logsumexp(-np.array(losses), b=weights)


def student_t_evidence(x, y, df, scale):
    """Along the singular vectors of the inputs, the targets are independent given the scale."""
    basis, values, _ = np.linalg.svd(x.numpy() * np.asarray(scale))
    u = np.linspace(-60, 6, 20_001)
    variances = 0.7**2 + np.exp(-u)[:, None] * np.pad(values, (0, len(y) - 3)) ** 2
    heights = stats.norm(0, np.sqrt(variances)).logpdf(basis.T @ y.numpy()).sum(1)
    density = stats.gamma(df / 2, scale=2 / df).logpdf(np.exp(u)) + u
    return -special.logsumexp(heights + density) - math.log(u[1] - u[0])


def sparse_evidence(x, y, weights, scales):
    picks = list(map(list, itertools.product(range(len(weights)), repeat=3)))
    losses = [evidence(x, y, np.diag(np.array(scales)[pick]) ** 2) for pick in picks]
    return mixed([np.array(weights)[pick].prod() for pick in picks], losses)


ORACLES = {
    "gaussian per feature": lambda x, y: evidence(x, y, SCALES.diag() ** 2, LOC),
    "multivariate-gaussian": lambda x, y: evidence(x, y, TRIL @ TRIL.T, LOC),
    "low-rank-gaussian per feature": lambda x, y: evidence(
        x, y, TRIL[:, :1] @ TRIL[:, :1].T + SCALES.diag() ** 2
    ),
    "student-t per feature": lambda x, y: student_t_evidence(x, y - x @ LOC, 2.5, SCALES),
    "spike-and-slab": lambda x, y: sparse_evidence(x, y, [0.7, 0.3], [0.0, 1.5]),
    "scale-mixture": lambda x, y: sparse_evidence(x, y, [0.6, 0.4], [0.2, 2.0]),
    "two": lambda x, y: mixed(
        [0.8, 0.2], [evidence(x, y, np.eye(3) / 4, LOC), evidence(x, y, 9 * TRIL @ TRIL.T)]
    ),
}


@pytest.mark.parametrize("name", ORACLES)
def test_the_loss_is_the_marginal_likelihood(name):
    x, y = rows_of(tb.Linear(0.7), (2,))
    learner = taught(tb.Learner(ALL.get(name, TWO), tb.Linear(0.7), 3), x, y)
    expected = [ORACLES[name](x[:, task], y[:, task]) for task in range(2)]
    np.testing.assert_allclose(learner.log_loss, expected, rtol=0, atol=1e-8)
    assert learner.exact is True


@pytest.mark.parametrize(("df", "size"), [(0.8, 30.0), (1e4, 1.0)])
def test_student_ts_at_the_extremes(df, size):
    x, y = rows_of(tb.Linear(0.7), (), weights=size * wide([[1.0, -1, 2]]))
    learner = taught(tb.Learner(tb.StudentT(df, 1.0), tb.Linear(0.7), 3), x, y)
    assert float(learner.log_loss) == pytest.approx(student_t_evidence(x, y, df, [1] * 3), abs=1e-8)
    assert learner.exact


def test_it_says_when_a_posterior_outruns_the_quadrature():
    x, y = rows_of(tb.Linear(), (), weights=wide([[1e9, 0, 0]]))
    learner = taught(tb.Learner(tb.StudentT(30.0, 1.0), "linear", 3), x, y)
    assert not learner.exact
    assert "approximate" in repr(learner)
    assert learner.log_loss < 1000


@pytest.mark.parametrize("n", [3, 20])
def test_a_prior_far_wider_than_the_noise(n):
    x, y = rows_of(tb.Linear(1e-3), (), 26, n)
    learner = taught(tb.Learner(tb.Gaussian(1e4), tb.Linear(1e-3), n), x, y)
    with mpmath.workdps(50):
        inputs, targets = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        covariance = 10**8 * inputs * inputs.T + mpmath.mpf(1e-3) ** 2 * mpmath.eye(26)
        misfit = (targets.T * mpmath.cholesky_solve(covariance, targets))[0]
        expected = (misfit + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2
    assert float(learner.log_loss) == pytest.approx(float(expected), rel=1e-9)


def test_many_features_cost_their_rank_until_the_rows_outnumber_them():
    factor, likelihood = torch.randn(40, 2, dtype=torch.float64), tb.Linear(0.7)
    x, y = rows_of(likelihood, (2,), 50, 40)
    learner = taught(tb.Learner(tb.LowRankGaussian(factor, 0.5), likelihood, 40), x, y)
    expected = evidence(x[:, 1], y[:, 1], factor @ factor.T + torch.eye(40) / 4)
    assert float(learner.log_loss[1]) == pytest.approx(expected, abs=1e-8)
    n, learner = 10**5, tb.Learner(tb.LowRankGaussian(torch.ones(10**5, 2), 0.5), "linear", 10**5)
    with FlopCounterMode(display=False) as counter:
        taught(learner, *rows_of(likelihood, (2,), 4, n))
    assert 0 < counter.get_total_flops() < 400 * n
    assert sum(x.numel() for x in learner.state_dict().values()) < 30 * n


@pytest.mark.parametrize("name", ["hierarchical", "hierarchical deep", "hierarchical per feature"])
def test_tasks_under_a_tree_learn_together(name):
    prior, noise = ALL[name], wide([0.5, 1.0, 0.7, 2.0])
    x, y = rows_of(tb.Linear(noise), (2, 4), 3)
    learner = taught(tb.Learner(prior, tb.Linear(noise), 3), x, y)
    loc = torch.zeros(4, 3).double() + (0 if prior.loc is None else prior.loc)
    precision = -torch.autograd.functional.hessian(prior.log_prob, loc).view(12, 12)
    inputs = torch.cat([torch.block_diag(*(rows / noise[:, None])) for rows in x[:, 1]])
    targets = (y[:, 1] / noise).flatten()
    expected = evidence(inputs, targets, precision.inverse(), loc.flatten(), 1.0)
    assert learner.log_loss.shape == (2, 4)
    assert float(learner.log_loss[1].sum() - 3 * noise.log().sum()) == pytest.approx(
        expected, abs=1e-8
    )
    predicted = -learner.predict(x[0]).log_prob(y[0])
    for task in range(4):
        alone = copy.copy(learner)
        alone.update(x[0], y[0], where=torch.arange(4) == task)
        torch.testing.assert_close((alone.log_loss - learner.log_loss).sum(-1), predicted[:, task])


@pytest.mark.parametrize("kind", [tb.Gaussian, tb.Laplace, lambda scale: tb.StudentT(4.0, scale)])
def test_each_task_may_have_its_own_prior_and_noise(kind):
    scales, noises = wide([[0.5], [2.0]]), wide([0.3, 1.0])
    x, y = rows_of(tb.Linear(noises), (2,), 5)
    found = taught(tb.Learner(kind(scales), tb.Linear(noises), 3), x[:, 0], y).log_loss
    for task in range(2):
        alone = tb.Learner(kind(scales[task]), tb.Linear(noises[task]), 3)
        torch.testing.assert_close(found[task], taught(alone, x[:, 0], y[:, task]).log_loss)


@pytest.mark.parametrize("prior", [TWO, ALL["laplace"]])
def test_offsets_and_missing_rows(prior):
    (x, y), offset = rows_of(tb.Linear(), (2,), 6), torch.randn(6, 2).double()
    learner, present = tb.Learner(prior, "linear", 3), torch.arange(6) % 2 == 0
    for t in range(6):
        targets = (y[t] + offset[t]).where(torch.tensor([True, present[t]]), math.nan)
        learner.update(x[t], targets, offset=offset[t], where=~targets.isnan())
    for task, kept in (0, slice(None)), (1, present):
        alone = taught(tb.Learner(prior, "linear", 3), x[kept, task], y[kept, task])
        torch.testing.assert_close(learner.log_loss[task], alone.log_loss)
    moved = learner.predict(x[0], offset=2.0).mean - learner.predict(x[0]).mean
    torch.testing.assert_close(moved, wide([2.0, 2.0]))


def test_gradients_reach_the_prior_the_noise_and_the_inputs():
    def loss(scale, noise, x):
        return taught(tb.Learner(tb.StudentT(3.0, scale), tb.Linear(noise), 3), x, y).log_loss

    x, y = rows_of(tb.Linear(), (), 2)
    assert torch.autograd.gradcheck(
        loss, [v.clone().requires_grad_() for v in (SCALES, wide(0.7), x)]
    )


@pytest.mark.parametrize("name", ["mixture", "hierarchical", "wrapped", "low-rank-gaussian"])
def test_it_goes_on_after_saving(name):
    x, y = rows_of(tb.Linear(), (4,), 4)
    learner, fresh = (tb.Learner(ALL[name], tb.Linear(0.7), 3) for _ in range(2))
    taught(learner, x[:2], y[:2]).save("state.safetensors")
    torch.save(learner.state_dict(), "state.pt")
    fresh.load_state_dict(torch.load("state.pt", weights_only=True))
    expected = taught(learner, x[2:], y[2:]).log_loss
    for again in fresh, tb.Learner.load("state.safetensors"):
        torch.testing.assert_close(
            taught(again, x[2:], y[2:]).log_loss, expected, rtol=1e-13, atol=0
        )


def test_the_first_format_still_loads():
    learner = tb.Learner.load(Path(__file__).with_name("learner_format_1.safetensors"))
    learner.update([0.0, 1.0, 1.0], 0.5)
    expected = ORACLES["two"](wide([[1.0, 2.0, 0.0], [0.0, 1.0, 1.0]]), wide([-1.0, 0.5]))
    assert float(learner.log_loss) == pytest.approx(expected, abs=1e-10)


def test_a_state_that_is_not_its_own_is_refused():
    learner = tb.Learner(tb.Gaussian(1.0), "linear", 3)
    for other, why in (
        (tb.Learner(tb.Gaussian(2.0), "linear", 3), "prior.scale"),
        (tb.Learner(tb.Gaussian(1.0), tb.Linear(2.0), 3), "noise"),
        (tb.Learner(tb.Laplace(1.0), "linear", 3), "family"),
    ):
        with pytest.raises(ValueError, match=why):
            learner.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="mean"):
        learner.load_state_dict(learner.state_dict() | {"0.mean": torch.zeros(1, 4).double()})
    torch.save(learner.state_dict(), "pickled")
    with pytest.raises(ValueError, match="cannot be read as a Learner"):
        tb.Learner.load("pickled")


def test_bad_rows_are_refused_and_nothing_is_lost():
    x, y = rows_of(tb.Logistic(), (4,), 2)
    learner = taught(tb.Learner(tb.Gaussian(1.0), "logistic", 3), x, y)
    before, spoilt = learner.state_dict(), x[0].clone()
    spoilt[2, 1] = math.nan
    for rows, why in (
        ((spoilt, y[0]), "x of task 2 has nan"),
        ((x[0], [0, 1, -1, 1]), "y of task 2 has -1"),
        ((x[0, :, :2], y[0]), r"\(…, 3\)"),
        ((x[0], y[0, :, None]), "one row a task"),
        ((x, y), "so far"),
        ((x[0, :3], y[0, :3]), "so far"),
    ):
        with pytest.raises(ValueError, match=why):
            learner.update(*rows)
    torch.testing.assert_close(learner.state_dict(), before)
    learner.update(spoilt, y[0], check=False)
    assert learner.log_loss.isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda: tb.Learner("gaussian", "linear", 3), "must be a Prior"),
        (lambda: tb.Learner(TWO, tb.Smooth(1.0), 3), "likelihood must be"),
        (lambda: tb.Learner(TWO, "linear", 4), "must cover"),
        (lambda: tb.Learner(TWO, "linear", 0), "features must be"),
        (lambda: tb.Learner(TWO, "linear", 3, classes=2), "for a softmax"),
        (lambda: tb.Learner(tb.Gaussian(1.0), "softmax", 3), "classes=K"),
        (lambda: tb.Learner(tb.Gaussian(TRIL + 1), "softmax", 3).update(LOC, 3), "0 to 2"),
        (lambda: tb.Learner(ALL["hierarchical deep"], "linear", 3).predict(TRIL), r"…, 4, 3"),
        (lambda: tb.Learner(ALL["hierarchical"], "linear", 3).predict(np.ones((3000, 3))), "limit"),
        (lambda: tb.Learner(ALL["student-t"], "linear", 16).update([1] * 16, [0] * 10**5), "limit"),
    ],
)
def test_bad_arguments(call, why):
    with pytest.raises(ValueError, match=why):
        call()


def test_an_unchecked_linear_update_reads_nothing_back(device):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "_local_scalar_dense" not in str(function)
            return function(*args, **kwargs or {})

    x, y = (part.float().to(device) for part in rows_of(tb.Linear(), (4,), 2))
    with torch.device("meta"), torch.inference_mode():
        learner = tb.Learner(TWO, "linear", 3)
        with NoReads():
            predicted = taught(learner, x, y, check=False).predict(x[0]).log_prob(y[0])
    assert (predicted.device.type, learner.log_loss.dtype) == (device.type, torch.float64)
