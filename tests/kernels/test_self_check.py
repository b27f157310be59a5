"""A kernel's first launch on a card is compared with its reference. The host stands in for one."""

import itertools
import warnings

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.cases import CASES, assert_all_close, reference, results, weights
from torchbounds.kernels import dispatch, fusion, self_check
from torchbounds.kernels.schedule import Schedule


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(fusion, "_calls", {})
    monkeypatch.setattr(dispatch, "_broken", set())
    with dispatch.using("cpu"):
        yield


@pytest.mark.parametrize(("name", "unit"), list(zip(CASES, itertools.cycle([1e-4, 1.0, 1e3]))))
def test_a_sound_kernel_passes(name, unit, device):
    results(name, unit * weights(CASES[name][2], torch.float32).to(device))
    assert self_check._passed
    assert not dispatch._broken


def test_each_kernel_is_checked_once(device, monkeypatch):
    results("laplace", weights((37, 19), torch.float32).to(device))
    monkeypatch.setattr(self_check, "_compare", pytest.fail)
    results("laplace", weights((50, 19), torch.float32).to(device))


@pytest.mark.parametrize(("spoiled", "factor"), [("output 0", 0.99), ("gradient 1", 0.8)])
def test_a_wrong_kernel_warns_once_and_the_reference_answers(spoiled, factor, device, monkeypatch):
    def spoiling(schedule, given, run=Schedule.__call__):
        tensors = run(schedule, given)
        if spoiled in schedule.pipeline.results:
            tensors[len(given) + list(schedule.pipeline.results).index(spoiled)].mul_(factor)
        return tensors

    monkeypatch.setattr(Schedule, "__call__", spoiling)
    theta = weights(CASES["laplace"][2], torch.float32).to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [results("laplace", theta) for _ in range(2)]
    (warning,) = caught
    assert "gives wrong results on this device" in str(warning.message)
    for values, gradients in found:
        assert_all_close(values, reference("laplace", theta)[0], 2e-6)
        assert_all_close(gradients, reference("laplace", theta)[1], 1e-4)


@pytest.mark.parametrize("part", ["forward", "backward"])
def test_a_wrong_walk_over_a_tree_is_caught_too(part, device, monkeypatch):
    kernels = dispatch.load(device.type, "tree_sums")
    right = getattr(kernels, part)

    def wrong(theta, *arguments):
        return right(0.9 * theta, *arguments)

    monkeypatch.setattr(kernels, part, wrong)
    theta = weights(CASES["many tasks"][2], torch.float32).to(device)
    with pytest.warns(UserWarning, match="gives wrong results"):
        values, gradients = results("many tasks", theta)
    assert_all_close(values, reference("many tasks", theta)[0], 2e-6)
    assert_all_close(gradients, reference("many tasks", theta)[1], 1e-4)


def test_nothing_unchecked_is_launched_while_a_graph_is_captured(monkeypatch):
    theta = weights(CASES["gaussian"][2], torch.float32)
    with monkeypatch.context() as capturing:
        capturing.setattr(self_check, "is_capturing", lambda device: True)
        capturing.setattr(Schedule, "__call__", pytest.fail)
        captured = results("gaussian", theta)
    assert_close(results("gaussian", theta), captured, rtol=1e-5, atol=1e-5)
    assert self_check._passed
