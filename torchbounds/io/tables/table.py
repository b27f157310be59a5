"""A table of named columns, whatever file it came from."""

import collections
import dataclasses
import functools
import itertools
import os
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchbounds.io import formats
from torchbounds.io.names import counted, listed, match_column
from torchbounds.io.shard_files import find_files
from torchbounds.io.tables import labels, numerals, parquet
from torchbounds.io.tables.body import Body, read_body
from torchbounds.io.tables.conventions import MISSING, YES_NO, is_unnamed_index
from torchbounds.io.tables.writing import GUARDED, unguarded

_LEAST_OF_LENGTH = np.array([0, 0, *10.0 ** np.arange(1, 15), np.inf])


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns of numbers or of text; NaN stands for whatever is missing.

    Attributes:
        name: What messages call the file.
        notes: What was read and what was skipped, for the user to see.
        place: Where the row at a position lies in the file, as in "a.csv, line 7".
        spelling: A column's cells as they were written, if the file is text and any were read as
            numbers or gaps. What looks like a number or a missing value may be a label.
        unread: The columns that were left out because they hold lists or records.
        indexes: The columns that pandas or R stored as the rows' names.
    """

    frame: pd.DataFrame
    name: str
    notes: list[str]
    place: Callable[[int], str]
    notation: numerals.Notation
    has_header: bool = True
    spelling: Callable[[str], np.ndarray | None] = lambda name: None
    unread: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()

    def column(self, name: str) -> str:
        """The real name of a column, ignoring letter case, spaces and underscores."""
        if name in self.frame.columns:  # Embeddings have thousands.
            return name
        where = self.name if self.has_header else f"{self.name}, read as having no header,"
        return match_column(name, self.frame.columns, where)

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64. A column of yes and no, y and n, or true and false gives 1 and 0."""
        name = self.column(name)
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            return np.array(column, dtype=np.float64)
        text = column.astype(object).fillna("").astype(str)
        kinds, values = numerals.parse(pa.array(text.tolist(), pa.large_string()), self.notation)
        wrong = kinds == numerals.TEXT
        if not (kinds == numerals.NUMBER).any():
            values = np.array(text.str.strip().str.lower().map(YES_NO), dtype=np.float64)
            wrong &= np.isnan(values)
        if wrong.any():
            row = int(wrong.argmax())
            unheaded = row == 0 and not self.has_header
            raise labels.not_a_number(self.place(row), name, text.iloc[row], unheaded)
        return values


def read_table(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
) -> Table:
    """Read CSV, TSV, text from `numpy.savetxt`, xlsx, or Parquet in a file or a folder.

    Options left out are inferred.

    >>> _ = Path("sales.csv").write_text("shop;price\\nNorth;1,50\\nSouth;NA\\n")
    >>> read_table("sales.csv").numbers("price").tolist()
    [1.5, nan]
    """
    path, notes = Path(path), list[str]()
    files = [path]
    if path.is_dir():
        files, notes = find_files(path, "rows")
    kind = formats.identify(files[0])
    if kind == "parquet":
        return _from_parquet(path, files, notes, decimal)
    if kind not in ("text", "workbook"):
        raise ValueError(f"{path} is not a table of named columns; give CSV, TSV, xlsx or Parquet")
    if len(files) > 1:
        raise ValueError(f"{path} is a folder of {len(files):,} tables; name one, or join them")
    return _from_body(read_body(files[0], kind, delimiter, decimal, encoding, header, sheet), notes)


def _from_body(body: Body, more_notes: list[str]) -> Table:
    names, columns, skipped, changed = [], [], [], {}
    texts, is_text = map(body.text, range(len(body.columns))), body.cells.delimiter is not None
    typed = numerals.mapped(
        functools.partial(_typed, guarded=is_text),
        len(body.rows),
        texts,
        body.kinds.T,
        body.values.T,
    )
    for at, column in enumerate(typed):
        if body.header and is_unnamed_index(body.header[at]) and column.dtype.kind == "i":
            skipped.append(f"column {at + 1}, a row index")
        else:
            names.append(unguarded(body.column_name(at)) if is_text else body.column_name(at))
            columns.append(column)
            if column.dtype.kind in "if" or column.isna().any():
                changed[names[-1]] = at

    def spelling(name: str) -> np.ndarray | None:
        if name not in changed:
            return None
        return _labels(body.text(changed[name]), guarded=is_text).to_numpy(object)

    name = body.cells.name
    frame = _frame(name, names, columns)
    notes = [f"{name}: read {_size(frame)} ({', '.join(body.details)})", *body.skip_notes(skipped)]
    notes += more_notes
    has_header = body.header is not None
    unnamed = itertools.takewhile(lambda at: body.header and not body.header[at], range(len(typed)))
    indexes = tuple(x for x in map(body.column_name, unnamed) if x in names)
    return Table(
        frame, name, notes, body.place, body.notation, has_header, spelling, indexes=indexes
    )


