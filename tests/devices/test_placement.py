"""Batched linear algebra, and torch's default device."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import torchbounds as tb
from tests.devices.cases import (
    DESIGN,
    GPU,
    THETA,
    assert_same,
    needs_gpu,
)
from tests.tasks.samples import fitted, table, tasks_of
from torchbounds import devices
from torchbounds.audit import trials
from torchbounds.export.targets import export
from torchbounds.inference.population import Noise
from torchbounds.io.weights import open_weights
from torchbounds.report.page import write_report
from torchbounds.runs.stored import Stored

# Batched linear algebra


def test_no_decomposition_gets_more_matrices_than_the_device_takes(monkeypatch):
    def results():
        linear, labels = table(spread=0.5), table("softmax", tasks=12)
        model = fitted(linear, noise="per-task", max_steps=3)
        sharp = model._model.mixed.population._replace(
            noise=Noise(1e-5, 0.5)
        )  # This takes the SVD.
        mixed = dataclasses.replace(model._model.mixed, population=sharp)
        sharp = dataclasses.replace(model, _model=dataclasses.replace(model._model, mixed=mixed))
        chances = fitted(labels, "softmax", max_steps=2).predict(labels).mean
        return model.covariance, sharp.posterior(linear).mean, chances

    expected = results()
    monkeypatch.setitem(devices._MOST_MATRICES, "cpu", 7)
    with (
        mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh,
        mock.patch("torch.linalg.svd", wraps=torch.linalg.svd) as svd,
    ):
        torch.testing.assert_close(results(), expected)
    assert [max(len(call.args[0]) for call in spy.call_args_list) for spy in (eigh, svd)] == [7, 7]


@needs_gpu
def test_fit_takes_40000_tasks_with_their_own_noise():
    frame = table(tasks=40_000, rows=(4, 7), spread=0.5)
    result = fitted(frame, noise="per-task", device="cuda")
    assert result.converged
    assert result.noise_spread == pytest.approx(0.5, abs=0.1)
    assert result.log_loss == pytest.approx(tb.certify(result, frame).log_loss, rel=1e-8)


@needs_gpu
@pytest.mark.parametrize("likelihood", ["linear", "logistic", "softmax"])
def test_the_other_batched_calls_take_more_tasks_than_a_grid_has_blocks(likelihood):
    few, copies = table(likelihood, rows=(2, 4)), 1700
    many = pd.concat([few.assign(shop=few.shop + 40 * copy) for copy in range(copies)])
    result = fitted(few, likelihood, max_steps=5, covariance="diagonal")
    found = tb.certify(result, many, device="cuda")
    assert found.tasks > 2**16
    assert found.log_loss == pytest.approx(copies * tb.certify(result, few).log_loss, rel=1e-4)
    chances = result.predict(many, device="cuda").mean[-len(few) :]
    torch.testing.assert_close(chances.cpu(), result.predict(few).mean, rtol=0, atol=0.02)


# The default device


@contextlib.contextmanager
def default_elsewhere():
    """A meta tensor has no values, so any that strays into the work makes it fail."""
    torch.set_default_device("cuda" if GPU else "meta")
    try:
        yield torch.get_default_device()
    finally:
        torch.set_default_device(None)


def test_results_do_not_depend_on_the_default_device(device):
    np.save("w.npy", THETA)
    frame, prior, labels = table(tasks=8, rows=(6, 9)), tb.Laplace(1.0), table("logistic", tasks=8)
    model = {"covariance": "diagonal", "noise": "pooled", "device": device}

    def results(folder):
        bounds = tb.evaluate(prior, "w.npy", DESIGN, out=f"{folder}.npy", run=folder, device=device)
        grid = tb.evaluate(prior, "w.npy", DESIGN, grid={"scale": [1, 2]}, device=device)
        result = fitted(frame, run=f"{folder}-fit", device=device)
        arrays = tb.Tasks.from_arrays(frame[["a"]].to_numpy().tolist(), frame.y, frame.shop)
        known = tb.Tasks.from_coefficients([[1.0], [2.0]], standard_errors=[[1.0], [1.0]])
        played = trials.play(prior, DESIGN, (1, 1), horizons=2, count=2, steps=1)
        assert write_report(Path(folder)).exists()
        assert "Laplace" in export(Stored.read(folder), "torch")
        return [
            bounds.mean,
            grid.mean,
            open_weights("w.npy").whole(),
            tb.load_prior(folder).scale,
            Stored.read(folder).design().horizon,
            tb.Fitted.load(f"{folder}-fit").covariance,
            tb.certify(result, frame, device=device).per_task,
            result.posterior(frame, device=device).mean,
            fitted(labels, "logistic", max_steps=2).predict(labels, device=device).mean,
            tb.compare(tasks_of(frame), "linear", folds=2, **model).results[0]["log_loss"],
            arrays.rows + len(known),
            played.judge(lambda *game: tb.regret_bound(*game).value)["tightness"],
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        expected = results("plain")
        with default_elsewhere() as default:
            found = results("elsewhere")
            assert torch.get_default_device() == default
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_a_callers_chunks_are_made_under_the_callers_default_device():
    seen = []

    def chunks():
        for part in np.array_split(THETA, 3):
            seen.append(torch.empty(0).device)
            yield part

    prior = tb.Gaussian(1.0)
    with default_elsewhere() as default:
        found = tb.evaluate(prior, chunks(), DESIGN)
    assert seen == [default] * 3
    assert_same(found, tb.evaluate(prior, THETA, DESIGN))


@needs_gpu
def test_priors_and_designs_made_under_a_cuda_default_are_taken(device):
    def results():
        prior, design = tb.StudentT(4.0, [1.0] * 6), tb.Design.ball(100, tb.Linear(2.0))
        job = prior, "w.npy", design
        played = trials.play(prior, design, (1, 1), horizons=2, count=2, steps=1)
        grid = tb.evaluate(*job, grid={"df": [3, 5], "horizon": [9, 99]}, device=device)
        return (
            tb.evaluate(*job, out="b.npy", overwrite=True, device=device).mean,
            grid.mean,
            played.regret,
        )

    np.save("w.npy", THETA)
    with default_elsewhere():
        found = results()
    torch.testing.assert_close(found, results())


def test_warnings_point_at_the_callers_line():
    frame = table()
    result, gappy = fitted(frame), frame.assign(y=frame.y.mask(frame.index == 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tb.certify(result, gappy)
        result.predict(frame.assign(shop=-1), given=frame)
        tb.fit(tasks_of(frame), "linear", covariance="full", noise="pooled", max_steps=1)
    assert len(caught) >= 3
    assert {warning.filename for warning in caught} == {__file__}
