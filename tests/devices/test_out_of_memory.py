"""Running out of memory on a GPU."""

import os
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import torchbounds as tb
from tests.cli.running import run
from tests.devices.cases import DESIGN, FLAGS, FULL, THETA, assert_same, needs_gpu
from tests.tasks.samples import fitted, table
from torchbounds.engine.sweep import Sweep
from torchbounds.io.rows import Rows


def room_for(monkeypatch, rows):
    """More rows than this fail at the worst moment: when all their results have been recorded."""
    add, sizes = Sweep.add, []

    def add_or_fail(self, stats, theta, start):
        add(self, stats, theta, start)
        sizes.append(len(theta))
        if len(theta) > rows(start):
            raise torch.OutOfMemoryError(FULL)

    monkeypatch.setattr(Sweep, "add", add_or_fail)
    return sizes


@pytest.mark.parametrize("grid", [None, {"scale": [0.5, 2.0]}])
@pytest.mark.parametrize("kind", ["tensor", "npy", "parquet", "iterator", "sampler"])
def test_evaluate_halves_its_chunk_and_counts_each_row_once(monkeypatch, device, kind, grid):
    np.save("w.npy", THETA)
    pd.DataFrame(THETA).rename(columns="w{}".format).to_parquet("w.parquet", row_group_size=30)
    source = {
        "tensor": lambda: torch.tensor(THETA, device=device),
        "iterator": lambda: iter(torch.tensor(THETA, device=device).split(7)),
        "sampler": lambda: tb.Sampler(tb.Laplace(1.0), THETA.shape, dtype=torch.float64),
    }.get(kind, lambda: f"w.{kind}")
    design = tb.Design.ball(np.arange(1.0, 102)[:, None], tb.Logistic())
    job = {"design": design, "grid": grid, "device": device}
    expected = tb.evaluate(tb.Laplace(1.0), source(), out="whole.npy", **job)
    sizes = room_for(monkeypatch, lambda start: 101 if start == 0 else 5)
    job |= {"out": "pieces.npy", "run": "r", "memory": 8e3}
    assert_same(tb.evaluate(tb.Laplace(1.0), source(), **job), expected)
    np.testing.assert_allclose(np.load("pieces.npy"), np.load("whole.npy"), rtol=1e-9)
    assert sizes[2] == sizes[1] // 2
    assert 1 < sum(size > 5 for size in sizes) <= 5  # The size that fits is remembered.
    assert_same(tb.evaluate(tb.Laplace(1.0), source(), resume=True, **job), expected)


def test_a_chunk_that_does_not_fit_while_being_read_ahead_is_read_again():
    class Crowded(Rows):
        failures = 1

        def read(self, start, out):
            if start > 40 and self.failures:
                self.failures = 0
                raise torch.OutOfMemoryError(FULL)
            out.copy_(torch.tensor(THETA[start : start + len(out)]))

    rows = Crowded("w", THETA.shape, torch.float64)
    found = tb.evaluate(tb.Laplace(1.0), rows, DESIGN, memory=3e3)
    assert not rows.failures
    assert_same(found, tb.evaluate(tb.Laplace(1.0), THETA, DESIGN))


@needs_gpu
@pytest.mark.parametrize("kind", ["npy", "iterator", "sampler"])
def test_evaluate_goes_on_when_the_gpu_really_is_full(caplog, kind):
    theta, prior = torch.randn(2**18, 512), tb.Gaussian(1.0)  # 512 MiB
    if kind == "npy":
        np.save("w.npy", theta.numpy())
    source = {"npy": "w.npy", "iterator": theta.split(2**16)}.get(kind)
    job = prior, source or tb.Sampler(prior, theta.shape), DESIGN
    expected = tb.evaluate(*job, device="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * 2**27
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with caplog.at_level("INFO", "torchbounds"):
            found = tb.evaluate(*job, device="cuda", memory=2**32, run="r")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "halving" in caplog.text
    assert_same(found, expected)


def test_one_row_that_does_not_fit_is_a_clear_error(monkeypatch, capsys):
    np.save("w.npy", THETA)
    room_for(monkeypatch, lambda start: 0)
    with pytest.raises(torch.OutOfMemoryError, match=r"^even one row of w\.npy does not fit"):
        tb.evaluate(tb.Gaussian(1.0), "w.npy", DESIGN, out="b.npy")
    assert os.listdir() == ["w.npy"]
    status, printed, errors = run(capsys, "evaluate", "w.npy", *FLAGS, "--json")
    assert (status, printed) == (1, "")
    assert errors.splitlines()[-1].startswith("error: even one row of w.npy")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(FULL), RuntimeError("CUDA error: out of memory\nFor debugging")],
)
def test_other_work_that_does_not_fit_says_what_to_do(capsys, error):
    with (
        mock.patch("torch.linalg.qr", side_effect=error),
        pytest.raises(torch.OutOfMemoryError, match="--device cpu"),
    ):
        fitted(table())
    with mock.patch("torchbounds.tuning.tune.tune", side_effect=error):
        status, _, errors = run(capsys, "tune")
    assert status == 1
    assert errors.splitlines()[-1].startswith("error: this job does not fit")


def test_other_errors_are_not_taken_for_a_lack_of_memory(capsys):
    with (
        mock.patch("torch.linalg.qr", side_effect=RuntimeError("other")),
        pytest.raises(RuntimeError, match=r"^other$"),
    ):
        run(capsys, "fit")
