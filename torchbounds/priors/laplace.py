"""Independent Laplace weights: the Bayesian lasso."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.primitives import is_narrow, sum_up
from torchbounds.numerics.roots import find_root, halley_slope
from torchbounds.numerics.special import LOG_2_PI, SQRT_2_OVER_PI, folded_gain, folded_mean
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior, shared_part, shifted, summed_powers
from torchbounds.priors.common.blocks import over_rows
from torchbounds.priors.common.routes import kl_by_route
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.independent.coordinatewise import coordinatewise
from torchbounds.priors.independent.tight_bound import tight_bound
from torchbounds.priors.independent.tilted import (
    Coordinate,
    GaussianScales,
    Tilt,
    combined,
    folded,
    maximize,
    scale_rule,
    unfolded,
)

_FAR_TAIL = 8.0  # From here a continued fraction of this depth gives the tail's moments in full.
_DEPTH = 16


class Laplace(Prior):
    """θᵢ has density exp(−|θᵢ − locᵢ|/βᵢ)/(2βᵢ) with β = scale, for θ of shape (…, n).

    KL = Σᵢ [ln 2β + E|wᵢ|/β − ½ ln(2πeφ²)] for w ~ N(θ − loc, φ²). `exact` computes E|w|, and
    `closed` uses E|w| ≤ |θ − loc| + φ √(2/π). `tight` uses the best Q of any shape.

    Example:
        >>> prior = tb.Laplace(scale=1.0)
        >>> round(prior.log_prob(torch.tensor([1.0])).exp().item(), 4)  # 1/(2e)
        0.1839
    """

    family = "laplace"
    factorized = True
    _traceable = True
    _norm_power = 1
    scale: Tensor = hyperparameter(constraints.positive, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    kl = kl_by_route

    def log_prob(self, theta: Tensor) -> Tensor:
        return -(centered(theta, self.loc).abs() / self.scale + (2 * self.scale).log()).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        pair = self.scale.new_empty(2, *shape).exponential_(generator=generator)
        return shifted((pair[0] - pair[1]) * self.scale, self.loc)

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor] | None:
        return (summed_powers(theta, self.loc, self.scale, 1),) if spec.method == "closed" else None

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        phi = spec.phi
        if phi is None:
            phi = _closed_phi(spec.pooled(SQRT_2_OVER_PI / self.scale), spec.per_coordinate)
        width = _centered_kl(self.scale, phi, spec)
        return spec.at_width(summary[0] * (1 / shared_part(self.scale)) + width, phi)

    def _sums_over_sizes(self, spec: BoundSpec) -> bool:
        return not spec.ball and spec.method != "closed"

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if spec.method == "tight":
            tight = tight_bound(self, theta, spec, cost=4)
            if not spec.ball:
                return tight
            exact = self._bound(theta, spec.using(method="exact"))
            return fused(lower_of, exact, tight, like=tight.value)
        if spec.phi is None and not spec.ball:
            return coordinatewise(_exact_coordinate, _narrowest_phi, self, theta, spec)
        return over_rows(Laplace._exact, self, theta, spec)

    def _most_saved(self, theta: Tensor | None, factor: Tensor, spec: BoundSpec) -> Tensor:
        """Moving a weight's Q by δ changes its KL by at most |δ|/β."""
        assert theta is not None  # `tight` has no summary.
        sizes = fused(summed_powers, theta, None, self.scale, 1, like=theta)
        return (1 - factor) * sizes / shared_part(self.scale)

    def _coordinate(self, offset: Tensor, curvature: Tensor) -> Coordinate:
        return _tight_coordinate(offset, curvature, self.scale)

    def _gaussian_scales(self) -> GaussianScales:
        return scale_rule(lambda t: 2 * t - (2 * t).exp() / 2, self.scale, -5, 6)

    def _posterior(self, estimate: Tensor, precision: Tensor) -> Tilt:
        return _weight_posterior(centered(estimate, self.loc), precision, self.scale)

    def _exact(self, theta: Tensor, spec: BoundSpec) -> Bound:
        offset, phi = centered(theta, self.loc), spec.phi
        if phi is None:
            phi = spec.optimal(_best_phi(offset, self.scale, spec.per_coordinate, _mean))
        # A shared scale stays outside the sum, so that its gradient needs no pass over θ.
        shared = shared_part(self.scale)
        own = (lambda x: x) if self.scale.shape[-1] == 1 else (lambda x: x / self.scale)
        gains = own(folded_gain(offset, phi))
        sizes = sum_up(gains, spec.features, lambda: own(offset.abs())) / shared
        return spec.at_width(sizes + _centered_kl(self.scale, phi, spec), phi)


def _entropy_gap(scale: Tensor, phi: Tensor) -> Tensor:
    """ln 2β − ½ ln(2πeφ²)."""
    return (scale * math.sqrt(2 / (math.pi * math.e))).log() - phi.log()


def _centered_kl(scale: Tensor, phi: Tensor, spec: BoundSpec) -> Tensor:
    """The KL where θ = loc."""
    if phi.shape[-1] == 1:
        gap = _entropy_gap(scale.log().mean(-1, keepdim=True).exp(), phi)
        return spec.features * (gap + phi * (SQRT_2_OVER_PI / scale).mean(-1, keepdim=True))
    ratio = phi * (math.sqrt(math.pi * math.e / 2) / scale)
    terms = ratio * (2 / (math.pi * math.sqrt(math.e))) - ratio.log()
    return sum_up(terms, spec.features, lambda: terms + ratio)


