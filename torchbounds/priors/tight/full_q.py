"""The best Q with a full covariance, for a Gaussian prior or a Student-t and known inputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.bound import Bound
from torchbounds.devices import is_time_to_look
from torchbounds.numerics.special import ratio_gap, stirling_remainder
from torchbounds.numerics.tensors import everywhere
from torchbounds.priors.tight.seen import Space

Cost = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps predictors and their variances (…, T) to the extra loss (…, 1), and each row's curvature."""

_MOST_STEPS = 30
_LONGEST_STEP = 3.0  # in ln W
_NUDGE = 0.02  # in ln of the variance, to see how fast the curvature follows it
# A Student-t's bound is solved at scales this many standard deviations from the likeliest.
_NODES = (-6.0, -3.6, -2.2, -1.2, -0.4, 0.4, 1.2, 2.2, 3.4, 5.5)
_SUBDIVISIONS, _STEPS_TO_THE_PEAK = 48, 5
STUDENT_T_COPIES = len(_NODES)


class Loss(NamedTuple):
    """What the width of Q costs in loss, and how closely to minimise that."""

    cost: Cost
    predictors: Tensor  # z*, (…, T, classes)
    copies: int  # of the KL: one for each of a softmax's contrasts
    tolerance: float  # for each |Wₜ − curvatureₜ| varianceₜ

    def at(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.cost(self.predictors, variance)

    def for_each_scale(self) -> "Loss":
        return self._replace(predictors=self.predictors.unsqueeze(-3))


def width_bound(space: Space, loss: Loss) -> Bound:
    """The least of Σₜ [E A(zₜ) − A(z*ₜ)] + KL over Q's covariance, as (…, 1).

    The best weights W are the rows' expected curvatures. They need no gradient, and any others
    would be valid too.
    """
    with torch.no_grad():
        weights = _best_weights(space, loss).detach()
    kl, variance = space.width(weights)
    kl = loss.copies * (kl - kl.detach().clamp(max=0))
    return Bound(kl + loss.at(variance)[0], kl, None)


def _first_weights(space: Space, loss: Loss) -> Tensor:
    """The loss's highest curvature, if it has one, so that no result is above that bound."""
    least = space.least_weights()
    at_zero = loss.cost(torch.zeros_like(loss.predictors), torch.zeros_like(least))[1]
    return at_zero.maximum(loss.at(torch.zeros_like(least))[1]).maximum(least)


def _best_weights(space: Space, loss: Loss) -> Tensor:
    """Newton's method on each ln Wₜ by itself. It returns the best weights that it has seen."""
    least = space.least_weights()
    best = weights = _first_weights(space, loss)
    lowest = torch.full_like(weights[..., :1], math.inf)
    for taken in range(_MOST_STEPS):
        kl, variance = space.width(weights)
        cost, curvature = loss.at(variance)
        value = loss.copies * kl + cost
        is_best = value <= lowest * (1 + 1e-12)
        best, lowest = torch.where(is_best, weights, best), torch.where(is_best, value, lowest)
        wanted, leverage = curvature.maximum(least), weights * variance
        error = (wanted - weights).abs() * variance
        if is_time_to_look(taken, value.device) and everywhere(~(error > loss.tolerance)):
            break
        if taken < 2 or taken % 2 == 0:  # It changes slowly after the first steps.
            nudged = loss.at(variance * math.exp(_NUDGE))[1].maximum(least)
            response = ((nudged / wanted).log() / _NUDGE).nan_to_num(0.0).clamp(-0.5, 100)
        # A row's variance falls with its own weight by its leverage, and a little with the others.
        step = (wanted / weights).log() / (1 + response * (0.1 + 0.9 * leverage))
        weights = weights * step.clamp(-_LONGEST_STEP, _LONGEST_STEP).exp()
    return best


def student_t_bound(space: Space, loss: Loss, distance: Tensor, df: Tensor) -> Bound:
    """−ln E exp(−s · distance − width(s)) for a precision s ~ Gamma(ν/2, rate ν/2), as (…, 1).

    The least width is convex in ln s, so chords between a few solved values lie above it. The
    integrand's logarithm is then concave, so its own chords lie below it. Both err upward.
    """
    half = df / 2
    log_s = _nodes(space, loss.for_each_scale(), distance, half)
    widths = width_bound(space.widened((-log_s).exp()), loss.for_each_scale())
    shares = torch.linspace(0, 1, _SUBDIVISIONS + 1, dtype=log_s.dtype, device=log_s.device)[:-1]

    def subdivided(values: Tensor) -> Tensor:
        between = values[..., :-1, None] + values.diff().unsqueeze(-1) * shares
        return torch.cat([between.flatten(-2), values[..., -1:]], -1)

    fine, width = subdivided(log_s), subdivided(widths.value.squeeze(-1).clamp(max=1e100))
    logs = -half * ratio_gap(fine.exp()) - fine.exp() * distance - width
    drop = logs.diff().abs().clamp(min=1e-12)
    panels = logs[..., 1:].maximum(logs[..., :-1]) + (fine.diff() * -(-drop).expm1() / drop).log()
    density = (half / (2 * math.pi)).log() / 2 - stirling_remainder(half)
    value = -density - panels.logsumexp(-1, keepdim=True)
    losses = subdivided((widths.value - widths.kl).squeeze(-1).nan_to_num(0.0, 0.0))[..., 1:]
    kl = value - (panels.softmax(-1) * losses).sum(-1, keepdim=True)
    return Bound(value - value.detach().clamp(max=0), kl - kl.detach().clamp(max=0), None)


def _nodes(space: Space, loss: Loss, distance: Tensor, half: Tensor) -> Tensor:
    """Rising values of ln s that span the integrand, which is close to a Gamma's density."""
    precision = (half + 0.5) / (half + distance)
    weights = _first_weights(space.widened(1 / precision), loss)
    for _ in range(_STEPS_TO_THE_PEAK):
        scaled = space.widened(1 / precision)
        variance = scaled.width(weights)[1]
        shape = half + loss.copies * (weights * variance).sum(-1) / 2
        precision = shape / (half + distance)
        curvature = loss.at(variance)[1].clamp(weights / 20, weights * 20)
        weights = (weights * curvature).sqrt().maximum(scaled.least_weights())
    reaches = torch.cat([node * shape.clamp(min=0.2).rsqrt() for node in _NODES], -1)
    left, right = reaches.clamp(max=0), reaches.clamp(min=0)
    return precision.log() + left - left.square() / 6 + (right + right.square() / 3).log1p()
