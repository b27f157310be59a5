"""The exact regret in linear regression, for priors that are mixtures of Gaussians."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds import priors
from torchbounds.audit.games import Games
from torchbounds.numerics.special import ratio_gap, stirling_remainder
from torchbounds.priors import Prior

_GAUSSIANS = (
    priors.Gaussian,
    priors.MultivariateGaussian,
    priors.LowRankGaussian,
    priors.HierarchicalGaussian,
)


class Gaussians(NamedTuple):
    """J Gaussians over the D weights of a game."""

    log_weights: Tensor  # (J,)
    means: Tensor  # (J, D)
    factors: Tensor  # (J, D, D), each a square root of a covariance


def as_gaussians(prior: Prior, shape: tuple[int, ...], step: float) -> Gaussians | None:
    """The prior on θ of this shape as a mixture, or None if it is not known to be one.

    A continuous mixture takes the trapezoid rule, with this step in ln of a standard deviation.
    This reads only the prior's definition, and shares no mathematics with its bounds.
    """
    size, kind = math.prod(shape), type(prior)

    def flat(value: Tensor | None) -> Tensor:
        return torch.zeros(size, dtype=torch.float64) + (
            0 if value is None else value.expand(shape).flatten()
        )

    mean = flat(getattr(prior, "loc", None))
    if kind in _GAUSSIANS:
        hessian = torch.func.hessian(lambda w: -prior.log_prob(w.view(shape)))(mean)
        return Gaussians(
            mean.new_zeros(1), mean[None], torch.linalg.cholesky(hessian).inverse().mT[None]
        )
    if isinstance(prior, priors.StudentT):
        half = prior.df.flatten() / 2
        spacing = step * min(1.0, 1 / math.sqrt(float(half)))
        t = spacing * torch.arange(-int(16 / step), int(32 / step), dtype=torch.float64)
        density = (half / (2 * math.pi)).log() / 2 - stirling_remainder(half)
        log_weights = density - half * ratio_gap(torch.exp(-2 * t)) + math.log(2 * spacing)
        factors = torch.diag_embed(t.exp()[:, None] * flat(prior.scale))
        return Gaussians(log_weights, mean.expand(len(t), -1), factors)
    local = _local_scales(prior, shape, step)
    if local is None or len(local[0]) ** size > 2**20:
        return None
    picks = torch.cartesian_prod(*[torch.arange(len(local[0]))] * size).view(-1, size)
    log_weights, scales = (table.gather(0, picks) for table in local)
    return Gaussians(log_weights.sum(-1), mean.expand(len(picks), -1), torch.diag_embed(scales))


def _local_scales(
    prior: Prior, shape: tuple[int, ...], step: float
) -> tuple[Tensor, Tensor] | None:
    """For independent weights, each one's log weights and standard deviations, as (J, D)."""
    s = torch.arange(-3.5, 15, step, dtype=torch.float64).view(-1, *(1,) * len(shape))
    t, spacing = s - 8 - torch.exp(-s), step * (1 + torch.exp(-s))
    if isinstance(prior, priors.Laplace):  # The variance is exponential.
        pair = 2 * t - torch.exp(2 * t) / 2 + spacing.log(), t.exp() * prior.scale
    elif isinstance(prior, priors.Horseshoe):
        t, spacing = t + torch.exp(s - 12), spacing + step * torch.exp(s - 12)
        pair = (spacing / (math.pi * t.cosh())).log(), t.exp() * prior.scale
    elif isinstance(prior, priors.SpikeAndSlab):
        spike, scale = prior.spike.expand(shape), prior.scale.expand(shape)
        pair = torch.stack([spike, 1 - spike]).log(), torch.stack([0 * scale, scale])
    elif isinstance(prior, priors.ScaleMixture):
        weights, scales = (
            torch.stack([v.expand(shape) for v in x]) for x in (prior.weights, prior.scales)
        )
        pair = weights.log(), scales
    else:
        return None
    log_weights, scales = (table.expand(-1, *shape).flatten(1) for table in pair)
    matters = log_weights.amax(1) > -400
    return log_weights[matters], scales[matters]


def linear_regret(games: Games, mixture: Gaussians) -> Tensor:
    """−ln E_prior exp(loss(θ) − loss(w)), as (B,)."""
    tasks = games.theta.shape[1]
    root = (games.counts * games.likelihood._curvature()).sqrt()[:, None]
    apart = torch.eye(tasks, dtype=torch.float64)[:, None, :, None]
    x = ((root.unsqueeze(-1) * games.inputs).unsqueeze(-2) * apart).flatten(-2).flatten(1, 2)
    theta = games.theta.flatten(1)
    residual = (root * games.targets).flatten(1) - (x @ theta.unsqueeze(-1)).squeeze(-1)
    pull = x.mT @ residual.unsqueeze(-1)
    # Each Gaussian integral in closed form, with w = mean + factor z and the loss quadratic in z.
    gram, offset = (x.mT @ x)[:, None], (mixture.means - theta[:, None]).unsqueeze(-1)
    identity = torch.eye(theta.shape[-1], dtype=torch.float64)
    precision = identity + mixture.factors.mT @ gram @ mixture.factors
    # Rounding must not make a very wide component's matrix singular.
    factor = torch.linalg.cholesky(precision * (1 + 1e-14 * identity))
    push = mixture.factors.mT @ (pull[:, None] - gram @ offset)
    z = torch.cholesky_solve(push, factor)
    moved = offset + mixture.factors @ z
    excess = (moved * (gram @ moved / 2 - pull[:, None]) + z.square() / 2).sum((-2, -1))
    log_det = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return -(mixture.log_weights - excess - log_det).logsumexp(-1)
