"""Tight bounds for independent, symmetric weights.

Among all Q with mean θ, (h/2) Var + KL(Q‖P) is least for Q ∝ P(w) exp(λu − hu²/2), u = w − θ, and
the least value is b(θ) = max over λ of −ln E_P exp(λu − hu²/2). Linear regression on orthogonal
features attains it. Working with u and λ keeps the large terms hθ²/2 from ever being formed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.numerics.roots import find_root

_PROOF_STEP = 1e-6
_SCALE_NODES = 100
_UNDERFLOW = -500.0  # Denormal numbers would be slow.

Term = Callable[[Tensor, Tensor], Sequence[Tensor]]
Components = Callable[..., Sequence[Tensor]]
"""Maps (term, *parameters) to the sums of term(weight, variance) over the components."""


class Tilt(NamedTuple):
    """Q at one λ: the logarithm of its normaliser, and the mean and variance of u."""

    log_mass: Tensor
    mean: Tensor
    variance: Tensor


class GaussianScales(NamedTuple):
    """A weight's prior as a mixture of J Gaussians about its centre, along the first axis."""

    log_weights: Tensor
    scales: Tensor
    is_exact: bool  # If not, it is a quadrature rule over a continuous scale.


def scale_rule(
    log_density: Callable[[Tensor], Tensor], scale: Tensor, low: float, high: float
) -> GaussianScales:
    """A quadrature over a standard deviation scale · eᵗ, where t has this log density."""
    t = torch.linspace(low, high, _SCALE_NODES, dtype=scale.dtype, device=scale.device)
    t = t.view(-1, *(1,) * scale.ndim)
    return GaussianScales(log_density(t).log_softmax(0), t.exp() * scale, False)


class Coordinate(NamedTuple):
    """One coordinate's bound, and the variance of the Q behind it."""

    value: Tensor
    variance: Tensor


def _stationarity(
    tilt: Callable[..., Tilt], x: Tensor, unit: Tensor, offset: Tensor, *arguments: Tensor
) -> tuple[Tensor, Tensor]:
    """Where Q's mean is θ, in x = asinh(λ/unit). The logarithm tames its fast growth."""
    _, mean, variance = tilt(unit * x.sinh(), offset, *arguments)
    reach = offset.detach() + 1e-4 / unit
    ratio = (mean / reach).clamp(min=-1 + 1e-15)
    return ratio.log1p(), variance * unit * x.cosh() / (reach * (1 + ratio))


def maximize(
    tilt: Callable[..., Tilt],
    ends: tuple[Tensor, Tensor],
    unit: Tensor,
    fallback: Coordinate,
    *arguments: Tensor,
) -> Coordinate:
    """b(θ) from tilt(λ, *arguments), for λ between the ends. `unit` is the scale of λ's effect.

    Short of the maximum the value would be too low. It is concave with slope −mean, so a change
    of sign close by proves how much can be missing, and that is added. Without such a proof the
    result is `fallback`, which must be valid by itself.
    """
    unit = unit.detach()
    low, high = ((end.detach() / unit).asinh() for end in ends)
    start = torch.zeros_like(fallback.value.detach())
    bracket = low - _PROOF_STEP, high + _PROOF_STEP
    x = find_root(functools.partial(_stationarity, tilt), start, *bracket, unit, *arguments)
    best = tilt(unit * x.sinh(), *arguments)
    here, mean = x.detach(), best.mean.detach()
    beyond = unit * (here + torch.where(mean < 0, _PROOF_STEP, -_PROOF_STEP)).sinh()
    there = tilt(beyond, *(argument.detach() for argument in arguments)).mean
    crossed = (mean == 0) | ((mean < 0) & (there >= 0)) | ((mean > 0) & (there <= 0))
    value = mean.abs() * (beyond - unit * here.sinh()).abs() - best.log_mass
    return Coordinate(
        torch.where(crossed, value - value.detach().clamp(max=0), fallback.value),
        torch.where(crossed, best.variance, fallback.variance),
    )


