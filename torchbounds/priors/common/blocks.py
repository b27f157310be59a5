"""Running a formula over rows: fused, or else a few at a time so that temporaries stay small."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch, replay
from torchbounds.kernels.fusion import fused, runs_by_setting
from torchbounds.numerics.primitives import is_narrow
from torchbounds.numerics.tensors import is_eager, needs_derivatives
from torchbounds.priors.base import Prior

P = TypeVar("P", bound=Prior)
_BLOCK = {"cpu": 2**18}  # Elements. On a CPU the temporaries should fit in cache.
_DEVICE_BLOCK = 2**24
_SMALLEST_NARROW_PHI = 1e-18  # Its square is still a normal float32.


def block_size(like: Tensor) -> int:
    return _BLOCK.get(like.device.type, _DEVICE_BLOCK)


def batch_shape(prior: Prior, shape: Sequence[int], spec: BoundSpec) -> tuple[int, ...]:
    """The shape of the bounds that a spec asks for, of data that have this shape."""
    batch = tuple(shape[: len(shape) - prior._event_axes])
    others = [value.shape[declared.stacked :] for _, value, declared in prior._hyperparameters()]
    others += [x.shape for x in (spec.curvature, spec.phi) if x is not None]
    for other in others:
        batch = tuple([n if m == 1 else m for n, m in zip(batch, other, strict=False)])
    return batch


def select(tensor: Tensor, axis: int, index: slice | Tensor) -> Tensor:
    """Some rows of a tensor, or all of it if it is broadcast along that axis."""
    return tensor if tensor.shape[axis] == 1 else tensor[(slice(None),) * axis + (index,)]


def select_rows(prior: P, spec: BoundSpec, axis: int, index: slice | Tensor) -> tuple[P, BoundSpec]:
    if any(v.shape[axis + d.stacked] > 1 for _, v, d in prior._hyperparameters()):
        prior = prior._map(lambda _, value, declared: select(value, axis + declared.stacked, index))
    if any(x.shape[axis] > 1 for x in spec.tensors().values()):
        spec = spec.map(lambda value: select(value, axis, index))
    return prior, spec


def over_rows(
    function: Callable[..., Bound],
    prior: Prior,
    data: Tensor,
    spec: BoundSpec,
    cost: float = 1,
    *shared: Any,
) -> Bound:
    """function(prior, data, spec, *shared), as kernels where it can be, and else `in_blocks`."""
    if not isinstance(data, Tensor):
        return function(prior, data, spec, *shared)

    def run(prior: Prior, data: Tensor, spec: BoundSpec) -> Bound:
        arguments = function, prior, data, spec, *shared
        unfused = functools.partial(in_blocks, function, prior, data, spec, cost, *shared)
        return fused(at_valid_phi, *arguments, otherwise=unfused, **fusing(prior, data, spec))

    if not prior._is_traceable or dispatch.backend_for(data) == "reference":
        return in_blocks(function, prior, data, spec, cost, *shared)
    if needs_copies(data.shape, batch_shape(prior, data.shape, spec)):
        return in_blocks(run, prior, data, spec)
    return run(prior, data, spec)


def fusing(prior: Prior, data: Tensor, spec: BoundSpec) -> dict[str, Any]:
    """The options of `fused` for a bound."""
    return {"like": data, "axes": prior._event_axes, "wide": spec.dtype == torch.float64}


def at_valid_phi(
    function: Callable[..., Any], prior: Any, data: Any, spec: BoundSpec, *shared: Any
) -> Any:
    """A formula's entry: a φ that is not positive, or too small for float32, gives NaN."""
    if spec.phi is None:
        return function(prior, data, spec, *shared)
    phi = spec.phi.double()
    phi = torch.where(phi > (_SMALLEST_NARROW_PHI if is_narrow(phi) else 0.0), phi, math.nan)
    result = function(prior, data, spec.using(phi=phi), *shared)
    echoes_phi = isinstance(result, Bound) and result.phi is phi
    return Bound(result.value, result.kl, spec.phi) if echoes_phi else result


def needs_copies(shape: Sequence[int], batch: Sequence[int]) -> bool:
    """Whether each of several rows serves several bounds, so that a kernel needs it copied."""
    rows = math.prod(shape[: len(batch)])
    if runs_by_setting(shape, batch, torch.is_grad_enabled()):
        batch = batch[1:]
    return 1 < rows < math.prod(batch)


def in_blocks(
    function: Callable[..., Bound],
    prior: P,
    data: Tensor,
    spec: BoundSpec,
    cost: float = 1,
    *shared: Any,
) -> Bound:
    """function(prior, data, spec, *shared), which uses `cost` values an element of data.

    Gradients do not reach what is `shared`.
    """

    def run(prior: P, data: Tensor, spec: BoundSpec) -> Bound:
        return at_valid_phi(function, prior, data, spec, *shared)

    if not is_eager(data) or not (batch := batch_shape(prior, data.shape, spec)):
        return run(prior, data, spec)
    axis = max(range(len(batch)), key=batch.__getitem__)
    elements = math.prod((*batch, *data.shape[len(batch) :])) * cost
    step = max(1, int(block_size(data) * batch[axis] / max(elements, 1)))
    if step >= batch[axis]:
        return run(prior, data, spec)
    starts = range(0, batch[axis], step)
    # One split has one backward pass, where slices would each fill a tensor of θ's size.
    pieces = data.split(step, axis) if data.shape[axis] > 1 else [data] * len(starts)
    parts = []
    for start, piece in zip(starts, pieces, strict=True):
        rows = slice(start, min(start + step, batch[axis]))
        some, asked = select_rows(prior, spec, axis, rows)
        part = _recomputed(run, some, piece, asked)
        parts.append(_spread(part, axis, rows.stop - start, spec.dtype))
    return pytree.tree_map(lambda *columns: torch.cat(columns, axis), *parts)


def _spread(bound: Bound, axis: int, size: int, dtype: torch.dtype) -> Bound:
    def spread(tensor: Tensor) -> Tensor:
        return tensor.expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])

    phi = None if bound.phi is None else spread(bound.phi.to(dtype))
    return Bound(spread(bound.value), spread(bound.kl), phi)


def _recomputed(function: Callable[..., Bound], *arguments: Any) -> Bound:
    """function(*arguments), which keeps only its arguments for the backward pass."""
    tensors, structure = pytree.tree_flatten(arguments)
    if not needs_derivatives(*tensors):
        return function(*arguments)

    def flat(*inputs: Tensor) -> list[Tensor]:
        return pytree.tree_leaves(function(*pytree.tree_unflatten(inputs, structure)))

    value, kl, *phi = replay.recomputed(flat, tensors)
    return Bound(value, kl, phi[0] if phi else None)
