"""Moving Q's mean from θ to αθ, which costs a classifier at most g(α) on each example.

    g(α) = max over u of ln(1 + (K−1) e^(−αu)) − ln(1 + (K−1) e^(−u))

So regret ≤ T g(α) + bound(αθ) for any α in [0, 1]. At α = 0 that is the loss of guessing, T ln K,
plus the bound at zero. g is convex, so a table's chords lie above it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels.tables import constant
from torchbounds.numerics.tensors import is_eager, readable
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import select, select_rows

_KNOTS = 4096
_ROUNDING = 1e-12  # relative, and added to g


def loss_of_guessing(spec: BoundSpec) -> Tensor:
    """T ln K, which is T g(0)."""
    return _examples(spec) * math.log(_classes(spec))


def loss_of_shrinking(factor: Tensor, spec: BoundSpec) -> Tensor:
    """T g(α) for each row's α, rounded up."""
    table = _table(_classes(spec), factor.device)
    return _examples(spec) * _interpolate(factor, table.factors, table.losses)


def best_factor(rise: Tensor, power: int, spec: BoundSpec) -> Tensor:
    """The best α for a bound that grows from zero as rise × α^power. Gradients pass through it."""
    table = _table(_classes(spec), rise.device)
    steepness = (rise / _examples(spec).clamp(min=1e-100)).nan_to_num(0.0).clamp(1e-100, 1e100)
    return _interpolate(steepness.log(), table.log_rises[power], table.log_factors).exp()


def least_rise(power: int, spec: BoundSpec) -> Tensor:
    """The rise up to which the `best_factor` is 1, so that shrinking gains nothing."""
    return _examples(spec) * (_table(_classes(spec), spec.curvature.device).last_slope / power)


def plus(bound: Bound, loss: Tensor) -> Bound:
    return Bound(bound.value + loss, bound.kl, None)


def where_needed(
    is_needed: Tensor,
    bound_of: Callable[..., Bound],
    prior: Prior,
    spec: BoundSpec,
    *by_row: Tensor,
) -> Bound:
    """bound_of(prior, spec, *by_row) in the rows that need it, and infinite in the others.

    Those others are not computed, if the host may read which they are.
    """
    skipped = torch.full_like(is_needed, math.inf, dtype=torch.float64)
    axis, rows = max(range(is_needed.ndim), key=is_needed.size), None
    if is_eager(is_needed) and readable(is_needed) is not None and is_needed.numel():
        rows = is_needed.movedim(axis, 0).reshape(is_needed.shape[axis], -1).any(1).nonzero()[:, 0]
        if not len(rows):
            return Bound(skipped, skipped, None)
    if rows is None or len(rows) == is_needed.shape[axis]:
        bound = bound_of(prior, spec, *by_row)
        value, kl = bound.value, bound.kl
    else:
        chosen = (select(tensor, axis, rows) for tensor in by_row)
        bound = bound_of(*select_rows(prior, spec, axis, rows), *chosen)
        value, kl = (skipped.index_copy(axis, rows, x.double()) for x in (bound.value, bound.kl))
    return Bound(torch.where(is_needed, value, skipped), kl, None)


def or_shrunk(whole: Bound, shrunk: Bound) -> Bound:
    """The lower in each row. One whose bound at θ is not finite stays so, to be refused."""
    is_lower = (shrunk.value < whole.value) & (whole.value < math.inf)
    value = torch.where(is_lower, shrunk.value, whole.value)
    return Bound(value, torch.where(is_lower, shrunk.kl, whole.kl), None)


def _classes(spec: BoundSpec) -> int:
    return spec.loss_classes or 2


def _examples(spec: BoundSpec) -> Tensor:
    assert spec.examples is not None
    return spec.examples


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Linearly between rising knots, and level beyond them."""
    right = torch.bucketize(x.detach().contiguous(), knots).clamp(1, len(knots) - 1)
    share = ((x - knots[right - 1]) / (knots[right] - knots[right - 1])).clamp(0, 1)
    return torch.lerp(values[right - 1], values[right], share)


class _Knots(NamedTuple):
    factors: Tensor  # α, rising from 0 to 1
    losses: Tensor  # g(α) at each
    log_factors: Tensor  # ln α, falling from 0
    log_rises: dict[int, Tensor]  # for each power, the ln(rise/T) at which each of those is best
    last_slope: float  # −g′(1)


@functools.cache
def _table(classes: int, device: torch.device) -> _Knots:
    factors, others = np.linspace(0, 1, _KNOTS + 1)[1:] ** 3, classes - 1
    low, high = np.zeros(_KNOTS), np.full(_KNOTS, 100.0)
    for _ in range(60):
        # The maximum is where α eᵘ − e^(αu) = (K−1)(1−α). This is that, divided by 1 − α.
        margin, gap = (low + high) / 2, np.maximum(1 - factors, 1e-30)
        short = np.exp(margin) * (-np.expm1(-gap * margin) / gap - 1) < others
        low, high = np.where(short, margin, low), np.where(short, high, margin)
    odds = others * np.exp(-factors * margin)
    losses = (np.log1p(odds) - np.log1p(others * np.exp(-margin))) * (1 + _ROUNDING)
    slopes = margin * odds / (1 + odds)
    rises = {power: slopes / (power * factors ** (power - 1)) for power in (1, 2)}
    return _Knots(
        constant(np.r_[0, factors], device),
        constant(np.r_[math.log(classes), losses], device),
        constant(np.log(factors)[::-1], device),
        {power: constant(np.log(values)[::-1], device) for power, values in rises.items()},
        float(slopes[-1]),
    )
