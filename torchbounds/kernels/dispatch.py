"""Whether kernels run, and whose."""

import contextlib
import contextvars
import importlib
import os
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from torchbounds.numerics.tensors import is_plain_memory, is_transforming

Backend = Literal["reference", "cpu", "cuda"]

SMALLEST_FUSED = 2**12  # On a CPU, fewer weights take longer to compile for than to compute.
_forced: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("backend", default=None)
_broken: set[str] = set()


class CannotCompile(Exception):
    """The backend does not work here. It has said so, and will not be chosen again."""


@contextlib.contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Use one implementation at every size. "cuda" on the host is Triton's interpreter."""
    token = _forced.set(backend)
    try:
        yield
    finally:
        _forced.reset(token)


@contextlib.contextmanager
def at_any_size() -> Iterator[None]:
    """Use kernels for small calls too, as pays when they repeat or cannot exit early."""
    with using(_forced.get() or "cpu"):
        yield


def backend_for(data: Tensor, size: float | None = None) -> Backend:
    """What computes on `data`, in a call on `size` weights."""
    if is_transforming() or not is_plain_memory(data) or not (count := data.numel()):
        return "reference"
    return backend_on(data.device, (count if size is None else size) < SMALLEST_FUSED)


def backend_on(device: torch.device, small: bool = False) -> Backend:
    kind = device.type
    chosen = _forced.get() or ("reference" if small and kind == "cpu" else "cpu")
    if chosen == "reference" or kind not in ("cpu", "cuda"):
        return "reference"
    chosen = "cuda" if kind == "cuda" else chosen
    switched_off = os.environ.get("TORCHBOUNDS_KERNELS", "").lower() in ("off", "0")
    return "reference" if switched_off or chosen in _broken else chosen


@contextlib.contextmanager
def compiling(backend: Backend) -> Iterator[None]:
    """Turn a compiler's failure into one warning. Being installed does not mean that it works."""
    try:
        yield
    except (CannotCompile, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        compiler = "Triton" if backend == "cuda" else "numba"
        cause = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        raise give_up(backend, f"{compiler} cannot compile kernels here", cause) from error


def give_up(backend: Backend, trouble: str, cause: str) -> CannotCompile:
    """Stop using a backend in this process, with one warning."""
    if backend not in _broken:
        _broken.add(backend)
        warnings.warn(
            f"{trouble}, so the slower torch references are used. Set TORCHBOUNDS_KERNELS=off to "
            f"choose them without this warning. The cause was {cause}",
            stacklevel=4,
        )
    return CannotCompile()


def load(backend: Backend, kernel: str) -> ModuleType:
    """A kernel's module. numba and Triton are imported on first use."""
    with compiling(backend):
        return importlib.import_module(f"torchbounds.kernels.{backend}.{kernel}")
