"""A Gaussian for each weight that approximates any other prior, and is refitted as rows arrive.

For independent weights with a density this is expectation propagation. Any other prior needs only
its KL. Each row refits a few weights, so that it still costs O(n²).
"""

import dataclasses
import math
from typing import Self

import torch
from torch import Tensor

from torchbounds.bounds.plan import Layout
from torchbounds.inference.online.gaussians import Gaussians
from torchbounds.kernels.fusion import fused
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.priors.common.routes import kl_by_route

_REFITTED = 8
_FAINT = 1e-4  # of the prior's own precision: with no evidence, heavy tails have no moments
# A site's precision over that of the evidence. A pull with no stiffness would overshoot.
_WIDEST, _NARROWEST = 0.1, 1e6
_NODES, _REACH, _TAIL = 33, 6.0, 7.0  # for each of two rules; how far they go, in z and asinh z


@dataclasses.dataclass(frozen=True, eq=False)
class EPSites:
    """exp(shift · w − precision · w²/2) for each weight, as (…, J, D)."""

    precision: Tensor
    shift: Tensor

    @classmethod
    @torch.no_grad()
    def first(cls, prior: Prior, like: Tensor) -> Self:
        center, spread = center_and_spread(prior, like)
        if not _has_moments(prior):
            return cls(spread**-2, center / spread.square())
        faint = _FAINT / spread.square()
        moved, variance = _moments(prior, center, faint)
        return cls(1 / variance, (center + moved) / variance)

    def gaussians(self) -> Gaussians:
        mean = self.shift / self.precision
        return Gaussians.of(mean.new_zeros(1), mean, self.precision.rsqrt())

    def refitted(
        self, prior: Prior, found: Gaussians, where: Tensor | None
    ) -> tuple[Self, Gaussians]:
        """Refit the weights that are most out of date, in the tasks `where` a row came."""
        found = found.dense()
        with torch.no_grad():
            wanted, stale = self._wanted(prior, found.mean, found.factor.square().sum(-1))
            chosen = stale.nan_to_num(0.0).topk(min(_REFITTED, stale.shape[-1])).indices
            usable = stale.isfinite() if where is None else stale.isfinite() & where
            moves = torch.zeros_like(usable).scatter_(-1, chosen, True) & usable
            stiffer = (wanted.precision - self.precision).where(moves, 0.0)
            shifted = (wanted.shift - self.shift).where(moves, 0.0)
        for weight in chosen.split(1, -1):
            precision, shift = stiffer.gather(-1, weight), shifted.gather(-1, weight)
            root = found.factor.expand(*weight.shape[:-1], -1, -1)
            axis = root.take_along_dim(weight.unsqueeze(-1), -2)
            ratio = 1 + precision * axis.square().sum(-1)  # of the variances, old over new
            step = (shift - precision * found.mean.gather(-1, weight)) / ratio
            found = found.observed(axis, step, precision / (ratio + ratio.sqrt())).dense()
        return type(self)(self.precision + stiffer, self.shift + shifted), found

    def _wanted(self, prior: Prior, mean: Tensor, variance: Tensor) -> tuple["EPSites", Tensor]:
        """Each weight's new site, and about twice the KL by which that would move it."""
        prior = Layout(mean.shape[:-1], mean.shape[-1:], False, mean.device).prior(prior)
        center, spread = center_and_spread(prior, mean)
        evidence = (1 / variance - self.precision).clamp(min=0)
        pull = (mean - center) / variance - (self.shift - self.precision * center)
        enough = evidence.maximum(_FAINT / spread.square())
        if _has_moments(prior):
            moved, narrowed = _moments(prior, center + pull / enough, enough)
            best, gradient, precision = (
                pull / enough + moved,
                -enough * moved,
                1 / narrowed - enough,
            )
        else:
            best, (gradient, precision) = mean - center, _from_kl(prior, mean, variance.sqrt())
        precision = precision.clamp(_WIDEST * enough, _NARROWEST * enough)
        shift, total = precision * best - gradient, evidence + precision
        distance = ((pull + shift) / total - (mean - center)).square()
        stale = variance * total - (variance * total).log() + distance * total
        return EPSites(precision, shift + precision * center), stale


def _has_moments(prior: Prior) -> bool:
    return prior.factorized and type(prior).log_prob is not Prior.log_prob


def _moments(prior: Prior, estimate: Tensor, precision: Tensor) -> list[Tensor]:
    """The mean and variance of u under P(estimate + u) exp(−precision · u²/2)."""
    if "_posterior" not in vars(type(prior)):
        return _by_quadrature(prior, estimate, precision)
    return fused(_in_closed_form, prior, estimate, precision, like=estimate)


def _in_closed_form(prior: Prior, estimate: Tensor, precision: Tensor) -> list[Tensor]:
    tilt = prior._posterior(estimate, precision)
    assert tilt is not None
    return [tilt.mean, tilt.variance]


def _by_quadrature(prior: Prior, estimate: Tensor, precision: Tensor) -> list[Tensor]:
    """One rule follows the evidence and one the prior. A node counts as much as both leave it."""
    center, spread = center_and_spread(prior, estimate)
    steps = torch.linspace(-1, 1, _NODES, dtype=estimate.dtype, device=estimate.device)
    steps, offset = steps.view(-1, *(1,) * estimate.ndim), estimate - center
    u = torch.cat([_REACH * steps * precision.rsqrt(), (_TAIL * steps).sinh() * spread - offset])
    by_evidence = (precision * u.square() <= (_REACH + 0.1) ** 2) * precision.sqrt() / _REACH
    crowding = by_evidence + 1 / (_TAIL * (u + offset).hypot(spread))
    alone = prior._map(lambda name, value, _: value.unsqueeze(-1))
    heights = alone.log_prob((estimate + u).unsqueeze(-1)) - precision * u.square() / 2
    shares = (heights - crowding.log()).nan_to_num(-math.inf).softmax(0)
    mean = (shares * u).sum(0)
    return [mean, (shares * (u - mean).square()).sum(0)]


@torch.inference_mode(False)
@torch.enable_grad()
def _from_kl(prior: Prior, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """The expected first and second derivatives of −ln prior, from those of the KL."""
    inputs = [x.clone().requires_grad_() for x in (mean, deviation)]
    kl = kl_by_route(prior._map(lambda name, value, _: value.clone()), *inputs, repeated=True)
    in_mean, in_deviation = torch.autograd.grad(kl.sum(), inputs, materialize_grads=True)
    return in_mean, (in_deviation + 1 / deviation) / deviation
