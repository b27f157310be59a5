"""Parquet columns that hold a vector in each row: lists, tensors and Spark's vectors."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchbounds.io.tables.parquet import is_number, value_type

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_SPARK = ["type", "size", "indices", "values"]


def leaves(kind: pa.DataType) -> list[pa.DataType]:
    """The types of the values, however deep they lie."""
    kind = value_type(kind)
    inner = [leaf for at in range(kind.num_fields) for leaf in leaves(kind.field(at).type)]
    return inner or [kind]


def is_vector(kind: pa.DataType) -> bool:
    kind = value_type(kind)
    if not isinstance(kind, _LISTS):
        return _is_sparks(kind)
    return is_number(kind.value_type) or (
        is_vector(kind.value_type) and not _is_sparks(kind.value_type)
    )


def _is_sparks(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and [field.name for field in kind] == _SPARK


def row_shape(head: pa.Array) -> list[int]:
    """The shape of the first row."""
    if isinstance(head.type, pa.FixedShapeTensorType):
        return [head.type.shape[axis] for axis in _axes(head.type)]
    if _is_sparks(value_type(head.type)):
        return _spark_sizes(_storage(head))[:1].tolist() or [0]
    shape, values = [], _storage(head)
    while pa.types.is_nested(values.type):
        values = values[:1].flatten()
        shape.append(len(values))
    return shape


def dense(
    column: pa.Array, shape: tuple[int, ...], kind: pa.DataType, name: str, first: int
) -> np.ndarray:
    """(rows, *shape), for rows numbered from `first`. A null in a row becomes NaN."""
    values = _storage(column)

    def require(lengths: np.ndarray, size: int) -> None:
        if (lengths != size).any():
            at = int((lengths != size).argmax())
            raise ValueError(
                f"{name}: row {first + at * len(column) // len(lengths)} has a list of "
                f"{lengths[at]:,} where the first row has {size:,}"
            )

    def numbers(flat: pa.Array) -> np.ndarray:
        return np.asarray(flat.cast(kind, safe=False).to_numpy(zero_copy_only=False))

    if _is_sparks(values.type):
        require(_spark_sizes(values), shape[0])
        return _from_spark(values, numbers(values.flatten()[3].flatten()), shape[0], name)
    tensors = isinstance(column.type, pa.FixedShapeTensorType)
    for size in [math.prod(shape)] if tensors else shape:
        require(_lengths(values), size)
        values = values.flatten()
    if tensors:
        stored = numbers(values).reshape(len(column), *column.type.shape)
        return stored.transpose(0, *(axis + 1 for axis in _axes(column.type)))
    return numbers(values).reshape(len(column), *shape)


def _storage(column: pa.Array) -> pa.Array:
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _axes(kind: pa.FixedShapeTensorType) -> list[int]:
    return list(kind.permutation or range(len(kind.shape)))


def _lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _spark_sizes(vectors: pa.Array) -> np.ndarray:
    """A sparse vector, of type 0, states its size, and a dense one lists all its values."""
    kinds, sizes, _, values = vectors.flatten()
    return np.where(np.asarray(kinds.fill_null(1)) == 0, sizes.fill_null(0), _lengths(values))


def _from_spark(vectors: pa.Array, values: np.ndarray, size: int, name: str) -> np.ndarray:
    kinds, _, indices, lists = vectors.flatten()
    sparse, lengths = np.asarray(kinds) == 0, _lengths(lists)
    rows, places = np.repeat(np.arange(len(vectors)), lengths), indices.filter(sparse).flatten()
    places = np.asarray(places.fill_null(-1))
    if (_lengths(indices) != lengths)[sparse].any() or ((places < 0) | (places >= size)).any():
        raise ValueError(f"{name}: a sparse vector's indices do not fit its size and its values")
    out, listed = np.zeros((len(vectors), size), values.dtype), sparse[rows]
    out[~sparse] = values[~listed].reshape(-1, size)
    out[rows[listed], places] = values[listed]
    return out
