"""CSV in which every label stays one cell of text, in a spreadsheet and for our own reader."""

import csv
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from torchbounds.io.tables import labels

# A spreadsheet computes a cell that starts with one of these signs, unless an apostrophe guards it.
# Apostrophes that were there already count as part of the start, so that the guard can be undone.
_FORMULA_START = r"[' \t\r\n]*[-=+@－＝＋＠]|'*[\t\r]"
GUARDED = rf"^'({_FORMULA_START})"
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# The csv module leaves these bare, and some readers end a row or a cell at them.
_SEPARATORS = re.compile(r"[\r\t;|]")


def guarded(label: str) -> str:
    is_formula = re.match(_FORMULA_START, label) and not _NEGATIVE_NUMBER.fullmatch(label)
    return f"'{label}" if is_formula else label


def unguarded(label: str) -> str:
    return re.sub(GUARDED, r"\1", label).strip()


def to_csv(frame: pd.DataFrame, shown: Callable[[str], str] = str) -> str:
    """The frame without its index. `shown` is applied first to each label and heading."""
    quoting: Any = csv.QUOTE_MINIMAL

    def written(cell: Any) -> Any:
        nonlocal quoting
        if not isinstance(cell, str | bytes):
            return cell
        text = shown(cell if isinstance(cell, str) else labels.text(cell))
        if _SEPARATORS.search(text):
            quoting = csv.QUOTE_NONNUMERIC
        return guarded(text)

    safe = frame.rename(columns=written)
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OS":
            safe.isetitem(at, pd.Series(map(written, frame.iloc[:, at]), frame.index, object))
    return safe.to_csv(index=False, lineterminator="\n", quoting=quoting)
