"""Checks of the machine code that Triton compiles for real launches. None needs a GPU.

python -m tests.kernels.compiled_checks costs | sample | others | tuning [FAMILY ...]
"""

import contextlib
import sys
from unittest import mock

import numpy as np
import torch
import triton
from torch.testing import assert_close

import torchbounds as tb
from scripts import kernel_costs
from scripts.benchmarks.families import families, layer
from scripts.gpu.checks import tuning as tunes_alike
from scripts.gpu.pretend_card import compiling_launches
from scripts.gpu.workloads import workloads
from tests.kernels.cases import BALL, CAPPED, CASES, assert_all_close, reference, results, weights
from tests.kernels.ptx_emulator import emulating
from torchbounds.kernels import dispatch
from torchbounds.kernels.cuda import bins

# The least share of an H100's bandwidth and of an RTX 4090's, as estimated from the instructions.
LEAST_SHARES = {
    "closed gaussian 8388608×256": (0.95, 0.95),
    "closed student-t 67108864×16": (0.85, 0.2),
    "closed hierarchy 131072×8×1000": (0.95, 0.95),
    "closed gaussian 133×4194304": (0.85, 0.85),
    "exact laplace 8388608×256": (0.6, 0.85),
    "exact laplace 67108864×16": (0.45, 0.5),
    "exact laplace 1048576×1000": (0.28, 0.85),
    "exact laplace 16384×50257": (0.2, 0.24),
    "exact laplace 8×100000000": (0.24, 0.24),
    "layer student-t 4096×4096": (0.7, 0.7),
    "layer mixture 4096×4096": (0.3, 0.6),
    "tune: bins 524288×256": (0.3, 0.3),
}
# Between them these take every kind of tile, and every instruction.
SAMPLE = [
    "gaussian per feature",
    "laplace short",
    "laplace whole",
    "laplace long",
    "laplace table",
    "large tree",
]


def costs():
    by_title = {workload.title: workload for workload in workloads()}
    for title, least in LEAST_SHARES.items():
        workload = by_title[title]
        launches = kernel_costs.launches_of(workload)
        kernels = kernel_costs.counted(launches, workload)
        assert not any(kernel.spilled for kernel in kernels), title
        for card, share in zip(kernel_costs.CARDS.values(), least, strict=True):
            estimate = kernel_costs.estimate(kernels, len(launches), workload.least_bytes, card)
            assert estimate[0] >= share, (title, estimate)


def sample():
    """Approximate instructions err as far as they may, and half of the warps run ahead."""
    for turn, name in enumerate(SAMPLE):
        theta = weights(CASES[name][2], torch.float32)
        with emulating(ulps=(-2, 2)[turn % 2], lead=turn % 2) as launches:
            values, gradients = results(name, theta)
        assert launches
        expected = reference(name, theta)
        assert_all_close(values, expected[0], 2e-6)
        assert_all_close(gradients, expected[1], 1e-4)
    _settings_share_a_launch()
    _bins_count_every_weight()


def _settings_share_a_launch():
    scales, theta = torch.tensor([0.5, 1.0, 3.0]).double(), weights((40, 130), torch.float32)
    with emulating(ulps=-2) as launches, torch.no_grad():
        found = tb.regret_bound(tb.Laplace(scales.view(3, 1, 1)), theta, BALL).value
    assert [launch.given["settings"] for launch in launches] == [3, 3, 3]
    with dispatch.using("reference"):
        expected = [tb.regret_bound(tb.Laplace(x), theta.double(), BALL).value for x in scales]
    assert_all_close([found], [torch.stack(expected)], 2e-6)


def _bins_count_every_weight():
    theta = weights((70, 100), torch.float32)
    with emulating():
        counts, sums = bins.count(theta, None)
    sizes = theta.abs().numpy().ravel()
    places = sizes.view(np.int32) >> 12
    assert np.array_equal(counts, np.bincount(places, minlength=len(counts)))
    np.testing.assert_allclose(sums, np.bincount(places, sizes, len(counts)), rtol=1e-14)


def others():
    """Every other case compiles, and the layers that need a series or a table are run."""

    def unchecked(*arguments, bound=tb.regret_bound, **options):
        return bound(*arguments, **options, check=False)

    jobs = [(name, torch.float32) for name in (*CASES, "capped") if name not in SAMPLE]
    jobs += [("laplace table", torch.float64), ("one level", torch.bfloat16)]
    for name, dtype in jobs:
        with compiling_launches() as launches, mock.patch.object(tb, "regret_bound", unchecked):
            results(name, weights(CASES.get(name, CAPPED)[2], dtype))
        assert launches
        assert all(launch.compiled.asm["cubin"] for launch in launches), name
    for name, shape in ("student-t", (3, 2100)), ("scale-mixture", (11, 2048)):
        mean, deviation = layer(shape)
        deviation[0, 0] = 50  # The Student-t's series cannot serve that row, so it is integrated.
        with emulating(ulps=-2, lead=1):
            found = _layer_step(families(1)[name], mean, deviation)
        with dispatch.using("reference"):
            expected = _layer_step(families(1)[name], mean.double(), deviation.double())
        excess = (found[0] - expected[0]) / shape[1]
        assert 0 <= excess.min() <= excess.max() <= 1e-4, (name, excess)
        for one, other in zip(found[1:], expected[1:], strict=True):
            assert_close(one.double(), other, rtol=2e-3, atol=2e-3 * other.abs().median().item())


def _layer_step(prior, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    kl = tb.kl_divergence(prior, *inputs, check=False)
    return kl.detach(), *torch.autograd.grad(kl.sum(), inputs)


def tuning(*names):
    """`tune` reaches the CPU's prior on some of the packaged weights."""

    @contextlib.contextmanager
    def on_the_emulated_card():
        with emulating() as launches:
            yield
        assert launches

    for name in names or ["student-t"]:
        rows = 64 if name == "wrapped" else 24  # which has kernels only from 4,096 weights up
        print(name, tunes_alike(name, "cpu", rows=rows, route=on_the_emulated_card), flush=True)


if __name__ == "__main__":
    print("Triton", triton.__version__)
    {f.__name__: f for f in (costs, sample, others, tuning)}[sys.argv[1]](*sys.argv[2:])
