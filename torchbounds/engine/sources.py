"""Any source of θ*, as chunks on a device. Ranks take the chunks in turn."""

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchbounds.bounds.regret import refuse_bad_rows
from torchbounds.devices import HOST
from torchbounds.engine.checksum import checksum
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.sampler import Sampler
from torchbounds.io.rows import InMemory, Rows

READ_AHEAD = 2  # chunks being read while one is in use
Reduce = Callable[[Tensor, int], Tensor]


class Chunk(NamedTuple):
    start: int
    stop: int
    theta: Tensor | None  # None on the ranks whose turn it is not; valid until the next chunk


class Source:
    """Weights of shape (rows, *row_shape), where the count of rows may not be known yet."""

    name: str
    rows: int | None
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    resident = False  # whether chunks are views, which cost no memory and stay valid
    repeatable = True
    may_spill = False  # whether the reader can take a chunk on the host when the device is full
    spilled = False  # whether it has been full, so that chunks now stay on the host
    paths: list[Path]

    def chunks(self, size: int, ranks: Ranks) -> Iterator[Chunk]:
        raise NotImplementedError

    def locate(self, row: int) -> tuple[str, int]:
        return self.name, row

    def require_fixed_order(self, needed_by: str) -> None:
        """Refuse a source that is seen to shuffle its rows."""

    def identity(self) -> dict[str, Any]:
        """What can be told cheaply of which rows these are."""
        return {"shape": [self.rows, *self.row_shape]}

    def draws(self) -> dict[str, str]:
        """For a run's settings: the kind of device, if the rows depend on it."""
        return {}

    @contextlib.contextmanager
    def _spilling(self) -> Iterator[None]:
        """If the device is full and chunks may stay on the host, leave the block and go on."""
        try:
            yield
        except torch.OutOfMemoryError:
            if not self.may_spill:
                raise
            self.spilled = True

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def refuse_rows(self, theta: Tensor, start: int) -> NoReturn:
        """Say why a chunk's results are not all finite."""
        refuse_bad_rows(theta, len(self.row_shape), lambda row: self.locate(start + row))
        name, row = self.locate(start + int(theta.abs().flatten(1).amax(1).argmax()))
        raise ValueError(
            f"{name}: the bound overflows at row {row}, whose weights are too large for this "
            "prior and dtype; rescale them"
        )


def check_shape(name: str, shape: tuple[int, ...], axes: int) -> None:
    if len(shape) < axes:
        wanted = "(rows, n)" if axes == 1 else "(rows, K, n), for K tasks or classes"
        raise ValueError(f"{name} must have shape {wanted}; got {shape}")
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {shape}")


