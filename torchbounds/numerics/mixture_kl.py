"""The KL of a Gaussian from a mixture of centred Gaussians, for each weight."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchbounds.numerics.primitives import is_narrow, rounding, sum_over, surrogate
from torchbounds.numerics.special import ratio_gap

TYPICAL_NODES = 128
_MOST_NODES = 2048


def mixture_kl(mean: Tensor, phi: Tensor, components: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """KL(N(mean, φ²) ‖ Σⱼ weightⱼ N(0, varianceⱼ)), plus a bound on the quadrature's error.

    It is the KL from the widest component, less E g(w), where g = ln(p/that component). The
    trapezoid rule runs in asinh(w/σ), with σ near the narrowest deviation. There g is analytic in
    a strip whose width follows from the components' heights at 0, and that sets the step.
    """
    widest = functools.reduce(torch.maximum, [variance for _, variance in components]).detach()
    narrowest = functools.reduce(torch.minimum, [variance for _, variance in components]).detach()
    heights = [weight.log() - (variance / widest).log() / 2 for weight, variance in components]
    falls = [(1 / variance - 1 / widest) / 2 for _, variance in components]
    drop = (
        functools.reduce(torch.maximum, heights) - functools.reduce(torch.minimum, heights)
    ).detach()

    error = 2.5e-5 if is_narrow(mean) else 1e-11
    digits = -math.log(error)
    x, width, unit = mean.detach().abs(), phi.detach(), (2 * narrowest).sqrt()
    # A lower bound on atan(π/(drop + 2))/2, the angle at which g's poles lie.
    angle = math.pi / 2 * ((drop + 2).square() + math.pi**2).rsqrt()
    resolved = width * ((x + 2 * width).square() + unit.square()).rsqrt()
    step = (resolved * (3.4 / math.sqrt(digits))).minimum(angle * (5.6 / digits))
    # w = rise eˢ − sink e⁻ˢ, which is x at s = 0.
    rise = ((x.square() + unit.square()).sqrt() + x) / 2
    sink = unit.square() / 4 / rise
    reach = width * (math.sqrt(2 * digits) + 1)
    first, last = _offset(-reach, x, unit), _offset(reach, x, unit)
    count = ((last - first) / step).floor() + 2
    signed = torch.where(mean < 0, -mean, mean)

    def terms(k: Tensor) -> list[Tensor]:
        grown = (first + k * step).expm1()
        shrunk = grown / (grown + 1)
        z = (rise * grown + sink * shrunk) * (1 / width)
        up, down = rise * (grown + 1), sink * (1 - shrunk)
        mass = (up + down) * (z.square() * -0.5).exp()
        square = surrogate(up - down, signed + phi * z).square()
        logs = [height - square * fall for height, fall in zip(heights, falls, strict=True)]
        return [mass, mass * torch.stack(logs).logsumexp(0)]

    mass, gain = sum_over(count, terms, _MOST_NODES)
    gaussian = (ratio_gap(phi.square() / widest) + mean.square() / widest) / 2
    slack = 2 * error + 2 * rounding(gaussian) * (gaussian + drop).detach()
    kl = gaussian - gain / mass + torch.where(count <= _MOST_NODES, slack, math.inf)
    return kl - kl.detach().clamp(max=0)


def _offset(move: Tensor, x: Tensor, unit: Tensor) -> Tensor:
    """asinh((x + move)/unit) − asinh(x/unit), with its digits when the move is small."""
    there = x + move
    one, other = ((w.square() + unit.square()).sqrt() for w in (x, there))
    apart = (there * one - x * other) / unit.square()
    return torch.where(there > 0, move * (there + x) / (there * one + x * other), apart).asinh()
