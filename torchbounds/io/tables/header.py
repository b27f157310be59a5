"""Where a table starts, and whether it starts with a header."""

import itertools
import unicodedata

import numpy as np

from torchbounds.io.tables.cells import Cells
from torchbounds.io.tables.numerals import BLANK, NUMBER, TEXT, matches

_MOST_TITLES = 1000


def find_header(
    cells: Cells, kinds: np.ndarray, values: np.ndarray, hashed: np.ndarray, header: bool | None
) -> tuple[int, list[str] | None]:
    """The row where the table starts, and the names on it if it is a header.

    `hashed` marks the rows that start with #. The header is the row above the data that has the
    most distinct names.
    """
    width, numbers, text = kinds.shape[1], kinds == NUMBER, kinds == TEXT
    lower = slice(len(kinds) // 2, None)  # the upper half of a short file may be all titles
    numeric = numbers[lower].sum(0) > text[lower].sum(0)
    used = (kinds[lower] != BLANK).any(0)
    number_count, word_count = numbers[:, numeric].sum(1), text[:, numeric].sum(1)
    fractions = (numbers & (values != np.rint(values)))[:, numeric].any(1)
    # A row with nothing but numbers is data however short it is, so that it is never dropped.
    bare, complete = ~text.any(1), (kinds[:, used] != BLANK).all(1)
    is_data = (number_count > 0) & (
        bare
        | (fractions & complete)
        | ((number_count > word_count) & (2 * number_count >= numeric.sum()))
    )
    is_data &= ~hashed | ((word_count == 0) & (cells.widths == width) & ~numeric[0])
    # A line such as "Rows,120" resembles data with gaps, but a header follows it.
    surely_data = (
        _first(is_data & (bare | complete))
        if (is_data & (bare | complete)).any()
        else _first(is_data)
    )

    best, most = None, max(used.sum() / 2, 0.5)
    for row in np.flatnonzero(~is_data[: min(surely_data, _MOST_TITLES)]).tolist():
        names = _names(cells, row, width, numbers)
        distinct = len(set(names or ()) - {""})
        if names and not names[0] and row == surely_data - 1:
            distinct += width == 2  # one column beside an index
        after_gap = row > 0 and cells.lines[row] > cells.lines[row - 1] + 1
        if distinct > most or (best and distinct == most and (after_gap or hashed[best[0]])):
            best, most = (row, names), distinct
    first = _first(is_data)
    if best is not None and header is not False:
        return best
    if first == len(kinds):
        return 0, None
    if header or (header is None and _numbers_the_columns(cells, kinds, values, numeric, first)):
        return first, _names(cells, first, width, numbers)
    if header is None and first and not hashed[first - 1]:
        _refuse_short_header(cells, first - 1, width)
    # Only titles may be passed over: a row with as many cells as the data is data.
    return (first if best is None or hashed[best[0]] else min(first, best[0])), None


def _first(flags: np.ndarray) -> int:
    return int(flags.argmax()) if flags.any() else len(flags)


def _refuse_short_header(cells: Cells, row: int, width: int) -> None:
    adjacent = cells.lines[row] + 1 == cells.lines[row + 1]
    if adjacent and cells.delimiter not in (None, " ") and 1 < cells.widths[row] == width - 1:
        raise ValueError(
            f"{cells.place(row)} has {width - 1} names, but the rows below have {width} fields; "
            "name every column, or pass --no-header if the line is a title"
        )


def _names(cells: Cells, row: int, width: int, numbers: np.ndarray) -> list[str] | None:
    """The row as a header, if it has a cell for each column."""
    names = [unicodedata.normalize("NFC", cell) for cell in cells.row(row)]
    if cells.delimiter is None:
        return names
    names = names[: cells.widths[row]]
    if names[0] == "#" and cells.delimiter == " ":
        names = names[1:]  # numpy.savetxt comments its header out
    elif names[0].startswith("#") and names[0] != "#":
        names[0] = names[0].removeprefix("# ")
    elif len(names) == width - 1:
        # Either the rows end in a delimiter, or R's write.table gave its row names no heading.
        if matches(cells.column(width - 1)[row + 1 :], r"\s*").all():
            names = [*names, ""]
        elif _may_name_rows(cells, row, numbers):
            names = ["", *names]
    return names[:width] if len(names) >= width and not any(names[width:]) else None


def _may_name_rows(cells: Cells, row: int, numbers: np.ndarray) -> bool:
    labels = cells.column(0)[row + 1 :]
    plain = ~numbers[row + 1 :, 0] | matches(labels, r"\s*[0-9]+\s*")
    return bool(plain.all()) and len(labels.unique()) == len(labels)


def _numbers_the_columns(
    cells: Cells, kinds: np.ndarray, values: np.ndarray, numeric: np.ndarray, row: int
) -> bool:
    """Whether a row of numbers is a header such as pandas' 0,1,2."""
    held = kinds[row] == NUMBER
    counting, below = values[row, held], values[row + 1 :, held]
    written_whole = all(map(str.isdecimal, itertools.compress(cells.row(row), held)))
    if not len(below) or not written_whole or (np.diff(counting) != 1).any():
        return False
    fractions, from_zero = (
        bool((np.isfinite(below) & (below != np.rint(below))).any()),
        counting[0] == 0,
    )
    if (kinds[row, 0] == BLANK and kinds[row + 1, 0] != BLANK) or (
        kinds[row, numeric] == TEXT
    ).any():
        return True
    if from_zero and fractions and len(counting) > 1:
        return True
    if (fractions and (from_zero or len(counting) > 1)) or (from_zero and len(counting) > 2):
        raise ValueError(
            f"{cells.place(row)} counts up from {counting[0]:g}, so it may be the columns' names "
            "or a row of data; pass --header or --no-header"
        )
    return False
