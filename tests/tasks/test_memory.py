"""A fit predicts for its past tasks without their rows, and says when it cannot."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbounds as tb
from tests.tasks.samples import table, tasks_of

pytestmark = pytest.mark.filterwarnings("ignore:the scale collapsed")
NESTED = "y ~ a + b + (1 | region/shop)"


def fit(formula, frame, likelihood="linear", **options):
    return tb.fit(tb.Tasks.from_formula(formula, frame), likelihood, **options)


def by_dense_algebra(result, past, new):
    """The best linear prediction under NESTED, and its variance with the shared effects' too."""
    region, shop = (result.spreads[x]["intercept"]["estimate"] ** 2 for x in ("region", "shop"))

    def covariance(left, right):
        same = [np.equal.outer(left[x].values, right[x].values) for x in ("region", "shop")]
        return region * same[0] + shop * same[0] * same[1]

    x, z = (np.c_[np.ones(len(rows)), rows.a, rows.b] for rows in (past, new))
    inverse = np.linalg.inv(covariance(past, past) + result.noise**2 * np.eye(len(past)))
    gain, loc = covariance(new, past) @ inverse, result.loc.numpy()
    variance = region + shop + result.noise**2 - (gain * covariance(new, past)).sum(1)
    left = z - gain @ x
    shared = (left @ np.linalg.inv(x.T @ inverse @ x) * left).sum(1)
    return z @ loc + gain @ (past.y.values - x @ loc), variance + shared


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    frame, run = table(tasks=24, rows=(4, 9)), tmp_path_factory.mktemp("memory") / "run"
    return frame, fit(NESTED, frame, run=run)


NEW = pd.DataFrame({"region": [0, 5, 2, 99], "shop": [1, 22, 777, 1], "a": 45.0, "b": 0.1})


def test_past_tasks_past_groups_and_new_groups_get_the_best_linear_prediction(nested):
    frame, result = nested
    mean, variance = by_dense_algebra(result, frame, NEW)
    for copy in result, tb.Fitted.load(result.run), pickle.loads(pickle.dumps(result)):
        with warnings.catch_warnings(action="error"):
            found = copy.predict(NEW)
        assert_allclose(found.mean, mean, rtol=1e-8)
        assert_allclose(found.deviation**2, variance, rtol=1e-6)
        assert_allclose(found.interval(), result.predict(NEW, given=frame).interval(), rtol=1e-6)


def test_population_ignores_the_past_tasks(nested):
    result = nested[1]
    line = result.loc.numpy() @ [1, 45, 0.1]
    assert_allclose(result.predict(NEW, population=True).mean, [line] * 4, rtol=1e-10)


def test_given_rows_replace_a_past_task_and_join_a_past_group(nested):
    frame, result = nested
    rows = NEW[1:3].assign(y=[30.0, 10.0])
    with pytest.warns(UserWarning, match="'5/22' replace the rows that were fitted"):
        found = result.predict(NEW[:3], given=rows).mean.numpy()
    padded = pd.concat([frame[frame.region == 0], rows[:1]])  # Other regions say nothing of it.
    assert_allclose(found[1], by_dense_algebra(result, padded, NEW[1:2])[0], rtol=1e-8)
    joined = by_dense_algebra(result, pd.concat([frame, rows[1:]]), NEW[:3])[0]
    assert_allclose(found[[0, 2]], joined[[0, 2]], rtol=1e-8)
    with pytest.warns(UserWarning, match="replace the rows"):
        result.posterior(frame.assign(y=frame.y + 1))
    with warnings.catch_warnings(action="error"):
        result.posterior(pd.concat([rows, frame[::-1]]))


@pytest.mark.parametrize(
    ("likelihood", "formula"),
    [
        ("logistic", NESTED),
        ("poisson", "y ~ a + b + (b | shop)"),
        ("softmax", "y ~ a + (1 | shop)"),
    ],
)
def test_other_likelihoods_remember_what_their_rows_give(likelihood, formula):
    frame = table(likelihood, tasks=24, rows=(8, 16))
    result = fit(formula, frame, likelihood, fallback=0.2 * (likelihood != "softmax"))
    assert_allclose(result.predict(NEW).mean, result.predict(NEW, given=frame).mean, rtol=1e-4)


@pytest.mark.parametrize("prior", ["gaussian", "student-t", "spike-and-slab"])
def test_a_fallback_and_noise_per_task_are_remembered_too(prior):
    frame = table(tasks=12, spread=0.5)
    options = {"covariance": "diagonal", "noise": "per-task", "max_steps": 5}
    with warnings.catch_warnings(action="ignore"):
        result = tb.fit(tasks_of(frame), "linear", prior=prior, **options)
    assert_allclose(result.predict(frame).mean, result.predict(frame, given=frame).mean, rtol=1e-9)


