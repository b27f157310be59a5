"""When kernels are compiled, and what happens where they cannot be."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.counting import counting
from tests.kernels.cases import BALL
from torchbounds.kernels import dispatch, fusion


def laplace(theta):
    theta = theta.detach().requires_grad_()
    value = tb.regret_bound(tb.Laplace(1.0), theta, BALL).value
    return value, *torch.autograd.grad(value.sum(), theta)


def expected(theta):
    with dispatch.using("reference"):
        return laplace(theta)


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_a_compiler_that_fails_warns_once_and_the_reference_answers(device_name, monkeypatch):
    pytest.importorskip("triton")

    def fail(*arguments):
        raise OSError("no C compiler")

    monkeypatch.setattr(dispatch, "_broken", set())
    monkeypatch.setattr(fusion, "_traces", {})
    monkeypatch.setattr(fusion, "_calls", {})
    compiler = {"cpu": "compiled", "cuda": "_jitted"}[device_name]
    monkeypatch.setattr(dispatch.load(device_name, "launch"), compiler, fail)
    theta = torch.randn(100, 50, device=device_name if torch.cuda.is_available() else "cpu")
    with dispatch.using(device_name), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [laplace(theta) for _ in range(2)]
    (warning,) = caught
    assert "TORCHBOUNDS_KERNELS=off" in str(warning.message)
    assert "no C compiler" in str(warning.message)
    assert_close(found, [expected(theta)] * 2)


def test_kernels_can_be_switched_off(monkeypatch, device):
    theta = torch.randn(100, 50, device=device)
    monkeypatch.setenv("TORCHBOUNDS_KERNELS", "off")
    with counting(device.type) as counts:
        found = laplace(theta)
        tb.tune(tb.Laplace(1.0), theta, BALL)
    assert "kernel" not in counts.operations
    assert_close(found, expected(theta), rtol=0, atol=0)


def test_a_new_size_is_not_traced_again(fused):
    laplace(torch.randn(70, 130, device=fused))
    traced = len(fusion._traces)
    for shape in (3, 2), (1, 5000), (900, 77):
        theta = torch.randn(shape, device=fused)
        assert_close(laplace(theta), expected(theta), rtol=1e-4, atol=1e-4)
    assert len(fusion._traces) == traced


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_new_width_is_not_compiled_again(monkeypatch):
    from triton import knobs

    for width in 256, 208, 200:  # a whole tile, and a multiple of 16, which Triton tells apart
        laplace(torch.randn(700, width, device="cuda"))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(1))
    for width in 129, 144, 255:
        laplace(torch.randn(width, width, device="cuda"))
    assert not compiled
    laplace(torch.randn(700, 200, device="cuda", dtype=torch.bfloat16)[:, ::2])
    assert compiled
