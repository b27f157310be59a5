"""Choosing a device, and guarding a call against the modes that its caller is in."""

import contextlib
import contextvars
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

HOST = torch.device("cpu")
# cuSOLVER refuses a batch of about 32,000, and its workspace grows with the batch well before.
_MOST_MATRICES = {"cuda": 2**12}
_STEPS_BETWEEN_LOOKS = 4
_NO_CODE = "no kernel image", "invalid device function", "unsupported toolchain"


class _Modes(NamedTuple):
    """What a caller may have switched on around a call, other than `no_grad`."""

    device: torch.device = HOST  # the default
    inference: bool = False
    autocast: tuple[str, ...] = ()  # kinds of device

    @classmethod
    def current(cls) -> "_Modes":
        return cls(torch.get_default_device(), torch.is_inference_mode_enabled(), _autocasting())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Only what differs is entered, since a device context slows every torch call."""
        now = self.current()
        with contextlib.ExitStack() as stack:
            if self.device != now.device:
                stack.enter_context(self.device)
            if self.inference != now.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            for kind in set(self.autocast) ^ set(now.autocast):
                stack.enter_context(torch.autocast(kind, enabled=kind in self.autocast))
            yield


_callers_modes: contextvars.ContextVar[_Modes | None] = contextvars.ContextVar(
    "callers_modes", default=None
)


class DoesNotFit(torch.OutOfMemoryError):
    """The GPU's memory ran out, and the message says what to do."""


def resolve_device(device: str | torch.device) -> torch.device:
    """A usable device. Plain "cuda" means this rank's own GPU, and "auto" that or else the CPU."""
    if device == "auto":
        # Ranks can neither share a GPU nor mix kinds of device, so all have one or none does.
        needed = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        enough = torch.cuda.is_available() and torch.cuda.device_count() >= needed
        device = "cuda" if enough and _torch_runs_on_the_card() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {device!r}") from error
    if chosen.type == "cuda":
        available = torch.cuda.device_count()
        own = os.environ.get("LOCAL_RANK") or (torch.cuda.current_device() if available else 0)
        chosen = torch.device("cuda", int(own) if chosen.index is None else chosen.index)
        if chosen.index >= available:
            raise ValueError(f"device {chosen} is not available: torch sees {available} GPUs")
    elif chosen.type != "cpu":
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {str(device)!r}")
    return chosen


def _torch_runs_on_the_card() -> bool:
    """`is_available` is also true of a card that this build of torch has no code for."""
    try:
        torch.ones(1, device=resolve_device("cuda"))
    except (RuntimeError, AssertionError) as error:  # Any other trouble is for the job to report.
        if any(sign in str(error) for sign in _NO_CODE):
            logging.getLogger("torchbounds").warning("this build of torch cannot use the GPU")
            return False
    return True


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Run the call in torch's plain modes, and explain running out of memory.

    The default device is the CPU, gradients are on, and inference mode and autocast are off, as in
    any worker thread. The wrapper is one more frame for a warning's `stacklevel` to count.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _callers_modes.set(_callers_modes.get() or _Modes.current())
        try:
            with _Modes().entered(), torch.enable_grad():
                return function(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, DoesNotFit) or not is_out_of_memory(error):
                raise
            raise does_not_fit(error) from error
        finally:
            _callers_modes.reset(token)

    return guarded


def as_the_caller() -> contextlib.AbstractContextManager[None]:
    """Inside an entry point, the modes that the caller's own code expects."""
    modes = _callers_modes.get()
    return modes.entered() if modes else contextlib.nullcontext()


def without_autocast(function: Callable[P, T]) -> Callable[P, T]:
    """For arithmetic that must keep its precision inside a caller's mixed-precision step."""

    @functools.wraps(function)
    def precise(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for kind in _autocasting():
                stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*args, **kwargs)

    return precise


def _autocasting() -> tuple[str, ...]:
    return tuple(kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


def is_out_of_memory(error: RuntimeError) -> bool:
    """On a full card, CUDA and cuBLAS fail to start before torch's allocator is even asked."""
    signs = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def does_not_fit(error: RuntimeError, what: str = "this job") -> DoesNotFit:
    if isinstance(error, DoesNotFit):
        return error
    detail = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")
    return DoesNotFit(
        f"{what} does not fit in the GPU's free memory; free some, use another device "
        "(--device cpu), or give tune or evaluate a smaller budget (--memory). "
        f"torch says: {detail}"
    )


def is_cheap_to_read(device: torch.device) -> bool:
    """On a GPU, reading a value empties the queue."""
    return device.type == "cpu"


def is_time_to_look(step: int, device: torch.device) -> bool:
    """Whether a loop should ask if it is done."""
    return is_cheap_to_read(device) or step % _STEPS_BETWEEN_LOOKS == _STEPS_BETWEEN_LOOKS - 1


def in_slices(
    decompose: Callable[[Tensor], Sequence[Tensor]], matrices: Tensor
) -> tuple[Tensor, ...]:
    """`eigh` or `svd` of (B, n, n) matrices, no more at once than the device can take."""
    most = _MOST_MATRICES.get(matrices.device.type, len(matrices))
    if len(matrices) <= most:
        return tuple(decompose(matrices))
    return tuple(map(torch.cat, zip(*map(decompose, matrices.split(most)), strict=True)))