def test_a_run_keeps_one_line_for_each_varying_weight_and_notices_its_loss(nested, tmp_path):
    frame = nested[0]
    result = fit("y ~ a + b + (1 | shop)", frame, run=tmp_path / "run")
    assert result._uncertainty.memory.summaries.root.shape == (24, 1, 3)
    path = result.run / "task_summaries.safetensors"
    path.write_bytes((nested[1].run / path.name).read_bytes())
    with pytest.raises(ValueError, match="another run's"):
        tb.Fitted.load(result.run)
    path.unlink()
    stored = json.loads((result.run / "result.json").read_text())
    del stored["sha256"][path.name]
    (result.run / "result.json").write_text(json.dumps(stored))
    older = tb.Fitted.load(result.run)
    with pytest.warns(UserWarning, match="no summaries .* '1', '22';"):
        found = older.predict(NEW)
    with warnings.catch_warnings(action="error"):
        assert_allclose(found.mean, older.predict(NEW, population=True).mean)


def test_studies_without_labels_are_never_paired_by_position():
    random = np.random.default_rng(0)
    past = pd.DataFrame({"dose": random.uniform(0, 9, 20), "se": 0.1, "y": random.normal(size=20)})
    result = tb.fit(tb.Tasks.from_formula("y ~ dose", past, standard_error="se"), "linear")
    line = np.polyval(np.polyfit(past.dose, past.y, 1), past.dose)
    assert_allclose(result.predict(past).mean, line, atol=1e-6)
    with pytest.warns(UserWarning, match="each row is a new study"):
        assert_allclose(result.predict(past, given=past).mean, line, atol=1e-6)


def test_a_learner_reads_labelled_rows_by_their_labels(nested, tmp_path):
    result, rows = nested[1], pd.DataFrame({"b": [0.1, 0.3], "shop": 3, "a": [45.0, 60.0]})
    expected = np.c_[[1, 1], rows.a, rows.b] @ result.loc.numpy()
    tb.Learner(result).save(tmp_path / "learner")
    for learner in tb.Learner(result), tb.Learner.load(tmp_path / "learner"):
        assert_allclose(learner.predict(rows).mean, expected)
        assert_allclose(learner.predict(rows.iloc[1]).mean, expected[1])
        with pytest.raises(ValueError, match="lacks 'a'"):
            learner.predict(rows.rename(columns={"a": "age"}))


@pytest.mark.parametrize(("likelihood", "rate"), [("poisson", 1.1), ("logistic", 0.03)])
def test_the_fallback_does_not_decide_a_prediction(likelihood, rate):
    random = np.random.default_rng(0)
    y = random.poisson(rate, 2000) if likelihood == "poisson" else random.random(2000) < rate
    frame = pd.DataFrame({"g": np.arange(2000) % 8, "x": random.normal(size=2000), "y": y})
    with warnings.catch_warnings(action="ignore"):
        tasks = tb.Tasks.from_frame(frame, task="g", target="y")
        result = tb.fit(tasks, likelihood, covariance="diagonal")
    new = pd.DataFrame({"g": [99], "x": [1.5]})
    assert result.fallback == 1 / 9
    assert_allclose(result.predict(new).mean, rate, rtol=0.35)
    if likelihood == "poisson":
        after_one_row = result.predict(new, given=new.assign(x=0.0, y=1))
        assert_allclose([after_one_row.mean, after_one_row.deviation**2], rate, rtol=0.15)
        assert_allclose(result.predict(new, given=new.assign(y=400)).mean, 400, rtol=0.05)


def test_new_rows_get_the_usual_weight_and_an_unseen_combination_is_named():
    frame = table().assign(w=100.0, soil=lambda x: x.a > 50, crop=lambda x: (x.a < 50) & (x.b > 0))
    with warnings.catch_warnings(action="ignore"):
        tasks = tb.Tasks.from_formula("y ~ soil * crop + (1 | shop)", frame, weights="w")
        result = tb.fit(tasks, "linear")
    with warnings.catch_warnings(action="error"):
        without = result.predict(frame.drop(columns="w")).deviation
    assert_allclose(without, result.predict(frame).deviation)
    with pytest.warns(UserWarning, match="no past row had the combination of 'soil:crop'"):
        result.predict(frame.assign(soil=True, crop=True))
