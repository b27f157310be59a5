"""Finding the table among a file's cells: below titles and a header, above totals."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchbounds.io.names import counted
from torchbounds.io.tables.cells import Cells
from torchbounds.io.tables.delimited import read_delimited
from torchbounds.io.tables.header import find_header
from torchbounds.io.tables.numerals import (
    BLANK,
    NUMBER,
    TEXT,
    Notation,
    choose_notation,
    holding,
    matches,
    parse,
)
from torchbounds.io.tables.workbook import read_workbook

_SPREADSHEET_ERROR = r"#([a-z/0]+[!?]|n/a|nv)"
_SUMMARY = re.compile(r"(grand )?totals?|sum|mean|average|summe|gesamt", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Body:
    """The rows of data. `kinds` and `values` have shape (rows, columns)."""

    cells: Cells
    rows: np.ndarray  # which of the cells' rows and columns these are
    columns: np.ndarray
    header: list[str] | None
    kinds: np.ndarray
    values: np.ndarray
    notation: Notation
    details: list[str]  # how the file was read
    skipped: list[str]

    def column_name(self, column: int) -> str:
        return (self.header and self.header[column]) or f"column{column + 1}"

    def text(self, column: int) -> pa.ChunkedArray:
        """A column as it was written, with any outer spaces."""
        text = self.cells.column(self.columns[column])
        return text if len(text) == len(self.rows) else text.take(self.rows)

    def place(self, row: int) -> str:
        return self.cells.place(self.rows[row])

    def skip_notes(self, more: list[str]) -> list[str]:
        return [f"{self.cells.name}: skipped {what}" for what in self.skipped + more]


def read_body(
    path: Path,
    kind: str,
    delimiter: str | None,
    decimal: str | None,
    encoding: str | None,
    header: bool | None,
    sheet: str | None,
) -> Body:
    head, below, details = (
        read_workbook(path, sheet, decimal)
        if kind == "workbook"
        else read_delimited(path, delimiter, decimal, encoding)
    )
    notation, doubt = choose_notation(head.text, decimal, head.delimiter)
    kinds, values = _parsed(head, notation)
    hashed = _hashed(head)
    width = _usual_width(head, kinds, hashed)
    top, names = find_header(head, kinds[:, :width], values[:, :width], hashed, header)
    if (first := top + (names is not None)) == len(kinds):
        raise ValueError(f"{head.name} has a header but no rows")
    percent = (matches(head.text, r".*%\s*") & (kinds.T.ravel() == NUMBER)).any()

    cells = below(head.lines[first], width)
    if not notation.sure:
        notation, doubt = choose_notation(cells.text, decimal, cells.delimiter)
    if doubt:
        raise ValueError(
            f"{cells.name}: in {doubt!r}, {notation.decimal!r} may mark decimals or thousands; "
            "give the decimal mark with --decimal . or --decimal ,"
        )
    if notation.decimal == ",":
        details.append("decimal commas")
    if percent:
        details.append("5% as 0.05")
    details.append("no header" if names is None else f"header on {head.unit} {head.lines[top]}")
    kinds, values = _parsed(cells, notation)
    rows, skipped = _data_rows(cells, kinds, values, width)
    if top:
        skipped.insert(0, f"{counted(top, head.unit)} above the table")
    if len(rows) < len(kinds):
        kinds, values = kinds.T[:, rows].T, values.T[:, rows].T

    used = (kinds[:, : width if cells.delimiter else None] != BLANK).any(0)
    if names is not None:
        names += [""] * (len(used) - len(names))
        used |= np.array([bool(name) for name in names])
        names = [name for name, kept in zip(names, used, strict=True) if kept]
    if inner := int((~np.trim_zeros(used)).sum()):
        skipped.append(counted(inner, "empty column"))
    if len(columns := np.flatnonzero(used)) < kinds.shape[1]:
        kinds, values = kinds[:, columns], values[:, columns]
    return Body(cells, rows, columns, names, kinds, values, notation, details, skipped)


def _parsed(cells: Cells, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    kinds, values = parse(cells.text, notation, cells.width)
    return kinds.reshape(cells.width, -1).T, values.reshape(cells.width, -1).T


def _hashed(cells: Cells) -> np.ndarray:
    """The rows that start with #, and may be comments."""
    starts = cells.column(0)
    if not len(holding(starts.chunks, "#")):
        return np.zeros(len(starts), bool)
    return matches(starts, r"\s*#(?s:.*)") & ~matches(starts, rf"\s*{_SPREADSHEET_ERROR}\s*")


