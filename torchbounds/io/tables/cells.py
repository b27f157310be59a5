"""A file's cells as text, before anything is known of its layout."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchbounds.io.limits import refuse_large_table

_BATCH = 2**18  # cells held as Python strings at a time
_HEAD_ROWS, _FEWEST_ROWS = 2048, 32


@dataclasses.dataclass(frozen=True)
class Cells:
    """Rows padded to one width.

    The columns lie end to end in `text`, so the work does not depend on the table's shape.
    """

    name: str
    text: pa.ChunkedArray
    widths: np.ndarray  # how many cells each row had in the file
    lines: np.ndarray
    delimiter: str | None  # None for a spreadsheet, whose rows cannot be ragged
    empty_lines: Sequence[int] = ()  # those that are already left out

    @property
    def unit(self) -> str:
        return "row" if self.delimiter is None else "line"

    @property
    def width(self) -> int:
        return len(self.text) // len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def column(self, at: int) -> pa.ChunkedArray:
        return self.text.slice(at * len(self.lines), len(self.lines))

    def row(self, row: int) -> list[str]:
        cells = self.text.take(np.arange(row, len(self.text), len(self.lines)))
        return [cell.strip() for cell in cells.to_pylist()]


class Sheet(NamedTuple):
    head: Cells  # enough of the first rows to find the table among them
    below: Callable[[int, int], Cells]  # all rows from a line on, given their usual width
    details: list[str]  # how the file was read


def collect(
    name: str,
    rows: Iterable[tuple[int, Sequence[str]]],
    delimiter: str | None,
    width: int | None = None,
) -> Cells:
    """Gather the rows that are not empty, each given with its line in the file.

    They are padded to at least `width`. Until that is known, only the head is gathered.
    """
    batches, batch, widths, lines, empty_lines, widest = [], [""], [], [], [], width or 0
    for line, row in rows:
        if not any(map(str.strip, row)):
            empty_lines.append(line)
            continue
        widths.append(len(row))
        lines.append(line)
        widest = max(widest, len(row))
        refuse_large_table(name, len(lines), widest)
        batch += row
        if len(batch) >= _BATCH:
            batches.append(pa.array(batch, pa.large_string()))
            batch = []
        if width is None and len(lines) >= (_FEWEST_ROWS if batches else _HEAD_ROWS):
            break
    if not lines:
        raise ValueError(f"{name} is empty")
    text = pa.chunked_array([*batches, pa.array(batch, pa.large_string())])
    index = np.zeros((len(lines), widest), np.int32)  # 0 is the padding
    index[np.arange(widest) < np.array(widths)[:, None]] = np.arange(1, len(text), dtype=np.int32)
    text = text.take(index.T.ravel())
    return Cells(name, text, np.array(widths), np.array(lines), delimiter, empty_lines)
