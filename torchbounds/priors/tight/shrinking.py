"""Moving Q's mean from θ to αθ, which costs a classifier at most g(α) on each example.

    g(α) = max over u of ln(1 + (K−1) e^(−αu)) − ln(1 + (K−1) e^(−u))

So regret ≤ T g(α) + bound(αθ) for any α in [0, 1]. At α = 0 that is the loss of guessing, T ln K,
plus the bound at zero. g is convex, so a table's chords lie above it.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import Bound, lower_of
from torchbounds.kernels.tables import constant
from torchbounds.numerics.tensors import everywhere

_KNOTS = 4096
_ROUNDING = 1e-12  # relative, and added to g


def shrunk(
    bound_at: Callable[[Tensor], Bound],
    whole: Bound,
    at_zero: Callable[[], Bound],
    examples: Tensor,
    classes: int,
    rise: Tensor,
    powers: tuple[int, ...],
) -> Bound:
    """The lowest of the bounds at α = 1, at α = 0, and at one α between for each power.

    That α would be the best if the bound grew as rise × α^power. Gradients pass through it.

    Args:
        bound_at: Gives the bound at αθ, for each row's α.
        whole: The bound at θ. A row where it is not finite stays so.
    """
    best, guessing = whole, examples * math.log(classes)
    if not everywhere(whole.value <= guessing):
        best = lower_of(_plus(at_zero(), guessing), best)
    for power in powers:
        factors, losses, thresholds = _table(classes, power, rise.device)
        steepness = (rise / examples.clamp(min=1e-100)).nan_to_num(0.0).clamp(1e-100, 1e100)
        log_factor = _interpolate(steepness.log(), thresholds, factors[1:].flip(0).log())
        if everywhere(log_factor >= 0):
            continue
        factor = log_factor.exp()
        loss = examples * _interpolate(factor, factors, losses)
        best = lower_of(_plus(bound_at(factor), loss), best)
    is_number = whole.value < math.inf
    return Bound(best.value.where(is_number, whole.value), best.kl.where(is_number, whole.kl), None)


def _plus(bound: Bound, loss: Tensor) -> Bound:
    return Bound(bound.value + loss, bound.kl, None)


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Linearly between rising knots, and level beyond them."""
    right = torch.bucketize(x.detach().contiguous(), knots).clamp(1, len(knots) - 1)
    share = ((x - knots[right - 1]) / (knots[right] - knots[right - 1])).clamp(0, 1)
    return torch.lerp(values[right - 1], values[right], share)


@functools.cache
def _table(classes: int, power: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """α rising from 0 to 1, and g(α). Then, from α = 1 down, the ln(rise/T) at which α is best."""
    factors, others = np.linspace(0, 1, _KNOTS + 1)[1:] ** 3, classes - 1
    low, high = np.zeros(_KNOTS), np.full(_KNOTS, 100.0)
    for _ in range(60):
        # The maximum is where α eᵘ − e^(αu) = (K−1)(1−α). This is that, divided by 1 − α.
        margin, gap = (low + high) / 2, np.maximum(1 - factors, 1e-30)
        short = np.exp(margin) * (-np.expm1(-gap * margin) / gap - 1) < others
        low, high = np.where(short, margin, low), np.where(short, high, margin)
    odds = others * np.exp(-factors * margin)
    losses = (np.log1p(odds) - np.log1p(others * np.exp(-margin))) * (1 + _ROUNDING)
    thresholds = margin * odds / (1 + odds) / (power * factors ** (power - 1))
    return (
        constant(np.r_[0, factors], device),
        constant(np.r_[math.log(classes), losses], device),
        constant(np.log(thresholds)[::-1].copy(), device),
    )
