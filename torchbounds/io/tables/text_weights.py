"""Weights from delimited text or a workbook, one vector a row."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from torchbounds.io.rows import InMemory, Rows
from torchbounds.io.tables import numerals
from torchbounds.io.tables.body import Body
from torchbounds.io.tables.labels import DISGUISED, not_a_number
from torchbounds.io.tables.weight_columns import Column, choose_weights


def weights_of(body: Body, path: Path, key: Sequence[str] | None, index: bool | None) -> Rows:
    name = body.cells.name
    kept, skipped = choose_weights(name, _columns(body), body.values, key, index)
    if body.header is None and not key and len(body.rows) > len(body.columns) == 1:
        raise ValueError(
            f"{name} is one column of {len(body.rows):,} numbers, so it may be one θ* or many; put "
            "one θ* on one line, or for many of one weight each, add a heading or --key column1"
        )
    values = np.ascontiguousarray(body.values[:, kept])
    unusable = ~np.isfinite(values)
    if unusable.any():
        row, at = divmod(int(unusable.argmax()), len(kept))
        raise _refusal(body, row, kept[at])
    rows = InMemory(name, torch.from_numpy(values), [path])
    rows.columns = None if body.header is None else tuple(body.header[at] for at in kept)
    rows.details, rows.notes = body.details, body.skip_notes(skipped)
    return rows


def _columns(body: Body) -> list[Column]:
    words, numbers = body.kinds == numerals.TEXT, body.kinds == numerals.NUMBER
    is_text = words.any(0) & ~numbers.any(0)
    for at in np.flatnonzero(is_text).tolist():
        is_text[at] = not numerals.matches(body.text(at), rf"\s*({DISGUISED})\s*").any()
    is_whole = numbers.any(0) & ((body.values == np.rint(body.values)) | ~numbers).all(0)
    where = body.columns[is_whole] * len(body.cells.lines) + body.rows[:, None]
    spelling = numerals.matches(body.cells.text.take(where.ravel()), r"[^.,]*")
    is_whole[is_whole] = spelling.reshape(where.shape).all(0)
    return [
        Column(body.header[at] if body.header else None, body.column_name(at), *flags)
        for at, flags in enumerate(zip(is_text.tolist(), is_whole.tolist(), strict=True))
    ]


def _refusal(body: Body, row: int, column: int) -> ValueError:
    place, name = body.place(row), body.column_name(column)
    cell = body.text(column)[row].as_py().strip()
    if (body.kinds[:, column] == numerals.BLANK).all():
        return ValueError(
            f"{body.cells.name}: column {name!r} is empty; delete it, or choose others with --key"
        )
    if body.kinds[row, column] != numerals.TEXT:
        written = repr(cell) if cell else "an empty cell"
        return ValueError(
            f"{place}, column {name!r}: a weight must be a finite number; got {written}"
        )
    error = not_a_number(place, name, cell, row == 0 and body.header is None)
    return (
        ValueError(f"{error}. If the column names the rows, pass --index") if column == 0 else error
    )
