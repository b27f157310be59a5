"""Hand-written numba loops over blocks of rows, for work that is not one formula."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from torch import Tensor

from torchbounds.kernels.cpu.threads import free_threads, in_parallel
from torchbounds.numerics.tensors import result_dtype

# Not `nnan` or `ninf`: a bad weight must reach the result, where it is reported.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
_COPIED_BLOCK = 2**18
_SMALLEST_PIECE = 2**16
_READ_AHEAD = 4096  # bytes

if hasattr(os, "register_at_fork"):  # A child would inherit numba's lock held, and wait for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def jit(fastmath: set[str]) -> Callable[[Callable[..., Any]], Any]:
    def compiled(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(function, nogil=True, error_model="numpy", fastmath=fastmath)
        with contextlib.suppress(RuntimeError):  # A read-only install may have nowhere to cache.
            kernel.enable_caching()
        return kernel

    return compiled


loop = jit(fastmath=_FAST_MATH)
ordered = jit(fastmath={"contract"})
"""For arithmetic whose order matters. It keeps that order when inlined into a `loop`."""


def array(tensor: Tensor | None, rows: slice = slice(None)) -> Any:
    """A tensor's memory as an array. None stays None, and numba compiles that branch away."""
    return None if tensor is None else tensor.detach().numpy()[rows]


def over_rows(
    theta: Tensor, work: Callable[..., None], totals: Sequence[Tensor | None] = (), cost: int = 1
) -> list[Tensor | None]:
    """Call work(block, rows, *accumulators) on dense float32 or float64 blocks of θ.

    Each of `totals` is a template for a sum over rows, or None. Pieces add into their own copies,
    which are summed in a fixed order, so a result does not depend on the threads' timing.
    """
    theta, count, threads = theta.detach(), len(theta), free_threads()
    dense = theta.is_contiguous() and theta.dtype == result_dtype(theta)
    pieces = max(
        1, min(count, 4 * threads if threads > 1 else 1, theta.numel() * cost // _SMALLEST_PIECE)
    )
    step = count if dense else max(1, _COPIED_BLOCK * count // theta.numel())

    def run(piece: int) -> list[Any]:
        sums = [None if total is None else np.zeros(total.shape) for total in totals]
        end = count * (piece + 1) // pieces
        for start in range(count * piece // pieces, end, step):
            rows = slice(start, min(start + step, end))
            block = theta[rows].to(result_dtype(theta), memory_format=torch.contiguous_format)
            work(block.contiguous().numpy(), rows, *sums)
        return sums

    parts = zip(*in_parallel(run, pieces), strict=True)
    return [None if part[0] is None else torch.from_numpy(sum(part)) for part in parts]


def gradients(
    theta: Tensor,
    others: Sequence[Tensor | None],
    needed: Sequence[bool],
    work: Callable[..., None],
) -> tuple[Tensor | None, ...]:
    """Gradients in θ and in tensors shared by the rows, from work(block, rows, *gradients)."""
    in_theta = torch.empty(theta.shape, dtype=result_dtype(theta)) if needed[0] else None
    totals = [other if need else None for other, need in zip(others, needed[1:], strict=True)]
    sums = over_rows(theta, lambda x, rows, *to: work(x, rows, array(in_theta, rows), *to), totals)
    return in_theta, *sums


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return numba.void(address), generate


@loop
def read_ahead(x: Any) -> None:
    """Start loading the rows after a short one: the hardware stops guessing at each page's end."""
    if x.nbytes <= _READ_AHEAD:
        for line in range(0, x.nbytes, 64):
            _prefetch(x.ctypes.data + np.uint64(_READ_AHEAD + line))
