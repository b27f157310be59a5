"""A table's columns as numbers or as labels."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from torchbounds.io.names import listed
from torchbounds.io.tables import Table, conventions, read_table
from torchbounds.io.tables.frames import from_frame
from torchbounds.io.tables.labels import IDENTIFIER, meant_as_numbers, text

Column: TypeAlias = np.ndarray | pd.Categorical
# Another file's 1.1 is not this one's 1.10, nor its 5 this one's 5%.
_MORE_THAN_A_NUMBER = re.compile(r"\d+[.,]\d*0|.*[^-+\d.,eE].*")
_SHORTENED = re.compile(r"\d([.,]\d{1,5})?E\+[1-9]\d")  # as a spreadsheet shows a long id
_MOST_LOST = 0.2  # the share of the rows that gaps in features that nobody named may cost
_FEW_ROWS = 10
_MOST_LEVELS = 8
_LARGEST = 1e150  # whose square is still finite


def as_table(source: Any) -> Table:
    """A file, a pandas frame, a frame with `to_pandas`, or a dict of columns."""
    if isinstance(source, Table):
        return source
    return read_table(source) if isinstance(source, str | os.PathLike) else from_frame(source)


def refuse_deep_nesting(levels: int) -> None:
    if levels > _MOST_LEVELS:
        raise ValueError(f"tasks are nested {levels} deep; the limit is {_MOST_LEVELS}")


def default_features(table: Table, taken: Collection[str]) -> tuple[list[str], list[str]]:
    """The columns that are data, apart from those taken, and notes on the doubtful ones."""
    others = [name for name in table.frame.columns if name not in taken]
    indexes = _row_indexes(table, others)
    opaque = [name for name in others if _holds_bytes(table.frame[name])]
    skipped = {*indexes, *opaque}
    ids = [name for name in others if name not in skipped and _is_id(table, name)]
    skipped.update(ids)
    chosen = [name for name in others if name not in skipped]
    _refuse_costly_gaps(table, taken, chosen)
    notes = {
        "looks like a row index, so it is not a feature": indexes,
        "holds neither numbers nor text, so it is not a feature": [*opaque, *table.unread],
        "looks like an id, so it is not a feature unless you name it": ids,
    }
    return chosen, [f"{listed(names)} {note}" for note, names in notes.items() if names]


def _is_id(table: Table, name: str) -> bool:
    """Whether whole numbers stand under a name such as `site_id`. A gap makes them floats."""
    column = table.frame[name]
    if not conventions.names_an_owner(name) or column.dtype.kind not in "iuf":
        return False
    return bool((column.dropna() % 1 == 0).all())


def _refuse_costly_gaps(table: Table, taken: Collection[str], unnamed: Sequence[str]) -> None:
    """Columns that nobody asked for must not decide which rows are fitted."""
    usable = table.frame[list(taken)].notna().all(axis=1).to_numpy()
    gaps = table.frame[list(unnamed)].isna()[usable]
    if (lost := int(gaps.any(axis=1).sum())) > _MOST_LOST * len(gaps):
        counts = gaps.sum().sort_values(ascending=False, kind="stable")
        raise ValueError(
            f"{table.name}: {lost:,} of {len(gaps):,} rows would be left out for missing values in "
            f"{listed(list(counts.index[counts > 0]))}; name the features (--features), either "
            "without those columns or with them"
        )


def _row_indexes(table: Table, among: Sequence[str]) -> list[str]:
    names = list(table.frame.columns)
    first = set(itertools.takewhile(conventions.may_be_read_back_index, names))
    return [
        name
        for name in among
        if name in table.indexes
        or conventions.is_row_index(name, name in first, table.frame[name])
        or (name == names[0] and _names_each_row(table, name))
    ]


def _names_each_row(table: Table, name: str) -> bool:
    """Whether the column is words that differ in every row, as an index with a name may be."""
    column = table.frame[name]
    if len(column) <= _FEW_ROWS or not pd.api.types.is_string_dtype(column) or not column.is_unique:
        return False
    return not meant_as_numbers(list(column.dropna()), np.ones(column.count()), table.notation)


def _holds_bytes(column: pd.Series) -> bool:
    head = column.iloc[:1000].tolist() if column.dtype.kind in "OS" else []
    return any(isinstance(cell, bytes) and text(cell).encode() != cell for cell in head)


def with_known_labels(table: Table, name: str, known: Collection[str]) -> Table:
    """The table with any of these labels restored, that its reader took for numbers or gaps."""
    if (cells := table.spelling(name)) is None:
        return table
    restored = np.where(pd.Index(cells).isin(known), cells, np.asarray(labels(table, name), object))
    return _with_column(table, name, restored)


def with_distinct_labels(table: Table, name: str) -> Table:
    """The table with this column as text, if reading it as numbers lost or merged any labels."""
    column = table.frame[name]
    present = column.notna().to_numpy()
    if (cells := table.spelling(name)) is not None:
        if not present.any():
            return _with_column(table, name, cells)
        written = pd.unique(cells[present])
        if short := next(filter(_SHORTENED.fullmatch, written), None):
            raise _rounded(table, name, int((cells == short).argmax()), short)
        spelt = {re.sub(r"[.,]0*$", "", cell) for cell in written}
        if len(spelt) > column.nunique() or any(map(_MORE_THAN_A_NUMBER.fullmatch, spelt)):
            return _with_column(table, name, np.where(present, cells, np.nan))
    if column.dtype.kind == "f":
        values = column.to_numpy(na_value=np.nan)
        if (coarse := np.spacing(np.abs(values.astype(f"f{column.dtype.itemsize}"))) > 1).any():
            raise _rounded(table, name, int(coarse.argmax()), values[coarse][0])
    return table


def _rounded(table: Table, name: str, row: int, label: Any) -> ValueError:
    return ValueError(
        f"{table.place(row)}, column {name!r}: the label {label} has lost its last digits, so "
        "tasks may have merged; store the labels as text or as integers"
    )


def refuse_outline(table: Table, name: str) -> None:
    """Refuse labels that stand only on each task's first row, as merged cells leave them."""
    column = table.frame[name]
    present = column.notna().to_numpy()
    if present[0] and 1 < present.sum() <= len(column) / 2 and column[present].is_unique:
        raise ValueError(
            f"{table.place(int(present.argmin()))}, column {name!r} is empty, and each label "
            "stands once, as merged cells leave it; fill the labels down, or delete those rows"
        )


