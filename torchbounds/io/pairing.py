"""Pairing pandas objects by their labels, where pairing by position would be wrong."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from torchbounds.io.names import fold, listed

_ERROR = r"(b?se|sd|std|err|error|stderr|std[ ._]?error)"
_ERROR_AFFIX = re.compile(rf"^{_ERROR}[ ._(]+|[ ._]+{_ERROR}$|\)$", re.IGNORECASE)


def order_of(wanted: Sequence[Any], present: Sequence[Any], name: str) -> list[int]:
    """Where each wanted name lies among those present, as `age` does at `age_se`.

    Unrelated names keep their positions.
    """
    same = list(range(len(present)))
    for key in str, lambda x: fold(_ERROR_AFFIX.sub("", str(x))):
        ours, theirs = list(map(key, wanted)), {key(x): at for at, x in enumerate(present)}
        if len(theirs) == len(present) == len(ours) and set(ours) == set(theirs):
            return [theirs[x] for x in ours]
    if len(ours) == len(theirs) and any(theirs.get(x, at) != at for at, x in enumerate(ours)):
        raise ValueError(
            f"{name} has {listed(list(present))}, "
            f"which cannot be paired with {listed(list(wanted))}"
        )
    return same


def with_columns_of(wanted: Sequence[Any], values: Any, name: str) -> Any:
    """A frame with its columns in the wanted order, or a Series with its entries."""
    if isinstance(values, pd.DataFrame):
        return values.iloc[:, order_of(wanted, values.columns, name)]
    if isinstance(values, pd.Series):
        return values.iloc[order_of(wanted, values.index, name)]
    return values


def with_rows_of(reference: Any, values: Any, name: str) -> Any:
    """`values` in the order of `reference`, if pandas gave both the same rows."""
    if not all(isinstance(x, pd.DataFrame | pd.Series) for x in (reference, values)):
        return values
    ours, theirs = reference.index, values.index
    if ours.equals(theirs) or len(ours) != len(theirs):
        return values
    if not (ours.isin(theirs).all() and theirs.isin(ours).all()):
        return values
    # An index that only counts may have been reset, and so say nothing of which row is which.
    counting = any(np.array_equal(index, np.arange(len(index))) for index in (ours, theirs))
    if counting or ours.has_duplicates:
        raise ValueError(
            f"{name} has the same index as the other arguments, in another order; align it with "
            ".loc, or pair the rows by position with .to_numpy()"
        )
    return values.loc[ours]
