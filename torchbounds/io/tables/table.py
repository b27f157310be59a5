"""A table of named columns, whatever file it came from."""

import collections
import dataclasses
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchbounds.io.names import counted, listed, match_column, names_an_index
from torchbounds.io.tables import numerals, parquet
from torchbounds.io.tables.body import Body, read_body

_TRUTH = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
# Digits that a float would merge with another label's: 007, or an id past 2⁵³.
_IDENTIFIER = r"0[0-9]+|[0-9]{16,}"


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns of numbers or of text; NaN stands for whatever is missing.

    Attributes:
        name: What messages call the file.
        notes: What was read and what was skipped, for the user to see.
        place: Where the row at a position lies in the file, as in "a.csv, line 7".
        spelling: A column's cells as they were written, if the file is text and they were read
            as numbers. What looks like a number or a missing value may be a label.
        unread: The columns that were left out because they hold lists or records.
    """

    frame: pd.DataFrame
    name: str
    notes: list[str]
    place: Callable[[int], str]
    notation: numerals.Notation
    has_header: bool = True
    spelling: Callable[[str], np.ndarray | None] = lambda name: None
    unread: tuple[str, ...] = ()

    def column(self, name: str) -> str:
        """The real name of a column, ignoring letter case, spaces and underscores."""
        if name in self.frame.columns:  # Embeddings have thousands.
            return name
        where = self.name if self.has_header else f"{self.name}, read as having no header,"
        return match_column(name, self.frame.columns, where)

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64. A column of yes and no, or true and false, gives 1 and 0."""
        name = self.column(name)
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            return np.array(column, dtype=np.float64)
        text = column.fillna("")
        kinds, values = numerals.parse(pa.array(text.tolist(), pa.large_string()), self.notation)
        wrong = kinds == numerals.TEXT
        if not (kinds == numerals.NUMBER).any():
            values = np.array(text.str.lower().map(_TRUTH), dtype=np.float64)
            wrong &= np.isnan(values)
        if wrong.any():
            row = int(wrong.argmax())
            unheaded = row == 0 and not self.has_header
            raise numerals.not_a_number(self.place(row), name, text.iloc[row], unheaded)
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
    """Read CSV, TSV, text from `numpy.savetxt`, Parquet or xlsx. Options left out are inferred."""
    path = Path(path)
    if path.suffix.lower() in parquet.SUFFIXES:
        return _from_parquet(path, decimal)
    if path.suffix.lower() in (".npy", ".npz", ".pt", ".pth", ".safetensors"):
        raise ValueError(f"{path} is not a table of named columns; give CSV, TSV, xlsx or Parquet")
    return _from_body(read_body(path, delimiter, decimal, encoding, header, sheet))


def _from_body(body: Body) -> Table:
    names, columns, skipped, numeric = [], [], [], {}
    for at in range(body.kinds.shape[1]):
        column = _typed(body.text(at), body.kinds[:, at], body.values[:, at])
        if body.header and names_an_index(body.header[at]) and column.dtype.kind == "i":
            skipped.append(f"column {at + 1}, a row index")
        else:
            names.append(body.column_name(at))
            columns.append(column)
            if column.dtype != object:
                numeric[names[-1]] = at

    def spelling(name: str) -> np.ndarray | None:
        return _labels(body.text(numeric[name])) if name in numeric else None

    name = body.cells.name
    frame = _frame(name, names, columns)
    notes = [f"{name}: read {_size(frame)} ({', '.join(body.details)})", *body.skip_notes(skipped)]
    return Table(
        frame, name, notes, body.cells.place, body.notation, body.header is not None, spelling
    )


def _from_parquet(path: Path, decimal: str | None) -> Table:
    stored = parquet.read_whole(path)
    names, columns, skipped = [], [], []
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if names_an_index(name) and pa.types.is_integer(kind):
            skipped.append(f"{path}: skipped {name!r}, a row index")
            continue
        if pa.types.is_nested(kind):
            skipped.append(f"{path}: skipped {name!r}, which holds {kind}")
            continue
        names.append(unicodedata.normalize("NFC", name.strip()))
        if not parquet.is_number(kind):
            columns.append(_labels(pc.utf8_trim_whitespace(column.cast(pa.large_string()))))
        elif pa.types.is_integer(kind) and not column.null_count:
            columns.append(column.cast(kind).to_numpy())
        else:
            columns.append(column.cast(kind).cast(pa.float64(), safe=False).to_numpy())
    frame = _frame(str(path), names, columns)
    notes = [f"{path}: read {_size(frame)}", *skipped]
    notation = numerals.Notation(decimal or ".", grouped=decimal is not None)
    return Table(frame, str(path), notes, lambda row: f"{path}, row {row + 1}", notation)


def _typed(text: pa.Array, kinds: np.ndarray, values: np.ndarray) -> np.ndarray:
    if (kinds == numerals.TEXT).any() or numerals.matches(text, _IDENTIFIER).any():
        return _labels(text)
    if not (kinds == numerals.NUMBER).any() and (kinds == numerals.MISSING).all():
        return values if len(text.unique()) == 1 else _labels(text)
    whole = (np.abs(values) < 2**53).all() and (values == np.rint(values)).all()
    return values.astype(np.int64) if whole else values


def _labels(text: Any) -> np.ndarray:
    codes, distinct = pd.factorize(text.fill_null("").to_numpy(zero_copy_only=False))
    labels = [unicodedata.normalize("NFC", label) if label else np.nan for label in distinct]
    return np.array(labels, dtype=object)[codes]


def _frame(file: str, names: list[str], columns: list[np.ndarray]) -> pd.DataFrame:
    repeated = [name for name, count in collections.Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"{file} has more than one column called {listed(repeated)}; rename them, "
            "or pass --no-header if that row is data"
        )
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)))
    if frame.empty:
        raise ValueError(f"{file} has no rows of data")
    return frame


def _size(frame: pd.DataFrame) -> str:
    return f"{counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}"
