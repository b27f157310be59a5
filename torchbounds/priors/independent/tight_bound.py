"""From one coordinate's tight bound to a row's, under each design.

The prior has `_coordinate(θᵢ − locᵢ, h)`, which gives that bound and the variance of its Q.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.tables import Interpolant, constant
from torchbounds.numerics.primitives import LookupTable, column_index, look_up, precise, row_index
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import in_blocks
from torchbounds.priors.independent import caps
from torchbounds.priors.independent.coordinatewise import (
    coordinate_table,
    coordinatewise,
    has_columns,
    loc_of,
)

_RATIO = 1.3  # between neighbouring curvatures from H/n up to H
_RATIOS_BELOW = (1.3, 1.35, 1.4, 1.5, 1.7, 2.0, 2.5, 3.5, 6.0)  # where little is at stake
_OPTION_BITS = 3  # The options are up to 1% from ideal, so a coarse table loses nothing.


def tight_bound(prior: Prior, theta: Tensor, spec: BoundSpec, cost: int) -> Bound:
    """The row's bound, for a `_coordinate` that uses `cost` values for each weight."""
    if spec.ball and spec.features > 1:
        return _under_the_ball(prior, theta, spec, cost)
    return coordinatewise(_value_and_kl, _resolution, prior, theta, spec, cost)


def _value_and_kl(prior: Any, offset: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    value, variance = prior._coordinate(offset, h)
    return value, _kl(value, variance, h)


def _kl_and_cost(prior: Any, offset: Tensor, share: Tensor, budget: Tensor) -> list[Tensor]:
    value, variance = prior._coordinate(offset, share * budget)
    return [_kl(value, variance, share * budget), budget * variance / 2]


def _kl(value: Tensor, variance: Tensor, h: Tensor) -> Tensor:
    kl = value - h * variance / 2
    return kl - kl.detach().clamp(max=0)


def _resolution(prior: Any, h: Tensor) -> Tensor:
    """A small θ first pulls on Q when it is about this size."""
    variance = prior._coordinate(torch.zeros_like(h), h).variance
    return variance.sqrt() * (variance * h).sqrt().clamp(2**-10, 1)


@functools.cache
def _curvature_shares(features: int) -> tuple[float, ...]:
    """The shares of H that a coordinate may be given, rising, with 1/n and 1 among them."""
    steps = math.ceil(math.log(features) / math.log(_RATIO))
    shares = [features ** (step / steps - 1) for step in range(steps + 1)]
    for ratio in _RATIOS_BELOW:
        shares.insert(0, shares[0] / ratio)
    return tuple(shares)


@functools.cache
def _share_tensors(
    features: int, ndim: int, device: torch.device
) -> tuple[Tensor, Tensor, LookupTable]:
    """The shares as a column, how many there are, and the limits of each option's price."""
    shares = np.array(_curvature_shares(features))
    count, limits = np.full((1,) * ndim, float(len(shares))), caps.price_limits(shares)
    return (
        constant(shares[:, None], device),
        constant(count, device),
        LookupTable(constant(limits, device)),
    )


def _under_the_ball(prior: Prior, theta: Tensor, spec: BoundSpec, cost: int) -> Bound:
    """The least (H/2) maxᵢ Varᵢ + Σᵢ KLᵢ, over mixtures of each coordinate's Q at a few curvatures.

    Every such mixture has mean θ, so the result is valid whatever the search finds.
    """
    shares = _curvature_shares(spec.features)
    if not prior._is_traceable or dispatch.backend_for(theta) == "reference":
        return in_blocks(_by_sorting, prior, theta, spec, cost * len(shares))
    bits = _OPTION_BITS + (theta.dtype == torch.float64)
    table = coordinate_table(_options, _kl_and_cost, _resolution, prior, theta, spec, bits, shares)
    if table is None:
        return in_blocks(_from_every_option, prior, theta, spec, len(shares) / 8)
    _, count, limits = _share_tensors(spec.features, theta.ndim, theta.device)
    arguments = table, has_columns(prior, spec), theta, loc_of(prior), spec, count, limits
    return fused(_from_table, *arguments, like=theta, wide=spec.dtype == torch.float64)


def _options(formula: Any, prior: Prior, offset: Tensor, share: Tensor, budget: Tensor) -> Tensor:
    return torch.stack(formula(prior, precise(centered(offset, loc_of(prior))), share, budget))


def _each_option(prior: Prior, theta: Tensor, spec: BoundSpec, shares: Tensor) -> Tensor:
    """Every weight's KL and cost at every share, as (2, …, options, n)."""
    spread = prior._map(lambda name, value, declared: value.unsqueeze(-2))
    weights, budget = theta.unsqueeze(-2), spec.curvature.unsqueeze(-2)
    column = shares.view(*(1,) * (theta.ndim - 1), -1, 1)
    if not prior._is_traceable:
        return _options(_kl_and_cost, spread, weights, column, budget)
    return fused(_options, _kl_and_cost, spread, weights, column, budget, like=weights)


def _by_sorting(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    shares = spec.curvature.new_tensor(_curvature_shares(spec.features))
    kl, cost = _each_option(prior, theta, spec, shares).movedim(-2, 1)
    within = caps.first_within_cap(kl.detach(), cost.detach(), shares)
    return caps.capped(lambda j: [x.gather(0, j.long()[None])[0] for x in (kl, cost)], within)


def _from_every_option(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    shares, count, limits = _share_tensors(spec.features, theta.ndim, theta.device)
    options = _each_option(prior, theta, spec, shares)
    like = theta.expand(*options.shape[1:-2], -1)
    return fused(_from_list, LookupTable(options), like, spec, count, limits, like=like, wide=True)


def _from_list(
    options: LookupTable, like: Tensor, spec: BoundSpec, count: Tensor, limits: LookupTable
) -> Bound:
    first = row_index(like) * (count * spec.features) + column_index(like)
    return caps.least_capped(lambda j: look_up(first + j * spec.features, options), count, limits)


def _from_table(
    table: Interpolant,
    by_column: bool,
    theta: Tensor,
    loc: Tensor | None,
    spec: BoundSpec,
    count: Tensor,
    limits: LookupTable,
) -> Bound:
    offset = centered(theta, loc)
    panel, position = table.locate(offset.abs())

    def option(j: Tensor) -> list[Tensor]:
        entry = panel * count + j
        entry = entry * spec.features + column_index(offset) if by_column else entry
        return [table.at(entry, position, output) for output in range(2)]

    return caps.least_capped(option, count, limits)
