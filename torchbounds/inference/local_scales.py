"""The marginal likelihood under a sparse prior, by importance sampling. It is no bound.

Each weight of such a prior is Gaussian given a scale of its own, and a Gaussian Q misses both the
peak and the tails that result. So the scales are drawn, and then the weights given the scales.
As in `quadrature.py`, the draws follow the prior, so the estimate is a smooth function of it.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchbounds.inference.independent import marginals_under
from torchbounds.inference.nesting import Sites
from torchbounds.inference.population import Noise, Shifted
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Component
from torchbounds.inference.summaries import Summaries
from torchbounds.numerics.algebra import (
    cholesky,
    diagonal,
    identity_like,
    normal_draws,
    outer,
    times,
)
from torchbounds.priors.base import center_and_spread

_FEWEST_DRAWS, _DRAWS_PER_WEIGHT, _MOST_DRAWS = 32, 64, 256
_ENTRIES = 2**22  # in the largest array. A batch that exceeds it gets the fewest draws.
_FROM_THE_PRIOR = 0.7  # how many of a draw's scales ignore the rows, on average


class Draws(NamedTuple):
    """What is held still while the prior moves, for M draws of V weights."""

    sites: Sites  # a Gaussian approximation of each task's likelihood, about w = 0
    picks: Tensor  # (B, M, V), among the prior's scales
    log_chance: Tensor  # (B, M), with which those were picked
    normal: Tensor  # (B, M, V)


def _scales(prior: Shifted) -> tuple[Tensor, Tensor, Tensor]:
    """The J scales' log weights and values (J, V), and the centre (D,) of all the weights."""
    mixture, like = prior.departures._gaussian_scales(), prior.loc[prior.varying]
    assert mixture is not None
    log_weights, scales = (x.reshape(len(x), -1).expand(-1, len(like)) for x in mixture[:2])
    center = center_and_spread(prior.departures, like)[0]
    return log_weights, scales, prior.loc + prior.padded(center)


def _about(center: Tensor, sites: Sites, varying: Tensor) -> Sites:
    """The sites of the varying weights' distances from the centre."""
    precision = sites.precision[:, varying]
    return Sites(precision[..., varying], sites.shift[:, varying] - precision @ center)


@torch.no_grad()
def propose(data: Summaries | Rows, noise: Noise, prior: Shifted, q: Component) -> Draws:
    """Draws from about each scale's posterior. `q` is the variational solution."""
    (log_weights, _, center), varying = _scales(prior), prior.varying
    covariance, size = q.covariance.dense(), len(varying)
    expected = data.expected(q.mean, covariance, noise, False)
    sites = Sites(expected.hessian, times(expected.hessian, q.mean) - expected.gradient)

    # What the rows say of each weight, if the others are Gaussian with the sizes that Q gives them.
    precision, shift = _about(center, sites, varying)
    squares = ((q.mean - center).square() + diagonal(covariance))[:, varying]
    system = identity_like(precision) + precision * squares.unsqueeze(1)
    solved = torch.linalg.solve_ex(system, torch.cat([precision, shift.unsqueeze(-1)], -1))[0]
    information = diagonal(solved).nan_to_num(0.0).clamp(min=1e-100)
    estimate = (center - prior.loc)[varying] + solved[..., -1].nan_to_num(0.0) / information
    own = information / (1 - squares * information).clamp(min=1e-12)
    marginals = marginals_under(prior.departures, estimate, own)
    assert marginals is not None
    chances = marginals().shares.lerp(log_weights.exp().unsqueeze(1), _FROM_THE_PRIOR / size)
    chances = chances.permute(1, 2, 0).contiguous()

    affordable = _ENTRIES // max(precision.numel(), 2 * data.entries)
    count = max(_FEWEST_DRAWS, min(_DRAWS_PER_WEIGHT * size, _MOST_DRAWS, affordable))
    count = 1 << count.bit_length() - 1  # Sobol's points are even in powers of 2.
    # Each task shifts the same even points its own way, so that errors average out over tasks.
    generator = torch.Generator().manual_seed(0)
    shifts = torch.rand(len(shift), 2 * size, 1, generator=generator, device="cpu").double()
    points = (torch.special.ndtr(normal_draws(2 * size, count)).T + shifts).frac().to(shift.device)
    picks = torch.searchsorted(chances.cumsum(-1), points[:, :size].contiguous())
    picks = picks.clamp(max=len(log_weights) - 1)
    normal = torch.special.ndtri(points[:, size:].clamp(min=1e-9))
    return Draws(sites, picks.mT, chances.gather(-1, picks).log().sum(1), normal.mT)


def log_loss(data: Summaries | Rows, noise: Noise, prior: Shifted, draws: Draws) -> Tensor:
    """−ln p(y | X) of each task, (B,)."""
    at_once = max(1, _ENTRIES // (draws.picks[:, 0].numel() * len(prior.varying)))
    pieces = list(zip(*(x.split(at_once, 1) for x in draws[1:]), strict=True))
    weigh = functools.partial(_log_masses, data, noise, prior)
    if len(pieces) > 1:  # Autograd then keeps one piece's matrices at a time.
        weigh = functools.partial(checkpoint, weigh, use_reentrant=False)
    log_masses = torch.cat([weigh(Draws(draws.sites, *piece)) for piece in pieces], 1)
    return math.log(log_masses.shape[1]) - log_masses.logsumexp(1)


def _log_masses(data: Summaries | Rows, noise: Noise, prior: Shifted, draws: Draws) -> Tensor:
    """Each draw's estimate of ln p(y | X), (B, M), for w = centre + scale · z.

    Each draw of the scales has two opposite z from prior × site. It has two more from the prior
    itself, since targets that are all alike allow weights far beyond the site.
    """
    log_weights, scales, center = _scales(prior)
    picked = draws.picks, torch.arange(len(prior.varying), device=center.device)
    scale, (precision, shift) = scales[picked], _about(center, draws.sites, prior.varying)
    seen = precision.unsqueeze(1) * outer(scale, scale)
    root, half_log_det = cholesky(seen + identity_like(seen))
    pull = (scale * shift.unsqueeze(1)).unsqueeze(-2)
    pull = torch.linalg.solve_triangular(root.mT, pull, upper=True, left=False)
    normal = torch.stack([draws.normal, -draws.normal], -2)
    z = torch.linalg.solve_triangular(root, pull + normal, upper=False, left=False)
    z = torch.cat([z, normal], -2)
    over_prior = (z.square() - (z @ root - pull).square()).sum(-1) / 2 + half_log_det.unsqueeze(-1)
    weights = center + prior.padded(scale.unsqueeze(-2) * z).flatten(1, 2)
    log_mass = -data.loss_at(weights, noise).view_as(over_prior)
    log_mass = (log_mass - torch.nn.functional.softplus(over_prior)).logsumexp(-1)
    return log_mass - math.log(2) + log_weights[picked].sum(-1) - draws.log_chance
