"""An estimate of the true log-loss, by importance sampling around Q. It is not a bound.

A Gaussian Q is loosest for the widest priors, so bounds would favour a tuned prior unfairly.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.inference.rows import Rows
from torchbounds.numerics.algebra import diagonal, normal_draws
from torchbounds.numerics.special import LOG_2_PI

_AT_ONCE = 64


@functools.cache
def _proposal(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Gaussian draws, a quarter widened to cover heavier tails than Q's, and their log density."""
    draws, wide = normal_draws(size, count).clone(), 1 + 2 / math.sqrt(size)
    draws[: count // 4] *= wide
    half = draws.square().sum(-1) / 2
    parts = math.log(0.75) - half, math.log(0.25) - half / wide**2 - size * math.log(wide)
    return draws, torch.logaddexp(*parts) - size * LOG_2_PI / 2


def estimate(
    data: Rows, mean: Tensor, root: Tensor, weigh: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """−ln E exp(−loss(w)) for each task, from draws of z ~ N(mean, rootᵀ root).

    `weigh` maps z to the weights, and to the prior's log density of z.
    """
    size, device = mean.shape[-1], mean.device
    draws, density = (part.to(device) for part in _proposal(size, data.draws))
    # Each task reflects the draws its own way, so that errors average out over tasks.
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (data.tasks, size, 1), generator=generator, device="cpu") * 2 - 1
    roots, masses = root * signs.to(device), []
    for some, log_density in zip(draws.split(_AT_ONCE), density.split(_AT_ONCE), strict=True):
        weights, log_prior = weigh(mean.unsqueeze(1) + some @ roots)
        masses.append((log_prior - data.loss_at(weights) - log_density).logsumexp(-1))
    return math.log(data.draws) - torch.stack(masses).logsumexp(0) - diagonal(root).log().sum(-1)
