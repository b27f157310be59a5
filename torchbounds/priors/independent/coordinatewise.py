"""Bounds that are a sum over coordinates of one costly, even function of θᵢ − locᵢ."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.tables import Interpolant, origin_below, tabulate
from torchbounds.numerics import records
from torchbounds.numerics.primitives import column_index, precise, sum_up
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import over_rows

P = TypeVar("P", bound=Prior)
Formula = Callable[..., Sequence[Tensor]]
"""Maps (prior, θᵢ − locᵢ, h) to a coordinate's bound, its KL and perhaps its φ."""


def coordinatewise(
    formula: Formula,
    resolution: Callable[[Any, Tensor], Tensor],
    prior: Prior,
    theta: Tensor,
    spec: BoundSpec,
    cost: int = 1,
) -> Bound:
    """The sum of a formula over coordinates, from a table where that pays.

    The formula has no detail finer than resolution(prior, h).
    """
    bits = 6 if theta.dtype == torch.float64 else 4
    table = coordinate_table(_outputs, formula, resolution, prior, theta, spec, bits)
    if table is None:
        return over_rows(_directly, prior, theta, spec, cost, formula)
    # Unlike a formula, a table has gradients to carry, so it does not go by `over_rows`.
    arguments = table, has_columns(prior, spec), theta, loc_of(prior), spec
    return fused(_from_table, *arguments, like=theta, wide=spec.dtype == torch.float64)


def loc_of(prior: Prior) -> Tensor | None:
    return getattr(prior, "loc", None)


def without_loc(prior: P) -> P:
    return prior if loc_of(prior) is None else records.changed(prior, loc=None)


def has_columns(prior: Prior, spec: BoundSpec) -> bool:
    """Whether each feature has a function of its own."""
    hyperparameters = (v for _, v, d in prior._hyperparameters() if d.units != "loc")
    return any(value.shape[-1] > 1 for value in (spec.curvature, *hyperparameters))


def rows_are_alike(prior: Prior, spec: BoundSpec) -> bool:
    shapes = [v.shape[d.stacked :] for _, v, d in prior._hyperparameters() if d.units != "loc"]
    return all(shape[:-1].numel() == 1 for shape in (spec.curvature.shape, *shapes))


def coordinate_table(
    outputs: Callable[..., Tensor],
    formula: Formula,
    resolution: Callable[[Any, Tensor], Tensor],
    prior: Prior,
    theta: Tensor,
    spec: BoundSpec,
    bits: int,
    options: tuple[float, ...] = (1.0,),
) -> Interpolant | None:
    """A table of outputs(formula, prior, offset, option, curvature), if one serves all rows."""
    if not theta.numel() or not prior._is_traceable or dispatch.backend_for(theta) == "reference":
        return None
    if not rows_are_alike(prior, spec):
        return None
    plain = without_loc(prior)
    with torch.no_grad():
        origin = fused(_origin, resolution, plain, spec.curvature, like=spec.curvature)

    def values(points: Tensor, option: Tensor) -> Tensor:
        arguments = outputs, formula, plain, points, origin, option, spec.curvature
        return fused(_at_points, *arguments, like=points)

    columns = spec.features if has_columns(prior, spec) else 1
    return tabulate(
        values, theta, loc_of(prior), origin, bits=bits, options=options, columns=columns
    )


def _origin(resolution: Callable[[Any, Tensor], Tensor], prior: Prior, h: Tensor) -> Tensor:
    return origin_below(0.99 * resolution(prior, h))  # so that rounding cannot decide a round one


def _at_points(
    outputs: Callable[..., Tensor],
    formula: Formula,
    prior: Prior,
    points: Tensor,
    origin: Tensor,
    *rest: Tensor,
) -> Tensor:
    return outputs(formula, prior, points * origin, *rest)


def _outputs(formula: Formula, prior: Prior, offset: Tensor, option: Tensor, h: Tensor) -> Tensor:
    return torch.stack(list(formula(prior, offset, h)))


def _directly(prior: Prior, theta: Tensor, spec: BoundSpec, formula: Formula) -> Bound:
    value, kl, *phi = formula(prior, precise(centered(theta, loc_of(prior))), spec.curvature)
    wanted = phi[0].to(spec.dtype) if phi and spec.wants_phi else None
    return Bound(spec.sum(value), spec.sum(kl), wanted)


def _from_table(
    table: Interpolant, by_column: bool, theta: Tensor, loc: Tensor | None, spec: BoundSpec
) -> Bound:
    offset = centered(theta, loc)
    entry, position = table.locate(offset.abs())
    entry = entry * spec.features + column_index(offset) if by_column else entry
    value, kl, *phi = (table.at(entry, position, output) for output in range(table.outputs))
    wanted = phi[0].to(spec.dtype) if phi and spec.wants_phi else None
    total = sum_up(value, spec.features)
    return Bound(total, sum_up(kl, spec.features) if spec.wants_kl else total * math.nan, wanted)
