"""Timings on a device. Each gives the cells of one row of a table."""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks import formulas
from scripts.benchmarks.families import BALL
from scripts.gpu.checks import captured
from scripts.gpu.workloads import PRIORS, Workload

_ROUNDS = 7


def _seconds(call: Callable[[], object], device: str, at_once: int = 1) -> float:
    """The median time of a warm call, in bursts that end when the device is done."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    times = []
    for _ in range(_ROUNDS + 1):
        wait()
        start = time.perf_counter()
        for _ in range(at_once):
            call()
        wait()
        times.append((time.perf_counter() - start) / at_once)
    return statistics.median(times[1:])


@functools.cache
def bandwidth(device: str, shrink: int) -> float:
    """Bytes a second that a plain copy reads and writes."""
    source, target = torch.zeros(2, 2**28 // shrink, device=device)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device, 10)


def _inputs(workload: Workload, device: str, shrink: int) -> list[Tensor]:
    rows, *row = workload.shape
    shape = max(1, rows // shrink), *row
    if not workload.is_layer:
        return [torch.randn(shape, device=device)]
    mean, spread = torch.randn(2, *shape, device=device)
    return [0.3 * mean, 0.1 * spread.exp()]


def share_of_bandwidth(workload: Workload, device: str, shrink: int) -> list[str]:
    """As a user calls it, and then in a CUDA graph, which leaves out the host's time."""
    inputs = _inputs(workload, device, shrink)
    call = functools.partial(workload.call, *inputs)
    least = workload.least_bytes * inputs[0].numel() / math.prod(workload.shape)
    cells = []
    for timed in call, call if device == "cpu" else captured(call):
        seconds = _seconds(timed, device, 5)
        cells.append(f"{1e3 * seconds:.3g} ms, {least / seconds / bandwidth(device, shrink):.0%}")
    return cells


def _gaussian_layer(mean: Tensor, deviation: Tensor) -> Tensor:
    normal, one = functools.partial(Normal, validate_args=False), mean.new_ones(())
    return kl_divergence(normal(mean, deviation), normal(0 * one, one)).sum(-1)


PEERS = {
    "gaussian": functools.partial(formulas.gaussian, torch),
    "laplace": functools.partial(formulas.exact_laplace, torch, torch.erf),
    "student-t": functools.partial(formulas.exact_student_t, torch),
    "layer gaussian": _gaussian_layer,
}


def beside_torch_compile(name: str, device: str, shrink: int) -> list[str]:
    """An exact bound on 2²² × 256, or a 4096 × 4096 layer's KL and its gradient."""
    prior, is_layer = PRIORS[name.removeprefix("layer ")], name.startswith("layer")
    workload = Workload(name, (4096, 4096) if is_layer else (2**22, 256), print)
    inputs = [x.requires_grad_(is_layer) for x in _inputs(workload, device, shrink)]

    def ours(*inputs: Tensor) -> Tensor:
        if is_layer:
            return tb.kl_divergence(prior, *inputs, check=False)
        return tb.regret_bound(prior, *inputs, BALL, check=False).value

    def step(function: Callable[..., Tensor]) -> Tensor:
        values = function(*inputs)
        return torch.autograd.grad(values.sum(), inputs)[1] if is_layer else values

    calls = [functools.partial(step, f) for f in (ours, torch.compile(PEERS[name]))]
    assert_close(*(call() for call in calls), rtol=1e-4, atol=1e-4, check_dtype=False)
    own, peer = (_seconds(call, device, 5) for call in calls)
    return [f"{1e3 * own:.3g} ms", f"{1e3 * peer:.3g} ms", f"{peer / own:.2f}"]
