"""A source that a user iterates for us, such as a DataLoader."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import HOST, as_the_caller
from torchbounds.engine.checksum import checksum
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.sources import Chunk, Source, check_shape
from torchbounds.numerics.tensors import as_tensor


class Iterated(Source):
    """A user's chunks, joined or cut to the size asked for. Every rank sees all of them."""

    def __init__(self, chunks: Iterable[Any], axes: int, device: torch.device | None) -> None:
        self.name, self.rows, self.paths = "the source", None, []
        self.iterable, self.axes = chunks, axes
        self.repeatable = not isinstance(chunks, Iterator)
        opened = self._tensors()
        first = next(opened, None)
        if first is None:
            raise ValueError("the source is empty: it gave no rows")
        self.opened: Iterator[Tensor] | None = itertools.chain([first], opened)
        self.row_shape = tuple(first.shape[1:])
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.device = device or (first.device if first.is_cuda else HOST)

    def _items(self) -> Iterator[Any]:
        """The iterable is the caller's code, so it runs in the caller's modes."""
        with as_the_caller():
            items, end = iter(self.iterable), object()
        while True:
            with as_the_caller():
                item = next(items, end)
            if item is end:
                return
            yield item

    def _tensors(self) -> Iterator[Tensor]:
        for index, item in enumerate(self._items()):
            if isinstance(item, list | tuple) and not is_plain(item):
                if len(item) != 1:
                    raise ValueError(
                        f"chunk {index} holds {len(item)} tensors; it must hold θ alone"
                    )
                item = item[0]
            chunk = as_tensor(item, f"chunk {index}").detach()
            chunk = chunk[None] if chunk.ndim == self.axes else chunk
            if chunk.ndim == 0 or len(chunk):
                check_shape(f"chunk {index}", tuple(chunk.shape), self.axes)
                yield chunk

    def chunks(self, size: int, ranks: Ranks) -> Iterator[Chunk]:
        tensors, self.opened = self.opened or self._tensors(), None
        start = 0
        for turn, theta in enumerate(self._resized(tensors, size)):
            if turn == 0:
                self._compare_starts(theta, ranks)
            mine = turn % ranks.size == ranks.rank
            if start + len(theta) > (self.rows or math.inf):
                raise self._miscounted("more")
            yield Chunk(
                start, start + len(theta), self._joined([theta], self.device) if mine else None
            )
            start += len(theta)
        if self.rows not in (None, start):
            raise self._miscounted(start)
        self.rows = start

    def _miscounted(self, count: object) -> ValueError:
        return ValueError(
            f"the source should give {self.rows} rows, going by the design or an earlier pass, "
            f"but gave {count}"
        )

    def _compare_starts(self, theta: Tensor, ranks: Ranks) -> None:
        start = checksum(theta[:64], 0)
        if len(set(ranks.gather(start))) > 1:
            raise ValueError(
                "every rank must be given the same rows in the same order, and takes its own "
                "share of them; do not shuffle or shard the source"
            )

    def require_fixed_order(self, needed_by: str) -> None:
        if not self.repeatable:
            return
        # Opening an iterable again may spoil an earlier iterator, so that one is dropped.
        starts, self.opened = {checksum(next(self._tensors()), 0) for _ in range(3)}, None
        if len(starts) > 1:
            raise ValueError(
                f"with {needed_by}, the rows must come in the same order each time; do not shuffle"
            )

    def _resized(self, tensors: Iterator[Tensor], size: int) -> Iterator[Tensor]:
        held: list[Tensor] = []
        count = 0
        for chunk in tensors:
            if chunk.shape[1:] != self.row_shape:
                raise ValueError(
                    f"the source's rows change shape, from {self.row_shape} "
                    f"to {tuple(chunk.shape[1:])}"
                )
            if chunk.element_size() > self.dtype.itemsize:
                raise ValueError(
                    f"the source's chunks change from {self.dtype} to {chunk.dtype}, which would "
                    "be rounded; give them all one dtype"
                )
            while len(chunk):
                # A copy, because a loader may fill the same memory again.
                held.append(self._joined([chunk[: size - count]], chunk.device, copy=True))
                chunk, count = chunk[size - count :], count + len(held[-1])
                if count == size:
                    yield self._joined(held, held[0].device)
                    held, count = [], 0
        if held:
            yield self._joined(held, held[0].device)

    def _joined(self, parts: list[Tensor], device: torch.device, copy: bool = False) -> Tensor:
        """The parts as one tensor of the source's dtype, on this device unless it is full."""

        def on(place: torch.device) -> Tensor:
            moved = [part.to(place).to(self.dtype, copy=copy) for part in parts]
            return torch.cat(moved) if len(moved) > 1 else moved[0].contiguous()

        if device.type == "cuda" and not self.spilled:
            with self._spilling():
                return on(device)
        return on(HOST)


def is_plain(value: Any) -> bool:
    """Whether nested lists hold numbers, and so are weights and not chunks."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not isinstance(value, Tensor | np.ndarray)
