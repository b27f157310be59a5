"""What the intervals of posteriors and of predictions share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.fitting.interface import warn_of
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.uncertainty.draws import Draws, only_the_fitted
from torchbounds.fitting.results import Intervals
from torchbounds.inference.solution import Component
from torchbounds.inference.solve import Batch

Quantiles = Callable[[Draws, list[float]], Tensor]
"""Gives the quantiles at these levels, stacked."""

_NEGLIGIBLE = 1e-6
_NO_DRAWS = (
    "this run was stored without the prior's own uncertainty, so its intervals are too narrow if "
    "the tasks were few; fit it again"
)


class Drawn(NamedTuple):
    """One part of each task's posterior, under one drawn prior."""

    share: Tensor  # (B,)
    part: Component
    loc: Tensor  # (D,), that prior's mean
    mean_root: Tensor  # (D, p), a root of the covariance of that mean


def averaged(dataset: Dataset, batch: Batch, model: MixedModel, draws: Draws) -> Iterator[Drawn]:
    """The parts of each task's posterior under every drawn prior. Their shares add up to 1."""
    shifts = draws.shifts * model.is_whitened
    for (population, root), shift in zip(draws.populations(model), shifts, strict=True):
        found = batch.solve(dataset.placed(population, model.fallback), "bound", 1e-8).posterior
        loc = (torch.from_numpy(model.moments[0]) + shift).to(dataset.device)
        for share, part in zip(batch.shares(found), found, strict=True):
            if share.max() > _NEGLIGIBLE:
                yield Drawn(share / len(draws.noise), part, loc, root.to(dataset.device))


def on_demand(
    model: MixedModel, draws: Callable[[], Draws | None], quantiles: Quantiles
) -> Intervals:
    """Intervals that average over the drawn priors, which are asked for only when needed."""

    def at_levels(levels: list[float]) -> Tensor:
        if (priors := draws()) is None:
            warn_of([_NO_DRAWS])
        return quantiles(priors or only_the_fitted(model), levels)

    return Intervals(at_levels)