class Ranges(Source):
    """Rows that can be read from anywhere, so each rank reads only its own."""

    def __init__(self, rows: Rows, axes: int, device: torch.device | None) -> None:
        check_shape(rows.name, rows.shape, axes)
        if len(rows.shape) == axes:
            rows = InMemory(rows.name, rows.whole()[None], rows.paths)
        home = rows.tensor.device if isinstance(rows, InMemory) else None
        self.data, self.name, self.dtype, self.paths = rows, rows.name, rows.dtype, rows.paths
        self.rows, self.row_shape = rows.shape[0], rows.shape[1:]
        self.device = device or (home if home and home.type == "cuda" else HOST)
        self.resident = home == self.device

    def locate(self, row: int) -> tuple[str, int]:
        return self.data.locate(row)

    def identity(self) -> dict[str, Any]:
        """The shape, and a checksum of the rows that are in memory, or else of the first."""
        known = self.data.whole() if isinstance(self.data, InMemory) else self.row(0)
        return super().identity() | {"checksum": checksum(known, 0)}

    def draws(self) -> dict[str, str]:
        return {"draws": self.device.type} if isinstance(self.data, Sampler) else {}

    def chunks(self, size: int, ranks: Ranks) -> Iterator[Chunk]:
        return self._in_turns(size, ranks, self._views if self.resident else self._read)

    def summaries(self, size: int, ranks: Ranks, reduce: Reduce, piece: int) -> Iterator[Chunk]:
        """Chunks that hold reduce(θ, first row) in place of θ.

        Each thread reduces `piece` rows at a time, mapped or while they are still in cache.
        """
        from torchbounds.kernels.cpu.threads import in_parallel

        buffers: dict[int, Tensor] = {}

        @torch.no_grad()
        def load(pieces: list[range], index: int) -> Tensor:
            rows = pieces[index]
            if (window := self.data.mapped(rows.start, len(rows))) is not None:
                return reduce(window, rows.start)
            if (thread := threading.get_ident()) not in buffers:
                buffers[thread] = torch.empty(piece, *self.row_shape, dtype=self.dtype)
            self.data.read(rows.start, buffers[thread][: len(rows)])
            return reduce(buffers[thread][: len(rows)], rows.start)

        def each(starts: range, size: int) -> Iterator[Tensor]:
            for start in starts:
                end = min(start + size, starts.stop)
                pieces = [range(at, min(at + piece, end)) for at in range(start, end, piece)]
                yield torch.cat(in_parallel(functools.partial(load, pieces), len(pieces)))
                if len(buffers) > torch.get_num_threads():
                    buffers.clear()

        return self._in_turns(size, ranks, each)

    def row(self, index: int) -> Tensor:
        theta = torch.empty(1, *self.row_shape, dtype=self.dtype)
        self.data.read(index, theta)
        return theta

    def _in_turns(
        self, size: int, ranks: Ranks, produce: Callable[[range, int], Iterator[Tensor]]
    ) -> Iterator[Chunk]:
        count = self.data.shape[0]
        size = min(size, math.ceil(count / ranks.size))
        mine = range(ranks.rank * size, count, ranks.size * size)
        tensors = produce(mine, size)
        for start in range(0, count, size):
            yield Chunk(start, min(start + size, count), next(tensors) if start in mine else None)

    def _views(self, starts: range, size: int) -> Iterator[Tensor]:
        return (self.data.whole()[start : start + size] for start in starts)

    def _read(self, starts: range, size: int) -> Iterator[Tensor]:
        with self._spilling(), contextlib.closing(self._read_to(self.device, starts, size)) as read:
            while starts and not self.spilled:
                yield next(read)
                starts = starts[1:]
        yield from self._read_to(HOST, starts, size)

    def _read_to(
        self, device: torch.device, starts: range, size: int
    ) -> Generator[Tensor, None, None]:
        """Read the next chunks on other threads, into buffers that are used again and again."""
        staged = device.type == "cuda" and not isinstance(self.data, Sampler)
        place = HOST if staged else device
        buffers = [
            torch.empty(size, *self.row_shape, dtype=self.dtype, device=place, pin_memory=staged)
            for _ in starts[: READ_AHEAD + 1]
        ]
        stream = torch.cuda.Stream(self.device) if staged else None
        consumer = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def load(start: int, buffer: Tensor) -> Tensor:
            chunk = buffer[: self.data.shape[0] - start]
            with torch.cuda.stream(stream or consumer) if consumer else contextlib.nullcontext():
                if isinstance(self.data, Sampler):
                    self.data.draw(start, chunk, self.device)
                else:
                    self.data.read(start, chunk)
                if stream is not None and consumer is not None:
                    chunk = chunk.to(self.device, non_blocking=True)
                    stream.synchronize()
                    chunk.record_stream(consumer)
            return chunk

        with ThreadPoolExecutor(1 if self.data.sequential else READ_AHEAD) as pool:
            jobs = (pool.submit(load, *job) for job in zip(starts, itertools.cycle(buffers)))
            pending = collections.deque(itertools.islice(jobs, READ_AHEAD))
            while pending:
                pending.extend(itertools.islice(jobs, 1))
                yield pending.popleft().result()