def label_notes(labelled: Mapping[str, Sequence[Any]]) -> list[str]:
    """Notes on those of each column's distinct labels that may stand for a gap."""
    maybe_missing = {
        name: sorted(conventions.MAYBE_MISSING.intersection(labels))
        for name, labels in labelled.items()
    }
    return [
        f"in {name!r}, {listed(doubtful)} counts as a label; if it means missing, empty those cells"
        for name, doubtful in maybe_missing.items()
        if doubtful
    ]


def code_notes(table: Table, labelled: Mapping[str, Sequence[Any]]) -> list[str]:
    """Notes on those features whose labels could be taken for numbers, as 02134 could."""
    return [
        f"{name!r} holds codes such as {code!r}, so it is read as categories; for a slope, remove "
        "the leading zeros, or write I(name) in a formula"
        for name, names in labelled.items()
        if not isinstance(table.frame[table.column(name)].dtype, pd.CategoricalDtype)
        and (code := _first_code(names))
    ]


def _first_code(names: Sequence[str]) -> str | None:
    """A label such as 02134, if all of them are digits or gaps."""
    if not all(name.isdecimal() or name in conventions.MAYBE_MISSING for name in names):
        return None
    return next((name for name in names if re.fullmatch(IDENTIFIER, name)), None)


def _with_column(table: Table, name: str, cells: np.ndarray) -> Table:
    frame = table.frame.copy(deep=False)
    frame[name] = cells
    return dataclasses.replace(table, frame=frame)


def labels(table: Table, name: str) -> pd.Categorical:
    """The column as text, with its distinct values in their natural order."""
    try:
        codes, distinct = pd.factorize(table.frame[name], sort=True)
    except TypeError as error:
        raise ValueError(
            f"{table.name}, column {name!r} must hold one number or label a row: {error}"
        ) from error
    merged, names = pd.factorize(np.array([text(label) for label in distinct], dtype=object))
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], names)


def numbers(table: Table, name: str) -> np.ndarray:
    """The column as float64, with NaN where it is missing. Yes and no are 1 and 0."""
    column = table.frame[name]
    if column.dtype.kind in "mMc":
        raise ValueError(
            f"{table.name}, column {name!r} holds {column.dtype}; turn it into real numbers, "
            "or leave it out of the features"
        )
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        values = _with_column(table, name, np.array(labels(table, name), object)).numbers(name)
    if (huge := np.abs(values) > _LARGEST).any():
        row = int(huge.argmax())
        raise ValueError(f"{table.place(row)}, column {name!r}: {values[row]} is too large to use")
    return values


def numbers_or_labels(table: Table, name: str) -> Column:
    """Labels if the column is mostly words. A date, or text among numbers, is an error."""
    column = table.frame[name]
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind in "mM":
        return numbers(table, name)
    categories = labels(table, name)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return categories
    counts = np.bincount(
        categories.codes[categories.codes >= 0], minlength=len(categories.categories)
    )
    numeric = meant_as_numbers(list(categories.categories), counts, table.notation)
    return (
        numbers(table, name) if numeric and not _first_code(categories.categories) else categories
    )
