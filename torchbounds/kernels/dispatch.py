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

from torchbounds.numerics.tensors import is_eager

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
    if not is_eager(data) or data.numel() == 0:
        return "reference"
    small = (data.numel() if size is None else size) < SMALLEST_FUSED
    return backend_on(data.device, small)


def backend_on(device: torch.device, small: bool = False) -> Backend:
    chosen = _forced.get() or ("reference" if small and device.type == "cpu" else "cpu")
    if chosen == "reference" or device.type not in ("cpu", "cuda"):
        return "reference"
    chosen = "cuda" if device.type == "cuda" else chosen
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
        if backend not in _broken:
            _broken.add(backend)
            reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
            warnings.warn(
                f"{'Triton' if backend == 'cuda' else 'numba'} cannot compile kernels here, so the "
                "slower torch references are used. Set TORCHBOUNDS_KERNELS=off to choose them "
                f"without this warning. The cause was {reason}",
                stacklevel=3,
            )
        raise CannotCompile from error


def load(backend: Backend, kernel: str) -> ModuleType:
    """A kernel's module. numba and Triton are imported on first use."""
    with compiling(backend):
        return importlib.import_module(f"torchbounds.kernels.{backend}.{kernel}")
