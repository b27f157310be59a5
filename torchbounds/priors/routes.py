"""Computing a bound by the fastest route that a prior offers."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.primitives import slopes
from torchbounds.numerics.roots import find_root
from torchbounds.numerics.tensors import as_tensor, widened
from torchbounds.priors.base import Prior
from torchbounds.priors.blocks import (
    at_valid_phi,
    batch_shape,
    fusing,
    in_blocks,
    is_repeated,
    select_rows,
)

P = TypeVar("P", bound=Prior)
_SEARCH_WIDTH = 60.0  # ln φ is sought this far on each side of the first guess.
_RUNGS = (0, 1, 2, 3, 4, 5, 6, 7.5, 9, 10.5, 12, 13.5, 15)  # and is first tried this far below it
_SUMMARY_BLOCK = 2**22  # weights


def compute_bound(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The bound, for a prior and a spec that have been aligned with θ. No value is read back.

    Outside the range of float32 or of a table, a kernel's bound is NaN or infinite. The caller
    can then ask again under `dispatch.using("reference")`.
    """
    if not isinstance(theta, Tensor):
        return _by_route(prior, theta, spec)
    with dispatch.using(backend_for(prior, theta, spec)):
        if not (prior._is_traceable and dispatch.backend_for(theta) != "reference"):
            return in_blocks(_by_route, prior, theta, spec)
        if is_repeated(prior, theta, spec):
            return _by_route(prior, theta, spec)
        return fused(
            at_valid_phi,
            _by_route,
            prior,
            theta,
            spec,
            otherwise=lambda: _by_route(prior, theta, spec),  # Its parts may still be fused.
            **fusing(prior, theta, spec),
        )


def kl_by_route(prior: Prior, theta: Tensor, phi: Tensor, *, repeated: bool = False) -> Tensor:
    """KL(N(θ, diag φ²) ‖ prior) as `kl_divergence` gives it, in float64 and without its checks."""
    theta, phi = torch.broadcast_tensors(
        theta.double(), widened(as_tensor(phi, "phi"), theta.device)
    )
    ndim = max(theta.ndim, *(len(d.weights_shape(v)) for _, v, d in prior._hyperparameters()), 1)

    def padded(x: Tensor, stacked: int = 0, own: int = 0) -> Tensor:
        spare = (1,) * (ndim + stacked + own - x.ndim)
        return widened(x.reshape(*x.shape[:stacked], *spare, *x.shape[stacked:]), theta.device)

    axes, prior = prior._event_axes, prior._map(lambda _, x, d: padded(x, d.stacked, d.is_matrix))
    sizes = theta.shape[-1], theta.shape[-2] if axes == 2 else 1
    spec = BoundSpec("exact", *sizes, False, padded(theta.new_zeros(())), theta.dtype, padded(phi))
    kl = compute_bound(prior, padded(theta), spec.using(only_kl=True, repeated=repeated)).kl
    return kl.reshape(kl.shape[:-axes])


def backend_for(prior: Prior, theta: Tensor, spec: BoundSpec) -> dispatch.Backend:
    """One choice for the whole call, by the number of weights that its bounds cover."""
    size = theta.numel()
    if size < dispatch.SMALLEST_FUSED:
        size = math.prod((*batch_shape(prior, theta, spec), *theta.shape[-prior._event_axes :]))
    return dispatch.backend_for(theta, size)


