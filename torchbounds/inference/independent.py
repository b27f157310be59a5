"""Exact inference where both the prior and the likelihood treat each weight by itself.

With an estimate x of precision h, the marginal likelihood is E_P exp(−h (w − x)²/2) times a
constant. That is the integral behind the prior's tight bound.
"""

import torch
from torch import Tensor

from torchbounds.bounds.plan import Layout
from torchbounds.inference.population import Noise
from torchbounds.inference.solution import Component, Solution
from torchbounds.inference.summaries import Summaries
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.algebra import diagonal
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors import Prior
from torchbounds.priors.covariance import Diagonal


def applies(prior: Prior, data: Summaries, noise: Noise) -> bool:
    known = type(prior)._posterior is not Prior._posterior
    return known and data.is_diagonal and not noise.spread


def solve_each_weight(prior: Prior, data: Summaries, noise: Noise) -> Solution:
    root, level = diagonal(data.root), data.root.new_full((), noise.level)
    if noise.tracked is not None:
        level = noise.tracked[0].exp().to(root.device)
    estimate = torch.where(root != 0, data.target / root, 0.0)
    batched = Layout((len(root),), root.shape[1:], False, root.device).prior(prior)
    arguments = batched, estimate, (root / level).square()
    log_mass, shift, variance = (
        fused(_posterior, *arguments, like=estimate) if prior._traceable else _posterior(*arguments)
    )
    constant = data.leftover / (2 * level**2) + data.rows * (LOG_2_PI / 2 + level.log())
    loss, covariance = constant - log_mass[:, 0], Diagonal(variance.detach().clamp(min=0).sqrt())
    follows = (1 - variance * arguments[2]).diag_embed
    posterior = Component(
        -loss, estimate + shift, covariance, (level**2).expand(len(root)), follows
    )
    return Solution(loss, (posterior,), exact=True)


def _posterior(prior: Prior, estimate: Tensor, precision: Tensor) -> list[Tensor]:
    tilt = prior._posterior(estimate, precision)
    assert tilt is not None
    return [tilt.log_mass.sum(-1, keepdim=True), tilt.mean.detach(), tilt.variance.detach()]
