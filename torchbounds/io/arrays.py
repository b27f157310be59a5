"""Arrays in files. They are never mapped whole, as mapped pages count as resident memory."""

import math
import mmap
import tokenize
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from torchbounds.io.rows import Rows


def _read_exactly(file: IO[bytes], offset: int, into: np.ndarray) -> None:
    file.seek(offset)
    if into.size and file.readinto(into.reshape(-1).view(np.uint8)) != into.nbytes:  # type: ignore[attr-defined]
        raise ValueError(f"{file.name} became shorter while it was being read")


def wide_enough(stored: np.dtype) -> torch.dtype:
    return torch.float32 if stored.kind == "f" and stored.itemsize <= 4 else torch.float64


class Packed(Rows):
    """Rows that lie in a file exactly as they lie in a tensor."""

    def __init__(
        self, name: str, path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        super().__init__(name, shape, dtype, [path])
        self.offset = offset

    def read(self, start: int, out: Tensor) -> None:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.paths[0].open("rb") as file:
            raw = out.view(-1).view(torch.uint8).numpy()
            _read_exactly(file, self.offset + start * row_bytes, raw)

    def mapped(self, start: int, count: int) -> Tensor | None:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.offset % self.dtype.itemsize:
            return None
        pages, skip = divmod(self.offset + start * row_bytes, mmap.ALLOCATIONGRANULARITY)
        length, offset = skip + count * row_bytes, pages * mmap.ALLOCATIONGRANULARITY
        with self.paths[0].open("rb") as file:
            window = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
        return torch.frombuffer(window, dtype=self.dtype, offset=skip).view(count, *self.shape[1:])

    def read_values(self, start: int, out: Tensor) -> None:
        exact = out if out.dtype == self.dtype else torch.empty_like(out, dtype=self.dtype)
        with self.paths[0].open("rb") as file:
            offset = self.offset + start * self.dtype.itemsize
            _read_exactly(file, offset, exact.view(torch.uint8).numpy())
        out.copy_(exact)


class Strided(Rows):
    """Rows that lie in a file in another order, as transposed or channels-last weights do."""

    def __init__(self, name: str, path: Path, offset: int, like: Tensor) -> None:
        super().__init__(name, like.shape, like.dtype, [path])
        self.strides = like.stride()
        span = 1 + sum(
            (size - 1) * step for size, step in zip(like.shape, self.strides, strict=True)
        )
        self.span = Packed(name, path, offset, (span,), like.dtype)

    def read(self, start: int, out: Tensor) -> None:
        values = self.span.mapped(0, self.span.shape[0])
        values = self.span.whole() if values is None else values
        out.copy_(values.as_strided(self.shape, self.strides)[start : start + len(out)])


class Converted(Rows):
    """Rows of a .npy in another dtype, byte order or layout."""

    def __init__(
        self,
        name: str,
        path: Path,
        offset: int,
        shape: tuple[int, ...],
        stored: np.dtype,
        by_column: bool,
    ) -> None:
        super().__init__(name, shape, wide_enough(stored), [path])
        self.offset, self.stored, self.by_column = offset, stored, by_column

    def read(self, start: int, out: Tensor) -> None:
        width, size = math.prod(self.shape[1:]), self.stored.itemsize
        raw = np.empty(out.shape, self.stored, order="F" if self.by_column else "C")
        with self.paths[0].open("rb") as file:
            if not self.by_column:
                _read_exactly(file, self.offset + start * width * size, raw)
            elif len(out) == self.shape[0]:
                _read_exactly(file, self.offset, raw.T)
            else:
                for index, column in enumerate(raw.T.reshape(width, -1)):
                    _read_exactly(
                        file, self.offset + (index * self.shape[0] + start) * size, column
                    )
        out.numpy()[...] = raw


def npy_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The array's shape, whether it is in Fortran order, and its dtype."""
    formats = np.lib.format
    try:
        major = formats.read_magic(file)[0]
        reader = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        return reader(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{name} is truncated or is not a .npy array: {error}") from error


def require_numbers(name: str, shape: tuple[int, ...], stored: np.dtype, present: int) -> None:
    """Refuse an array unless it holds real numbers that fill the `present` bytes."""
    if stored.hasobject:
        raise ValueError(
            f"{name} holds pickled Python objects, which are never loaded; "
            "save one rectangular array of floats"
        )
    if stored.kind not in "fiub" or not shape or min(shape) < 0:
        raise ValueError(f"{name} must hold an array of real numbers; got {stored}, shape {shape}")
    needed = math.prod(shape) * stored.itemsize
    if present != needed:
        fault = "is truncated" if present < needed else "has more than one array, or stray bytes"
        raise ValueError(
            f"{name} {fault}: shape {shape} takes {needed:,} bytes, and it holds {present:,}"
        )


def open_npy(path: Path) -> Rows:
    return npy_within(str(path), path, 0, path.stat().st_size)


def npy_within(name: str, path: Path, start: int, size: int) -> Rows:
    """The .npy array that fills `size` bytes of a file from `start` on."""
    with path.open("rb") as file:
        file.seek(start)
        shape, by_column, stored = npy_header(file, name)
        offset = file.tell()
    require_numbers(name, shape, stored, start + size - offset)
    if stored.kind == "f" and stored.itemsize <= 8 and stored.isnative and not by_column:
        return Packed(name, path, offset, shape, getattr(torch, stored.name))
    return Converted(name, path, offset, shape, stored, by_column)
