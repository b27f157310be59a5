"""A .npy file that several ranks fill in any order, and that is no array until it is whole."""

import errno
import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from torchbounds.io.atomic import partial_path

_HEADER_BYTES = 512
_UNFINISHED = b"unfinished, for job "
# NumPy's own headers are shorter, and end in ", }".
_SEALED = re.compile(rb"\x93NUMPY\x01\0\xf6\x01\{'descr': [^}]*\)\} *\n")
_BLOCK_BYTES = 2**22


class NpyWriter:
    """Writes rows to a partial file, which `seal` makes an array and `publish` renames.

    Until then the header's place names the job, since another job may write to the same path.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.partial, self.job = path, partial_path(path), ""

    def _claim(self) -> bytes:
        return (_UNFINISHED + self.job.encode()).ljust(_HEADER_BYTES)

    def _header(self) -> bytes:
        if not self.partial.is_file():
            return b""
        with self.partial.open("rb") as file:
            return file.read(_HEADER_BYTES)

    def is_claimed(self) -> bool:
        return self._header() == self._claim()

    def wrote_the_path(self) -> bool:
        """Whether the file that is there now came from a writer like this one."""
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return bool(_SEALED.fullmatch(file.read(_HEADER_BYTES)))

    def crc(self, start: int, stop: int, before: int = 0) -> int:
        """The CRC-32 of the unsealed rows' bytes up to `stop`, given that of those to `start`."""
        with self._open() as file:
            file.seek(_HEADER_BYTES + start)
            for at in range(start, stop, _BLOCK_BYTES):
                before = zlib.crc32(file.read(min(_BLOCK_BYTES, stop - at)), before)
        return before

    def digest(self) -> str | None:
        """The SHA-256 of the sealed file, before or after it is published."""
        for path in self.partial, self.path:
            if path.exists():
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    def begin(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.partial.write_bytes(self._claim())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self.partial.open("r+b") as file:
                if file.read(_HEADER_BYTES) != self._claim():
                    raise OSError(errno.EBUSY, "another job has begun to write this file")
                yield file
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def write(self, start: int, rows: Tensor) -> None:
        data = np.ascontiguousarray(rows.cpu().numpy())
        with self._open() as file:
            file.seek(_HEADER_BYTES + start * data[0].nbytes)
            file.write(data.data)

    def sync(self) -> None:
        with self._open() as file:
            os.fsync(file.fileno())

    def seal(self, shape: tuple[int, ...], dtype: np.dtype, by_column: bool = False) -> None:
        """Write the header, once every row is there."""
        fields = {"descr": dtype.str, "fortran_order": by_column, "shape": shape}
        text = repr(fields).ljust(_HEADER_BYTES - 11).encode() + b"\n"
        with self._open() as file:
            file.seek(0)
            file.write(np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text)
            file.flush()
            os.fsync(file.fileno())

    def publish(self) -> None:
        self.partial.replace(self.path)

    def discard(self) -> None:
        if self.is_claimed() or not self._header().startswith(_UNFINISHED):
            self.partial.unlink(missing_ok=True)