def _from_parquet(path: Path, files: list[Path], notes: list[str], decimal: str | None) -> Table:
    stored, place = parquet.read_whole(path, files)
    saved = stored.schema.pandas_metadata or {}
    about, levels = saved.get("columns", []), saved.get("index_columns", [])
    categories = {x.get("field_name") for x in about if x.get("pandas_type") == "categorical"}
    names, columns, unread = [], [], []
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        kind = parquet.value_type(column.type)
        if is_unnamed_index(name) and pa.types.is_integer(kind):
            notes.append(f"{path}: skipped {name!r}, a row index")
        elif pa.types.is_nested(kind):
            notes.append(f"{path}: skipped {name!r}, which holds {column.type}")
            unread.append(name)
        else:
            names.append(unicodedata.normalize("NFC", name.strip()))
            columns.append(_stored(column, kind, name in categories))
    frame = _frame(str(path), names, columns)
    source = f" ({len(files):,} files)" if len(files) > 1 else ""
    notes.insert(0, f"{path}: read {_size(frame)}{source}")
    notation = numerals.Notation(decimal or ".", grouped=decimal is not None)
    indexes = tuple(x for x in names if [x] == levels and frame[x].is_unique)
    return Table(frame, str(path), notes, place, notation, unread=tuple(unread), indexes=indexes)


def _stored(column: pa.ChunkedArray, kind: pa.DataType, category: bool) -> Any:
    """A Parquet column as numbers, labels, a category, or bytes that are not text."""
    plain = column.cast(kind)
    if pa.types.is_integer(kind) and not column.null_count:
        cells = plain.to_numpy()
    elif parquet.is_number(kind):
        cells = plain.cast(pa.float64(), safe=False).to_numpy()
        if not pa.types.is_floating(kind) and (np.abs(cells) >= 2**53).any():
            cells = _labels(plain.cast(pa.large_string()))
    else:
        try:
            cells = _labels(plain.cast(pa.large_string()))
        except pa.ArrowException:
            return pd.Series(plain.to_pylist(), dtype=object)
    if not pa.types.is_dictionary(column.type) or parquet.is_number(kind):
        return pd.Categorical(cells) if category else cells
    order = _labels(column.combine_chunks().dictionary.cast(pa.large_string()))
    return pd.Categorical(cells, order.dropna().unique())


def _typed(text: pa.ChunkedArray, kinds: np.ndarray, values: np.ndarray, guarded: bool) -> Any:
    if (kinds == numerals.TEXT).any():
        return _labels(text, MISSING, guarded)
    if (kinds == numerals.MISSING).all():
        return values if len(text.unique()) == 1 else _labels(text, MISSING)
    if any((np.floor(x) < x).any() for x in (values[:64], values)):
        return values
    # Only a cell that is longer than its number needs can be an identifier.
    sizes = np.abs(values)
    least = _LEAST_OF_LENGTH.take(np.asarray(pc.binary_length(text)), mode="clip")
    padded = text.filter(sizes < least) if (sizes < least).any() else text[:0]
    if numerals.matches(padded, rf"\s*({labels.IDENTIFIER})\s*").any():
        return _labels(text, MISSING)
    return values.astype(np.int64) if sizes.max() < 2**53 else values


def _labels(text: numerals.Text, gaps: Collection[str] = ("",), guarded: bool = False) -> pd.Series:
    """Text without outer spaces, in one Unicode form, and with NaN for the gaps.

    In `guarded` text, an apostrophe may be there only to keep a label from becoming a formula.
    """
    encoded = (
        pa.chunked_array(getattr(text, "chunks", [text]), text.type)
        .fill_null("")
        .dictionary_encode()
        .combine_chunks()
    )
    distinct = pc.utf8_trim_whitespace(encoded.dictionary)
    if guarded:
        distinct = pc.utf8_trim_whitespace(pc.replace_substring_regex(distinct, GUARDED, r"\1"))
    if not pc.all(pc.string_is_ascii(distinct), min_count=0).as_py():
        distinct = pa.array([unicodedata.normalize("NFC", x) for x in distinct.to_pylist()])
    names = distinct.to_pandas()
    return pd.Series(names.mask(names.isin(gaps)).array.take(encoded.indices.to_numpy()))


def _frame(file: str, names: list[str], columns: list[Any]) -> pd.DataFrame:
    repeated = [name for name, count in collections.Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"{file} has more than one column called {listed(repeated)}; rename them, "
            "or pass --no-header if that row is data"
        )
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    if frame.empty:
        raise ValueError(f"{file} has no rows of data")
    return frame


def _size(frame: pd.DataFrame) -> str:
    return f"{counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}"