def _data_rows(
    cells: Cells, kinds: np.ndarray, values: np.ndarray, width: int
) -> tuple[np.ndarray, list[str]]:
    """The rows that are not empty, comments or totals, and phrases for those that are."""
    empty, skipped = (kinds == BLANK).all(1), []
    comment = np.zeros_like(empty)
    if cells.delimiter is not None:
        comment = _hashed(cells) & (~(kinds == NUMBER).any(1) | (cells.widths != width))
        if comment.any():
            skipped.append(counted(int(comment.sum()), "comment line"))
    if not len(rows := np.flatnonzero(~empty & ~comment)):
        raise ValueError(f"{cells.name} has a header but no rows")
    if cells.delimiter is not None and (cells.widths != width).any():
        _refuse_ragged(cells, kinds, rows, width)
    if _ends_in_summary(cells, kinds, values, rows):
        skipped.append(f"the totals on {cells.unit} {cells.lines[rows[-1]]}")
        rows = rows[:-1]
    # pandas writes NaN as nothing, so a whole row of them looks like this.
    first, last = cells.lines[rows[[0, -1]]]
    gaps = sum(first < line < last for line in [*cells.empty_lines, *cells.lines[empty]])
    return rows, [*skipped, counted(gaps, f"empty {cells.unit}")] if gaps else skipped


def _usual_width(cells: Cells, kinds: np.ndarray, hashed: np.ndarray) -> int:
    if cells.delimiter is None:
        return int(kinds.shape[1])
    numbered = (kinds == NUMBER).any(1) & ~hashed
    widths = cells.widths[numbered] if numbered.any() else cells.widths
    counts = np.bincount(widths)
    return int(np.flatnonzero(counts == counts.max())[-1])


def _refuse_ragged(cells: Cells, kinds: np.ndarray, rows: np.ndarray, width: int) -> None:
    # Empty fields at the end count only where other rows have something there.
    filled = np.flatnonzero((kinds[rows, :width] != BLANK).any(0))
    needed = filled[-1] + 1 if len(filled) else 0
    ragged = (cells.widths[rows] < needed) | (kinds[rows, width:] != BLANK).any(1)
    if ragged.any():
        row = rows[ragged.argmax()]
        cause = (
            "is the file truncated, or is this a footnote?"
            if row == rows[-1] and cells.widths[row] < width
            else "mend the line, or pass --delimiter if the file was split at the wrong mark"
        )
        raise ValueError(
            f"{cells.place(row)} has {counted(cells.widths[row], 'field')} where other rows have "
            f"{width} (it starts {cells.row(row)[0][:40]!r}); {cause}"
        )


def _ends_in_summary(cells: Cells, kinds: np.ndarray, values: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the last row is labelled as a total or a mean, and is one."""
    worded = np.flatnonzero(kinds[rows[-1]] == TEXT).tolist()
    words = (cells.column(at)[rows[-1]].as_py() for at in worded)
    if len(rows) < 3 or not any(_SUMMARY.fullmatch(x.strip().rstrip(":")) for x in words):
        return False
    last, above = values[rows[-1]], values[rows[:-1]]
    with np.errstate(invalid="ignore"):
        sums = np.nansum(above, 0)
        means = sums / np.isfinite(above).sum(0)
    agrees = np.isclose(last, sums, 1e-3, 5e-3) | np.isclose(last, means, 1e-3, 5e-3)
    return bool(2 * agrees.sum() > np.isfinite(last).sum())
