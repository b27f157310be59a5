"""The tight bound of one weight with a Laplace prior, whose tilt is two truncated Gaussians."""

import math

import torch
from torch import Tensor

from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors import tilted
from torchbounds.priors.tilted import Coordinate, Tilt

_FAR_TAIL = 8.0  # From here a continued fraction of this depth gives the tail's moments in full.
_DEPTH = 16


def laplace_coordinate(offset: Tensor, h: Tensor, scale: Tensor) -> Coordinate:
    # In units of the scale. Raising h from 0 is on the safe side, and keeps √h differentiable.
    offset, h = tilted.folded(offset) / scale, h * scale.square() + 1e-40
    # Q = the prior, moved to θ.
    fallback = Coordinate((h + offset + torch.expm1(-offset)).detach(), torch.full_like(h, 2.0))
    unit = h.sqrt() + 1 / (1 + offset)
    ends = torch.full_like(unit, -1.0), torch.zeros_like(unit)
    value, variance = tilted.maximize(_tilt, ends, unit, fallback, offset, h)
    return Coordinate(value, variance * scale.square())


def laplace_posterior(offset: Tensor, h: Tensor, scale: Tensor) -> Tilt:
    size, h = tilted.folded(offset) / scale, h * scale.square() + 1e-40
    return tilted.unfolded(_tilt(torch.full_like(size, -1.0), size, h), offset, scale)


def _tilt(excess: Tensor, offset: Tensor, h: Tensor) -> Tilt:
    """The tilt at λ = 1 + excess: far from 0, the answer turns on that small difference."""
    root, rate = h.sqrt(), -excess - h * offset
    at_zero = -offset * (1 + excess + h * offset / 2)
    right, left = _half_line(rate / root), _half_line((2 - rate) / root)
    # Once the right half holds its own peak, measure from there and not from 0.
    peaked = rate < 0
    right_mass = right[0] + torch.where(peaked, excess.square() / (2 * h) - offset, at_zero)
    right_mean = right[1] / root + torch.where(peaked, excess / h, -offset)
    return tilted.combined(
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
