"""How many pairs of an example and a draw fit in one call, going by the calls so far."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchbounds.devices import is_out_of_memory

_HOST_BYTES = 2**25  # More only spills out of the caches.
_DEVICE_BYTES = 2**30


class Room:
    """Starts at one pair, and grows until a call's weights and activations fill a budget.

    Memory grows no faster than the number of pairs, so no step overshoots. `size` is how many
    numbers an example has, which may differ between batches.
    """

    def __init__(self, device: torch.device) -> None:
        self._budget = _HOST_BYTES if device.type == "cpu" else _DEVICE_BYTES
        self._ceiling = math.inf
        self._pairs, self._size, self._peak = 0, 1, 1  # of the last call that was measured

    def pairs(self, size: int) -> int:
        # Attention grows as the square of the length.
        peak = self._peak * max(1, size / self._size) ** 2
        return max(1, int(min(self._pairs * self._budget / peak, self._ceiling)))

    @contextlib.contextmanager
    def measuring(self, pairs: int, size: int) -> Iterator[None]:
        """Around a call. Only one that is larger than the last is measured, which slows it."""
        if pairs * size <= self._pairs * self._size and size <= self._size:
            yield
            return
        with _Meter() as meter:
            yield
        self._pairs, self._size, self._peak = pairs, max(size, 1), max(meter.peak, 1)
        if pairs == 1:  # Even a huge frozen network must leave room for many draws of its head.
            self._budget = max(self._budget, 2 * meter.peak)

    def halve(self, pairs: int) -> None:
        """After a call with this many ran out of memory."""
        self._ceiling = pairs // 2


def ran_out(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return is_out_of_memory(error) or "can't allocate memory" in str(error)
    return isinstance(error, MemoryError)


class _Meter(TorchDispatchMode):
    """The most bytes that were held at once by tensors made while it was entered."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing the compiler

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        given = {id(storage): storage for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, size: int) -> None:
        self._held -= size


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
