"""Rows of weights that can be read a range at a time."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from torchbounds.io.limits import MAX_WEIGHTS_A_ROW
from torchbounds.io.names import fold


class Rows:
    """An array whose first axis lists rows.

    Attributes:
        name: What messages call it.
        notes: What a reader decided or skipped, for the user to see.
        details: Phrases for how the file was read.
        paths: The files behind it, which must never be overwritten.
    """

    sequential = False  # whether reads must come one at a time, and are fastest in order
    columns: tuple[str, ...] | None = None  # the weights' names, where a table gives them

    def __init__(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, paths: Sequence[Path] = ()
    ) -> None:
        self.name, self.shape, self.dtype, self.paths = name, tuple(shape), dtype, list(paths)
        self.notes: list[str] = []
        self.details: list[str] = []
        if math.prod(self.shape[1:]) > MAX_WEIGHTS_A_ROW:
            raise ValueError(
                f"{name} has {math.prod(self.shape[1:]):,} weights a row; "
                f"the limit is {MAX_WEIGHTS_A_ROW:,}"
            )

    def read(self, start: int, out: Tensor) -> None:
        """Fill `out`, which is dense and has this dtype, with the rows from `start` on."""
        raise NotImplementedError

    def read_values(self, start: int, out: Tensor) -> None:
        """Fill the vector `out`, of any float dtype, with the flattened array from `start` on."""
        width = math.prod(self.shape[1:])
        first, skip = divmod(start, width)
        count = math.ceil((skip + len(out)) / width)
        rows = torch.empty(count, *self.shape[1:], dtype=self.dtype, device="cpu")
        self.read(first, rows)
        out.copy_(rows.flatten()[skip : skip + len(out)])

    def mapped(self, start: int, count: int) -> Tensor | None:
        """These rows without a copy, if they can be mapped. They are resident until dropped."""
        return None

    def locate(self, row: int) -> tuple[str, int]:
        """The file that holds a row, and its number there."""
        return self.name, row

    def release(self) -> None:
        """Let go of any memory or open file that the next read could get back."""

    def whole(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read(0, out)
        return out


class InMemory(Rows):
    def __init__(self, name: str, tensor: Tensor, paths: Sequence[Path] = ()) -> None:
        super().__init__(name, tensor.shape, tensor.dtype, paths)
        self.tensor = tensor.detach()
        self.sequential = tensor.is_mps  # Two threads must not use Apple's GPU at once.

    def read(self, start: int, out: Tensor) -> None:
        out.copy_(self.tensor[start : start + len(out)])

    def read_values(self, start: int, out: Tensor) -> None:
        if not self.tensor.is_contiguous():
            return super().read_values(start, out)
        out.copy_(self.tensor.view(-1)[start : start + len(out)])

    def whole(self) -> Tensor:
        return self.tensor


class Unpacked(Rows):
    """An array that can only be loaded whole, and is held from its first read until released."""

    sequential = True

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        path: Path,
        load: Callable[[], Tensor],
    ) -> None:
        super().__init__(name, shape, dtype, [path])
        self.load = load
        self.held: Tensor | None = None

    def read(self, start: int, out: Tensor) -> None:
        if self.held is None:
            self.held = self.load()
        out.copy_(self.held[start : start + len(out)])

    def release(self) -> None:
        self.held = None


class _OneRow(Rows):
    def __init__(self, vector: Rows) -> None:
        super().__init__(vector.name, (1, *vector.shape), vector.dtype, vector.paths)
        self.vector, self.sequential = vector, vector.sequential

    def read(self, start: int, out: Tensor) -> None:
        self.vector.read(0, out[0])

    def release(self) -> None:
        self.vector.release()


class _Flat(Rows):
    def __init__(self, rows: Rows) -> None:
        shape = rows.shape[0], math.prod(rows.shape[1:])
        super().__init__(rows.name, shape, rows.dtype, rows.paths)
        self.rows, self.sequential, self.notes = rows, rows.sequential, rows.notes

    def read(self, start: int, out: Tensor) -> None:
        self.rows.read(start, out.view(len(out), *self.rows.shape[1:]))

    def mapped(self, start: int, count: int) -> Tensor | None:
        window = self.rows.mapped(start, count)
        return None if window is None else window.flatten(1)

    def release(self) -> None:
        self.rows.release()


def flattened(rows: Rows) -> Rows:
    """Each row as one vector, such as all the weights of a convolution's output channel."""
    return _Flat(rows) if len(rows.shape) > 2 else rows


class Shards(Rows):
    """Several arrays with the same rows' shape, one after another. A vector counts as one row."""

    def __init__(self, name: str, parts: Sequence[Rows]) -> None:
        parts = [_OneRow(part) if len(part.shape) == 1 else part for part in parts]
        paths = list(dict.fromkeys(path for part in parts for path in part.paths))
        parts = [part for part in parts if part.shape[0]] or parts[:1]
        _require_alike(parts)
        dtypes = {part.dtype for part in parts}
        widest = torch.float64 if torch.float64 in dtypes else torch.float32
        *self.starts, count = itertools.accumulate((part.shape[0] for part in parts), initial=0)
        dtype = dtypes.pop() if len(dtypes) == 1 else widest
        super().__init__(name, (count, *parts[0].shape[1:]), dtype, paths)
        self.parts, self.sequential = parts, any(part.sequential for part in parts)
        self.current = parts[0]

    def _find(self, row: int) -> tuple[Rows, int]:
        at = bisect.bisect_right(self.starts, row) - 1
        return self.parts[at], row - self.starts[at]

    def mapped(self, start: int, count: int) -> Tensor | None:
        part, offset = self._find(start)
        inside = part.dtype == self.dtype and offset + count <= part.shape[0]
        return part.mapped(offset, count) if inside else None

    def read(self, start: int, out: Tensor) -> None:
        while len(out):
            part, offset = self._find(start)
            if self.sequential and part is not self.current:
                self.current.release()
                self.current = part
            count = min(len(out), part.shape[0] - offset)
            if count <= 0:
                raise IndexError(f"{self.name} has no row {start}")
            direct = part.dtype == self.dtype
            piece = out[:count] if direct else torch.empty_like(out[:count], dtype=part.dtype)
            part.read(offset, piece)
            if not direct:
                out[:count] = piece
            start, out = start + count, out[count:]

    def locate(self, row: int) -> tuple[str, int]:
        part, offset = self._find(row)
        return part.locate(offset)

    def release(self) -> None:
        self.current.release()


def _require_alike(parts: Sequence[Rows]) -> None:
    named = next((part for part in parts if part.columns), parts[0])
    for part in parts:
        if part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"{part.name} has rows of shape {part.shape[1:]}, but {parts[0].name} has "
                f"{parts[0].shape[1:]}; they must agree"
            )
        for own, other in zip(part.columns or (), named.columns or (), strict=False):
            if fold(own) != fold(other):
                raise ValueError(
                    f"{part.name} has column {own!r} where {named.name} has {other!r}; "
                    "name the columns in one order with --key"
                )
