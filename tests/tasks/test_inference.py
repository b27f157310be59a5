"""The machinery under the search: gradients, batches, the fused kernel and devices."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode

import torchbounds as tb
from scripts.benchmarks.counting import counting
from tests.families import ALL
from tests.tasks.samples import fitted, table, tasks_of
from torchbounds import devices
from torchbounds.data.encoding import Encoding
from torchbounds.fitting.regression import dataset as datasets
from torchbounds.fitting.regression import fitter
from torchbounds.fitting.regression.objective import NoiseCoordinates, Objective
from torchbounds.fitting.regression.starts import first_guess, reshaped
from torchbounds.fitting.regression.whitening import Form, WhitenedCoordinates, sensitivities
from torchbounds.inference import gaussian_prior, variational
from torchbounds.inference.population import Noise, Population
from torchbounds.kernels import dispatch
from torchbounds.optimize.coordinates import Coordinates, Moments

MODELS = [
    ("linear", "shop", "gaussian", Form("full", "pooled")),
    ("linear", "shop", "gaussian", Form("full", "per-task")),
    ("linear", "shop", "student-t", Form("diagonal", "per-task")),
    ("linear", "shop", "laplace", Form("diagonal", "per-task")),
    ("linear", "region/shop", "gaussian", Form("full", "per-task")),
    ("logistic", "shop", "student-t", Form("scalar")),
    ("logistic", "shop", "laplace", Form("diagonal")),
    ("logistic", "region/shop", "gaussian", Form("full")),
    ("poisson", "shop", "gaussian", Form("diagonal")),
    ("softmax", "shop", "gaussian", Form("full")),
]
SPARSE = [("logistic", "shop", name, Form("scalar")) for name in ("spike-and-slab", "horseshoe")]


def dataset_of(frame, likelihood, task="shop"):
    tasks = tasks_of(frame, task=task)
    return datasets.Dataset(tasks, Encoding.learn(tasks, likelihood), torch.device("cpu"))


def whitened(data, family, form):
    start = reshaped(first_guess(data, form), family, data.encoding.shape)
    information = sensitivities(data, start, summed=True).information.numpy() / len(data.groups)
    frame = WhitenedCoordinates(start, form, data, information)
    return Objective(data, frame.population, 1e-6, integrate=False), len(frame.box.low)


def assert_gradient_of_the_certified_loss(objective, size):
    x, direction = np.random.default_rng(0).normal(size=(2, size)) * [[0.1], [1]]
    up, down = (
        objective.dataset.losses_and_means(objective.population(x + h * direction), 0)[0]
        for h in (1e-3, -1e-3)
    )
    found = objective(x).gradient @ direction
    assert found == pytest.approx((up - down).mean() / 2e-3, rel=2e-4, abs=2e-4)


@pytest.mark.parametrize(("likelihood", "task", "family", "form"), MODELS)
def test_gradients_are_those_of_the_certified_loss(likelihood, task, family, form):
    data = dataset_of(table(likelihood, tasks=12), likelihood, task)
    assert_gradient_of_the_certified_loss(*whitened(data, family, form))


@pytest.mark.parametrize(
    ("likelihood", "task", "family", "form"), [x for x in MODELS if x[0] != "linear"]
)
def test_gradients_of_the_integral_are_exact(likelihood, task, family, form):
    data = dataset_of(table(likelihood, tasks=6), likelihood, task)
    objective, size = whitened(data, family, form)
    objective.integrate = True
    x, direction = np.random.default_rng(0).normal(size=(2, size)) * [[0.1], [1]]
    found = objective(x).gradient @ direction
    up, down = (objective(x + h * direction).value for h in (1e-3, -1e-3))
    assert found == pytest.approx((up - down) / 2e-3, rel=2e-4, abs=2e-4)


@pytest.mark.parametrize("likelihood", ["linear", "logistic"])
@pytest.mark.parametrize("name", [name for name in ALL if "hierarchical" not in name])
def test_gradients_in_any_family(name, likelihood):
    data, prior = dataset_of(table(likelihood, tasks=8), likelihood), ALL[name]
    moving = [field for field, _, _ in prior._hyperparameters()]
    frame = Coordinates(prior, moving, Moments(torch.zeros(3).double(), torch.ones(3).double() / 4))
    noises = NoiseCoordinates(Noise(0.5), "pooled" if likelihood == "linear" else None, data)

    def decode(x):
        return Population(frame.prior(x[: frame.size]), noises.noise(x[frame.size :]))

    objective = Objective(data, decode, 1e-6, integrate=False)
    assert_gradient_of_the_certified_loss(objective, frame.size + noises.size)


@pytest.mark.parametrize("tasks", [1, 63, 200])
def test_the_fused_pass_matches_the_reference(tasks):
    data, passes = dataset_of(table(tasks=tasks, rows=(2, 9)), "linear"), []
    objective, size = whitened(data, "gaussian", Form(noise="pooled"))
    for backend in "reference", "cpu":
        with dispatch.using(backend):
            passes.append(objective(np.random.default_rng(0).normal(size=size)))
    assert passes[1].parts == pytest.approx(passes[0].parts, rel=1e-9)
    np.testing.assert_allclose(passes[1].gradient, passes[0].gradient, rtol=1e-9, atol=1e-11)


def test_off_the_cpu_most_newton_steps_read_nothing(monkeypatch):
    data, steps = dataset_of(table("logistic"), "logistic"), []
    (batch,), wide = data.batches, Population(data.encoding.isotropic(3.0))
    expected, assess = batch.solve(wide, "bound").loss, gaussian_prior.UnderGaussian.assess
    monkeypatch.setattr(
        gaussian_prior.UnderGaussian, "assess", lambda *x: steps.append(1) or assess(*x)
    )
    monkeypatch.setattr(devices, "is_cheap_to_read", lambda device: False)
    monkeypatch.setattr(variational, "is_cheap_to_read", lambda device: False)
    with counting("cpu") as counts:
        found = batch.solve(wide, "bound").loss
    assert 0 < len(counts.reads) <= len(steps) / 4 + 1
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("likelihood", "task"), [("linear", "shop"), ("logistic", "region/shop")])
def test_small_batches_and_a_warm_start_change_nothing(likelihood, task, monkeypatch):
    # With more varying weights a logistic fit rests on random nodes, which differ between batches.
    frame, features = table(likelihood, tasks=160), ["a", "b"] * (likelihood == "linear")
    whole = fitted(frame, likelihood, task, features, covariance="diagonal")
    bounds = tb.certify(whole, frame).per_task
    monkeypatch.setitem(datasets._BATCH_ENTRIES, "cpu", 5000)
    monkeypatch.setattr(fitter, "_SAMPLE", 45)
    assert len(dataset_of(frame, likelihood, task).batches) > 1
    parts = fitted(frame, likelihood, task, features, covariance="diagonal")
    np.testing.assert_allclose(parts.covariance, whole.covariance, rtol=1e-3, atol=1e-9)
    if likelihood == "linear":  # Otherwise it is a bound, which the search does not minimise.
        assert parts.log_loss == pytest.approx(whole.log_loss, abs=1e-5)
    np.testing.assert_allclose(tb.certify(whole, frame).per_task, bounds, atol=1e-8)


def test_one_long_task_pads_no_others():
    frame = pd.concat([table("logistic", 300, (1, 4)), table("logistic", 1, (20_000, 20_001))])
    held = sum(batch.data.y.numel() for batch in dataset_of(frame, "logistic").batches)
    assert len(frame) <= held < 1.5 * len(frame)


class _NoDefaultDevice(TorchFunctionMode):
    """Fails on a tensor made without a device, which on a GPU would be left on the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        makers = [
            "zeros",
            "ones",
            "empty",
            "full",
            "eye",
            "arange",
            "linspace",
            "tensor",
            "as_tensor",
            "randint",
        ]
        if function in [getattr(torch, name) for name in makers]:
            assert (kwargs or {}).get("device") is not None, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("likelihood", "task", "family", "form"), MODELS + SPARSE)
def test_inference_stays_on_its_device(likelihood, task, family, form, device):
    frame = table(likelihood, tasks=8)
    options = {"prior": family, "covariance": form.covariance, "noise": form.noise}
    result = fitted(frame, likelihood, task, **options, fallback=0.1, max_steps=1, device=device)
    tasks, model = tasks_of(frame, task=task), result._model.mixed
    with _NoDefaultDevice():
        data = datasets.Dataset(tasks, model.encoding, device)
        data.batches[0].solve(data.placed(model.population), "total")
        guess = result.predict(frame, given=frame, device=device)
        posterior = result.posterior(frame, device=device)
    assert guess.mean.device.type == posterior.mean.device.type == device.type
    assert result.log_loss == pytest.approx(tb.certify(result, frame).log_loss, abs=1e-7)
