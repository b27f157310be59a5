"""Cells from one sheet of an xlsx workbook."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchbounds.io import limits
from torchbounds.io.names import counted, listed, match_column
from torchbounds.io.tables.cells import Cells, Sheet, collect
from torchbounds.io.tables.numerals import count_numbers

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError)
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_workbook(path: Path, sheet: str | None, decimal: str | None) -> Sheet:
    with _opened(path) as sheets:
        chosen = _choose(sheets, sheet, str(path))
        name, at, merged = f"{path} [{chosen.title}]", sheets.index(chosen), _merged(chosen)
        head = collect(name, _filled(_rows(chosen, decimal), merged, None), None)

    def below(line: int, width: int) -> Cells:
        with _opened(path) as sheets:
            rows = _filled(_rows(sheets[at], decimal), merged, line)
            return collect(name, itertools.islice(rows, line - 1, None), None, width)

    details = [f"{counted(len(sheets) - 1, 'other sheet')} left out"] if len(sheets) > 1 else []
    return Sheet(head, below, [*details, "merged cells filled in"] if merged else details)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[list[Any]]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            # Its warnings are about styles and extensions, which would be lost only on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            limits.refuse_oversize(str(path), size, limits.MAX_TEXT_BYTES)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(book):
                yield book.worksheets
    except _DAMAGE as error:
        raise ValueError(f"{path} is truncated or is not an xlsx workbook: {error}") from error


def _choose(sheets: list[Any], wanted: str | None, name: str) -> Any:
    titles = [sheet.title for sheet in sheets]
    if wanted is not None:
        if wanted not in titles and wanted.isdecimal() and 1 <= int(wanted) <= len(sheets):
            return sheets[int(wanted) - 1]
        return sheets[titles.index(match_column(wanted, titles, name, "sheet"))]
    used = [
        sheet
        for sheet in sheets
        if sheet.sheet_state == "visible" and any(any(row) for _, row in _rows(sheet))
    ]
    used = [sheet for sheet in used if _has_numbers(sheet)] or used  # the rest are notes
    if not used:
        raise ValueError(f"{name} is empty")
    if len(used) > 1:
        raise ValueError(
            f"{name} has the sheets {listed([sheet.title for sheet in used])}; "
            "choose one with --sheet"
        )
    return used[0]


def _has_numbers(sheet: Any) -> bool:
    return any(count_numbers(row) for _, row in _rows(sheet) if any(row))


def _rows(sheet: Any, decimal: str | None = None) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_as_text(value, decimal) for value in row]


def _as_text(value: Any, decimal: str | None) -> str:
    if isinstance(value, float):
        return str(value).replace(".", decimal or ".")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)


def _merged(sheet: Any) -> dict[int, list[tuple[int, int, int]]]:
    """By their first rows, the merged ranges' first and last columns and last rows."""
    from openpyxl.utils import range_boundaries

    ranges: dict[int, list[tuple[int, int, int]]] = {}
    # openpyxl lists the ranges only if it holds every cell of them as an object.
    with sheet._get_source() as source:
        for reference in _MERGED.findall(source.read()):
            left, top, right, bottom = range_boundaries(reference.decode())
            ranges.setdefault(top, []).append((left, right, bottom))
    return ranges


def _filled(
    rows: Iterator[tuple[int, list[str]]],
    merged: dict[int, list[tuple[int, int, int]]],
    first_data: int | None,
) -> Iterator[tuple[int, list[str]]]:
    """The rows with a merged value repeated down its range, and in rows of data also across it."""
    ranges: list[tuple[int, int, int, str]] = []
    for number, row in rows:
        ranges += [(*x, row[x[0] - 1]) for x in merged.get(number, ()) if x[0] <= len(row)]
        ranges = [x for x in ranges if x[2] >= number]
        for left, right, _, value in ranges:
            # A title or a footnote is alone in its row, and stays one cell.
            if any(row[: left - 1]) or any(row[right:]):
                last = right if first_data and number >= first_data else left
                row += [""] * (last - len(row))
                row[left - 1 : last] = [value] * (last - left + 1)
        yield number, row
