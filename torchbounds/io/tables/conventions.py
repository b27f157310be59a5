"""What tables write for a missing value, for yes and no, and above a row index.

Every reader asks these questions here, and so does the code that `export` writes.
"""

import re

import pandas as pd

from torchbounds.io.names import fold

MISSING = frozenset({"", "<NA>", "#N/A", "NaN", "NaT", "NULL", r"\N"})
"""What programs write for a missing value, and nobody uses as a label."""

_NO_NUMBER = {"NA", "N/A", "n/a", "na", "nan", "-nan", "null", "None", "."}
MISSING_AMONG_NUMBERS = (MISSING - {"NaT"}) | _NO_NUMBER
"""These are missing in a column of numbers, in any letter case. As a label, NA may be Namibia."""

MAYBE_MISSING = MISSING | MISSING_AMONG_NUMBERS | {"?", "-"}
"""The labels that draw a warning. Among numbers the last two are refused: a dash may mean 0."""

YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
"""In lower case. They are read as these numbers wherever a number is needed."""

# Headings. All but the last two are matched in lower case, without spaces or underscores.
_UNNAMED = re.compile(r"|unnamed:\d+(\.\d+)?|\.\.\.1|indexlevel\d+")
_ROW_NAMES = re.compile(r"index|level0|row\.?(names?)?")
_ROW_NUMBERS = re.compile(r"#|obs|rn|(row)?(id|idx|no\.?)|row(index|num|number)")
_READ_BACK = re.compile(r"X(\.\d+|\.\.\.1)?|index|level_0")
_OWNER = re.compile(r".*([ _.](?i:id|idx)|[a-z]I[Dd])")


def surely_says_yes_or_no(label: str) -> bool:
    """For telling a column of yes and no from categories. A lone N may be North.

    >>> surely_says_yes_or_no("TRUE"), surely_says_yes_or_no("N")
    (True, False)
    """
    return len(label) > 1 and label.lower() in YES_NO


def is_unnamed_index(heading: str) -> bool:
    """Whether this is the heading that pandas or R gives a row index that has no name."""
    return bool(_UNNAMED.fullmatch(fold(heading)))


def may_be_read_back_index(heading: str) -> bool:
    """Whether this is what pandas or R calls a row index that it saved and read again."""
    return is_unnamed_index(heading) or bool(_READ_BACK.fullmatch(heading))


def names_an_owner(heading: str) -> bool:
    """Whether this is a heading such as `user_id` or `siteID`."""
    return bool(_OWNER.fullmatch(heading))


def is_row_index(heading: str, comes_first: bool, cells: pd.Series | None = None) -> bool:
    """Whether a column only numbers or names the rows.

    Args:
        comes_first: Whether no column of data stands before it.
        cells: In a table of observations whole numbers may be data, so the cells must look like an
            index too. None is for whole numbers among weights, where the heading is enough.

    >>> is_row_index("id", False, pd.Series([7, 8, 9]))
    True
    >>> is_row_index("id", False, pd.Series([7, 7, 9]))
    False
    """
    if is_unnamed_index(heading):
        return True
    holds_names, holds_numbers = (x.fullmatch(fold(heading)) for x in (_ROW_NAMES, _ROW_NUMBERS))
    was_read_back = _READ_BACK.fullmatch(heading)
    if cells is None:
        return bool(holds_names or holds_numbers or (was_read_back and comes_first))
    if holds_names and cells.is_unique:
        return True
    if cells.dtype.kind not in "iu" or cells.hasnans:
        return False
    if not was_read_back:
        return bool(holds_numbers and cells.is_unique)
    # Rows that were dropped or sorted keep their numbers, and joined frames repeat theirs.
    if heading.startswith("X"):  # R counts from 1, and X is a common name for a feature too.
        is_whole_range = cells.max() == len(cells)
        return bool(cells.is_unique and cells.min() >= 1 and (comes_first or is_whole_range))
    return bool(comes_first and cells.min() == 0 and cells.nunique() > 2)
