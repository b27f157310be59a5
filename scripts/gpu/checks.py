"""Whether one family is right on a device. Each check raises, or says how close it came."""

import contextlib
import importlib.resources
import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.families import BALL, DESIGNS, families, layer, shaped
from torchbounds.kernels import dispatch

_ROWS, _FEATURES = 64, 64
_IN_BOUNDS, _IN_GRADIENTS, _EACH_WEIGHT = 1e-5, 2e-3, 1e-4


def _with_leaves(name: str, device: str) -> tuple[tb.Prior, list[Tensor]]:
    """A family's prior on the device, and its hyperparameters, which want gradients."""
    prior = families(_FEATURES)[name].to(device)._map(lambda _, x, d: x.clone().requires_grad_())
    return prior, [value for _, value, _ in prior._hyperparameters()]


def _results(name: str, device: str, dtype: torch.dtype) -> dict[str, list[Tensor]]:
    """Each row's value, then the gradients of their sum, for both designs and for a layer."""
    prior, leaves = _with_leaves(name, device)
    given = (x.to(device, dtype) for x in layer((_ROWS, _FEATURES)))
    mean, deviation = (shaped(prior, x).requires_grad_() for x in given)
    values = {"layer": tb.kl_divergence(prior, mean, deviation)}
    for kind, (design, method) in DESIGNS.items():
        values[kind] = tb.regret_bound(prior, mean, design, method=method).value
    inputs = [mean, deviation, *leaves]
    return {
        kind: [
            x.detach().cpu().double()
            for x in (value, *torch.autograd.grad(value.sum(), inputs, materialize_grads=True))
        ]
        for kind, value in values.items()
    }


def parity(name: str, device: str) -> str:
    """The kernels in float32, against the torch reference in float64 on the host."""
    found = _results(name, device, torch.float32)
    with dispatch.using("reference"):
        expected = _results(name, "cpu", torch.float64)
    lowest, highest = math.inf, -math.inf
    for kind, (true, *true_gradients) in expected.items():
        value, *gradients = found[kind]
        from_a_table = kind == "layer" or name == "wrapped"
        slack = _EACH_WEIGHT * _ROWS * _FEATURES / len(true) * from_a_table
        excess = (value - true) / true
        assert (excess >= -2e-7).all(), f"{kind}: a value is low by {-excess.min():.1e}"
        assert_close(
            value, true, rtol=_IN_BOUNDS, atol=slack, msg=lambda text, k=kind: f"{k}: {text}"
        )
        for one, other in zip(gradients, true_gradients, strict=True):
            error = (one - other).norm()
            assert error <= _IN_GRADIENTS * (other.norm() + 1), (
                f"{kind}: a gradient is {error:.1e} off"
            )
        lowest, highest = min(lowest, float(excess.min())), max(highest, float(excess.max()))
    return f"from {lowest:+.0e} to {highest:+.0e} of the reference"


def capture(name: str, device: str) -> str:
    """A training step in a CUDA graph, replayed on new values. The host just runs it again."""
    prior, leaves = _with_leaves(name, device)
    inputs = [shaped(prior, x.to(device)).requires_grad_() for x in layer((_ROWS, _FEATURES))]

    def step() -> list[Tensor]:
        kl = tb.kl_divergence(prior, *inputs, check=False).sum()
        loss = kl + tb.regret_bound(prior, inputs[0], BALL, check=False).value.sum()
        return [loss.detach(), *torch.autograd.grad(loss, [*inputs, *leaves])]

    replay = captured(step) if device != "cpu" else step
    with torch.no_grad():
        inputs[0].mul_(-3)
        leaves[-1].mul_(1.5)
    assert_close(replay(), step(), rtol=1e-5, atol=1e-5)
    return "replays on new values"


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """Warm a call up, and capture it. The result replays it, and gives its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()
    return lambda: (graph.replay(), results)[1]


def tuning(
    name: str,
    device: str,
    rows: int = 1792,
    route: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> str:
    """`tune` on the packaged weights, against the same on the host."""
    example = np.load(importlib.resources.files("torchbounds.examples") / "digit_weights.npy")
    prior = families(example.shape[1])[name]
    theta = shaped(prior, torch.from_numpy(example[:rows]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the largest")  # about the weights, and not the kernels
        expected = tb.tune(prior, theta, BALL)
        with route():
            tuned = tb.tune(prior, theta, BALL, device=device)
    assert tuned.converged or tuned.boundary, tuned.message
    assert_close(tuned.objective, expected.objective, rtol=_IN_BOUNDS, atol=0)
    # Along a flat direction two priors may differ, and still be as good as each other.
    means = [
        tb.regret_bound(x.prior.to("cpu"), theta.double(), BALL).value.mean()
        for x in (tuned, expected)
    ]
    assert_close(*means, rtol=_IN_BOUNDS, atol=0)
    pairs = zip(tuned.prior._hyperparameters(), expected.prior._hyperparameters(), strict=True)
    apart = max(float((a.cpu() - b).norm() / b.norm()) for (_, a, _), (_, b, _) in pairs)
    return f"{tuned.objective:.6g} nats in {tuned.steps} steps, {apart:.0e} from the host's prior"
