"""Tables from frames, dicts and arrays. A gap never turns whole numbers into floats or text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from torchbounds.io.names import listed
from torchbounds.io.tables.numerals import Notation
from torchbounds.io.tables.table import Table


def from_frame(source: Any) -> Table:
    """A pandas frame, a frame with `to_pandas`, or a dict of columns."""
    if isinstance(source, Mapping):
        source = _typed(pd.DataFrame({name: _exact(cells) for name, cells in source.items()}))
    elif hasattr(source, "to_pandas"):
        source = _exact(source)
    if not isinstance(source, pd.DataFrame):
        raise ValueError(
            f"expected a data frame, a dict of columns or a path; got {type(source).__name__}"
        )
    frame = source.set_axis([str(name) for name in source.columns], axis=1)
    if frame.columns.has_duplicates:
        repeated = list(frame.columns[frame.columns.duplicated()])
        raise ValueError(f"the frame has more than one column called {listed(repeated)}")
    notation = Notation(".", grouped=False)
    return Table(frame, "the frame", [], lambda row: f"the frame, row {row}", notation)


def from_columns(values: Any, name: str) -> pd.DataFrame:
    """Anything of shape (rows,) or (rows, columns), with both axes numbered from 0."""
    values = _exact(values)
    if np.ndim(values) not in (1, 2):
        raise ValueError(f"{name} must be (rows,) or (rows, columns); got {np.shape(values)}")
    frame = pd.DataFrame(values, copy=False).reset_index(drop=True)
    return _typed(frame.set_axis(range(frame.shape[1]), axis=1))


def _exact(values: Any) -> Any:
    if isinstance(values, pd.DataFrame | pd.Series):
        return values
    if hasattr(values, "detach"):
        return values.detach().cpu().numpy()
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if isinstance(values, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return values.to_pandas(integer_object_nulls=True)
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    if isinstance(values, list | tuple):
        return np.array([x.tolist() if hasattr(x, "detach") else x for x in values], dtype=object)
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind != "f":
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    return values


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    for name, column in list(frame.items()):
        if column.dtype == object:
            whole = pd.api.types.infer_dtype(column).startswith("integer")
            frame[name] = column if whole and column.hasnans else column.infer_objects()
    return frame
