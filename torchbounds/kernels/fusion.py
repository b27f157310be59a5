"""Running a torch formula as fused kernels, so that its mathematics is written once.

The formula is traced once for each pattern of broadcasting and dtypes, whatever the sizes. Its
launches are then laid out once for each signature, which adds the sizes and strides. On real
tensors the same code is the reference, which also gives second derivatives.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchbounds.kernels import dispatch, replay, self_check
from torchbounds.kernels.layout import Domain, Pattern, signature
from torchbounds.kernels.runner import Runner, launch_settings
from torchbounds.kernels.trace import COUNT, OPAQUE, Trace
from torchbounds.kernels.tracing.graph import COLUMN, ROW
from torchbounds.kernels.tracing.instructions import SHORT_ROW, Format
from torchbounds.kernels.tracing.symbolic import Untraceable
from torchbounds.numerics import records
from torchbounds.numerics.primitives import LookupTable
from torchbounds.numerics.tensors import is_plain_memory

T = TypeVar("T")
_MOST_CALLS = 4096  # signatures to remember
_HALVES = (torch.float16, torch.bfloat16)
_AXES = {(r, c): frozenset([ROW] * r + [COLUMN] * c) for r in (False, True) for c in (False, True)}
_traces: dict[Hashable, Trace | None] = {}
_calls: dict[Hashable, "_Call | None"] = {}

# Held while anything is traced or compiled. A child process would inherit it held, with no thread
# to release it, so a fork waits for it.
_tracing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_tracing.acquire, after_in_parent=_tracing.release, after_in_child=_tracing.release
    )


class _Call(NamedTuple):
    """All that is known of a call from its signature."""

    trace: Trace
    runner: Runner
    refitted: list[int]  # the inputs that `_fitted` changes
    needs_gradients: bool


def fused(
    formula: Callable[..., T],
    *arguments: Any,
    like: Tensor,
    axes: int = 1,
    wide: bool = False,
    otherwise: Callable[[], T] | None = None,
    backend: dispatch.Backend | None = None,
) -> T:
    """formula(*arguments), in kernels if it can be traced and `like` is where they run.

    Args:
        formula: A module-level function of tensors, `LookupTable`s and records of them.
        like: Has the shape (*batch, columns), or (*batch, tasks, columns) if `axes` is 2. The other
            tensors broadcast against it, and may have one more axis in front.
        wide: Asks for float64 arithmetic on each weight, which is otherwise float32 unless a
            tensor with a value for each weight is float64.
        otherwise: Stands in for the formula where it is not fused.
        backend: What `dispatch` has chosen for `like`, if it has been asked already.
    """
    backend = backend or dispatch.backend_for(like)
    if backend != "reference":
        leaves: list[Any] = []
        structure = records.flatten(arguments, leaves)
        try:
            if call := _call_for(formula, structure, leaves, like, axes, wide, backend):
                return _run(call, leaves)
        except dispatch.CannotCompile:
            pass
    return otherwise() if otherwise else formula(*arguments)


def is_fused(
    formula: Callable[..., Any], *arguments: Any, like: Tensor, axes: int, wide: bool
) -> bool:
    """Whether `fused` would run this call in kernels."""
    if (backend := dispatch.backend_for(like)) == "reference":
        return False
    leaves: list[Any] = []
    structure = records.flatten(arguments, leaves)
    with contextlib.suppress(dispatch.CannotCompile):
        return _call_for(formula, structure, leaves, like, axes, wide, backend) is not None
    return False


def runs_by_setting(shape: Sequence[int], batch: Sequence[int], needs_gradients: bool) -> bool:
    """Whether a launch runs over the same rows once for each index of the first batch axis.

    That is how a grid's settings share launches without a copy of θ for each.
    """
    shared = len(batch) > 1 and shape[0] == 1 < batch[0]
    return shared and not needs_gradients and math.prod(shape) >= dispatch.SMALLEST_FUSED


def _call_for(
    formula: Callable[..., Any],
    structure: Hashable,
    leaves: list[Any],
    like: Tensor,
    axes: int,
    wide: bool,
    backend: dispatch.Backend,
) -> _Call | None:
    described: list[Hashable] = [formula, structure, like.shape, like.device, axes, wide, backend]
    for leaf in leaves:
        if type(leaf) is records.Count:
            described.append(leaf)
        elif type(leaf) is not records.Carried:
            if not is_plain_memory(tensor := leaf.terms if type(leaf) is LookupTable else leaf):
                return None
            described.append((type(leaf) is LookupTable, signature(tensor)))
    key = torch.is_grad_enabled(), launch_settings(), *described
    try:
        return _calls[key]
    except KeyError:
        pass
    with _tracing:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        call = _calls[key] = _new_call(formula, structure, leaves, like, axes, wide, backend)
    return call


def _run(call: _Call, leaves: list[Any]) -> Any:
    trace, runner = call.trace, call.runner
    inputs = tensors = _tensors(leaves, trace.given)
    if call.refitted:
        inputs = list(tensors)
        for i in call.refitted:
            inputs[i] = _fitted(tensors[i], trace.inputs[i], runner.domain)
    if call.needs_gradients:
        outputs = _Fused.apply(call, leaves, *inputs)
    else:
        outputs = runner.forward(inputs)[0]
    every = [*tensors, *outputs]
    return records.unflatten(trace.returned, map(every.__getitem__, trace.sources))


def _tensors(leaves: Sequence[Any], given: Sequence[int]) -> list[Tensor]:
    return [leaves[i].terms if type(leaves[i]) is LookupTable else leaves[i] for i in given]


def _new_call(
    formula: Callable[..., Any],
    structure: Hashable,
    leaves: list[Any],
    like: Tensor,
    axes: int,
    wide: bool,
    backend: dispatch.Backend,
) -> _Call | None:
    tensors = _tensors(
        leaves, [i for i, x in enumerate(leaves) if isinstance(x, Tensor | LookupTable)]
    )
    needs = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors)
    domain = _domain(leaves, like, axes, any(needs))
    patterns = tuple(_pattern(leaf, domain, axes) for leaf in leaves)
    key = formula, structure, patterns, needs, axes, wide, backend
    if key not in _traces:
        try:
            _traces[key] = Trace(*key)
        except Untraceable:
            _traces[key] = None
    if (trace := _traces[key]) is None or 0 in domain.batch:
        return None
    inputs = [_fitted(x.detach(), p, domain) for x, p in zip(tensors, trace.inputs, strict=True)]
    pairs = enumerate(zip(inputs, tensors, strict=True))
    refitted = [i for i, (new, old) in pairs if (new.dtype, new.shape) != (old.dtype, old.shape)]
    program = trace.program(short_rows=backend == "cuda" and 1 < domain.columns <= SHORT_ROW)
    runner = Runner(program, inputs, domain)
    self_check.forward(trace, runner, leaves, inputs)
    return _Call(trace, runner, refitted, any(needs))


def _domain(leaves: Sequence[Any], like: Tensor, axes: int, needs_gradients: bool) -> Domain:
    batch: tuple[int, ...] = tuple(like.shape[:-axes])
    ndim, columns, number = like.ndim, like.shape[-1], 0
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            own = leaf.shape[-ndim:-axes]
            batch = tuple(b if a == 1 else a for a, b in zip(own, batch, strict=True))
            columns = max(columns, leaf.shape[-1])
        elif isinstance(leaf, records.Count):
            number = int(leaf)
    if runs_by_setting(like.shape, batch, needs_gradients):
        return Domain((1, *batch[1:]), columns, number, like.device, settings=batch[0])
    return Domain(batch, columns, number, like.device)


def _pattern(leaf: Any, domain: Domain, axes: int) -> Pattern | str:
    if isinstance(leaf, LookupTable):
        return Pattern(Format(torch.float64, terms=len(leaf.terms)), 0, 0, frozenset())
    if not isinstance(leaf, Tensor):
        return COUNT if isinstance(leaf, records.Count) else OPAQUE
    shape, stacked = leaf.shape, leaf.ndim - len(domain.batch) - axes
    columns, dtype = shape[-1] > 1, leaf.dtype
    # One row is treated as many, so that it needs no kernel of its own.
    rows = math.prod(shape[stacked + (domain.settings > 1) : -axes]) > 1 or (
        columns and dtype != torch.float64 and domain.rows == 1
    )
    if dtype != torch.float64 and not (dtype in _HALVES and columns):
        dtype = torch.float32
    format = Format(dtype, not columns or leaf.stride(-1) == 1)
    tasks = shape[-2] if axes > 1 else 0
    return Pattern(format, shape[0] * stacked, tasks, _AXES[rows, columns])


def _fitted(tensor: Tensor, pattern: Pattern, domain: Domain) -> Tensor:
    """The tensor in a dtype that kernels read, and with all of the rows if it has any."""
    if pattern.format.terms:
        return tensor
    tensor, shape = tensor.to(pattern.format.dtype), list(tensor.shape)
    if ROW in pattern.axes:
        for axis in domain.row_axes(pattern):
            shape[axis] = domain.batch[axis - bool(pattern.levels)]
    return tensor if list(tensor.shape) == shape else tensor.expand(shape)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, leaves: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = call.runner.forward(inputs)
        # Tensors are held only through `save_for_backward`, so that hooks can move them away.
        ctx.call, ctx.leaves = (
            call,
            [None if isinstance(x, Tensor | LookupTable) else x for x in leaves],
        )
        copied = call.runner.forward_pass.copied
        ctx.save_for_backward(*kept, *[inputs[i] for i, _ in copied])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        trace, runner, saved = ctx.call.trace, ctx.call.runner, ctx.saved_tensors
        copied = runner.forward_pass.copied
        kept = saved[: len(saved) - len(copied)]
        if not replay.needs_reference((*kept, *upstream)):
            with contextlib.suppress(dispatch.CannotCompile):
                key = runner.backward_key(kept, upstream)
                if (backward_pass := runner.backward_passes.get(key)) is None:
                    with _tracing:
                        backward_pass = runner.backward_pass(kept, upstream)
                        self_check.backward(
                            trace, runner, backward_pass, ctx.leaves, kept, upstream
                        )
                        runner.backward_passes[key] = backward_pass
                if backward_pass.schedule.is_usable:
                    return None, None, *runner.backward(backward_pass, kept, upstream)
        inputs = list(kept[: len(trace.inputs)])
        for (i, _), original in zip(copied, saved[len(kept) :], strict=True):
            inputs[i] = original
        with dispatch.using("reference"):
            reference = functools.partial(trace.reference, ctx.leaves)
            return None, None, *replay.again(reference, inputs, upstream)
