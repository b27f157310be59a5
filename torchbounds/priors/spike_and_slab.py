"""Weights that are exactly zero, or else Gaussian."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.primitives import sum_up
from torchbounds.numerics.special import LOG_2_PI, ratio_gap
from torchbounds.priors.base import Prior, normal_like, summed_powers
from torchbounds.priors.common.blocks import over_rows
from torchbounds.priors.common.routes import kl_by_route
from torchbounds.priors.fields import hyperparameter, probability
from torchbounds.priors.independent.tight_bound import tight_bound
from torchbounds.priors.independent.tilted import (
    Coordinate,
    GaussianScales,
    Tilt,
    listed,
    mixture_coordinate,
    mixture_posterior,
)


class SpikeAndSlab(Prior):
    """θᵢ = 0 with probability p = spike, and otherwise θᵢ ~ N(0, scale²), for θ of shape (…, n).

    Q is a point mass where θᵢ is exactly 0, and φ is unused there. With m non-zeros the bound is
    m ln(1/(1−p)) + (n−m) ln(1/p) plus the Gaussian bound on those m. `closed` and `exact` agree.
    `tight` uses the best Q of any shape, and so gains from weights that are only near zero.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> prior = tb.SpikeAndSlab(spike=0.5, scale=1.0)
        >>> bound = tb.regret_bound(prior, [1.0, 0.0], design)
        >>> round(bound.value.item(), 4)  # 2 ln 2 + ½ + ½ ln 4
        2.5794
    """

    family = "spike-and-slab"
    factorized = True
    _traceable = True
    _has_point_mass = True
    spike: Tensor = hyperparameter(probability, start=0.5)
    scale: Tensor = hyperparameter(constraints.positive, units="scale")

    kl = kl_by_route

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log density against a unit mass at 0 plus length elsewhere, of shape (…)."""
        slab = -((theta.double() / self.scale).square() + LOG_2_PI) / 2 - self.scale.log()
        return torch.where(theta == 0, self.spike.log(), slab + (-self.spike).log1p()).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        slab = normal_like(self.scale, shape, generator) * self.scale
        return slab * (torch.empty_like(slab).uniform_(generator=generator) >= self.spike)

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor, Tensor] | None:
        fields = self.spike, self.scale, spec.curvature, spec.phi
        if spec.method == "tight" or any(x is not None and x.shape[-1] > 1 for x in fields):
            return None
        count = _in_slab(theta, spec).sum(-1, keepdim=True)
        return summed_powers(theta, None, self.scale, 2), count

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        (squares, count), precision, phi = summary, self.scale**-2, spec.phi
        h = spec.curvature / count.clamp(min=1) if spec.ball else spec.curvature
        if phi is None:
            phi = (precision + h).rsqrt()
        slab = ratio_gap(phi.square() * precision) / 2 - (-self.spike).log1p()
        kl = count * slab - (spec.features - count) * self.spike.log() + squares * (precision / 2)
        return Bound(kl + count * h * phi.square() / 2, kl, phi)

    def _coordinate(self, offset: Tensor, curvature: Tensor) -> Coordinate:
        return mixture_coordinate(offset, curvature, *self._as_mixture())

    def _gaussian_scales(self) -> GaussianScales:
        log_weights = torch.stack([self.spike.log(), (-self.spike).log1p()])
        return GaussianScales(log_weights, torch.stack([0 * self.scale, self.scale]), True)

    def _posterior(self, estimate: Tensor, precision: Tensor) -> Tilt:
        return mixture_posterior(estimate, precision, *self._as_mixture())

    def _as_mixture(self) -> tuple[Any, ...]:
        slab = self.scale.square()
        return slab, listed, self.spike, torch.zeros_like(slab), 1 - self.spike, slab

    def _without_point_masses(self, theta: Tensor, variance: Tensor) -> Tensor:
        return variance * (theta != 0)

    def _sums_over_sizes(self, spec: BoundSpec) -> bool:
        return not spec.ball and spec.method == "tight"

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if spec.method != "tight":
            return over_rows(SpikeAndSlab._exact, self, theta, spec)
        tight = tight_bound(self, theta, spec, cost=2)
        if not spec.ball:
            return tight
        exact = self._bound(theta, spec.using(method="exact"))
        return fused(lower_of, exact, tight, like=tight.value)

    def _exact(self, theta: Tensor, spec: BoundSpec) -> Bound:
        precision, phi, slab = self.scale**-2, spec.phi, _in_slab(theta, spec)
        if phi is None and spec.ball:
            count, total = (x.sum(-1, keepdim=True) for x in (slab, slab * precision))
            # With no non-zeros any φ will do, and this one keeps the gradients finite.
            total = torch.where(count > 0, total, precision.amax(-1, keepdim=True))
            phi = (count.clamp(min=1) / (total + spec.curvature)).sqrt()
        elif phi is None:
            phi = (precision + spec.curvature).rsqrt()
        ratio = phi.square() * precision
        gaussian = ((theta.double() / self.scale).square() + ratio_gap(ratio)) / 2
        terms = torch.where(slab > 0, gaussian - (-self.spike).log1p(), -self.spike.log())
        kl = sum_up(terms, spec.features, lambda: terms + slab * (ratio - 1).abs())
        return Bound(kl + spec.variance_cost(slab * phi.square()), kl, phi)


def _in_slab(theta: Tensor, spec: BoundSpec) -> Tensor:
    ones = torch.full_like(theta.double(), 1.0)
    return torch.where(theta != 0, ones, 0.0) if spec.point_masses else ones
