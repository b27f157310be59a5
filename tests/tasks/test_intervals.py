"""Intervals, against a grid over the prior's parameters and in simulation."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import torchbounds as tb
from tests.tasks.samples import fitted, table

pytestmark = pytest.mark.filterwarnings("ignore:the scale collapsed")
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight(seen):
    tasks = tb.Tasks.from_coefficients(seen[:, None], standard_errors=ERRORS[:, None])
    posterior = tb.fit(tasks, "linear", fallback=0).posterior(tasks)
    return (end[:, 0].numpy() for end in posterior.interval())


@pytest.mark.parametrize("stretch", [0.5, 3])
def test_eight_tasks_match_a_grid_with_flat_priors(stretch):
    seen = stretch * np.random.default_rng(0).normal(0, ERRORS)
    mean, spread = np.linspace(-150, 150, 301)[:, None, None], np.linspace(0.1, 250, 500)[:, None]
    mass = stats.norm.pdf(seen, mean, np.hypot(spread, ERRORS)).prod(-1, keepdims=True)
    kept = spread**2 / (spread**2 + ERRORS**2)
    given = stats.norm(mean + kept * (seen - mean), np.sqrt(kept) * ERRORS)
    for end, level in zip(eight(seen), (0.025, 0.975), strict=True):
        np.testing.assert_allclose(
            (mass * given.cdf(end)).sum((0, 1)) / mass.sum(), level, atol=0.005
        )


def test_eight_tasks_are_covered_by_narrower_intervals():
    random, covered, widths = np.random.default_rng(0), [], []
    for effects in random.normal(8, 5, (25, 8)):
        low, high = eight(random.normal(effects, ERRORS))
        covered.append((low < effects) & (effects < high))
        widths.append((high - low) / (2 * 1.96 * ERRORS))
    assert np.mean(covered) >= 0.9
    assert np.mean(widths) < 0.8


def test_with_many_nested_tasks_a_shared_effect_has_its_standard_error():
    frame = table(tasks=400)
    result = tb.fit(tb.Tasks.from_formula("y ~ a + (1 | region/shop)", frame), "linear")
    posterior, slope = result.posterior(frame[frame.region == 0]), result.coefficients["a"]
    low, high = posterior.interval(0.9)
    np.testing.assert_allclose((high - low)[:, 1], 2 * 1.645 * slope["standard_error"], rtol=0.01)
    np.testing.assert_allclose((high + low)[:, 1] / 2, slope["estimate"], rtol=0.01)


@pytest.mark.parametrize("likelihood", ["linear", "poisson"])
def test_predictions_cover_new_rows(likelihood):
    frame = table(likelihood, 60, (20, 21))
    past, new = frame[:400], frame[400:]
    low, high = fitted(past, likelihood).predict(new, past).interval(0.8)
    inside = ((low.numpy() <= new.y) & (new.y <= high.numpy())).mean()
    strictly = ((low.numpy() < new.y) & (new.y < high.numpy())).mean()
    assert strictly - 0.04 < 0.8 < inside + 0.04


@pytest.mark.parametrize(("mean", "deviation"), [(-2, 1), (0.5, 0), (2, 0.05), (2, 1), (7, 0.02)])
def test_a_counts_quantiles(mean, deviation):
    rates = np.exp(mean + deviation * special.ndtri((np.arange(4000) + 0.5) / 4000))
    arguments = [
        torch.full(shape, float(x)).double()
        for shape, x in [((1, 1), 1), ((1, 1, 1), mean), ((1, 1, 1, 1), deviation**2)]
    ]
    for level in 0.025, 0.5, 0.975:
        count = tb.Poisson()._quantile(*arguments, level).item()
        assert (
            stats.poisson.cdf(count - 1, rates).mean()
            < level
            <= stats.poisson.cdf(count, rates).mean()
        )


def test_the_fallback_does_not_blow_up_a_counts_interval():
    frame = table("poisson", 10, (8, 12))
    guess = fitted(frame, "poisson", features=["b"], fallback=None).predict(
        pd.DataFrame({"b": [0.1]})
    )
    low, high = guess.interval(0.9)
    assert 0 <= low < guess.mean < high < 40


@pytest.mark.parametrize("likelihood", ["logistic", "softmax"])
def test_a_probability_has_an_interval_around_it(likelihood):
    frame = table(likelihood, 20, (8, 12))
    guess = fitted(frame, likelihood, features=["b"], covariance="scalar").predict(frame[:9], frame)
    (low, high), (inner, _) = guess.interval(), guess.interval(0.5)
    assert (
        (low > 0) & (low < inner) & (inner < guess.mean) & (guess.mean < high) & (high < 1)
    ).all()
    assert guess.to_frame().shape == (9, 1 + 4 * guess.mean[0].numel())
    with pytest.raises(ValueError, match="level must be"):
        guess.interval(95)


def test_a_pickled_fit_gives_the_same_intervals():
    frame = table(tasks=10)
    result = fitted(frame, features=[])
    copy = pickle.loads(pickle.dumps(result))
    assert copy.spreads == result.spreads
    assert copy.posterior(frame).to_frame().equals(result.posterior(frame).to_frame())
    assert pickle.loads(pickle.dumps(result.posterior(frame))).mean.shape == (10, 1)


def test_a_format_1_run_says_what_its_intervals_lack():
    result = tb.Fitted.load(Path(__file__).parent / "format_1_run")
    assert result.coefficients["intercept"] == {
        "estimate": result.loc[0].item(),
        "standard_error": None,
    }
    guess = result.predict(pd.DataFrame({name: [5.0] for name in result.features[1:]}))
    with pytest.warns(UserWarning, match="too narrow"):
        low, high = guess.interval()
    assert low < guess.mean < high
