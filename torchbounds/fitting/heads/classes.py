"""The distinct rows and classes behind the past episodes.

Episodes are mostly drawn from one pool, so rows and classes recur under other labels. Counted
twice they would overstate what is known, and a score on them would flatter any prior.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd

from torchbounds.fitting.heads.episodes import Episodes


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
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
