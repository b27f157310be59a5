"""Tasks as arrays of embeddings and class numbers."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from torchbounds.data import columns
from torchbounds.data.estimates import MAX_FEATURES
from torchbounds.data.tasks import Tasks
from torchbounds.io.names import listed


@dataclasses.dataclass(frozen=True, eq=False)
class Episodes:
    """Rows sorted by task, and within a task in the table's order."""

    x: np.ndarray  # (rows, n)
    labels: pd.Categorical  # (rows,), with sorted categories
    lengths: np.ndarray  # (tasks,)

    @classmethod
    def of(cls, tasks: Tasks) -> Self:
        if tasks.target is None:
            raise ValueError("few-shot heads need rows with class labels, not coefficients")
        if tasks._formula is not None:
            raise ValueError(
                "few-shot heads take no formula; name the features in Tasks.from_frame"
            )
        labels = columns.labels(tasks._table, tasks.target)[tasks._order]
        return cls(embeddings(tasks), labels.remove_unused_categories(), tasks._lengths)

    @functools.cached_property
    def task(self) -> np.ndarray:
        """Each row's."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def group(self) -> np.ndarray:
        """Each row's class, numbered by first appearance and apart from other tasks' classes."""
        return pd.factorize(self.task * len(self.labels.categories) + self.labels.codes)[0]

    @functools.cached_property
    def spans(self) -> list[np.ndarray]:
        """Each task's rows."""
        return np.split(np.arange(len(self.x)), np.cumsum(self.lengths)[:-1])

    def checksum(self) -> str:
        digest = hashlib.sha256(self.lengths.tobytes() + self.group.tobytes())
        digest.update(self.x.data)
        return digest.hexdigest()


def embeddings(tasks: Tasks) -> np.ndarray:
    """The features (rows, n), sorted by task."""
    features = tasks._columns
    if not 0 < len(features) <= MAX_FEATURES:
        raise ValueError(
            f"few-shot heads take 1 to {MAX_FEATURES:,} features; got {len(features):,}"
        )
    if words := [name for name, column in features.items() if isinstance(column, pd.Categorical)]:
        raise ValueError(
            f"few-shot heads take only numbers, and {listed(words)} holds labels; leave it out "
            "of the features"
        )
    return np.ascontiguousarray(np.stack([*features.values()]).T[tasks._order])


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Vectors of whole numbers as the rows of one matrix, which is −1 beyond their ends."""
    matrix = np.full((len(rows), max(map(len, rows))), -1)
    for row, values in zip(matrix, rows, strict=True):
        row[: len(values)] = values
    return matrix
