import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchbounds as tb
from tests.events import series
from tests.families import ALL, CORE, row_shape, wide
from torchbounds.tuning.batch import WeightBatch

BALL = tb.Design.ball(200, tb.Logistic())
pytestmark = pytest.mark.filterwarnings("ignore:the largest")


def heavy(rows=120, n=4, seed=0):
    return tb.StudentT(4.0, 0.7).sample((rows, n), torch.Generator().manual_seed(seed))


def drawn(prior, rows=60):
    return prior.sample((rows, *row_shape(prior)), torch.Generator().manual_seed(1))


def score(values, objective, weights=None):
    """The objective by sorting."""
    values = np.asarray(values).ravel()
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    if objective != "cvar:0.1":
        return weights @ values if objective == "mean" else values[weights > 0].max()
    order = np.argsort(-values)
    return np.diff(np.minimum(weights[order].cumsum(), 0.1), prepend=0) @ values[order] / 0.1


@pytest.mark.parametrize("objective", ["mean", "max", "cvar:0.1"])
@pytest.mark.parametrize("weighted", [False, True])
def test_reaches_scipys_optimum(objective, weighted, device):
    theta = heavy(97)
    weights = np.random.default_rng(0).integers(0, 4, 97).astype(float) if weighted else None

    def value(log_scale):
        return score(
            tb.regret_bound(tb.Laplace(math.exp(log_scale)), theta, BALL).value, objective, weights
        )

    best = optimize.minimize_scalar(
        value, bounds=(-4, 4), method="bounded", options={"xatol": 1e-10}
    )
    tuned = tb.tune(tb.Laplace(50.0), theta.to(device), BALL, objective=objective, weights=weights)
    assert tuned.converged
    assert tuned.objective == pytest.approx(best.fun, rel=1e-8)
    assert tuned.objective == pytest.approx(value(math.log(tuned.prior.scale)), rel=1e-12)
    assert tuned.initial == pytest.approx(value(math.log(50)), rel=1e-12)


@pytest.mark.parametrize("objective", ["max", "cvar:0.1"])
def test_every_step_logs_the_objective_without_smoothing(objective):
    theta = torch.nn.functional.normalize(heavy(5000), dim=1)  # Many rows nearly tie for the worst.
    tb.tune(tb.Laplace(50.0), theta, BALL, method="closed", objective=objective, run="run")
    logged = zip(*(series("run", tag) for tag in ("prior/scale", "objective")), strict=True)
    for (_, scale), (_, value) in logged:
        bounds = tb.regret_bound(tb.Laplace(scale), theta, BALL, method="closed").value
        assert value == pytest.approx(score(bounds, objective), rel=1e-6)


def test_the_gaussians_known_optimum():
    theta, h = heavy() + wide([1, -2, 0, 5]), 50.0
    start = tb.Gaussian(torch.ones(4), torch.zeros(4))
    tuned = tb.tune(start, theta, tb.Design.standardized(h, tb.Linear())).prior
    spread = theta.var(0, correction=0)
    assert_close(tuned.loc, theta.mean(0))
    assert_close(
        tuned.scale.square(), spread / 2 + (spread**2 / 4 + spread / h).sqrt(), rtol=1e-6, atol=0
    )


def test_the_max_at_a_kink_is_the_smallest_enclosing_circle():
    corners = wide([[0, 0], [4, 0], [1, 3], [2, 1], [1, 1]])
    tuned = tb.tune(tb.Gaussian(1.0, [0.0, 0.0]), corners, BALL, objective="max")
    assert tuned.converged
    assert_close(tuned.prior.loc, wide([2, 1]), atol=1e-5, rtol=0)


def test_a_location_at_a_kink_does_not_stop_the_scale():
    theta = (heavy() + 1) * (torch.rand(120, 4) < 0.3)
    tuned = tb.tune(tb.Laplace(1.0, 0.0), theta, BALL, method="closed")
    assert tuned.converged
    assert tuned.objective == pytest.approx(
        tb.tune(tb.Laplace(1.0), theta, BALL, method="closed").objective, rel=1e-8
    )