def folded(offset: Tensor) -> Tensor:
    """|offset|, with the slope 1 at 0 that keeps an even function's second derivative there."""
    return torch.where(offset < 0, -offset, offset)


def unfolded(tilt: Tilt, offset: Tensor, unit: Tensor) -> Tilt:
    """The tilt at an offset, from that at its size in some unit."""
    mean = torch.where(offset < 0, -tilt.mean, tilt.mean)
    return Tilt(tilt.log_mass, mean * unit, tilt.variance * unit.square())


def combined(log_masses: Tensor, means: Tensor, variances: Tensor) -> Tilt:
    """The tilt of a mixture from those of its parts, which lie along the first axis."""
    peak = log_masses.detach().amax(0)
    masses = (log_masses - peak).clamp(min=-700).exp()  # Denormal numbers would be slow.
    total = masses.sum(0)
    mean = (masses * means).sum(0) / total
    spread = (masses * (variances + (means - mean).square())).sum(0) / total
    return Tilt(peak + total.log(), mean, spread)


def listed(term: Term, *pairs: Tensor) -> list[Tensor]:
    """Components given as weight, variance, weight, variance, …."""
    parts = [
        term(weight, variance) for weight, variance in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return [sum(column[1:], column[0]) for column in zip(*parts, strict=True)]


def mixture_coordinate(
    offset: Tensor, h: Tensor, widest: Tensor, components: Components, *parameters: Tensor
) -> Coordinate:
    """b(offset) under a mixture of centred Gaussians, whose variances lie in [0, `widest`]."""
    offset, widest = folded(offset), widest.detach()

    def own_bounds(weight: Tensor, variance: Tensor) -> list[Tensor]:
        shrink = 1 / (1 + h * variance)
        further = torch.where(offset > 0, offset.square() / 2 * (1 / variance - 1 / widest), 0.0)
        mass = weight * shrink.sqrt() * torch.exp(-further)
        return [mass, mass * variance * shrink]

    # Each Gaussian's own bound, mixed, is valid without any solve.
    mass, spread = (total.detach() for total in components(own_bounds, *parameters))
    fallback = Coordinate(offset.detach().square() / (2 * widest) - mass.log(), spread / mass)
    unit = (h + 1 / widest).sqrt()
    ends = torch.zeros_like(unit), 4 * offset / widest + 100 * unit
    tilt = functools.partial(_mixture_tilt, components)
    return maximize(tilt, ends, unit, fallback, offset, h, widest, *parameters)


def mixture_posterior(
    offset: Tensor, h: Tensor, widest: Tensor, components: Components, *parameters: Tensor
) -> Tilt:
    """The tilt at λ = 0."""
    return _mixture_tilt(
        components, torch.zeros_like(offset), offset, h, widest.detach(), *parameters
    )


def _mixture_tilt(
    components: Components,
    slope: Tensor,
    offset: Tensor,
    h: Tensor,
    widest: Tensor,
    *parameters: Tensor,
) -> Tilt:
    """A component's exponent rises with its variance, so each is measured from the widest's."""
    pull, least_shrink = (slope + h * offset).square(), 1 / (1 + h * widest)

    def moments(weight: Tensor, variance: Tensor) -> list[Tensor]:
        shrink = 1 / (1 + h * variance)
        narrowed, short = variance * shrink, (widest - variance) * shrink * least_shrink
        mass = weight * shrink.sqrt() * (pull * short * -0.5).clamp(min=_UNDERFLOW).exp()
        return [mass, mass * narrowed, mass * shrink, mass * short, mass * narrowed * short]

    mass, *sums = components(moments, *parameters)
    narrowed, shrink, short, product = (total / mass for total in sums)
    peak = (slope.square() / 2 * widest - (slope + h * offset / 2) * offset) * least_shrink
    variance = narrowed + pull * (narrowed * short - product)
    return Tilt(peak + mass.log(), slope * narrowed - offset * shrink, variance)
