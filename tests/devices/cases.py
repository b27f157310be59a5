"""What the tests of devices share."""

import numpy as np
import pytest
import torch

import torchbounds as tb

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
DESIGN = tb.Design.ball(100, tb.Logistic())
FLAGS = ["--horizon", "100", "--likelihood", "logistic"]
SAMPLE = ["--sample", "laplace", "--shape", "200,3", *FLAGS, "--run", "drawn"]
MODEL = ["--task", "shop", "--target", "y", "--features", "a,b"]
MODEL += ["--covariance", "diagonal", "--noise", "pooled"]
THETA = np.random.default_rng(0).laplace(size=(101, 6))
FULL = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.50 GiB free. Of the allocated"


def pretend_gpus(monkeypatch, count, **environment):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"Card {device.index}")
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))


def assert_same(found, expected):
    assert found.rows == expected.rows
    torch.testing.assert_close(found.mean, expected.mean, rtol=1e-6, atol=0)
    torch.testing.assert_close(found.max, expected.max, rtol=1e-6, atol=0)
    assert found.quantiles == pytest.approx(expected.quantiles, rel=3e-5)
    assert (found.cvar or 0) == pytest.approx(expected.cvar or 0, rel=3e-5)
    assert [row for row, _ in found.worst] == [row for row, _ in expected.worst]
