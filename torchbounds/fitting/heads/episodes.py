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
        """The task index of each row, of shape (rows,)."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def group(self) -> np.ndarray:
        """Each row's class, numbered by first appearance and apart from other tasks' classes."""
        return pd.factorize(self.task * len(self.labels.categories) + self.labels.codes)[0]

    @functools.cached_property
    def spans(self) -> list[np.ndarray]:
        """The positions of each task's rows."""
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


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The distinct rows and classes behind the past episodes.

    Episodes are mostly drawn from one pool, so rows and classes recur under other labels. Counted
    twice they would overstate what is known, and a score on them would flatter any prior.
    """

    x: np.ndarray  # (distinct rows, n)
    owner: np.ndarray  # each distinct row's class
    place: np.ndarray  # where in the pool each row of the episodes is

    @classmethod
    def of(cls, episodes: Episodes) -> Self:
        """Two episodes' classes are one if they share a row, unless some episode parts them."""
        seen: dict[bytes, int] = {}
        place = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in episodes.x])
        first, group = np.unique(place, return_index=True)[1], episodes.group
        joined = _components(group, group[first][place])[group]
        pairs = pd.DataFrame({"task": episodes.task, "joined": joined, "group": group})
        pairs = pairs.drop_duplicates("group")
        parted = pairs["joined"][pairs.duplicated(["task", "joined"])]
        owner = np.where(np.isin(joined, parted), group, joined)[first]
        return cls(episodes.x[first], pd.factorize(owner)[0], place)

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """Each class's rows."""
        order = np.argsort(self.owner, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.owner))[:-1])


def _components(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each node of the graph with these edges, the lowest node that it is connected to."""
    lowest = np.arange(left.max() + 1)
    while (lowest[left] != lowest[right]).any():
        ends = lowest[left], lowest[right]
        np.minimum.at(lowest, np.maximum(*ends), np.minimum(*ends))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest
