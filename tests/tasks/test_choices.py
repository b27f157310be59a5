"""What `fit` chooses and warns of, and what `compare` concludes."""

import warnings

import numpy as np
import pandas as pd
import pytest

import torchbounds as tb
from tests.tasks.oracles import designs, linear_loss
from tests.tasks.samples import COLUMNS, fitted, moments, standardizer, table, tasks_of


def test_validation_finds_correlated_weights_and_unequal_noise():
    frame = table(tasks=150, rows=(6, 14), spread=0.8, scales=(0, 0, 0))
    frame["y"] += np.random.default_rng(1).normal(size=150)[frame.shop] * (
        frame.a / 2 + 30 * frame.b
    )
    result = tb.fit(tasks_of(frame), tb.Linear())
    assert result.covariance_model == "full"
    assert result.noise_spread > 0.5
    assert result.choices[0].startswith("Chose a full covariance with per-task noise")


def test_validation_keeps_equal_noise_pooled():
    assert tb.fit(tasks_of(table(tasks=200)), "linear", covariance="diagonal").noise_spread == 0


def test_with_few_tasks_a_full_covariance_is_shrunk_to_its_diagonal():
    random = np.random.default_rng(0)
    x, task = random.normal(size=(200, 6)), np.repeat(np.arange(10), 20)
    y = random.normal(size=10)[task] + random.normal((x * random.normal(size=(10, 6))[task]).sum(1))
    tasks = tb.Tasks.from_arrays(x - x.mean(0), y, task)
    result = tb.fit(tasks, "linear", noise="pooled")
    plain = tb.fit(tasks, "linear", noise="pooled", covariance="full").covariance
    expected = (10 * plain + 20 * plain.diagonal().diag()) / 30
    np.testing.assert_allclose(result.covariance, expected, atol=1e-4)
    assert isinstance(result.prior, tb.Mixture)


def _all_alike(frame):
    noise = pd.Series(np.random.default_rng(0).normal(size=len(frame)))
    return frame.assign(y=noise - noise.groupby(frame.shop).transform("mean"))


def _outlier(frame):
    return frame.assign(y=frame.y + 1000 * (frame.shop == 7) * frame.b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(b=0.1), "constant in every row: 'b'"),
        (lambda f: f.assign(b=2 * f.a), "collinear: 'a', 'b'"),
        (_all_alike, "collapsed to 0 for 'intercept'"),
        (_outlier, "a few tasks dominate: '7' hold"),
        (lambda f: f.assign(shop=f.index), "every task has one row"),
    ],
)
def test_odd_tables_are_fitted_exactly_with_a_warning(change, message):
    frame = change(table(rows=(6, 12)))
    result = fitted(frame, covariance="diagonal")
    assert any(message in warning for warning in result.warnings)
    dense = sum(linear_loss(*t, *moments(result), result.noise) for t in designs(frame, **COLUMNS))
    assert result.log_loss == pytest.approx(dense, abs=1e-5)


def test_labels_that_look_alike_are_named():
    frame = table().assign(shop=lambda f: "S" + f.shop.astype(str))
    frame.loc[0, "shop"] = "s3."
    assert "look alike but count apart: 's3.', 'S3'" in fitted(frame).warnings[0]


def test_a_plain_table_draws_no_warning():
    assert fitted(table()).warnings == ()


def test_a_singular_covariance_is_an_ordinary_optimum():
    one = table(tasks=1, rows=(10, 11))
    result = fitted(pd.concat([one.assign(shop=shop) for shop in range(6)]))
    assert result.converged
    assert result.covariance.abs().max() < 1e-8
    x = np.c_[np.ones(10), one[["a", "b"]]]
    np.testing.assert_allclose(result.loc, np.linalg.lstsq(x, one.y, rcond=None)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "target", "message"),
    [
        ("logistic", lambda f: f.b > 0, "separable"),
        ("poisson", lambda f: 0, "separable"),
        ("linear", lambda f: f.a - f.b, "noise → 0"),
    ],
)
def test_an_optimum_at_the_edge_is_not_called_converged(likelihood, target, message):
    result = fitted(table().assign(y=target), likelihood, covariance="scalar")
    assert not result.converged
    assert message in result.message
    assert np.isfinite(result.log_loss)


def test_running_out_of_steps_is_reported():
    result = fitted(table(), max_steps=2)
    assert (result.converged, result.message) == (False, "stopped after 2 steps, before converging")


