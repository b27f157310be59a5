"""What the intervals of posteriors and of predictions share."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from torchbounds.devices import entry_point
from torchbounds.inference.solution import Component
from torchbounds.inference.solve import Batch
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.model import Model
from torchbounds.tasks.uncertainty.draws import Draws, only_the_fitted

Quantiles = Callable[[Draws, list[float]], Tensor]
"""Gives the quantiles at these levels, stacked."""

_NEGLIGIBLE = 1e-6


class Drawn(NamedTuple):
    """One part of each task's posterior, under one drawn prior."""

    share: Tensor  # (B,)
    part: Component
    loc: Tensor  # (D,), that prior's mean
    mean_root: Tensor  # (D, p), a root of the covariance of that mean


def averaged(dataset: Dataset, batch: Batch, model: Model, draws: Draws) -> Iterator[Drawn]:
    """The parts of each task's posterior under every drawn prior. Their shares add up to 1."""
    shifts = draws.shifts * model.is_whitened
    for (population, root), shift in zip(draws.populations(model), shifts, strict=True):
        found = batch.solve(dataset.placed(population, model.fallback), "bound", 1e-8).posterior
        loc = (torch.from_numpy(model.moments[0]) + shift).to(dataset.device)
        for share, part in zip(batch.shares(found), found, strict=True):
            if share.max() > _NEGLIGIBLE:
                yield Drawn(share / len(draws.noise), part, loc, root.to(dataset.device))


@dataclasses.dataclass
class Intervals:
    """Worked out on demand from the rows, which a pickle leaves behind."""

    model: Model
    draws: Callable[[], Draws | None]
    quantiles: Quantiles
    labels: Callable[[], pd.DataFrame]  # the task columns of a frame

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def required(intervals: Intervals | None) -> Intervals:
    if intervals is None:
        raise ValueError("there are no intervals for a few-shot head, or for a pickled result")
    return intervals


@entry_point
def central(intervals: Intervals | None, level: float) -> tuple[Tensor, Tensor]:
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ValueError(f"level must be above 0 and below 1, such as 0.95; got {level!r}")
    intervals, tail = required(intervals), (1 - float(level)) / 2
    if (draws := intervals.draws()) is None:
        warnings.warn(
            "this run was stored without the prior's own uncertainty, so its intervals are too "
            "narrow if the tasks were few; fit it again",
            stacklevel=4,
        )
    low, high = intervals.quantiles(draws or only_the_fitted(intervals.model), [tail, 1 - tail])
    return low, high


def frame(intervals: Intervals, names: list[list[str]], values: list[Tensor]) -> pd.DataFrame:
    """The task columns, then each name's columns: one from each of the values (rows, names)."""
    table = torch.stack([x.reshape(len(x), -1) for x in values], -1).flatten(1).cpu().numpy()
    return pd.concat(
        [intervals.labels(), pd.DataFrame(table, columns=[x for y in names for x in y])], axis=1
    )