@pytest.mark.parametrize("name", ALL)
def test_every_family_ends_where_autograd_sees_no_slope(name):
    prior, design = ALL[name], tb.Design.standardized(100, tb.Linear())
    theta = drawn(prior, 24 if name == "wrapped" else 60)
    tuned = tb.tune(prior, theta, design)
    module = tb.Tunable(tuned.prior)
    value = tb.regret_bound(module(), theta, design).value.mean()
    assert tuned.objective == pytest.approx(value.item(), rel=1e-10)
    assert tuned.objective < tuned.initial
    assert max(g.abs().max() for g in torch.autograd.grad(value, [*module.parameters()])) < 1e-5
    assert [v.shape for _, v, _ in tuned.prior._hyperparameters()] == [
        v.shape for _, v, _ in prior._hyperparameters()
    ]


@pytest.mark.parametrize(
    "name", ["gaussian per feature", "student-t", "laplace", "spike-and-slab", "hierarchical deep"]
)
@pytest.mark.parametrize("k", [1e-6, 1e6])
def test_follows_the_datas_units(name, k):
    prior = CORE[name]
    theta = drawn(prior, 200)
    plain = tb.tune(prior, theta, tb.Design.ball(200, tb.Linear()))
    scaled = tb.tune(prior, k * theta, tb.Design.ball(200, tb.Linear(k)))
    assert (scaled.converged, scaled.objective) == (True, pytest.approx(plain.objective, rel=1e-10))
    for (_, one, declared), (_, other, _) in zip(
        plain.prior._hyperparameters(), scaled.prior._hyperparameters(), strict=True
    ):
        assert_close(other / (k if declared.units else 1), one, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", CORE)
def test_autograd_reaches_the_analytic_phi(name):
    prior = CORE[name]
    theta = drawn(prior, 30)
    for design in BALL, tb.Design.standardized(40, tb.Linear()):
        learned = tb.tune(prior, theta, design, phi="learned")
        assert_close(
            learned.phi, tb.regret_bound(learned.prior, theta, design).phi, rtol=1e-4, atol=0
        )
        assert learned.objective == pytest.approx(tb.tune(prior, theta, design).objective, rel=1e-6)


SPHERE = torch.nn.functional.normalize(heavy(), dim=1)


@pytest.mark.parametrize(
    ("prior", "theta", "name", "words"),
    [
        (tb.Gaussian(1.0), torch.zeros(5, 3), "scale", "scale → 0"),
        (tb.Laplace(1.0), torch.zeros(5, 3), "scale", "scale → 0"),
        (tb.MultivariateGaussian(torch.eye(2)), SPHERE[:, :2] * wide([1, 0]), "scale_tril", "→ 0"),
        (tb.StudentT(3.0, 1.0), SPHERE, "df", "df → ∞"),
        (tb.SpikeAndSlab(0.5, 1.0), SPHERE, "spike", "spike → 0"),
        (tb.SpikeAndSlab(0.5, 1.0), torch.zeros(5, 3), "spike", "scale has no effect"),
        (tb.Gaussian(torch.ones(4)), SPHERE * wide([1, 0, 1, 0]), "scale", "in 2 of its 4 entries"),
        (
            tb.HierarchicalGaussian([1.0, 1.0]),
            torch.stack([SPHERE, -SPHERE], 1),
            "scales",
            "scales.0 → 0",
        ),
    ],
)
def test_says_when_it_ran_to_a_boundary(prior, theta, name, words):
    tuned = tb.tune(prior, theta, tb.Design.standardized(100, tb.Linear()))
    assert not tuned.converged
    assert name in tuned.boundary
    assert words in tuned.message
    assert math.isfinite(tuned.objective)


def test_a_start_on_a_plateau_is_not_mistaken_for_a_boundary():
    found, expected = (
        tb.tune(tb.StudentT(*start), heavy(), BALL) for start in [(1e8, 1e-6), (4, 1)]
    )
    assert found.converged
    assert_close(found.prior.df, expected.prior.df)


def test_says_when_the_steps_ran_out():
    tuned = tb.tune(tb.StudentT(3.0, 1.0), heavy(), BALL, max_steps=1)
    assert (tuned.converged, tuned.steps, tuned.boundary) == (False, 1, ())
    assert tuned.objective <= tuned.initial


def test_freeze_and_loc():
    theta = heavy() + 3
    tuned = tb.tune(tb.StudentT(7.0, 1.0, 0.0), theta, BALL, freeze=["df"]).prior
    assert tuned.df == 7
    assert tuned.loc.item() == pytest.approx(3, abs=0.1)
    assert tb.tune(tb.Gaussian(1.0), theta, BALL).prior.loc is None
    assert tb.tune(tb.Gaussian(2.0), theta, BALL, freeze="scale").prior.scale == 2


@pytest.mark.parametrize("prior", [tb.StudentT(3.0, 1.0), tb.Laplace(1.0), tb.Gaussian(1.0, 0.0)])
@pytest.mark.parametrize("objective", ["mean", "cvar:0.1"])
def test_any_source_and_any_memory_give_one_answer(prior, objective):
    theta = heavy(90)
    np.save("theta.npy", theta)
    design = tb.Design.ball(torch.arange(90.0)[:, None] + 20, tb.Linear())
    expected = tb.tune(prior, theta, design, objective=objective)
    for source in "theta.npy", DataLoader(TensorDataset(theta), batch_size=7):
        found = tb.tune(prior, source, design, objective=objective, memory=3500 * 2)
        assert (found.rows, found.objective) == (90, pytest.approx(expected.objective, rel=1e-8))


class Counting:
    def __init__(self, theta, shuffle=False):
        self.theta, self.shuffle, self.passes = theta, shuffle, 0

    def __iter__(self):
        self.passes += 1
        yield from (
            self.theta[torch.randperm(len(self.theta))] if self.shuffle else self.theta
        ).split(50)


def test_reads_theta_again_only_when_no_summary_will_do():
    summarized, whole = Counting(heavy(200, 64)), Counting(heavy(200, 64))
    tb.tune(tb.StudentT(3.0, 1.0), summarized, BALL, memory=100_000)
    streamed = tb.tune(tb.Laplace(1.0), whole, BALL, memory=100_000)
    assert summarized.passes == 2  # one to count the rows
    assert whole.passes > 4
    assert streamed.objective == pytest.approx(
        tb.tune(tb.Laplace(1.0), whole.theta, BALL).objective, rel=1e-10
    )


def test_a_shuffled_stream_is_refused_where_order_matters():
    source = Counting(heavy(200, 64), shuffle=True)
    with pytest.raises(ValueError, match="do not shuffle"):
        tb.tune(tb.Laplace(1.0), source, BALL, objective="max", memory=100_000)
    with pytest.raises(ValueError, match="do not shuffle"):
        tb.tune(tb.Gaussian(1.0), source, BALL, weights=torch.rand(200))
    for job in tb.tune, tb.evaluate:
        with pytest.raises(ValueError, match="do not shuffle"):
            job(tb.Gaussian(1.0), source, tb.Design.ball(torch.rand(200, 1), tb.Linear()))


@pytest.mark.parametrize("prior", [tb.StudentT(3.0, 1.0), tb.Laplace(1.0)])
def test_shortcuts_for_many_rows_end_at_the_true_optimum(prior):
    theta = heavy(70_000, 128).float()
    theta[::1000] = 0
    weights = torch.rand(70_000, dtype=torch.float64)
    tuned = tb.tune(prior, theta, BALL, weights=weights)
    module = tb.Tunable(tuned.prior)
    value = tb.regret_bound(module(), theta.double(), BALL).value @ weights / weights.sum()
    assert tuned.converged
    assert tuned.objective == pytest.approx(value.item(), rel=1e-7)
    assert (
        max(g.abs().max() for g in torch.autograd.grad(value, [*module.parameters()]))
        < 1e-6 * value
    )


def test_logging_adds_no_transfers_to_a_step(monkeypatch):
    """Steps are logged from the numbers that the line search has already fetched."""
    calls, inner = [], WeightBatch.bound
    monkeypatch.setattr(WeightBatch, "bound", lambda *a: calls.append(1) or inner(*a))
    monkeypatch.setattr("torchbounds.tuning.pictures.curves", lambda *a: {})
    arguments = tb.Laplace(torch.ones(4), torch.zeros(4)), heavy(), BALL
    steps, plain = tb.tune(*arguments, objective="max").steps, len(calls)
    tb.tune(*arguments, objective="max", run="run")
    assert steps > 30
    assert len(calls) - 2 * plain <= 6  # the histograms


@pytest.mark.filterwarnings("ignore:the largest")
def test_a_row_that_gains_by_shrinking_counts_though_the_first_few_rows_lack_it():
    theta, design = torch.randn(900, 4, dtype=torch.float64), tb.Design.ball(100, tb.Logistic())
    theta[1] = 30  # The search starts on every fifth row.
    tuned = tb.tune(tb.Gaussian(1.0), theta, design, method="tight")
    scales = tuned.prior.scale * torch.tensor([0.999, 1, 1.001], dtype=torch.float64)
    means = tb.regret_bound(tb.Gaussian(scales.view(3, 1, 1)), theta, design, method="tight")
    below, at, above = means.value.mean(1).tolist()
    assert tuned.objective == pytest.approx(at)
    assert at < min(below, above)


def test_scale_mixtures_find_the_shape():
    truth = tb.ScaleMixture([0.75, 0.25], [0.1, 3.0])
    theta = truth.sample((2500, 32), torch.Generator().manual_seed(0))
    design = tb.Design.standardized(10**6, tb.Linear())
    tuned = tb.tune(tb.ScaleMixture([0.5, 0.5], [50, 100]), theta, design, method="tight").prior
    assert_close((tuned.weights, tuned.scales), (truth.weights, truth.scales), rtol=0.03, atol=0)


def test_points_to_fit_when_a_few_rows_dominate():
    theta = torch.randn(100, 3)
    assert not tb.tune(tb.Gaussian(1.0), theta, BALL).warnings
    theta[:2] *= 40
    with pytest.warns(UserWarning, match="`fit`"):
        assert tb.tune(tb.Gaussian(1.0), theta, BALL).warnings


def test_tunable_in_a_users_own_loop():
    scale, theta = wide(5.0).requires_grad_(), heavy()
    module = tb.Tunable(tb.StudentT(4.0, scale), freeze="df")
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        tb.regret_bound(module(), theta, BALL, method="closed").value.mean().backward()
        optimizer.step()
    expected = tb.tune(tb.StudentT(4.0, 1.0), theta, BALL, method="closed", freeze="df").prior
    assert_close(module().scale, expected.scale, rtol=1e-3, atol=0)
    assert (scale, module().df) == (5, 4)
    assert module.float()().df.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "cvar:2"}, "objective must be"),
        ({"freeze": ["scales"]}, "Did you mean scale"),
        ({"phi": "guess"}, "phi must be"),
        ({"phi": "learned", "method": "tight"}, "no φ to learn"),
        ({"weights": [1.0]}, "one entry a row"),
        ({"weights": [0.0] * 120}, "all zero"),
        ({"weights": [-1.0] * 120}, "weights must be zero or more"),
        ({"theta": iter([heavy()])}, "only once"),
        ({"theta": torch.zeros(0, 3)}, "is empty"),
        ({"theta": [[1.0, 2.0], [math.inf, 0.0]]}, "row 1 holds inf"),
        ({"prior": tb.Gaussian(torch.ones(2, 1, 1))}, "one bound for each row"),
        ({"resume": True}, "needs the run folder"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tb.tune(**{"prior": tb.Gaussian(1.0), "theta": heavy(), "design": BALL} | options)


def test_a_one_by_one_covariance_is_a_scale():
    found, expected = (
        tb.tune(p, [[3.0], [-2.0], [1.0]], BALL)
        for p in (tb.MultivariateGaussian([[1.0]]), tb.Gaussian(1.0))
    )
    assert found.objective == pytest.approx(expected.objective)


def test_inference_mode_changes_nothing():
    expected = tb.tune(tb.Laplace(1.0, 0.0), heavy(), BALL).objective
    with torch.inference_mode():
        arguments = tb.Laplace(1.0, 0.0), heavy(), tb.Design.ball(200, tb.Logistic())
        assert tb.tune(*arguments).objective == expected
    assert tb.tune(*arguments).objective == expected


def test_an_unused_component_is_a_boundary():
    prior = tb.Mixture([0.5, 0.5], [tb.Gaussian(1.0), tb.Gaussian(100.0)])
    tuned = tb.tune(prior, SPHERE, BALL, freeze="components")
    assert (tuned.converged, tuned.boundary) == (False, ("weights",))
    assert "weights.1 → 0" in tuned.message


def test_components_that_coincide_leave_their_weights_without_effect():
    prior = tb.Mixture([0.4, 0.6], [tb.Gaussian(1.0), tb.Gaussian(1.0)])
    assert "weights.0 has no effect" in tb.tune(prior, SPHERE, BALL).message


def test_an_optimum_beyond_the_range_searched_is_not_called_converged():
    theta = torch.zeros(300_000, 8, dtype=torch.float64)
    theta[1] = 1e15  # The sample misses this row, so the range is set without it.
    assert tb.tune(tb.Gaussian(1.0), theta, BALL).boundary == ("scale",)
