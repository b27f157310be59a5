"""The Python time of warm calls on the CUDA route, with only the driver's launch left out.

    python -m scripts.gpu.host_time

A card waits for the host whenever its kernels take less than this. It needs no GPU.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.compiler.compiler import CompiledKernel

import torchbounds as tb
from scripts.benchmarks.counting import counting
from scripts.benchmarks.families import BALL, families, layer
from scripts.gpu.pretend_card import pretend_driver
from torchbounds.kernels import dispatch, schedule
from torchbounds.tuning.objective import BoundObjective

_SHAPE = 4096, 256


@contextlib.contextmanager
def _launching_nothing() -> Iterator[None]:
    def load_nothing(kernel: Any) -> None:
        kernel.module, kernel._run = 1, lambda *arguments: None

    def blank(make: Any, shape: Any, dtype: torch.dtype, plain: Any = schedule._Blank) -> Any:
        """No kernel fills the bounds, and the check must still find numbers in them."""
        are_bounds = dtype.is_floating_point and shape[-1] == 1
        return plain(torch.zeros if are_bounds else make, shape, dtype)

    with (
        pretend_driver(),
        mock.patch.object(CompiledKernel, "_init_handles", load_nothing),
        mock.patch.object(schedule, "_Blank", blank),
    ):
        yield


def _tuning_step(prior: tb.Prior, theta: torch.Tensor, method: str) -> Callable[[], object]:
    """One evaluation of the objective and its gradient."""
    seen = mock.patch.object(BoundObjective, "__call__", autospec=True, side_effect=StopIteration)
    with seen as called, dispatch.using("reference"), contextlib.suppress(StopIteration):
        tb.tune(prior, theta, BALL, method=method)
    objective, x = called.call_args.args
    return lambda: objective._at(x, True)


def calls() -> dict[str, Callable[[], object]]:
    priors, theta = families(_SHAPE[1]), torch.randn(_SHAPE)
    inputs = [x.requires_grad_() for x in layer((4, 4096))]
    grid = {"scale": np.linspace(0.5, 2, 9)}
    return {
        "a Gaussian's bound": lambda: tb.regret_bound(priors["gaussian"], theta, BALL),
        "exact Laplace": lambda: tb.regret_bound(priors["laplace"], theta, BALL),
        "a layer's KL and its backward pass": lambda: torch.autograd.grad(
            tb.kl_divergence(priors["gaussian"], *inputs, check=False).sum(), inputs
        ),
        "a tuning step: closed Student-t": _tuning_step(priors["student-t"], theta, "closed"),
        "a tuning step: exact Laplace": _tuning_step(priors["laplace"], theta, "exact"),
        "evaluate, nine exact Laplace priors": lambda: tb.evaluate(
            priors["laplace"], theta, BALL, grid=grid
        ),
    }


def microseconds(call: Callable[[], object], repeats: int = 30) -> float:
    times = []
    for _ in range(9):
        start = time.thread_time()
        for _ in range(repeats):
            call()
        times.append(time.thread_time() - start)
    return 1e6 * min(times) / repeats


def main() -> None:
    print("| call | µs of Python | launches | reads |\n|---|---|---|---|")
    chosen = calls()
    with _launching_nothing():
        for name, call in chosen.items():
            spent = microseconds(call)
            with counting("cpu") as counts:
                call()
            launches = counts.operations.count("kernel")
            print(f"| {name} | {spent:.0f} | {launches} | {len(counts.reads)} |", flush=True)


if __name__ == "__main__":
    main()
