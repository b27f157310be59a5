"""Formulas mean what they mean in lme4, and the printout shows what matters."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbounds as tb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fit(formula, frame, likelihood="linear", **options):
    return tb.fit(tb.Tasks.from_formula(formula, frame), likelihood, **options)


def balanced(groups=12, seed=0):
    random, g = np.random.default_rng(seed), np.repeat(np.arange(groups), 6)
    frame = pd.DataFrame({"g": g, "x": np.tile(np.arange(6.0), groups)})
    y = 5 + frame.x + 2 * random.normal(size=groups)[g] + random.normal(size=len(g))
    return frame.assign(late=frame.x > 2, y=y)


@pytest.mark.parametrize("term", ["late", "I(x > 2)", "spelt", "gappy"])
def test_true_and_false_each_get_a_mean_without_an_intercept(term, tmp_path):
    frame = balanced()
    frame = frame.assign(
        spelt=np.where(frame.late, "TRUE", "FALSE"), gappy=frame.late.astype(object)
    )
    result = fit(
        f"y ~ 0 + {term} + (1 | g)", frame, run=tmp_path / "run" if term == "late" else None
    )
    means = frame.groupby("late").y.mean()
    assert_allclose([x["estimate"] for x in result.coefficients.values()], means, rtol=1e-6)
    found = (tb.Fitted.load(result.run) if result.run else result).predict(
        frame[frame.late], population=True
    )
    assert_allclose(found.mean, means[True], rtol=1e-6)


def test_a_true_or_false_column_keeps_its_name_beside_an_intercept():
    assert list(fit("y ~ late + (1 | g)", balanced()).coefficients) == ["intercept", "late"]
    assert fit("y ~ 0 + I(1 * late) + (1 | g)", balanced()).features[1:] == ["I(1 * late)"]


def test_joint_labels_with_colons_and_quotes_stay_apart():
    parts = ["a", "a:b", "b", '"a', 'b"', '"a:b"', "b:b"]
    frame = pd.DataFrame([(p, q, 1.0) for p in parts for q in parts], columns=["p", "q", "y"])
    assert len(set(tb.Tasks.from_formula("y ~ 1 + (1 | p:q)", frame).names)) == 49


def test_a_linear_formula_uses_reml_unless_told_otherwise():
    frame = balanced()
    error = frame.groupby("g").y.mean().sem()
    for reml, expected in (None, error), (True, error), (False, error * (11 / 12) ** 0.5):
        found = fit("y ~ 1 + (1 | g)", frame, reml=reml).coefficients["intercept"]
        assert found["standard_error"] == pytest.approx(expected, rel=1e-4)
    for options in {"noise": "per-task"}, {"prior": "laplace"}:
        assert not any("REML" in x for x in fit("y ~ 1 + (1 | g)", frame, **options).choices)


def test_a_softmax_keeps_a_declared_class():
    y = pd.Categorical(["a"], categories=["a", "b", "c", "d"])
    tasks = tb.Tasks.from_frame(pd.DataFrame({"g": 0, "y": y}), task="g", target="y")
    assert tb.certify(tb.Gaussian(1.0), tasks, "softmax").log_loss >= np.log(4)
    frame = balanced().assign(
        y=lambda x: pd.Categorical(np.where(x.y > 7, "a", "b"), y.categories[:3])
    )
    result = fit("y ~ 1 + (1 | g)", frame, "softmax")
    assert result.classes == ["a", "b", "c"]
    assert any("declared classes 'c'" in warning for warning in result.warnings)
    assert result.predict(frame).mean[:, 2].max() < 0.01


def test_tasks_are_shown_by_their_departures(tmp_path):
    frame = balanced(40).assign(x=lambda rows: rows.x + 2000)
    fit("y ~ x + (x | g)", frame, run=tmp_path / "run")
    shown = json.loads((tmp_path / "run/result.json").read_text())["task_intervals"]["weights"]
    own = frame.groupby("g").y.mean() - frame.y.mean()
    assert_allclose(shown["intercept"]["median"], own, rtol=0.1, atol=0.05)
    widths = np.subtract(shown["intercept"]["high"], shown["intercept"]["low"])
    assert_allclose(widths, 3.92 * np.sqrt(1 / 6 + own.var() / 40), rtol=0.2)


def test_correlations_and_singular_fits_are_printed():
    frame, random = balanced(30), np.random.default_rng(1)
    own = random.normal(size=(2, 30))[:, frame.g]
    ordinary = fit("y ~ x + (x | g)", frame.assign(y=frame.y + own[0] * frame.x, x=frame.x + 2000))
    assert "Correlations by g" in str(ordinary)
    assert "Singular" not in str(ordinary)
    # This noise is orthogonal to every task's line.
    y = own[0] * (7 - frame.x) + own[1] * np.tile([1, -1, 0, 0, -1, 1], 30)
    singular = str(fit("y ~ x + (x | g)", frame.assign(y=y)))
    assert "intercept and x -1.00" in singular
    assert "Singular fit" in singular
    assert "Correlations" not in str(fit("y ~ x + (x || g)", frame.assign(y=y)))


@pytest.mark.parametrize(
    ("formula", "likelihood", "identified"),
    [
        ("y ~ factor(g) + (1 | g)", "linear", False),
        ("y ~ 1 + (1 | one)", "linear", False),
        ("y ~ factor(g):x + (0 + x | g)", "linear", False),
        ("y ~ 1 + (1 | g/one)", "linear", False),
        ("y ~ odd + (odd | g)", "linear", False),
        ("y ~ x + (x | pair)", "linear", True),
        ("y ~ side + (side | pair)", "linear", False),
        ("late ~ 1 + (1 | row)", "logistic", False),
        ("x ~ 1 + (1 | row)", "poisson", True),
        ("y ~ factor(x) + (1 | g/pair)", "linear", True),
    ],
)
def test_spreads_that_the_data_cannot_identify_are_named(formula, likelihood, identified):
    row = np.arange(36)
    frame = balanced(6).assign(one=1, odd=row // 6 % 2, row=row, pair=row // 2, side=row % 2)
    said = fit(formula, frame, likelihood, max_steps=20).warnings
    assert any("cannot identify" in warning for warning in said) != identified


def test_a_deviation_includes_the_shared_effects_uncertainty():
    frame = pd.DataFrame({"y": [0.3, 0.31, 0.29, 0.3], "se": 0.2})
    result = tb.fit(tb.Tasks.from_formula("y ~ 1", frame, standard_error="se"), "linear")
    assert_allclose(result.predict(frame).deviation, 0.1, rtol=1e-3)
    assert_allclose(result.posterior(frame).to_frame().intercept_deviation, 0.1, rtol=1e-3)


def test_gaussian_tasks_are_not_said_to_dominate():
    fits = [fit("y ~ x + (1 | g)", balanced(5 + seed % 6, seed)) for seed in range(24)]
    assert not any("dominate" in warning for result in fits for warning in result.warnings)
