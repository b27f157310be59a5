"""Computing a bound by the fastest route that a prior offers."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused, is_fused
from torchbounds.numerics.primitives import slopes
from torchbounds.numerics.roots import find_root
from torchbounds.numerics.tensors import as_tensor, widened
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import (
    at_valid_phi,
    batch_shape,
    fusing,
    in_blocks,
    needs_copies,
    select_rows,
)
from torchbounds.priors.tight.known_inputs import known_inputs_bound
from torchbounds.priors.tight.unknown_inputs import classifier_bound

P = TypeVar("P", bound=Prior)
_SEARCH_WIDTH = 60.0  # ln φ is sought this far on each side of the first guess.
_RUNGS = (0, 1, 2, 3, 4, 5, 6, 7.5, 9, 10.5, 12, 13.5, 15)  # and is first tried this far below it
_SUMMARY_BLOCK = 2**22  # weights


@dataclass(frozen=True)
class Route:
    """How a bound is computed: as one fused formula, or else in the steps that its family takes.

    Call it with a prior and a spec that have been aligned with θ. No value is read back. Outside
    the range of float32 or of a table, a kernel's bound is NaN or infinite. The caller can then
    ask again under `dispatch.using("reference")`.
    """

    weights: int  # how many the bounds cover, which says whether kernels pay
    tries_one_formula: bool

    def __call__(
        self, prior: Prior, theta: Tensor, spec: BoundSpec, rounded: bool = False
    ) -> Bound:
        """A `rounded` bound is in the caller's precision, and NaN in each bad row."""
        # A stream's length may have been unknown when it was planned.
        backend = dispatch.backend_for(theta, max(self.weights, theta.numel()))
        in_steps = functools.partial(_in_steps, backend, prior, theta, spec, rounded)
        if spec.loss or not self.tries_one_formula:
            return in_steps()
        arguments, options = (prior, theta, spec, rounded), fusing(prior, theta, spec)
        return fused(_as_one_formula, *arguments, otherwise=in_steps, backend=backend, **options)


def choose_route(prior: Prior, shape: Sequence[int], batch: Sequence[int]) -> Route:
    """The route to a batch of bounds from θ of this shape, which has as many batch axes."""
    weights = math.prod((*batch, *shape[len(batch) :]))
    return Route(weights, prior._is_traceable and not needs_copies(shape, batch))


def compute_bound(prior: Prior, theta: Tensor, spec: BoundSpec, rounded: bool = False) -> Bound:
    """A bound that no plan has a route for, such as that of a mixture's component."""
    if not isinstance(theta, Tensor):  # It is part of a formula that is being traced.
        return _by_family(prior, theta, spec)
    route = choose_route(prior, theta.shape, batch_shape(prior, theta.shape, spec))
    return route(prior, theta, spec, rounded)


