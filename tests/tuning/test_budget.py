"""Tuning when neither θ nor a number for each row fits the budget."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import torchbounds as tb
from torchbounds.engine.ranks import Ranks
from torchbounds.tuning import workload
from torchbounds.tuning.tails import Criterion, worst_weights

BALL = tb.Design.ball(100, tb.Logistic())
RANDOM = np.random.default_rng(0)
VALUES = {
    "heavy": RANDOM.pareto(1.0, 3000),
    "tied": RANDOM.integers(0, 3, 3000).astype(float),
    "zero": np.zeros(3000),
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("tail", [0.0, 0.05, 0.9])
@pytest.mark.parametrize("guess", [(0.0, 0.0), (-5.0, -4.0), (0.5, 30.0), (1e6, 1e7)])
def test_the_worst_weights_need_neither_room_nor_a_good_guess(name, tail, guess):
    values = torch.from_numpy(VALUES[name])
    caps = Criterion("", tail).caps(torch.full_like(values, 1 / 3000))

    def weights(smoothing):
        pieces = list(zip(values.split(1100), caps.split(1100), strict=True))
        return worst_weights(lambda: pieces, smoothing, Ranks(), guess, 1024).weights(values, caps)

    worst = np.sort(VALUES[name])[::-1][: max(1, round(3000 * tail))].mean()
    assert float(weights(0.0) @ values) == pytest.approx(worst, rel=1e-10)

    def ramp(threshold):
        return caps * (values - threshold).div(0.1).clamp(0, 1)

    threshold = brentq(lambda t: float(ramp(t).sum()) - 1 + 1e-13, -1, values.max(), xtol=1e-14)
    torch.testing.assert_close(weights(0.1), ramp(threshold), atol=1e-9, rtol=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bound_that_is_not_finite_is_never_dropped(bad):
    values = torch.tensor([1.0, bad, 2.0], dtype=torch.float64)
    assert worst_weights(lambda: [(values, torch.ones_like(values))], 0.0, Ranks()) is None


@pytest.mark.parametrize("objective", ["mean", "max", "cvar:0.3"])
def test_streaming_reaches_the_answer_in_memory(objective, monkeypatch):
    theta = tb.StudentT(4.0, 0.7).sample((6000, 2), torch.Generator().manual_seed(0))
    np.save("theta.npy", theta)
    options = {"objective": objective, "method": "closed", "freeze": "df"}
    expected = tb.tune(tb.StudentT(3.0, 1.0), theta, BALL, **options)
    for name, small in {"_SAMPLE_ROWS": 500, "FEWEST_HELD": 1024, "_KEPT": 0.01}.items():
        monkeypatch.setattr(workload, name, small)
    found = tb.tune(tb.StudentT(3.0, 1.0), "theta.npy", BALL, memory=1.5e6, **options)
    bounds = tb.regret_bound(found.prior, theta, BALL, method="closed").value.sort().values
    worst = {"mean": 6000, "max": 1, "cvar:0.3": 1800}[objective]
    assert found.objective == pytest.approx(bounds[-worst:].mean().item(), rel=1e-10)
    assert found.objective == pytest.approx(expected.objective, rel=1e-8)