def _by_route(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    summary = _summary(prior, theta, spec)
    if summary is not None:
        return _from_summary(prior, summary, spec)
    bound = prior._bound(theta, spec)
    return from_kl(prior, theta, spec) if bound is None else bound


def _summary(prior: Prior, theta: Tensor, spec: BoundSpec) -> tuple[Tensor, ...] | None:
    def in_pieces() -> tuple[Tensor, ...] | None:
        if not isinstance(theta, Tensor) or theta.numel() <= _SUMMARY_BLOCK:
            return prior._summarize(theta, spec)
        axis = max(range(theta.ndim - prior._event_axes), key=theta.size, default=None)
        if axis is None:
            return prior._summarize(theta, spec)
        step, parts = max(1, _SUMMARY_BLOCK * theta.shape[axis] // theta.numel()), []
        for index, piece in enumerate(theta.split(step, axis)):
            some, asked = select_rows(prior, spec, axis, slice(index * step, (index + 1) * step))
            if (part := some._summarize(piece, asked)) is None:
                return None
            parts.append(part)
        return tuple(torch.cat(column, axis) for column in zip(*parts, strict=True))

    if not prior._is_traceable or not isinstance(theta, Tensor):
        return in_pieces()
    # What a summary does not read must not make a kernel repeat θ's rows.
    read = summary_reads(prior)
    alone = prior._map(lambda name, x, d: x if name in read else _first_row(x, d.stacked, prior))
    bare = spec.map(lambda x: _first_row(x, 0, prior) if x is not spec.inputs else x)
    return fused(
        type(prior)._summarize,
        alone,
        theta,
        bare,
        otherwise=in_pieces,
        **fusing(prior, theta, spec),
    )


def _first_row(values: Tensor, stacked: int, prior: Prior) -> Tensor:
    batch = values.shape[stacked : values.ndim - prior._event_axes]
    return (
        values[(slice(None),) * stacked + (slice(1),) * len(batch)] if batch.numel() > 1 else values
    )


def _from_summary(prior: Prior, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
    if not prior._is_traceable:
        return prior._from_summary(summary, spec)
    arguments = type(prior)._from_summary, prior, summary, spec
    return fused(at_valid_phi, *arguments, **fusing(prior, summary[0], spec))


def summarize(prior: Prior, theta: Tensor, spec: BoundSpec) -> Tensor | None:
    """The prior's summary of θ, if it has one, with its few numbers along the last axis."""
    with dispatch.using(dispatch.backend_for(theta)):
        # It will serve other hyperparameters, for which float32 might not do.
        parts = _summary(prior, theta, spec.using(dtype=torch.float64))
    return None if parts is None else parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def from_summary(prior: Prior, summary: Tensor, spec: BoundSpec) -> Bound:
    """The bound from what `summarize` gave."""
    size = spec.features * math.prod(batch_shape(prior, summary, spec))
    with dispatch.using(dispatch.backend_for(summary, size)):
        return _from_summary(prior, summary.split(1, -1), spec)


def summary_reads(prior: Prior) -> set[str]:
    """The hyperparameters that an aligned prior's summary of θ may depend on."""
    return {
        name
        for name, value, declared in prior._hyperparameters()
        if declared.units == "loc" or declared.is_matrix or value.shape[-1] > 1
    }


def from_kl(prior: Prior, theta: Tensor, spec: BoundSpec, cost: int = 1) -> Bound:
    """The bound from `prior.kl` alone, with φ found by Newton's method on its derivatives."""
    return in_blocks(_from_own_kl, prior, theta, spec, cost)


def _from_own_kl(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    def kl(prior: Prior, theta: Tensor, phi: Tensor) -> Tensor:
        theta, phi = torch.broadcast_tensors(theta, phi)
        return prior.kl(theta, phi).unsqueeze(-1)

    theta = theta.double().expand(*batch_shape(prior, theta, spec), theta.shape[-1])
    phi = best_phi(kl, prior, theta, spec) if spec.phi is None else spec.phi
    return spec.at_width(kl(prior, theta, phi), phi)


def best_phi(
    kl: Callable[[P, Tensor, Tensor], Tensor],
    prior: P,
    theta: Tensor,
    spec: BoundSpec,
    width: float = _SEARCH_WIDTH,
    scan: bool = True,
) -> Tensor:
    """The φ that minimises the bound, given kl(prior, θ, φ) for each row or each weight.

    A prior with several scales has a local minimum for each, among which a `scan` chooses.
    """
    separate = prior.factorized and not spec.ball
    fields = {name: value for name, value, _ in prior._hyperparameters()}

    def stationarity(t: Tensor, theta: Tensor, h: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        given = dict(zip(fields, values, strict=True))
        rebuilt = prior._map(lambda name, value, declared: given[name])
        first, second = slopes(t, lambda at: kl(rebuilt, theta, at.exp()))
        push = h * (2 * t).exp()
        return first + push, second + 2 * push

    spread = theta.square().mean(-1, keepdim=True)
    start = -0.5 * (spec.budget / spec.features + 1 / torch.where(spread > 0, spread, 1.0)).log()
    start = start + torch.zeros_like(theta) if separate else start
    h, bracket = spec.curvature if separate else spec.budget, (start - width, start + width)

    def bound_at(t: Tensor) -> Tensor:
        terms, cost = kl(prior, theta, t.exp()), h * (2 * t).exp() / 2
        if separate and terms.shape[-1] > 1:
            return terms + cost
        return terms.sum(-1, keepdim=True) + cost.sum(-1, keepdim=True)

    if scan:
        with torch.no_grad():
            start = _lowest(bound_at, [start.detach() - rung for rung in _RUNGS])
    return find_root(stationarity, start, *bracket, theta, h, *fields.values()).exp()


def _lowest(function: Callable[[Tensor], Tensor], points: list[Tensor]) -> Tensor:
    best, least = points[0], function(points[0])
    for point in points[1:]:
        lower = (value := function(point)) < least
        best, least = torch.where(lower, point, best), torch.where(lower, value, least)
    return best
