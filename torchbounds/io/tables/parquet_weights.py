"""Weights streamed from Parquet: a column for each weight, or one column of lists."""

import math
import re
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from torchbounds.io import limits
from torchbounds.io.names import listed, select
from torchbounds.io.rows import Rows
from torchbounds.io.tables import numerals, parquet, vectors
from torchbounds.io.tables.labels import SPELT_VECTOR
from torchbounds.io.tables.weight_columns import Column, choose_weights

_VALUES_A_BATCH = 2**21
_SAMPLE_ROWS, _FEWEST_SAMPLED = 1024, 8
_FRACTIONS = rf"\s*([-+]?[0-9]*[.,][0-9]+(e[-+]?[0-9]+)?|{SPELT_VECTOR})\s*"
_VECTOR_NAME = re.compile(r"w|theta|(weight|coef|param|vec|emb|tensor).*", re.IGNORECASE)


class ParquetRows(Rows):
    sequential = True

    def __init__(
        self,
        path: Path,
        fields: list[str],
        shape: Sequence[int],
        dtype: torch.dtype,
        metadata: pq.FileMetaData,
    ) -> None:
        super().__init__(str(path), shape, dtype, [path])
        self.fields, self.metadata = fields, metadata
        sizes = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        self.group_starts = np.cumsum([0, *sizes])
        self.batches: Generator[tuple[int, np.ndarray], None, None] | None = None
        self.release()

    def release(self) -> None:
        if self.batches is not None:
            self.batches.close()
        self.batches, self.first, self.held, self.group_end = None, 0, np.empty(0), 0

    def read(self, start: int, out: Tensor) -> None:
        target = out.numpy()
        while len(target):
            if self.batches is None or not self.first <= start < self.group_end:
                self.release()
                self.batches = self._group_holding(start)
                self.first, self.held = next(self.batches)
            while start >= self.first + len(self.held):
                self.first, self.held = next(self.batches)
            piece = self.held[start - self.first :][: len(target)]
            target[: len(piece)] = piece
            start, target = start + len(piece), target[len(piece) :]
        if start == self.shape[0]:
            self.release()

    def _group_holding(self, row: int) -> Generator[tuple[int, np.ndarray], None, None]:
        """The batches of one row group, each with the number of its first row."""
        with parquet.opened(self.paths[0], self.metadata) as file:
            group = int(np.searchsorted(self.group_starts, row, "right")) - 1
            first, self.group_end = self.group_starts[group : group + 2].tolist()
            size = max(1, _VALUES_A_BATCH // math.prod(self.shape[1:]))
            for batch in file.iter_batches(size, [group], self.fields, use_threads=False):
                yield first, self._as_array(batch, first)
                first += len(batch)

    def _as_array(self, batch: pa.RecordBatch, first: int) -> np.ndarray:
        """Nulls become NaN, which the engine refuses by its row."""
        kind = pa.float32() if self.dtype == torch.float32 else pa.float64()
        if self.columns is not None:
            columns = [batch[name].cast(kind, safe=False) for name in self.fields]
            return np.stack([column.to_numpy(zero_copy_only=False) for column in columns]).T
        return vectors.dense(batch[self.fields[0]], self.shape[1:], kind, self.name, first)


def open_parquet(path: Path, key: Sequence[str] | None, index: bool | None) -> Rows:
    with parquet.opened(path) as file:
        about, schema = file.metadata, file.schema_arrow
        limits.refuse_large_table(str(path), 1, about.num_columns)
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{path} has two columns with one name; rename them")
        named = select(key, schema.names, str(path), "column") if key else schema.names
        vector = _vector_column(schema, named, str(path), keyed=bool(key))
        if vector is not None:
            fields, row_shape = [vector], vectors.row_shape(_head(file, vector, 1))
            others = [name for name in schema.names if name != vector]
            skipped = [f"{listed(others)}, beside the vectors in {vector!r}"] if others else []
        else:
            fields, skipped = _plain_columns(file, str(path), key, index)
            row_shape = [len(fields)]
    narrow = all(
        vectors.leaves(schema.field(x).type)[-1] in (pa.float16(), pa.float32()) for x in fields
    )
    dtype = torch.float32 if narrow else torch.float64
    rows = ParquetRows(path, fields, (about.num_rows, *row_shape), dtype, about)
    rows.columns = tuple(fields) if vector is None else None
    rows.notes = [f"{path}: skipped {what}" for what in skipped]
    return rows


def _vector_column(schema: pa.Schema, named: list[str], name: str, keyed: bool) -> str | None:
    """The one column that holds whole rows of weights, if any does."""
    stored_index = (schema.pandas_metadata or {}).get("index_columns", [])
    kinds = {x: schema.field(x).type for x in named if keyed or x not in stored_index}
    of_vectors = [x for x, kind in kinds.items() if vectors.is_vector(kind)]
    floats = [
        x for x, kind in kinds.items() if any(map(pa.types.is_floating, vectors.leaves(kind)))
    ]
    # Lists of integers, such as token ids, are no likelier to be weights than floats beside them.
    rivals = of_vectors if set(of_vectors) & set(floats) else of_vectors + floats
    rivals = named if keyed else rivals
    if of_vectors and len(rivals) > 1:
        raise ValueError(f"{name} may have weights in {listed(rivals)}; choose with --key")
    for column in () if of_vectors or keyed else floats:
        if pa.types.is_nested(parquet.value_type(kinds[column])):
            raise ValueError(
                f"{name}: column {column!r} holds {kinds[column]}, which is not read; store it as "
                "lists of floats, or choose other columns with --key"
            )
    return of_vectors[0] if of_vectors else None


def _head(file: pq.ParquetFile, name: str, count: int) -> pa.Array:
    batch = next(file.iter_batches(count, columns=[name], use_threads=False), None)
    return pa.array([], file.schema_arrow.field(name).type) if batch is None else batch[name]


def _plain_columns(
    file: pq.ParquetFile, name: str, key: Sequence[str] | None, index: bool | None
) -> tuple[list[str], list[str]]:
    schema = file.schema_arrow
    stored_index = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = [field for field in schema if field.name not in stored_index]
    if not fields:
        raise ValueError(f"{name} has no column of weights")
    columns = [
        Column(x.name, x.name, _holds_names(file, x), pa.types.is_integer(x.type)) for x in fields
    ]
    sample = np.empty((0, len(fields))) if key else _sample(file, fields)
    kept, skipped = choose_weights(name, columns, sample, key, index)
    for at in kept:
        if not parquet.is_number(fields[at].type):
            raise ValueError(
                f"{name}: column {fields[at].name!r} is stored as {fields[at].type}, not as "
                "numbers; convert it, or choose the weights with --key"
            )
    indexes = [column for column in stored_index if isinstance(column, str)]
    if indexes:
        skipped.append(f"{listed(indexes)}, pandas' index")
    return [fields[at].name for at in kept], skipped


def _sample(file: pq.ParquetFile, fields: list[pa.Field]) -> np.ndarray:
    """The first rows, with NaN for whatever is no number."""
    numeric = {field.name: at for at, field in enumerate(fields) if parquet.is_number(field.type)}
    count = min(_SAMPLE_ROWS, max(_FEWEST_SAMPLED, _VALUES_A_BATCH // len(fields)))
    batch = next(file.iter_batches(count, columns=list(numeric), use_threads=False), ())
    sample = np.full((len(batch), len(fields)), np.nan)
    for name, at in numeric.items() if len(batch) else ():
        sample[:, at] = batch[name].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return sample


def _holds_names(file: pq.ParquetFile, field: pa.Field) -> bool:
    """Whether a column names the rows. Fractions or vectors stored as text or bytes do not."""
    kind = parquet.value_type(field.type)
    if parquet.is_number(field.type) or pa.types.is_null(kind):
        return False
    if not re.search("string|binary", str(kind)) or pa.types.is_nested(kind):
        return True
    head = _head(file, field.name, _SAMPLE_ROWS).drop_null().cast(kind)
    if "binary" in str(kind):
        return not _VECTOR_NAME.fullmatch(field.name)
    return not numerals.matches(head.cast(pa.large_string()), _FRACTIONS).any()
