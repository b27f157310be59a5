"""Independent weights with a pole at zero and Cauchy tails."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.primitives import sum_over
from torchbounds.numerics.quadrature import GAUSSIAN_NODES, gaussian_kl
from torchbounds.numerics.special import scaled_exponential_integral
from torchbounds.priors.base import Prior, normal_like
from torchbounds.priors.common.blocks import over_rows
from torchbounds.priors.common.routes import from_kl
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.independent import scale_table
from torchbounds.priors.independent.tight_bound import tight_bound
from torchbounds.priors.independent.tilted import (
    Coordinate,
    GaussianScales,
    Term,
    Tilt,
    mixture_coordinate,
    mixture_posterior,
    scale_rule,
)

_STEP = 0.2  # in ln of the local scale
_TAIL = 3.2  # The rule runs this far past each end of its core, in ever longer strides.
_TYPICAL_NODES, _MOST_NODES = 64, 768
_SMALLEST_SQUARE = 1e-307  # Below this, its inverse overflows.
_QUADRATURE_ERROR = 2e-10  # relative, and added


class Horseshoe(Prior):
    """θᵢ ~ N(0, (scale × λᵢ)²) with λᵢ half-Cauchy, independently, for θ of shape (…, n).

    Every method gives the tight bound, unless φ is given.

    Example:
        >>> prior = tb.Horseshoe(scale=1.0)
        >>> round(prior.log_prob(torch.tensor([1.0])).exp().item(), 4)  # √e E₁(½)/√(2π³)
        0.1172
    """

    family = "horseshoe"
    factorized = True
    _traceable = True
    _exact_q_is_gaussian = False
    scale: Tensor = hyperparameter(constraints.positive, units="scale")

    def _variance_over_scale(self) -> float:
        return math.inf

    def log_prob(self, theta: Tensor) -> Tensor:
        """At the pole, θᵢ = 0, this is infinite and its slope in θᵢ is taken as 0."""
        scale = self.scale.double()
        x = theta.double() / scale
        at_pole = x.square() < _SMALLEST_SQUARE
        density = _log_density(x.masked_fill(at_pole, 1.0)).masked_fill(at_pole, math.inf)
        return (density - scale.log()).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        local = self.scale.new_empty(tuple(shape)).cauchy_(generator=generator)
        return normal_like(self.scale, shape, generator) * local * self.scale

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        return gaussian_kl(_log_density, theta / self.scale, phi / self.scale).sum(-1)

    def _coordinate(self, offset: Tensor, h: Tensor) -> Coordinate:
        offset, h, mixture, total = self._as_mixture(offset, h)
        value, variance = mixture_coordinate(offset, h, *mixture)
        value = (value + total.log()) * (1 + _QUADRATURE_ERROR)
        value = value - value.detach().clamp(max=0)
        return Coordinate(value, variance * self.scale.square())

    def _gaussian_scales(self) -> GaussianScales:
        return scale_rule(lambda t: -t.cosh().log(), self.scale, -12, 20)

    def _posterior(self, estimate: Tensor, precision: Tensor) -> Tilt:
        offset, h, mixture, total = self._as_mixture(estimate, precision)
        log_mass, mean, variance = mixture_posterior(offset, h, *mixture)
        log_mass = (log_mass - total.log()) * (1 + _QUADRATURE_ERROR)
        return Tilt(log_mass, mean * self.scale, variance * self.scale.square())

    def _as_mixture(self, offset: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Any, Tensor]:
        """The prior as a mixture of Gaussians, by a quadrature over its local scale.

        Returns the offset and h in units of the scale, the mixture, and the mixture's total weight.
        """
        # Raising h from 0 is on the safe side, and bounds the range of scales that matter.
        offset, h = offset / self.scale, h * self.scale.square() + 1e-22
        noise = -h.detach().log() / 2
        high = torch.maximum(noise + 1.5, offset.detach().abs().log()).clamp(min=0) + 2.5
        low = noise.clamp(max=0) - 2.5
        widest = (2 * (high + _TAIL + math.exp(_TAIL))).exp() * 1.01
        (total,) = _local_scales(lambda weight, _: [weight], low, high)
        return offset, h, (widest, _local_scales, low, high), total

    def _sums_over_sizes(self, spec: BoundSpec) -> bool:
        return not spec.ball

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if spec.phi is None:
            return tight_bound(self, theta, spec, _TYPICAL_NODES)
        if not scale_table.serves(self, theta, spec):
            return from_kl(self, theta, spec, GAUSSIAN_NODES)
        return over_rows(_from_table, self, theta, spec, 16, _cross_entropy(theta.device))


def _from_table(
    prior: Horseshoe, theta: Tensor, spec: BoundSpec, table: scale_table.CrossEntropy
) -> Bound:
    assert spec.phi is not None
    kl = table.kl(theta.double() / prior.scale, spec.phi / prior.scale)
    return spec.at_width(kl.sum(-1, keepdim=True), spec.phi)


@functools.cache
def _cross_entropy(device: torch.device) -> scale_table.CrossEntropy:
    def log_density(x: Tensor) -> Tensor:
        return fused(_log_density, x.reshape(-1, 1), like=x.reshape(-1, 1)).view(x.shape)

    return scale_table.cross_entropy(log_density, device, even=True)


def _log_density(x: Tensor) -> Tensor:
    return scaled_exponential_integral(x.square() / 2).log() - math.log(2 * math.pi**3) / 2


def _local_scales(term: Term, low: Tensor, high: Tensor) -> list[Tensor]:
    """A trapezoid rule in ln λ, whose density is sech/π. Its weights sum to about 1."""
    span = high - low + 2 * _TAIL
    count = ((span / _STEP).floor() + 2).clamp(max=_MOST_NODES)
    step, far = span / (count - 1), torch.exp(low - high)

    def node(k: Tensor) -> Sequence[Tensor]:
        s = k * step - _TAIL
        below = torch.exp(-s)
        above = far / below
        local = torch.exp(low + s - below + above)
        weight = (1 + below + above) * local / (1 + local.square()) * (step * (2 / math.pi))
        return term(weight, local.square())

    return sum_over(count, node, _MOST_NODES)
