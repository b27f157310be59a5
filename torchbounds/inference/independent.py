"""Exact inference where both the prior and the likelihood treat each weight by itself.

With an estimate x of precision h, the marginal likelihood is E_P exp(−h (w − x)²/2) times a
constant. That is the integral behind the prior's tight bound.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.bounds.plan import Layout
from torchbounds.inference.population import Noise
from torchbounds.inference.solution import Component, Marginals, Solution
from torchbounds.inference.summaries import Summaries
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.algebra import diagonal
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors import Prior
from torchbounds.priors.base import center_and_spread
from torchbounds.priors.common.covariance import Diagonal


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
    followed = (1 - variance * arguments[2]).unsqueeze(-1)
    posterior = Component(
        -loss,
        estimate + shift,
        covariance,
        (level**2).expand(len(root)),
        lambda moves: followed * moves,
        marginals_under(prior, estimate, arguments[2]),
    )
    return Solution(loss, (posterior,), exact=True)


def marginals_under(
    prior: Prior, estimate: Tensor, precision: Tensor
) -> Callable[[], Marginals] | None:
    """Each weight's posterior given an estimate (B, D), if the prior is a mixture over scales."""
    if (mixture := prior._gaussian_scales()) is None:
        return None

    def marginals() -> Marginals:
        center = center_and_spread(prior, estimate[0])[0]
        log_weights, scales = (x.reshape(len(x), 1, -1) for x in mixture[:2])
        kept = 1 / (1 + precision * scales.square())  # of the prior's variance
        misfit = (estimate - center).square() * precision * kept
        shares = (log_weights + (kept.log() - misfit) / 2).softmax(0)
        means = center + (estimate - center) * (precision * scales.square() * kept)
        return Marginals(shares, means, scales * kept.sqrt())

    return marginals


def _posterior(prior: Prior, estimate: Tensor, precision: Tensor) -> list[Tensor]:
    tilt = prior._posterior(estimate, precision)
    assert tilt is not None
    return [tilt.log_mass.sum(-1, keepdim=True), tilt.mean.detach(), tilt.variance.detach()]
