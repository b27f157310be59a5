"""What a fitted prior says of tasks' weights, given their rows."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.inference.solution import Marginals, variances_along
from torchbounds.numerics import quantiles
from torchbounds.numerics.algebra import diagonal
from torchbounds.tasks import intervals
from torchbounds.tasks.dataset import Dataset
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
    # What the shared effects' own uncertainty adds to each weight's variance.
    _shared_variance: Tensor | float = dataclasses.field(default=0.0, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Each weight's central quantiles, (low, high), shaped like `mean`.

        They average over the priors that the past tasks leave plausible, so they are wider than
        `covariance` says, and need not be centred on `mean`.
        """
        return intervals.central(self._intervals, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each task: its labels, then each weight with `_deviation`, `_low`, `_high`.

        Unlike `covariance`, the deviation includes the uncertainty of the shared effects.
        """
        source = intervals.required(self._intervals)
        ends = "", "_deviation", "_low", "_high"
        names = [[name + end for end in ends] for name in source.model.encoding.weight_names]
        deviation = (diagonal(self.covariance).clamp(min=0) + self._shared_variance).sqrt()
        return intervals.frame(source, names, [self.mean, deviation, *self.interval(level)])


def posterior(
    model: Model, dataset: Dataset, mean_root: Tensor, draws: Callable[[], Draws | None]
) -> Posterior:
    """`mean_root` is a root (D, p) of the covariance of the shared effects."""
    device, tasks, parts = dataset.device, dataset.tasks, []
    matrix, offset = (torch.as_tensor(a, device=device) for a in model.encoding.to_table())
    for batch, found in dataset.solutions(model.population, model.fallback, "bound"):
        shared = sum(
            share[:, None] * (matrix @ part.transfer(mean_root.to(device))).square().sum(-1)
            for share, part in zip(batch.shares(found.posterior), found.posterior, strict=True)
        )
        parts.append((*batch.posterior_moments(found.posterior), shared))
    order = torch.as_tensor(np.argsort(dataset.chosen), device=device)
    mean, covariance, shared = (torch.cat(x)[order] for x in zip(*parts, strict=True))
    later = intervals.Intervals(
        model, draws, functools.partial(weight_quantiles, model, dataset), tasks._label_frame
    )
    mean = (mean @ matrix.T + offset).view(-1, *model.encoding.shape)
    return Posterior(tasks.names, mean, matrix @ covariance @ matrix.T, later, shared)


def weight_quantiles(model: Model, dataset: Dataset, draws: Draws, levels: list[float]) -> Tensor:
    """(levels, tasks, …) in the table's units, with the dataset's tasks in the table's order."""
    matrix, offset = (torch.as_tensor(a, device=dataset.device) for a in model.encoding.to_table())
    found = quantiles_along(matrix, model, dataset, draws, levels)
    return (found + offset).unflatten(-1, model.encoding.shape)


def quantiles_along(
    matrix: Tensor,
    model: Model,
    dataset: Dataset,
    draws: Draws,
    levels: list[float],
    departures: bool = False,
) -> Tensor:
    """Quantiles (levels, tasks, k) of matrix · w, for encoded weights w and a (k, D) matrix.

    With `departures`, they are of matrix · (w − the prior's mean).
    """
    found = []
    for batch in dataset.batches:
        drawn = intervals.averaged(dataset, batch, model, draws)
        parts = [_mixture_along(matrix, one, departures) for one in drawn]
        mixture = Marginals(*map(torch.cat, zip(*parts, strict=True)))
        found.append(torch.stack([quantiles.of_gaussians(*mixture, x) for x in levels]))
    order = torch.as_tensor(np.argsort(dataset.chosen), device=dataset.device)
    return torch.cat(found, 1)[:, order]


def _mixture_along(matrix: Tensor, drawn: intervals.Drawn, departures: bool) -> Marginals:
    """One part's contribution to the posterior of each entry of matrix · w."""
    share, part, loc, mean_root = drawn
    means, variances = part.mean[None] @ matrix.T, variances_along(part.covariance, matrix)[None]
    shares = torch.ones_like(means)
    if part.marginals is not None:
        # An entry that mixes several weights has no known shape, and is taken as Gaussian.
        is_one_weight, picked = (matrix != 0).sum(1) == 1, matrix.abs().argmax(1)
        unit, own = matrix.sum(1), Marginals(*(x[..., picked] for x in part.marginals()))
        shares, means = own.shares, (unit * own.means).where(is_one_weight, means)
        variances = (unit * own.deviations).square().where(is_one_weight, variances)
    moved = matrix @ part.transfer(mean_root)
    if departures:
        means, moved = means - matrix @ loc, moved - matrix @ mean_root
    deviations = (variances + moved.square().sum(-1)).sqrt()
    return Marginals(share[:, None] * shares, means, deviations)
