"""What a fitted prior says of tasks' weights, given their rows."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.uncertainty.draws import (
    DrawnPart,
    Draws,
    intervals_on_demand,
    parts_under_draws,
)
from torchbounds.fitting.results import Posterior
from torchbounds.inference.solution import Marginals, variances_along
from torchbounds.numerics import quantiles


def posterior(
    model: MixedModel, dataset: Dataset, mean_root: Tensor, draws: Callable[[], Draws | None]
) -> Posterior:
    """`mean_root` is a root (D, p) of the covariance of the shared effects."""
    device, tasks, parts = dataset.device, dataset.tasks, []
    matrix, offset = (torch.as_tensor(a, device=device) for a in model.encoding.to_table())
    for batch, solution in dataset.solutions(model.population, model.fallback):
        shared = sum(
            share[:, None] * (matrix @ part.transfer(mean_root.to(device))).square().sum(-1)
            for share, part in zip(
                batch.shares(solution.posterior), solution.posterior, strict=True
            )
        )
        parts.append((*batch.posterior_moments(solution.posterior), shared))
    order = torch.as_tensor(np.argsort(dataset.chosen), device=device)
    mean, covariance, shared = (torch.cat(x)[order] for x in zip(*parts, strict=True))
    encoding = model.encoding
    later = intervals_on_demand(model, draws, functools.partial(weight_quantiles, model, dataset))
    mean = (mean @ matrix.T + offset).view(-1, *model.encoding.shape)
    covariance, columns = matrix @ covariance @ matrix.T, encoding.weight_names
    labels = tasks._label_columns()
    return Posterior(
        tasks.names, mean, covariance, encoding.classes, labels, columns, later, shared
    )


def weight_quantiles(
    model: MixedModel, dataset: Dataset, draws: Draws, levels: list[float]
) -> Tensor:
    """(levels, tasks, …) in the table's units, with the dataset's tasks in the table's order."""
    matrix, offset = (torch.as_tensor(a, device=dataset.device) for a in model.encoding.to_table())
    shifted = quantiles_along(matrix, model, dataset, draws, levels)
    return (shifted + offset).unflatten(-1, model.encoding.shape)


def quantiles_along(
    matrix: Tensor,
    model: MixedModel,
    dataset: Dataset,
    draws: Draws,
    levels: list[float],
    departures: bool = False,
) -> Tensor:
    """Quantiles (levels, tasks, k) of matrix · w, for encoded weights w and a (k, D) matrix.

    With `departures`, they are of matrix · (w − the prior's mean).
    """
    by_batch = []
    for batch in dataset.batches:
        drawn = parts_under_draws(dataset, batch, model, draws)
        parts = [_mixture_along(matrix, one, departures) for one in drawn]
        mixture = Marginals(*map(torch.cat, zip(*parts, strict=True)))
        by_batch.append(torch.stack([quantiles.of_gaussians(*mixture, x) for x in levels]))
    order = torch.as_tensor(np.argsort(dataset.chosen), device=dataset.device)
    return torch.cat(by_batch, 1)[:, order]


def _mixture_along(matrix: Tensor, drawn: DrawnPart, departures: bool) -> Marginals:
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
