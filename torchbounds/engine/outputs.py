"""Where `evaluate` streams each row's bound and φ."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchbounds.engine.grid import Grid
from torchbounds.engine.sources import Source
from torchbounds.io.npy_writer import NpyWriter
from torchbounds.io.overwriting import require_free

Stamp = list[int]
"""A file's size and time of change, which tell it from another that takes its place."""


class Outputs:
    """NAME.npy and NAME.phi.npy, or nothing at all if no path is given.

    `inputs` are files that the job reads, besides the source's own.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        source: Source,
        grid: Grid,
        overwrite: bool = False,
        inputs: Sequence[Path] = (),
    ) -> None:
        self.grid, self.writers = grid, []
        self.row_shapes: list[tuple[int, ...]] = []
        self.dtype = np.dtype(np.float64 if source.dtype == torch.float64 else np.float32)
        self.overwrite, self.inputs = overwrite, [*source.paths, *inputs]
        self.replaceable: list[Stamp] = []
        if out is None:
            return
        path = Path(out)
        if path.suffix.lower() != ".npy" or path.is_dir():
            raise ValueError(f"out must name a .npy file; got {path}")
        self.writers = [NpyWriter(path), NpyWriter(path.with_suffix(".phi.npy"))]

    def _stale(self) -> list[NpyWriter]:
        """An earlier job's file of φ, if this job writes none. A user's own file is not stale."""
        return [
            writer for writer in self.writers[len(self.row_shapes) :] if writer.wrote_the_path()
        ]

    def require_free(self, resuming: bool = False) -> None:
        """Refuse to go on if a file is in the way, unless it may be replaced.

        Those that may are noted in `replaceable`. A job that is `resuming` may replace the files
        that it could when it began, and any that `evaluate` wrote.
        """
        stamps = []
        for writer in self._used() + self._stale():
            stamp = _stamp(writer.path)
            allowed = stamp in self.replaceable or (resuming and writer.wrote_the_path())
            require_free(writer.path, self.overwrite or allowed, self.inputs)
            if stamp:
                stamps.append(stamp)
        self.replaceable = stamps

    def expect(self, value: Tensor, phi: Tensor | None) -> None:
        """Learn the shapes of a row's results from those of one row."""
        self.row_shapes = [tuple(part.shape[1:]) for part in (value, phi) if part is not None]

    def _used(self) -> list[NpyWriter]:
        return self.writers[: len(self.row_shapes)]

    def belong_to(self, job: str) -> None:
        """Set the mark by which this job knows its own partial files."""
        for writer in self.writers:
            writer.job = job

    def begin(self) -> None:
        for writer in self._used():
            writer.begin()

    def are_claimed(self) -> bool:
        """Whether the partial files exist, and carry this job's mark."""
        return all(writer.is_claimed() for writer in self._used())

    def digests(self) -> list[str | None]:
        return [writer.digest() for writer in self._used()]

    def crcs(self, start: int, stop: int, before: Sequence[int] = (0, 0)) -> list[int]:
        """Each partial file's CRC-32 up to row `stop`, given its CRC-32 up to row `start`."""
        crcs = []
        for writer, shape, crc in zip(self._used(), self.row_shapes, before, strict=False):
            row_bytes = self.grid.size * math.prod(shape) * self.dtype.itemsize
            crcs.append(writer.crc(start * row_bytes, stop * row_bytes, crc))
        return crcs

    def write(self, start: int, value: Tensor, phi: Tensor | None) -> None:
        """Store bounds of shape (settings, rows, …) and φ of shape (rows, …)."""
        if self.grid.axes:
            # In Fortran order (*grid, rows) has the rows outermost, so they can be streamed.
            per_row = value[0, 0].numel()
            table = value.reshape(*self.grid.shape, -1)
            self.writers[0].write(start * per_row, table.permute(*reversed(range(table.ndim))))
            return
        for writer, part in zip(self._used(), (value[0], phi), strict=False):
            assert part is not None
            writer.write(start, part)

    def sync(self) -> None:
        for writer in self._used():
            writer.sync()

    def seal(self, rows: int) -> None:
        """Complete the partial files by writing their headers, now that the rows are counted."""
        for writer, shape in zip(self._used(), self.row_shapes, strict=False):
            if self.grid.axes:
                writer.seal((*self.grid.shape, rows * int(np.prod(shape))), self.dtype, True)
            else:
                writer.seal((rows, *shape), self.dtype)

    def publish(self) -> None:
        """Rename the sealed files. The bounds go last, so they never sit beside another job's φ."""
        if self.writers and self.writers[0].partial.exists():
            self.require_free()  # A file may have appeared while the job ran.
            for writer in self.writers[0], *self._stale():
                writer.path.unlink(missing_ok=True)
            for writer in reversed(self._used()):
                if writer.partial.exists():
                    writer.publish()

    def discard(self) -> None:
        for writer in self.writers:
            writer.discard()


def _stamp(path: Path) -> Stamp | None:
    if not os.path.lexists(path):
        return None
    about = path.lstat()
    return [about.st_size, about.st_mtime_ns]