def _exact_coordinate(prior: Laplace, offset: Tensor, h: Tensor) -> list[Tensor]:
    phi = _best_phi(offset, prior.scale, h, lambda terms: terms)
    kl = _entropy_gap(prior.scale, phi) + folded_mean(offset, phi) / prior.scale
    return [kl + h * phi.square() / 2, kl, phi]


def _narrowest_phi(prior: Laplace, h: Tensor) -> Tensor:
    return _closed_phi(SQRT_2_OVER_PI / prior.scale, h)


def _closed_phi(slope: Tensor, curvature: Tensor) -> Tensor:
    """The root of hφ² + slope φ = 1."""
    return 2 / (slope + (slope.square() + 4 * curvature).sqrt())


def _mean(terms: Tensor) -> Tensor:
    return terms.mean(-1, keepdim=True)


def _best_phi(offset: Tensor, scale: Tensor, h: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """`pool` averages over the weights that share a φ.

    The search is in units of the closed φ, which is the lowest that it can find. So float32 can
    carry it at any scale.
    """

    def weighted(terms: Tensor, slope: Tensor) -> Tensor:
        return slope * pool(terms) if slope.shape[-1] == 1 else pool(slope * terms)

    def stationarity(
        phi: Tensor, squares: Tensor, slope: Tensor, h: Tensor
    ) -> tuple[Tensor, Tensor]:
        inverse = 1 / phi
        exponent = squares * (-0.5 * inverse.square())
        bell = exponent.exp()
        first, second = (weighted(x, slope) for x in (bell * exponent, bell * exponent * exponent))
        rate = h * phi + weighted(bell, slope)
        residual, rise = phi * rate - 1, rate + h * phi - 2 * first
        return residual, halley_slope(residual, rise, 2 * h + (2 * first + 4 * second) * inverse)

    slope = SQRT_2_OVER_PI / scale
    reach, unit = weighted(offset.abs(), slope), _closed_phi(pool(slope), h).detach()
    squares = (offset / unit).square().clamp(max=1e30 if is_narrow(offset) else 1e100)
    slope, h = slope * unit, h * unit.square()
    steepest = pool(slope)
    # Half the mass lies within twice the mean of |θ|, so there the mean bell is above 1/3.3.
    high = torch.minimum((2 * reach).clamp(min=3.3) * (1 / steepest), h.rsqrt())
    low = start = torch.full_like(steepest, 1.0)
    for _ in range(2):  # towards the optimum for Gaussian weights
        spread = reach * (1 / (steepest * SQRT_2_OVER_PI)) / start
        start = _closed_phi(steepest / (1 + spread.square()).sqrt(), h).minimum(high)
    problem = start, low * 0.999999, high * 1.000001, squares, slope, h
    return unit * find_root(stationarity, *problem, relative=True, cubic=True, rough=True)


def _tight_coordinate(offset: Tensor, h: Tensor, scale: Tensor) -> Coordinate:
    """The tight bound of one weight. Its best Q is two truncated Gaussians."""
    # In units of the scale. Raising h from 0 is on the safe side, and keeps √h differentiable.
    offset, h = folded(offset) / scale, h * scale.square() + 1e-40
    # Q = the prior, moved to θ.
    fallback = Coordinate((h + offset + torch.expm1(-offset)).detach(), torch.full_like(h, 2.0))
    unit = h.sqrt() + 1 / (1 + offset)
    ends = torch.full_like(unit, -1.0), torch.zeros_like(unit)
    value, variance = maximize(_tilt, ends, unit, fallback, offset, h)
    return Coordinate(value, variance * scale.square())


def _weight_posterior(offset: Tensor, h: Tensor, scale: Tensor) -> Tilt:
    size, h = folded(offset) / scale, h * scale.square() + 1e-40
    return unfolded(_tilt(torch.full_like(size, -1.0), size, h), offset, scale)


def _tilt(excess: Tensor, offset: Tensor, h: Tensor) -> Tilt:
    """The tilt at λ = 1 + excess: far from 0, the answer turns on that small difference."""
    root, rate = h.sqrt(), -excess - h * offset
    at_zero = -offset * (1 + excess + h * offset / 2)
    right, left = _half_line(rate / root), _half_line((2 - rate) / root)
    # Once the right half holds its own peak, measure from there and not from 0.
    peaked = rate < 0
    right_mass = right[0] + torch.where(peaked, excess.square() / (2 * h) - offset, at_zero)
    right_mean = right[1] / root + torch.where(peaked, excess / h, -offset)
    return combined(
        torch.stack([right_mass, left[0] + at_zero]) - (2 * root).log(),
        torch.stack([right_mean, -left[1] / root - offset]),
        torch.stack([right[2], left[2]]) / h,
    )


def _half_line(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log mass, mean and variance of exp(−tw − w²/2) on w > 0.

    For t < 0 the first two are given relative to the peak, without their t²/2 and −t.
    """
    far = t > _FAR_TAIL
    near, large = torch.where(far, 0.0, t).clamp(min=-38), torch.where(far, t, _FAR_TAIL)
    log_tail = (torch.erfc(near / math.sqrt(2)) / 2).log() + LOG_2_PI / 2
    hazard = torch.exp(-near.square() / 2 - log_tail)
    inside = torch.where(near < 0, 0.0, near)
    direct = log_tail + inside.square() / 2, hazard - inside, 1 - hazard * (hazard - near)
    second = torch.zeros_like(large)
    for level in range(_DEPTH, 1, -1):
        second = level / (large + second)
    first = 1 / (large + second)
    return (
        torch.where(far, -(large + first).log(), direct[0]),
        torch.where(far, first, direct[1]),
        torch.where(far, first * (second - first), direct[2]),
    )
