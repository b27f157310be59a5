"""Quantiles of mixtures, whose parts lie along the first axis."""

import torch
from torch import Tensor

_HALVINGS = 44


def of_gaussians(shares: Tensor, mean: Tensor, deviation: Tensor, level: float) -> Tensor:
    """A quantile of a mixture of Gaussians, by bisection. A deviation may be 0."""
    own = mean + deviation * torch.special.ndtri(mean.new_full((), level))
    if len(own) == 1:
        return own[0]
    counts, deviation = shares > 1e-12, deviation.clamp(min=1e-300)
    low, high = own.where(counts, torch.inf).amin(0), own.where(counts, -torch.inf).amax(0)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        below = (shares * torch.special.ndtr((middle - mean) / deviation)).nansum(0) < level
        low, high = middle.where(below, low), high.where(below, middle)
    return (low + high) / 2


def of_draws(shares: Tensor, draws: Tensor, level: float) -> Tensor:
    """A quantile of weighted draws."""
    ordered, order = draws.sort(0)
    passed = (shares.expand_as(draws).gather(0, order).cumsum(0) < level).sum(0, keepdim=True)
    return ordered.gather(0, passed.clamp(max=len(draws) - 1))[0]
