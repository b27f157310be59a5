"""`tight` against the worst-case regret itself."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.testing import assert_close

import torchbounds as tb
from tests import oracles
from tests.families import GROUPS, LOC, SCALES, TRIL, wide
from torchbounds.kernels import dispatch
from torchbounds.numerics import roots
from torchbounds.priors.independent import tight_bound

FACTORIZED = {
    "laplace": (tb.Laplace(0.7), oracles.laplace_evidence(0.7)),
    "spike": (tb.SpikeAndSlab(0.9, 2.0), oracles.mixture_evidence([0.9, 0.1], [0, 2.0])),
    "horseshoe": (tb.Horseshoe(0.3), oracles.horseshoe_evidence(0.3)),
    "mixture": (
        tb.ScaleMixture([0.8, 0.2], [0.05, 3.0]),
        oracles.mixture_evidence([0.8, 0.2], [0.05, 3.0]),
    ),
}


def tight(prior, theta, design):
    return tb.regret_bound(prior, theta, design, method="tight").value


@pytest.mark.parametrize("name", FACTORIZED)
def test_one_weight_costs_its_worst_regret(name):
    prior, evidence = FACTORIZED[name]
    for theta, h in itertools.product([0, 1e-4, -0.1, 1, 6, 80], [0.01, 1, 30, 1e4, 1e7]):
        found = tight(prior, [theta], tb.Design.standardized(h, tb.Linear())).item()
        worst = oracles.worst_regret(evidence, theta, h)
        assert worst - 1e-10 * max(1, worst) <= found <= worst + 1e-8 * max(1, worst), (theta, h)


@pytest.mark.parametrize("name", FACTORIZED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tables_err_upward_and_keep_the_gradient(name, dtype):
    prior = FACTORIZED[name][0]
    theta = (torch.randn(2048, 32) * torch.logspace(-5, 1.5, 2048)[:, None]).to(dtype)
    design, module = tb.Design.standardized(200, tb.Linear()), tb.Tunable(prior)

    def results(theta):
        value = tight(module(), theta, design)[:: len(theta) // 16]
        return value.double(), torch.autograd.grad(value.sum(), [*module.parameters()])

    found = results(theta)
    with dispatch.using("reference"):
        expected = results(theta[::128].double())
    rounding, slack = (1e-7, 1e-6) if dtype == torch.float32 else (1e-13, 1e-9)
    rounding += 2e-10 * (name == "horseshoe")  # the margin that its direct solve carries
    assert (
        (found[0] / expected[0] - 1).clamp(-rounding, slack) == found[0] / expected[0] - 1
    ).all()
    assert_close(found[1], expected[1], rtol=100 * slack, atol=100 * slack)


@pytest.mark.parametrize("name", FACTORIZED)
def test_an_unconverged_solve_is_never_too_low(name, monkeypatch):
    prior, theta = FACTORIZED[name][0], wide([[0.0], [0.01], [0.5], [4], [50]])
    design = tb.Design.standardized(wide([1, 100]).view(2, 1, 1), tb.Linear())
    converged, raised = tight(prior, theta, design), False
    for steps in range(6):
        monkeypatch.setattr(roots, "_MAX_STEPS", steps)
        found = tight(prior, theta, design)
        assert (found >= converged * (1 - 1e-9)).all()
        raised |= bool((found > converged * 1.001).any())
    assert raised


@pytest.mark.parametrize("name", FACTORIZED)
@pytest.mark.parametrize("budget", [0.5, 20, 3000])
@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ([0, 0], [1, 1]),
        ([0, 3], [1, 1]),
        ([0.2, 1], [2, 1]),
        ([0, 2.5], [60, 4]),
        ([0.02, 8], [30, 1]),
    ],
)
def test_the_ball_is_within_a_percent_of_the_best_allocation(name, budget, values, counts):
    prior, evidence = FACTORIZED[name]

    def regret(share):
        parts = zip(values, counts, (share, 1 - share), strict=True)
        return sum(m * oracles.worst_regret(evidence, x, s * budget / m) for x, m, s in parts)

    worst = -optimize.minimize_scalar(
        lambda s: -regret(s), bounds=(1e-4, 1 - 1e-4), method="bounded"
    ).fun
    found = tight(prior, np.repeat(values, counts), tb.Design.ball(budget, tb.Linear())).item()
    assert worst * (1 - 1e-8) <= found <= 1.01 * worst


def test_the_ball_from_a_table_matches_the_direct_solve():
    theta, design = torch.randn(2048, 32, dtype=torch.float64), tb.Design.ball(100, tb.Linear())
    module = tb.Tunable(tb.SpikeAndSlab(0.6, 1.0))
    found, expected = tight(module(), theta, design)[:5], tight(module(), theta[:5], design)
    assert_close(found, expected, rtol=1e-6, atol=0)
    slopes = (torch.autograd.grad(x.sum(), [*module.parameters()]) for x in (found, expected))
    assert_close(*slopes, rtol=1e-4, atol=1e-4)


def test_the_lasso_is_not_linear_in_n():
    assert tight(tb.Laplace(0.001**0.5), torch.zeros(1000), tb.Design.ball(1000, tb.Linear())) <= 1


def test_known_inputs_give_each_feature_its_own_curvature():
    x, theta = torch.randn(9, 3, dtype=torch.float64) * SCALES, [1.0, 0.0, -2.0]
    prior, evidence = FACTORIZED["laplace"]
    energy = (x.square().sum(0) / 4).tolist()
    worst = sum(oracles.worst_regret(evidence, *pair) for pair in zip(theta, energy, strict=True))
    assert tight(prior, theta, tb.Design.from_inputs(x, tb.Linear(2.0))).item() == pytest.approx(
        worst
    )


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("prior", [tb.Gaussian(SCALES, LOC), tb.MultivariateGaussian(TRIL, LOC)])
def test_gaussians_with_known_inputs(prior, rows):
    x, theta = torch.randn(rows, 3, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    sigma = TRIL @ TRIL.T if isinstance(prior, tb.MultivariateGaussian) else SCALES.square().diag()
    offset, gram = theta - LOC, x.T @ x / 0.25
    expected = (offset @ sigma.inverse() @ offset + torch.logdet(torch.eye(3) + sigma @ gram)) / 2
    bound = tb.regret_bound(prior, theta, tb.Design.from_inputs(x, tb.Linear(0.5)), method="tight")
    assert_close(bound.value, expected)
    assert_close(bound.value - bound.kl, torch.trace(gram @ (sigma.inverse() + gram).inverse()) / 2)


@pytest.mark.parametrize("scale", [wide(1.5), torch.linspace(0.5, 2, 5).double()])
def test_known_inputs_with_predictors_and_extras(scale):
    x, theta = torch.randn(6, 2, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    design, scales = (
        tb.Design.from_inputs(x, tb.Smooth(0.7, predictors=2, extras=1)),
        scale.expand(5),
    )
    gram = 0.7 * torch.block_diag(x.T @ x, x.T @ x, wide([[6.0]]))
    expected = (
        (theta / scales).square().sum() + torch.logdet(torch.eye(5) + scales.square().diag() @ gram)
    ) / 2
    for prior in tb.Gaussian(scale), tb.MultivariateGaussian(scales.diag()):
        assert_close(tight(prior, theta, design), expected)
    assert_close(tight(tb.StudentT(1e8, scale), theta, design), expected, rtol=1e-6, atol=0)


def test_a_huge_rank_deficient_design_keeps_its_small_eigenvalues():
    x = 1e6 * wide([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]])
    found = tight(tb.Gaussian(1e3), [0.0, 0.0], tb.Design.from_inputs(x, tb.Linear()))
    assert found.item() == pytest.approx(math.log1p(28e18) / 2, rel=1e-10)


def test_unequal_scales_under_the_ball_take_the_worst_allocation():
    def regret(h):
        return -np.log1p(h * SCALES.numpy() ** 2).sum() / 2

    spent = {"type": "eq", "fun": lambda h: h.sum() - 3}
    worst = -optimize.minimize(
        regret, np.ones(3), bounds=[(0, 3)] * 3, constraints=spent, tol=1e-14
    ).fun
    rotation = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]
    tril = torch.linalg.cholesky(rotation @ SCALES.square().diag() @ rotation.T)
    for prior in tb.Gaussian(SCALES), tb.MultivariateGaussian(tril):
        assert tight(prior, [0.0] * 3, tb.Design.ball(3, tb.Linear())).item() == pytest.approx(
            worst
        )


def test_a_tree_of_a_hundred_thousand_tasks():
    """Balanced, so Σ's eigenvalues are known: it would take 80 GB as a matrix."""
    groups, size, h = 1000, 100, 5.0
    prior = tb.HierarchicalGaussian([1.0, 0.5, 0.2], [torch.arange(groups * size) // size])
    leaf, inner = 0.04, 0.04 + size * 0.25
    root = inner + groups * size
    logs = groups * (size - 1) * math.log1p(h * leaf) + (groups - 1) * math.log1p(h * inner)
    found = tight(
        prior, torch.ones(groups * size, 2, dtype=torch.float64), tb.Design.ball(2 * h, tb.Linear())
    )
    assert found.item() == pytest.approx(
        groups * size / root + logs + math.log1p(h * root), rel=1e-11
    )


def test_the_softmax_trace_form():
    design = tb.Design.ball(1000, tb.Softmax())
    assert round(tight(tb.Gaussian(1.0), torch.zeros(100, 10), design).item()) == 343
    assert round(tb.paper.softmax_regret(torch.zeros(100, 10), 1000, 1.0).value.item()) == 1966
    theta = torch.randn(4, 3, dtype=torch.float64)
    expected = (theta - theta.mean(0)).square().sum() / (2 * 0.49) + 4.5 * math.log1p(
        1000 * 0.49 / 12
    )
    for prior in (
        tb.Gaussian(0.7),
        tb.HierarchicalGaussian([5, 0.7]),
        tb.HierarchicalGaussian([0.01, 0.7]),
    ):
        assert_close(tight(prior, theta + 9, design), expected)


def test_a_deep_hierarchy_over_classes_ignores_its_root():
    theta, design = torch.randn(4, 3, dtype=torch.float64), tb.Design.ball(50, tb.Softmax())
    narrow, broad = (tb.HierarchicalGaussian([root, 1, 0.5, 0.2], GROUPS) for root in (0.01, 10))
    assert_close(tight(narrow, theta, design), tight(broad, theta - 4, design))
    assert tight(narrow, theta, design) < tb.regret_bound(narrow, theta, design).value


def test_scales_that_differ_between_classes_get_the_trace_but_no_contrasts():
    prior, theta = tb.Gaussian(wide([[0.5], [1], [2]])), torch.randn(3, 2, dtype=torch.float64)
    flat = tb.Gaussian(prior.scale.expand(3, 2).flatten())
    expected = tight(flat, theta.flatten(), tb.Design.ball(400, tb.Smooth(0.5, predictors=3)))
    trace = tb.regret_bound(flat, theta.flatten(), tb.Design.ball(400 * 2 / 3, tb.Linear())).value
    assert trace < expected
    assert_close(tight(prior, theta, tb.Design.ball(400, tb.Softmax())), trace)


@pytest.mark.parametrize(
    ("df", "n", "horizon", "size"),
    [(3, 100, 1000, 1), (0.5, 1, 10, 4), (50, 3, 1, 0.3), (0.2, 2, 0.01, 0)],
)
def test_student_t_against_the_mixture_by_quadrature(df, n, horizon, size):
    y = np.arange(-150, 12, 0.002)
    s = np.exp(y)
    density = df / 2 * (y - s + math.log(df / 2)) - math.lgamma(df / 2)
    rank = min(n, math.ceil(horizon))
    gaussian = s * n * size**2 / 2 + rank / 2 * np.log1p(horizon / (rank * s))
    mixture = -oracles.special.logsumexp(density - gaussian, b=0.002)
    arguments = tb.StudentT(df, 1.0), wide([size] * n), tb.Design.ball(horizon, tb.Linear())
    exact = tb.regret_bound(*arguments).value.item()
    assert tight(*arguments).item() == pytest.approx(min(mixture, exact), rel=1e-9)


def test_few_rows_under_the_ball_use_a_table(monkeypatch):
    """Without one, each weight's bound is computed at a few dozen curvatures."""
    theta, prior, design = torch.randn(100, 64), tb.Laplace(1.0), tb.Design.ball(50, tb.Linear())
    with dispatch.using("reference"):
        expected = tb.regret_bound(prior, theta, design, method="tight").value
    monkeypatch.delattr(tight_bound, "_from_every_option")
    bounds = tb.regret_bound(prior, theta, design, method="tight").value
    assert_close(bounds, expected, rtol=1e-5, atol=0)
