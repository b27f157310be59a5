"""The CUDA route on tensors in the host's memory, with Triton compiling as it would for a card.

TRITON_INTERPRET must not be set.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from torchbounds.kernels import dispatch, fusion
from torchbounds.kernels.cuda import launch

H100_PROCESSORS = 132


class Launch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    given: dict[str, Any]  # the arguments, by name
    seconds: float  # of CPU time to compile it, or none if Triton had it cached


@contextlib.contextmanager
def pretend_driver(arch: int = 90, processors: int = H100_PROCESSORS) -> Iterator[None]:
    """Triton takes the host for a card. A compiler's error is raised, and not made a warning."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(launch, "processors", return_value=processors),
        mock.patch.object(dispatch, "compiling", return_value=contextlib.nullcontext()),
        mock.patch.object(fusion, "_calls", {}),
        dispatch.using("cuda"),
    ):
        yield


@contextlib.contextmanager
def compiling_launches(
    arch: int = 90, processors: int = H100_PROCESSORS, run: Callable[[Launch], None] | None = None
) -> Iterator[list[Launch]]:
    """Gives a list of the launches, each specialised and compiled, and then handed to `run`."""
    launches: list[Launch] = []

    def compile_it(kernel: Any, grid: Any, like: Tensor, *arguments: Any, **options: Any) -> None:
        start = sum(os.times()[:4])
        compiled = kernel.warmup(*arguments, grid=grid, **options, **launch.OPTIONS)
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        launches.append(Launch(compiled, grid, given, sum(os.times()[:4]) - start))
        if run:
            run(launches[-1])

    with pretend_driver(arch, processors), mock.patch.object(launch, "launch", compile_it):
        yield launches
