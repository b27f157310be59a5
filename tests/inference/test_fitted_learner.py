import numpy as np
import pytest
import torch

import torchbounds as tb
from tests.heads import samples
from tests.inference.learning import taught


def tasks_of(likelihood, count=12, rows=10):
    random = np.random.default_rng(0)
    x, task = 5 + 3 * random.normal(size=(count, rows, 1)), np.arange(count).repeat(rows)
    eta = 0.3 * random.normal(1, 1, (count, 1)) * (x[..., 0] - 5) + random.normal(size=(count, 1))
    noise = random.lognormal(0, 0.4, (count, 1)) * random.normal(size=eta.shape)
    y = 40 + 7 * (eta + noise) if likelihood == "linear" else np.digitize(eta + noise, [-1, 1])
    inputs = np.concatenate([np.ones_like(x), x], -1)
    return tb.Tasks.from_arrays(x.reshape(-1, 1), y.ravel(), task), inputs.swapaxes(0, 1), y.T


@pytest.mark.parametrize(
    ("prior", "noise"), [("gaussian", "pooled"), ("gaussian", "per-task"), ("student-t", "pooled")]
)
@pytest.mark.filterwarnings("ignore:a few tasks dominate")
def test_its_loss_is_the_certificate(prior, noise):
    tasks, x, y = tasks_of("linear")
    fitted = tb.fit(tasks, "linear", prior=prior, noise=noise, covariance="diagonal")
    assert fitted.fallback > 0
    assert (fitted.noise_spread > 0) == (noise == "per-task")
    taught(tb.Learner(fitted), x[:5], y[:5]).save("half")
    learner = taught(tb.Learner.load("half"), x[5:], y[5:])
    margin = tb.certify(fitted, tasks).per_task - learner.log_loss
    # For a Student-t, the certificate adds its own quadrature's error.
    assert -1e-8 < margin.min() <= margin.max() < (1e-8 if prior == "gaussian" else 1e-5)
    assert learner.exact
    for arguments, why in (("logistic", 2), "linear likelihood"), (("linear", 1), "intercept, x1"):
        with pytest.raises(ValueError, match=why):
            tb.Learner(fitted, *arguments)


def test_a_fitted_softmax_brings_its_classes():
    tasks, x, y = tasks_of("softmax")
    fitted = tb.fit(tasks, "softmax", covariance="scalar", fallback=0)
    learner = taught(tb.Learner(fitted, "softmax", 2), x, y)
    assert float(learner.log_loss.sum()) == pytest.approx(fitted.log_loss, rel=0.03)


def test_a_heads_prior_serves_any_number_of_classes():
    encoder = samples.Encoder()
    fitted = samples.fit(encoder.episodes(samples.PAST, 10))
    new = np.insert(encoder.episodes(samples.NEW, 10, ways=3), 0, 1.0, -1).transpose(2, 1, 0, 3)
    learner = taught(tb.Learner(fitted, classes=3), new[:5].reshape(15, 10, 25), [0, 1, 2] * 5)
    right = learner.predict(new[5:]).probs.argmax(-1) == torch.arange(3)[:, None]
    assert right.double().mean() > 0.85


@pytest.mark.filterwarnings("ignore:a few tasks dominate", "ignore:the search ran to")
@pytest.mark.parametrize("prior", ["gaussian", "student-t"])
def test_shared_effects_and_offsets(prior):
    _, x, y = tasks_of("linear")
    shift, task = np.sin(x[..., 1]), np.broadcast_to(np.arange(12), y.shape)
    table = {"x": x[..., 1].ravel(), "y": y.ravel(), "o": shift.ravel(), "t": task.ravel()}
    tasks = tb.Tasks.from_formula("y ~ x + offset(o) + (1 | t)", table)
    fitted = tb.fit(tasks, "linear", prior=prior)
    learner = tb.Learner(fitted)
    for row, target, offset in zip(x, y, shift, strict=True):
        learner.update(row, target, offset=offset)
    expected = tb.certify(fitted, tasks).per_task
    torch.testing.assert_close(learner.log_loss, expected, atol=1e-5, rtol=0)