def _by_the_loss(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The tight bound of a logistic, softmax or Poisson loss, which builds on the family's own."""
    if prior._nested:  # Each component chooses its own Q.
        return _by_family(prior, theta, spec)
    if spec.inputs is not None:
        return known_inputs_bound(compute_bound, prior, theta, spec)
    if (summary := summarize(prior, theta, spec)) is not None:
        return from_summary(prior, summary, spec)
    return classifier_bound(compute_bound, prior, theta, spec, is_summary=False)


def _as_one_formula(prior: Prior, theta: Tensor, spec: BoundSpec, rounded: bool) -> Bound:
    bound = at_valid_phi(_by_family, prior, theta, spec)
    if not rounded:
        return bound
    result = _rounded(bound.value, bound.kl, spec.dtype, spec.only_kl)
    phi = None if spec.only_kl else bound.phi
    return Bound(
        result.value, result.kl, phi if phi is None or phi is spec.phi else phi.to(spec.dtype)
    )


def _in_steps(
    backend: dispatch.Backend, prior: Prior, theta: Tensor, spec: BoundSpec, rounded: bool
) -> Bound:
    """The bound by the family's own steps, each of which may be a kernel."""
    in_kernels = backend != "reference" and prior._is_traceable
    with dispatch.using(backend):
        if spec.loss:
            bound = _by_the_loss(prior, theta, spec)
        elif in_kernels:
            bound = _by_family(prior, theta, spec)
        else:
            bound = in_blocks(_by_family, prior, theta, spec)
        if not rounded:
            return bound
        # A kernel's bound shows a bad weight, unless known inputs hide that weight from it.
        if in_kernels and not (spec.loss and spec.inputs is not None):
            arguments = bound.value, bound.kl, spec.dtype, spec.only_kl
            result = fused(_rounded, *arguments, **fusing(prior, theta, spec))
            return Bound(result.value, result.kl, bound.phi)
    return _marked(bound, prior, theta, spec)


def _marked(bound: Bound, prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The bound in the caller's precision, with NaN for each row whose θ or φ is bad."""
    bad = _bad_rows(theta, spec.phi, prior._event_axes)
    kl = torch.where(bad, math.nan, bound.kl).to(spec.dtype)
    value = kl if spec.only_kl else torch.where(bad, math.nan, bound.value).to(spec.dtype)
    return Bound(value, kl, bound.phi)


def _rounded(value: Tensor, kl: Tensor, dtype: torch.dtype, only_kl: bool) -> Bound:
    """The bound in the caller's precision, with NaN wherever a kernel gave no finite number."""
    is_number = (kl if only_kl else value).abs() < math.inf
    kl = torch.where(is_number, kl, math.nan).to(dtype)
    return Bound(kl if only_kl else torch.where(is_number, value, math.nan).to(dtype), kl, None)


def _bad_rows(theta: Tensor, phi: Tensor | None, axes: int) -> Tensor:
    row = tuple(range(-axes, 0))
    # The two ends tell, and need no copy of θ.
    lowest, highest = theta.detach().amin(row, keepdim=True), theta.detach().amax(row, keepdim=True)
    bad = ~(lowest.isfinite() & highest.isfinite())
    if phi is None:
        return bad
    return bad | ~((phi.amin(row, keepdim=True) > 0) & phi.amax(row, keepdim=True).isfinite())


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


def _by_family(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The first that the family offers: a summary of each row, its own bound, or a search for φ."""
    summary = _summary(prior, theta, spec)
    if summary is not None:
        return _from_summary(prior, summary, spec)
    bound = prior._bound(theta, spec)
    return from_kl(prior, theta, spec) if bound is None else bound


def _summary(prior: Prior, theta: Tensor, spec: BoundSpec) -> tuple[Tensor, ...] | None:
    """The family's summary of θ, from a kernel or else from blocks of rows. It may have none."""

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


def _from_summary(
    prior: Prior,
    summary: tuple[Tensor, ...],
    spec: BoundSpec,
    backend: dispatch.Backend | None = None,
) -> Bound:
    arguments = type(prior)._from_summary, prior, summary, spec

    def in_steps() -> Bound:
        with dispatch.using(backend) if backend else contextlib.nullcontext():
            return at_valid_phi(*arguments)

    if not prior._is_traceable:
        return in_steps()
    options = fusing(prior, summary[0], spec)
    return fused(at_valid_phi, *arguments, otherwise=in_steps, backend=backend, **options)


def summarize(prior: Prior, theta: Tensor, spec: BoundSpec) -> Tensor | None:
    """The prior's summary of θ, if it has one, with its few numbers along the last axis."""
    has_loc = getattr(prior, "loc", None) is not None
    if spec.loss and (spec.inputs is not None or has_loc):
        return None  # It would not tell the predictors, or what shrinking θ gains.
    with dispatch.using(dispatch.backend_for(theta)):
        # It will serve other hyperparameters, for which float32 might not do.
        parts = _summary(prior, theta, spec.plain().using(dtype=torch.float64))
    return None if parts is None else parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def from_summary(prior: Prior, summary: Tensor, spec: BoundSpec) -> Bound:
    """The bound from what `summarize` gave."""
    if spec.loss:
        return classifier_bound(from_summary, prior, summary, spec, is_summary=True)
    parts = (summary,) if summary.shape[-1] == 1 else summary.split(1, -1)
    size = spec.features * summary.numel()
    if size < dispatch.SMALLEST_FUSED:
        size = spec.features * math.prod(batch_shape(prior, summary.shape, spec))
    return _from_summary(prior, parts, spec, dispatch.backend_for(summary, size))


def is_one_formula(prior: Prior, data: Tensor, spec: BoundSpec, is_summary: bool) -> bool:
    """Whether the bound from θ or its summary is one fused formula, with no table before it."""
    if not prior._is_traceable or spec.loss:
        return False
    if not is_summary:
        return is_fused(_as_one_formula, prior, data, spec, False, **fusing(prior, data, spec))
    parts = data.split(1, -1)
    arguments = type(prior)._from_summary, prior, parts, spec
    return is_fused(at_valid_phi, *arguments, **fusing(prior, parts[0], spec))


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

    theta = theta.double().expand(*batch_shape(prior, theta.shape, spec), theta.shape[-1])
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
