"""Past episodes as tests of a prior: the first rows of each class are given, and the rest asked."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.fitting.heads.episodes import Episodes, padded
from torchbounds.fitting.heads.mode import Labels
from torchbounds.fitting.heads.scatter import Scatter

FEWEST_EPISODES = 3
_USUAL_SHOTS = 4  # Half of a class's rows are given, or this many if one is then left to ask.
_MOST_SHOTS, _MOST_GIVEN = 16, 256  # rows of a class, and of an episode
_MOST_EPISODES, _MOST_ENTRIES = 256, 2**19  # in one kernel
_ENTRIES_AT_ONCE = 2**21


class _Split(NamedTuple):
    given: np.ndarray
    asked: np.ndarray
    given_classes: np.ndarray
    asked_classes: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    """Each candidate covariance's kernel on each episode, from `Scatter.kernels`.

    The kernels were multiplied by `gains`, so that a given row's own entry is 1 on average.
    """

    kernels: Tensor  # (2, shrinkages, B, given + asked, given)
    own: Tensor  # (2, shrinkages, B, asked), each asked row's own entry
    gains: Tensor  # (2, shrinkages)
    given: Labels
    asked: Labels

    @classmethod
    def of(cls, episodes: Episodes, scatter: Scatter) -> Self:
        device = scatter.rows.device
        given, asked, *numbers = map(padded, zip(*_splits(episodes), strict=True))
        rows = np.concatenate([given, asked], 1)
        places, support = np.where(rows >= 0, scatter.pool.place[rows], -1), given.shape[1]
        step = max(1, _ENTRIES_AT_ONCE // (max(rows.shape[1], 256) * len(scatter.values)))
        parts = [scatter.kernels(places[i : i + step], support) for i in range(0, len(rows), step)]
        kernels, own = (torch.cat(part, 2) for part in zip(*parts, strict=True))
        sizes = own[..., :support].sum((-2, -1)) / int((given >= 0).sum())
        gains = (1 / sizes).where(sizes > 0, 0.0)
        classes, most = torch.as_tensor(numbers[0].max(1) + 1, device=device), numbers[0].max() + 1
        labels = (Labels(torch.as_tensor(x, device=device), classes, int(most)) for x in numbers)
        own = own[..., support:] * gains[..., None, None]
        return cls(kernels.mul_(gains[..., None, None, None]), own, gains, *labels)

    @staticmethod
    def require_enough(episodes: Episodes) -> None:
        _splits(episodes)
        if (episodes.x == episodes.x[0]).all():
            raise ValueError("every row has the same features, so there is nothing to learn from")

    def __len__(self) -> int:
        return self.kernels.shape[2]

    def take(self, chosen: np.ndarray) -> "Validation":
        at = torch.as_tensor(chosen, device=self.kernels.device)
        return Validation(
            self.kernels[:, :, at],
            self.own[:, :, at],
            self.gains,
            self.given.take(at),
            self.asked.take(at),
        )

    @property
    def counts(self) -> np.ndarray:
        """How many rows of each episode are asked."""
        return self.asked.present.sum((1, 2)).cpu().numpy()


def _splits(episodes: Episodes) -> list[_Split]:
    """As many episodes as are worth their time, spread evenly over those that can be tests."""
    group = episodes.group
    sizes, rank = np.bincount(group)[group], pd.Series(group).groupby(group).cumcount().to_numpy()
    splits = []
    for rows in episodes.spans:
        number = group[rows] - group[rows[0]]
        classes = min(number.max() + 1, _MOST_GIVEN)
        most = min(_MOST_SHOTS, _MOST_GIVEN // classes)
        few = np.minimum(sizes[rows] - 1, _USUAL_SHOTS)
        shots = np.maximum((sizes[rows] + 1) // 2, few).clip(max=most)
        given = (rank[rows] < shots) & (number < classes)
        asked = (rank[rows] < shots + most) & (number < classes) & ~given
        if classes > 1 and asked.any():
            splits.append(_Split(rows[given], rows[asked], number[given], number[asked]))
    if len(splits) < FEWEST_EPISODES:
        raise ValueError(
            f"few-shot heads need at least {FEWEST_EPISODES} past tasks with two classes, "
            f"and two rows of some class; got {len(splits)} of {len(episodes.lengths):,}"
        )
    given, asked = (max(len(split[side]) for split in splits) for side in (0, 1))
    count = min(len(splits), _MOST_EPISODES, _MOST_ENTRIES // (given * (given + asked)))
    return [splits[at] for at in np.linspace(0, len(splits) - 1, count).round().astype(int)]
