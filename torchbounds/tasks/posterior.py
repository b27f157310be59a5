"""What a fitted prior says of tasks' weights, given their rows."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.numerics import quantiles
from torchbounds.numerics.algebra import diagonal, outer
from torchbounds.tasks import intervals
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.model import Model
from torchbounds.tasks.uncertainty.draws import Draws


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Each task's weights given its rows, in the table's units, under the fitted prior.

    Attributes:
        names: The tasks, in order of first appearance.
        mean: (tasks, n), or (tasks, K, n) for a softmax.
        covariance: (tasks, n, n), or (tasks, K·n, K·n).
    """

    names: list[str] = dataclasses.field(repr=False)
    mean: Tensor
    covariance: Tensor
    _intervals: intervals.Intervals | None = dataclasses.field(default=None, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Each weight's central quantiles, (low, high), shaped like `mean`.

        They average over the priors that the past tasks leave plausible, so they are wider than
        `covariance` says, and need not be centred on `mean`.
        """
        return intervals.central(self._intervals, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each task: its labels, then each weight with `_deviation`, `_low`, `_high`."""
        source = intervals.required(self._intervals)
        ends = "", "_deviation", "_low", "_high"
        names = [[name + end for end in ends] for name in source.model.encoding.weight_names]
        deviation = diagonal(self.covariance).clamp(min=0).sqrt()
        return intervals.frame(source, names, [self.mean, deviation, *self.interval(level)])


def posterior(
    model: Model, tasks: Tasks, device: torch.device, draws: Callable[[], Draws | None]
) -> Posterior:
    dataset, means, covariances = model.dataset(tasks, device), [], []
    for batch, found in dataset.solutions(model.population, model.fallback, "bound"):
        mean, shares = batch.posterior_mean(found.posterior), batch.shares(found.posterior)
        parts = (
            share[:, None, None]
            * (part.covariance.dense() + outer(part.mean - mean, part.mean - mean))
            for share, part in zip(shares, found.posterior, strict=True)
        )
        means.append(mean)
        covariances.append(functools.reduce(torch.add, parts))
    matrix, offset = (torch.as_tensor(a, device=device) for a in model.encoding.to_table())
    order = torch.as_tensor(np.argsort(dataset.chosen), device=device)
    mean = (torch.cat(means)[order] @ matrix.T + offset).view(-1, *model.encoding.shape)
    later = intervals.Intervals(
        model, draws, functools.partial(weight_quantiles, model, dataset), tasks._label_frame
    )
    return Posterior(tasks.names, mean, matrix @ torch.cat(covariances)[order] @ matrix.T, later)


def weight_quantiles(model: Model, dataset: Dataset, draws: Draws, levels: list[float]) -> Tensor:
    """(levels, tasks, …), with the dataset's tasks in the table's order."""
    matrix, offset = (torch.as_tensor(a, device=dataset.device) for a in model.encoding.to_table())
    found = []
    for batch in dataset.batches:
        parts = [
            (
                share.unsqueeze(-1),
                part.mean @ matrix.T + offset,
                (matrix @ part.covariance.dense() * matrix).sum(-1).clamp(min=0).sqrt(),
            )
            for share, part in intervals.averaged(dataset, batch, model, draws)
        ]
        shares, means, deviations = map(torch.stack, zip(*parts, strict=True))
        found.append(
            torch.stack([quantiles.of_gaussians(shares, means, deviations, x) for x in levels])
        )
    order = torch.as_tensor(np.argsort(dataset.chosen), device=dataset.device)
    return torch.cat(found, 1)[:, order].unflatten(-1, model.encoding.shape)
