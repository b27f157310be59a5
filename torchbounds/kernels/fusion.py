"""Running a torch formula as fused kernels, so that its mathematics is written once.

The formula is traced once for each pattern of broadcasting and dtypes, whatever the sizes. On
real tensors the same code is the reference, which also gives second derivatives.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbounds.kernels import dispatch, replay
from torchbounds.kernels.program import Domain, Pattern, Program, is_viewable
from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.graph import COLUMN, ROW
from torchbounds.kernels.tracing.instructions import Format, Strided
from torchbounds.kernels.tracing.symbolic import (
    Entries,
    NeedsFloat64,
    Opaque,
    Symbolic,
    Untraceable,
)
from torchbounds.numerics import records
from torchbounds.numerics.primitives import Table

T = TypeVar("T")
MOST_UNROLLED = 16  # tasks, or levels of one hyperparameter
_HALVES = (torch.float16, torch.bfloat16)
_AXES = {(r, c): frozenset([ROW] * r + [COLUMN] * c) for r in (False, True) for c in (False, True)}
_tracing = threading.RLock()
_traces: dict[Hashable, "_Trace | None"] = {}


class _Trace(NamedTuple):
    program: Program
    structure: Hashable
    sources: list[int]  # each result's position among the inputs, followed by the outputs


def fused(
    formula: Callable[..., T],
    *arguments: Any,
    like: Tensor,
    axes: int = 1,
    wide: bool = False,
    otherwise: Callable[[], T] | None = None,
) -> T:
    """formula(*arguments), in kernels if it can be traced and `like` is where they run.

    Args:
        formula: A module-level function of tensors, `Table`s and records of them.
        like: Has the shape (*batch, columns), or (*batch, tasks, columns) if `axes` is 2. The other
            tensors broadcast against it, and may have one more axis in front.
        wide: Asks for float64 arithmetic on each weight, which is otherwise float32 unless a
            tensor with a value for each weight is float64.
        otherwise: Stands in for the formula where it is not fused.
    """
    backend = dispatch.backend_for(like)
    if backend != "reference":
        leaves: list[Any] = []
        structure = records.flatten(arguments, leaves)
        try:
            found = _run(formula, structure, leaves, like, axes, wide, backend)
        except dispatch.CannotCompile:
            found = None
        if found is not None:
            return found
    return otherwise() if otherwise else formula(*arguments)


def _run(
    formula: Callable[..., T],
    structure: Hashable,
    leaves: list[Any],
    like: Tensor,
    axes: int,
    wide: bool,
    backend: dispatch.Backend,
) -> T | None:
    domain = _domain(leaves, like, axes)
    patterns = tuple(_pattern(leaf, domain, axes) for leaf in leaves)
    given = [i for i, pattern in enumerate(patterns) if isinstance(pattern, Pattern)]
    tensors = [leaves[i].terms if patterns[i].format.terms else leaves[i] for i in given]  # type: ignore[union-attr]
    tracks = torch.is_grad_enabled()
    needs = tuple(tracks and tensor.requires_grad for tensor in tensors)
    key = formula, structure, patterns, needs, axes, wide, backend
    if (trace := _traces.get(key, key)) is key:
        with _tracing:
            trace = _traces[key] = _traced(*key)
    if not isinstance(trace, _Trace) or 0 in domain.batch:
        return None
    inputs = [_fitted(x, p, domain) for x, p in zip(tensors, trace.program.inputs, strict=True)]

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        rebuilt = list(leaves)
        results: list[Tensor] = []
        for i, tensor in zip(given, tensors, strict=True):
            rebuilt[i] = Table(tensor) if isinstance(leaves[i], Table) else tensor
        records.flatten(formula(*records.unflatten(structure, iter(rebuilt))), results)
        return [x for x, at in zip(results, trace.sources, strict=True) if at >= len(tensors)]

    if any(needs):
        outputs = _Fused.apply(trace.program, domain, on_tensors, *inputs)
    else:
        outputs = trace.program.forward(inputs, domain)[0]
    every = [*tensors, *outputs]
    return records.unflatten(trace.structure, (every[source] for source in trace.sources))


def _domain(leaves: Sequence[Any], like: Tensor, axes: int) -> Domain:
    batch: tuple[int, ...] = like.shape[:-axes]
    ndim, columns, number = like.ndim, like.shape[-1], 0
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            own = leaf.shape[-ndim:-axes]
            if own != batch:
                batch = tuple(b if a == 1 else a for a, b in zip(own, batch, strict=True))
            columns = max(columns, leaf.shape[-1])
        elif isinstance(leaf, records.Count):
            number = int(leaf)
    return Domain(tuple(batch), columns, number, like.device)


def _pattern(leaf: Any, domain: Domain, axes: int) -> Pattern | str:
    if isinstance(leaf, Table):
        return Pattern(Format(torch.float64, terms=len(leaf.terms)), 0, 0, frozenset())
    if not isinstance(leaf, Tensor):
        return "count" if isinstance(leaf, records.Count) else "opaque"
    shape, stacked = leaf.shape, leaf.ndim - len(domain.batch) - axes
    columns, dtype = shape[-1] > 1, leaf.dtype
    # One row is treated as many, so that it needs no kernel of its own.
    rows = math.prod(shape[stacked:-axes]) > 1 or (
        columns and dtype != torch.float64 and math.prod(domain.batch) == 1
    )
    if dtype != torch.float64 and not (dtype in _HALVES and columns):
        dtype = torch.float32
    format = Format(dtype, not columns or leaf.stride(-1) == 1)
    return Pattern(
        format, shape[0] * stacked, shape[-2] * (axes - 1) if axes > 1 else 0, _AXES[rows, columns]
    )


def _fitted(tensor: Tensor, pattern: Pattern, domain: Domain) -> Tensor:
    """The tensor, copied if a kernel could not step through it."""
    if pattern.format.terms:
        return tensor
    if tensor.dtype != pattern.format.dtype:
        tensor = tensor.to(pattern.format.dtype)
    if ROW not in pattern.axes or len(domain.batch) < 2:
        return tensor
    first = bool(pattern.levels)
    shape = *tensor.shape[:first], *domain.batch, *tensor.shape[first + len(domain.batch) :]
    tensor = tensor if tensor.shape == shape else tensor.expand(shape)
    if is_viewable(tensor, pattern, domain):
        return tensor
    return tensor.contiguous()


def _traced(
    formula: Callable[..., Any],
    structure: Hashable,
    patterns: Sequence[Pattern | str],
    needs: Sequence[bool],
    axes: int,
    wide: bool,
    backend: dispatch.Backend,
) -> _Trace | None:
    inputs = [pattern for pattern in patterns if isinstance(pattern, Pattern)]
    if any(max(pattern.levels, pattern.tasks) > MOST_UNROLLED for pattern in inputs):
        return None
    tiles = [pattern.format.dtype for pattern in inputs if pattern.axes == graph.TILE]
    narrow = bool(tiles) and not wide and torch.float64 not in tiles
    names = (f"input {i}" for i in range(len(inputs)))
    leaves = [
        _stand_in(x, next(names) if isinstance(x, Pattern) else "", axes, narrow) for x in patterns
    ]
    results: list[Any] = []
    try:
        shape = records.flatten(formula(*records.unflatten(structure, iter(leaves))), results)
    except NeedsFloat64:
        return _traced(formula, structure, patterns, needs, axes, True, backend)
    except Untraceable:
        return None
    given = [leaf for leaf, x in zip(leaves, patterns, strict=True) if isinstance(x, Pattern)]
    positions = {id(leaf): i for i, leaf in enumerate(given)}
    outputs = [result for result in results if id(result) not in positions]
    fresh = iter(range(len(given), len(given) + len(outputs)))
    sources = [positions[id(x)] if id(x) in positions else next(fresh) for x in results]
    held = Format(torch.float32 if narrow else torch.float64)
    inputs = [
        x._replace(format=held._replace(terms=x.format.terms)) if x.format.terms else x
        for x in inputs
    ]
    program = Program(inputs, outputs, needs, axes > 1, narrow, dispatch.load(backend, "launch"))
    return _Trace(program, shape, sources)


def _stand_in(pattern: Pattern | str, name: str, axes: int, narrow: bool) -> Any:
    if pattern == "count":
        return Symbolic(np.full((1,) * (axes + 1), graph.node("number", (), None, ())), narrow)
    if not isinstance(pattern, Pattern):
        return Opaque()
    if pattern.format.terms:
        return Entries(name, pattern.format.terms)
    shape = [pattern.levels] * bool(pattern.levels) + [1] + [pattern.tasks] * (axes - 1) + [1]
    nodes = [graph.load(place, pattern.axes) for place in pattern.places(name)]
    return Symbolic(np.reshape(np.array(nodes, dtype=object), shape), narrow)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, program: Program, domain: Domain, on_tensors: replay.Function, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, kept = program.forward(inputs, domain)
        ctx.program, ctx.domain, ctx.function = program, domain, on_tensors
        ctx.strides = [tensor[1:] for tensor in kept]
        ctx.save_for_backward(*inputs, *(tensor.tensor for tensor in kept))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.program.inputs)
        if not replay.needs_reference(upstream):
            kept = [Strided(x, *rest) for x, rest in zip(saved[count:], ctx.strides, strict=True)]
            with contextlib.suppress(dispatch.CannotCompile):
                return None, None, None, *ctx.program.backward(kept, upstream, ctx.domain)
        with dispatch.using("reference"):
            return None, None, None, *replay.again(ctx.function, saved[:count], upstream)
