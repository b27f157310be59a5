"""Priors as mixtures of Gaussians. This reads only their definitions, and none of their bounds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds import priors
from torchbounds.inference.online.gaussians import Gaussians
from torchbounds.numerics.special import LOG_2_PI, ratio_gap, stirling_remainder
from torchbounds.priors import Prior
from torchbounds.priors.common.covariance import Cholesky, LowRank

FINE_STEP = 0.25
ROUGH_NOISE_NODES = 17
# A rule has converged if every other node holds half the mass, and the outermost ones none.
_IMBALANCE, _AT_THE_EDGE = 1e-3, 1e-10
_MOST_NODES = 257
_NARROWEST_NOISE = 0.04  # the spacing in ln noise, which resolves a few hundred rows


class Resolution(NamedTuple):
    step: float = FINE_STEP  # about the spacing of a rule, in ln of a standard deviation
    most: int = 1024  # Gaussians
    local: bool = False  # whether to integrate over a continuous scale for each weight


class Components(NamedTuple):
    gaussians: Gaussians
    quadrature_error: Tensor  # (J,): the rule is accurate while its posterior mean is within ±1


def as_gaussians(prior: Prior, shape: tuple[int, ...], asked: Resolution) -> Components | None:
    """The prior on weights of this shape, or None if it is no known or affordable mixture.

    The prior is as `Layout.prior` leaves it, and has one axis of weights unless it is a tree.
    A subclass may have another density, so it counts as unknown.
    """
    kind, size, loc = type(prior), math.prod(shape), getattr(prior, "loc", None)
    mean = torch.zeros(size, dtype=torch.float64) if loc is None else _flat(loc, shape)
    mean, one = mean.unsqueeze(-2), torch.zeros(1, dtype=torch.float64)
    if kind not in _KNOWN:
        return None
    if isinstance(prior, priors.Gaussian):
        return Components(Gaussians.of(one, mean, prior.scale.unsqueeze(-2)), one)
    if isinstance(prior, priors.MultivariateGaussian | priors.LowRankGaussian):
        return Components(Gaussians.of(one, mean, *_roots(prior._covariance())), one)
    if isinstance(prior, priors.HierarchicalGaussian):
        return Components(Gaussians.of(one, mean, *_tree_roots(prior, *shape)), one)
    if isinstance(prior, priors.StudentT):
        log_weights, stretches, quadrature_error = _student_t_rule(prior.df / 2, size, asked)
        scale = prior.scale.unsqueeze(-2) * stretches.unsqueeze(-1)
        return Components(Gaussians.of(log_weights, mean, scale), quadrature_error)
    local = _local_scales(prior, asked)
    if local is None or size * math.log(len(local[0])) > math.log(asked.most) + 1e-9:
        return None
    picks = torch.arange(len(local[0]) ** size).unsqueeze(-1)
    picks = picks // len(local[0]) ** torch.arange(size) % len(local[0])
    log_weights, scale, quadrature_error = (
        table.expand(*table.shape[:-1], size).movedim(0, -2)[..., picks, torch.arange(size)]
        for table in local
    )
    return Components(Gaussians.of(log_weights.sum(-1), mean, scale), quadrature_error.sum(-1))


_KNOWN = (
    priors.Gaussian,
    priors.MultivariateGaussian,
    priors.LowRankGaussian,
    priors.HierarchicalGaussian,
    priors.StudentT,
    priors.SpikeAndSlab,
    priors.ScaleMixture,
    priors.Laplace,
    priors.Horseshoe,
)


def _flat(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    return value.expand(*value.shape[: -len(shape)], *shape).flatten(-len(shape))


def _roots(covariance: Cholesky | LowRank) -> tuple[Tensor | None, Tensor]:
    if isinstance(covariance, LowRank):
        return covariance.scale.unsqueeze(-2), covariance.factor.unsqueeze(-3)
    return None, covariance.root().unsqueeze(-3)


def _tree_roots(prior: priors.HierarchicalGaussian, tasks: int, n: int) -> tuple[Tensor, Tensor]:
    """Each leaf has its own step, and shares that of each node above it."""
    parents, nodes, steps = prior._tree(tasks).parents, torch.arange(tasks), []
    for above, scale in zip(parents[::-1], prior.scales.unbind()[-2::-1], strict=True):
        nodes = torch.tensor(above)[nodes]
        member = torch.nn.functional.one_hot(nodes).double()
        shared = torch.kron(member, torch.eye(n, dtype=torch.float64))
        steps.append(shared * _flat(scale, (tasks, n)).unsqueeze(-1))
    return _flat(prior.scales[-1], (tasks, n)).unsqueeze(-2), torch.cat(steps, -1).unsqueeze(-3)


def _error_weights(nodes: int) -> Tensor:
    quadrature_error = (1 - 2 * (torch.arange(nodes) % 2)).double() / _IMBALANCE
    quadrature_error[[0, -1]] = 1 / _AT_THE_EDGE
    return quadrature_error


def _student_t_rule(half: Tensor, size: int, asked: Resolution) -> tuple[Tensor, Tensor, Tensor]:
    """The trapezoid rule in u = ln λ, for a precision that is scaled by λ ~ Gamma(half, half).

    Past the widths that the prior finds credible, it strides ever longer towards outliers.
    """
    least, peak = float(half.detach().min()), float(half.detach().max()) + size / 2
    low = -min(24.0, 120 / least + math.sqrt(240 / least))
    high = math.log1p((size / 2 + 8 * math.sqrt(least + size / 2) + 30) / least)
    spacing = min(0.3, 0.6 / math.sqrt(peak)) * asked.step / FINE_STEP
    spacing = max(spacing, (high - low) / (min(asked.most, _MOST_NODES) - 15))
    strides = math.ceil(3 * math.log(12 / spacing))
    k = torch.arange(-strides, (high - low) / spacing + 1, dtype=torch.float64)
    stride = (-k / 3).exp()
    u, widths = low + spacing * (k - 3 * stride), spacing * (1 + stride)
    density = (half.log() - LOG_2_PI) / 2 - stirling_remainder(half) - half * ratio_gap(u.exp())
    return (density + widths.log()).log_softmax(-1), (-u / 2).exp(), _error_weights(len(u))


def _local_scales(prior: Prior, asked: Resolution) -> tuple[Tensor, Tensor, Tensor] | None:
    """Each independent weight's log weights, deviations and quadrature errors, (nodes, …, D)."""
    mixture = prior._gaussian_scales()
    if mixture is not None and mixture.is_exact:
        return mixture.log_weights, mixture.scales, mixture.scales.new_zeros(len(mixture.scales), 1)
    if not (asked.local and isinstance(prior, priors.Laplace | priors.Horseshoe)):
        return None
    s = torch.arange(-3.5, 15, asked.step, dtype=torch.float64)
    t, widths = s - 8 - torch.exp(-s), asked.step * (1 + torch.exp(-s))
    if isinstance(prior, priors.Laplace):
        log_weights = 2 * t - torch.exp(2 * t) / 2 + widths.log()
    else:
        t, widths = t + torch.exp(s - 12), widths + asked.step * torch.exp(s - 12)
        log_weights = (widths / (math.pi * t.cosh())).log()
    matters, leading = log_weights > -400, (-1, *(1,) * prior.scale.ndim)
    scales = t[matters].exp().view(leading) * prior.scale
    return log_weights[matters].view(leading), scales, _error_weights(len(scales)).unsqueeze(-1)


def noise_rule(spread: float, fine: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Log weights, factors on the noise and quadrature errors, for a log-normal noise level."""
    nodes = max(33, min(_MOST_NODES, round(16 * spread / _NARROWEST_NOISE)))
    nodes = nodes if fine else ROUGH_NOISE_NODES
    z = torch.linspace(-1, 1, nodes, dtype=torch.float64) * (8 if fine else 5)
    return (-z.square() / 2).log_softmax(0), (spread * z).exp(), _error_weights(nodes)