@pytest.mark.parametrize(
    ("likelihood", "options", "message"),
    [
        (tb.Smooth(1.0), {}, "likelihood must be"),
        ("linear", {"covariance": "dense"}, "covariance must be scalar, diagonal or full"),
        ("linear", {"noise": 1.0}, "noise must be pooled or per-task"),
        ("logistic", {"noise": "pooled"}, "no noise to fit"),
        ("linear", {"fallback": 1}, "fallback must be"),
        ("linear", {"fallback": float("nan")}, "fallback must be"),
        ("linear", {"prior": "laplace", "covariance": "full"}, "scalar or diagonal"),
        ("linear", {"prior": "hierarchical"}, "needs nested tasks"),
        ("linear", {"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_refused(likelihood, options, message):
    for function in tb.fit, tb.compare:
        with pytest.raises(ValueError, match=message):
            function(tasks_of(table()), likelihood, **options)


def by_name(comparison):
    return {entry["name"]: entry for entry in comparison.results}


def test_compare_agrees_with_holding_out_by_hand():
    frame = table(tasks=12, rows=(6, 12))
    options = {"covariance": "full", "noise": "pooled", "fallback": 0}
    found = by_name(tb.compare(tasks_of(frame), "linear", folds=12, **options))
    own, pooled = [], []
    for shop, (x, y) in zip(frame.shop.unique(), designs(frame, **COLUMNS), strict=True):
        past = frame[frame.shop != shop]
        result = fitted(past)
        own.append(linear_loss(x, y, *moments(result), result.noise))
        inputs = np.c_[np.ones(len(past)), past[["a", "b"]]]
        weights, squares = np.linalg.lstsq(inputs, past.y, rcond=None)[:2]
        pooled.append(linear_loss(x, y, weights, np.zeros((3, 3)), np.sqrt(squares[0] / len(past))))
    gaps = np.subtract(pooled, own)
    assert found["fitted"]["log_loss"] == pytest.approx(np.mean(own), abs=2e-3)
    assert found["complete pooling"]["difference"] == pytest.approx(gaps.mean(), abs=2e-3)
    error = gaps.std(ddof=1) / np.sqrt(12)
    assert found["complete pooling"]["standard_error"] == pytest.approx(error, abs=2e-3)
    matrix, offset = standardizer(frame)
    for name, scale in ("N(0, 1)", 1), ("N(0, 2.5²)", 2.5):
        prior, tasks = (offset, scale**2 * matrix @ matrix.T), list(designs(frame, **COLUMNS))
        levels = np.linspace(1, 2.5, 151)
        losses = np.array(
            [[linear_loss(*task, *prior, level) for level in levels] for task in tasks]
        )
        held = losses[np.arange(12), (losses.sum(0) - losses).argmin(1)]
        assert found[name]["log_loss"] == pytest.approx(held.mean(), abs=0.01)


@pytest.mark.parametrize(("likelihood", "task"), [("logistic", "shop"), ("poisson", "region/shop")])
def test_compare_sees_when_tuning_helps(likelihood, task):
    tasks = tasks_of(table(likelihood, tasks=100, rows=(10, 20)), task=task)
    found = tb.compare(tasks, likelihood, covariance="diagonal", folds=2)
    assert found.helped
    assert found.verdict.startswith("Tuning helped")
    assert len(found.results) == 5
    assert found.results[0]["name"] == "fitted"


def test_compare_sees_when_tuning_does_not_help():
    found = tb.compare(tasks_of(table(scales=(0, 0, 0))), "linear", noise="pooled", folds=3)
    assert not found.helped
    assert "did not help" in found.verdict
    assert "complete pooling" in found.verdict
    with pytest.raises(ValueError, match="at least 3"):
        tb.compare(tasks_of(table(tasks=2)), "linear")


def test_a_poisson_mean_that_the_tail_decides_draws_a_warning():
    frame = table("poisson", tasks=12, rows=(15, 20))
    result = fitted(frame, "poisson", fallback=None)
    with pytest.warns(UserWarning, match="typical rate"):
        result.predict(frame.assign(a=150), population=True)
    with warnings.catch_warnings(action="error"):
        result.predict(frame, given=frame)


def test_units_whose_weights_would_overflow_are_refused():
    frame = table()
    with pytest.raises(ValueError, match="weight of 'a' would be too large"):
        fitted(frame.assign(a=frame.a * 1e-170))
