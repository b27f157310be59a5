"""Opening Parquet files, with errors that name them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchbounds.io import limits
from torchbounds.io.names import listed

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@contextlib.contextmanager
def opened(path: Path, known: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as handle:
        try:
            # Without a buffer, or with pre-buffering, a whole row group is held at once.
            yield pq.ParquetFile(handle, metadata=known, buffer_size=2**16, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} is truncated or is not a Parquet file: {error}") from error


def is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)
    )


def value_type(kind: pa.DataType) -> pa.DataType:
    """The type behind a dictionary's codes or an extension's name."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def read_whole(path: Path, files: list[Path]) -> tuple[pa.Table, Callable[[int], str]]:
    """The files as one table, and where each of its rows lies.

    Subfolders such as `site=005` give a column of text, so that their labels stay as written.
    """
    rows = size = 0
    for file in files:
        with opened(file) as reader:
            about = reader.metadata
        rows += about.num_rows
        size += sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        limits.refuse_large_table(str(path), rows, about.num_columns)
        limits.refuse_oversize(str(path), size, limits.MAX_UNPACKED_BYTES)
    parts = [_with_partitions(path, file) for file in files]
    for file, part in zip(files, parts, strict=True):
        if odd := sorted(set(part.column_names) ^ set(parts[0].column_names)):
            raise ValueError(f"only one of {files[0]} and {file} has {listed(odd)}")
    try:
        table = pa.concat_tables(parts, promote_options="permissive") if parts[1:] else parts[0]
    except pa.ArrowException as error:
        raise ValueError(f"the files in {path} disagree on a column's type: {error}") from error
    starts = np.cumsum([0, *map(len, parts)])

    def place(row: int) -> str:
        at = int(np.searchsorted(starts, row, "right")) - 1
        return f"{files[at]}, row {row - starts[at] + 1}"

    return table, place


def _with_partitions(folder: Path, file: Path) -> pa.Table:
    with opened(file) as reader:
        table = reader.read()
    for part in file.relative_to(folder).parts[:-1]:
        name, _, label = map(unquote, part.partition("="))
        if name not in table.column_names:
            cell = pa.scalar(None if label == _NO_VALUE else label, pa.large_string())
            table = table.append_column(name, pa.repeat(cell, len(table)))
    return table
