"""What a call asks of a device: its operations, and the times that the host waits for a value."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchbounds.kernels import dispatch

_READING_OPERATIONS = {"_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors"}
_READING_METHODS = {"tolist", "numpy", "cpu", "__array__"}  # which a CPU does not dispatch


@dataclass
class Counts:
    """Views and allocations count as operations, and so does each launch of one of our kernels."""

    device: str
    operations: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    in_kernel: bool = False

    def note_read(self, name: str, source: Any) -> None:
        if not self.in_kernel and isinstance(source, Tensor) and source.device.type == self.device:
            self.reads.append(name)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        self.counts.operations += [] if self.counts.in_kernel else [name]
        if name in _READING_OPERATIONS:
            self.counts.note_read(name, args[0])
        return op(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.__name__ in _READING_METHODS:
            self.counts.note_read(op.__name__, args[0])
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting(device: str) -> Iterator[Counts]:
    counts = Counts(device)

    def as_one(launch: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            if counts.in_kernel:
                return launch(*arguments, **options)
            counts.operations.append("kernel")
            counts.in_kernel = True  # Triton's interpreter itself uses torch.
            try:
                return launch(*arguments, **options)
            finally:
                counts.in_kernel = False

        return counted

    launchers = [(dispatch.load("cpu", "launch").Launch, "__call__")]
    if importlib.util.find_spec("triton"):
        cuda = dispatch.load("cuda", "launch")
        launchers += [(cuda.Launch, "_start"), (cuda, "launch")]
    with contextlib.ExitStack() as stack:
        for owner, name in launchers:
            stack.enter_context(mock.patch.object(owner, name, as_one(getattr(owner, name))))
        with _Methods(counts), _Operations(counts):
            yield counts
