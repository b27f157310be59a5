"""Weights from pandas frames, whose columns are chosen as a file's are."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from torchbounds.io.pairing import with_columns_of
from torchbounds.io.tables.weight_columns import (
    Column,
    counts_among,
    describe_counts,
    not_weights,
    phrases,
)

_SAMPLE_ROWS = 1024


class FrameWeights:
    """Called on a frame or on each chunk of one, it gives the weights, in the first one's order."""

    def __init__(self) -> None:
        self.names: list[Any] | None = None
        self.kept: list[int] = []

    def __call__(self, chunk: pd.DataFrame | pd.Series) -> pd.DataFrame | pd.Series:
        if self.names is None:
            self.names = list(chunk.keys())
            self.kept = _weights(chunk) if chunk.ndim == 2 else list(range(len(chunk)))
        if len(chunk.keys()) != len(self.names):
            raise ValueError(
                f"the source's rows change from {len(self.names)} to {len(chunk.keys())} columns"
            )
        chunk = with_columns_of(self.names, chunk, "a chunk")
        return chunk if len(self.kept) == len(self.names) else chunk.take(self.kept, chunk.ndim - 1)


def _weights(frame: pd.DataFrame) -> list[int]:
    """Text stays, to be refused by its name, since it may be numbers that were never parsed."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    columns = [Column(str(x), str(x), False, kinds[at] in "iub") for at, x in enumerate(frame)]
    labels, diagnostics = not_weights(columns)
    for phrase in phrases(columns, labels, diagnostics):
        warnings.warn(f"theta: skipped {phrase}", stacklevel=2)
    kept = [at for at in range(len(columns)) if at not in labels and at not in diagnostics]
    numeric = [at for at in kept if kinds[at] in "iufb"]
    sample = np.full((min(len(frame), _SAMPLE_ROWS), len(columns)), np.nan)
    sample[:, numeric] = frame.iloc[: len(sample), numeric].to_numpy(float, na_value=np.nan)
    if odd := counts_among(numeric, columns, sample):
        raise ValueError(
            f"theta: {describe_counts(odd, columns, sample)}; drop what is not, or keep every "
            "column with .to_numpy()"
        )
    return kept
