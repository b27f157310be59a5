"""A whole call as one operator, which is how torch.compile sees it.

Compiled code then runs the very kernels that eager code does, for any prior. Tracing into the
references would be slow to compile and to run, and would rewrite their careful arithmetic.
"""

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torchbounds.bound import Bound, BoundSpec
from torchbounds.numerics import records
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import batch_shape

Function = Callable[[Prior, Tensor, BoundSpec], Bound]
_COUNTS = "features", "tasks", "classes", "predictors"
_ADDRESS = "the object at"
_AUTOGRAD = (
    "AutogradFunctionality",
    "AutogradOther",
    "ADInplaceOrView",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchGradWrapper",
    "FuncTorchDynamicLayerBackMode",
)


@dataclass
class _CompiledCall:
    """All of a call but its tensors and sizes."""

    function: Function
    structure: Hashable
    others: Sequence[Any]
    _patterns: dict[Hashable, list[list[bool]]] = field(default_factory=dict)

    def arguments(self, tensors: Sequence[Tensor], counts: Sequence[int]) -> tuple[Any, ...]:
        given, others = iter(tensors), iter(self.others)
        prior, theta, spec = _rebuilt(self.structure, given, others)
        return prior, theta, spec.using(**dict(zip(_COUNTS, counts, strict=True)))

    def results(self, tensors: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        prior, theta, spec = self.arguments(tensors, counts)
        bound = self.function(prior, theta, spec)
        own_phi = bound.phi if spec.phi is None else None
        parts = [bound.kl] if spec.only_kl else [bound.value, bound.kl, own_phi]
        return [x.to(spec.dtype) for x in parts if x is not None]

    def shapes(self, tensors: Sequence[Tensor], counts: Sequence[int]) -> list[list[int]]:
        """The results' shapes, which a run without data tells for all sizes at once."""
        key = tuple(tuple(bool(size == 1) for size in tensor.shape) for tensor in tensors)
        if key not in self._patterns:
            layouts, sizes = [(_hints(x.shape), x.dtype) for x in tensors], _hints(counts)

            def run() -> list[Tensor]:
                return self.results(
                    [torch.empty(s, dtype=d, device="meta") for s, d in layouts], sizes
                )

            with ThreadPoolExecutor(1) as thread:  # which has none of the compiler's modes
                results = thread.submit(run).result()
            self._patterns[key] = [[size != 1 for size in part.shape] for part in results]
        prior, theta, spec = self.arguments(tensors, counts)
        full = *batch_shape(prior, theta.shape, spec), *theta.shape[-prior._event_axes :]
        patterns = self._patterns[key]
        return [[n if long else 1 for n, long in zip(full, x, strict=True)] for x in patterns]


_calls: list[_CompiledCall] = []
_recorded: dict[int, "_Recording"] = {}
_tickets = itertools.count(1)


def as_one_operator(function: Function, *arguments: Any) -> Bound:
    """function(prior, θ, spec), from inside compiled code."""
    prior, theta, spec = arguments
    tensors: list[Tensor] = []
    others: list[Any] = []
    counts = [getattr(spec, name) for name in _COUNTS]
    bare = spec.using(**dict.fromkeys(_COUNTS, 0))
    structure = _described((prior, theta, bare), tensors, others)
    needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    parts = _forward(_register(function, structure, *others), tensors, counts, needs)[:-1]
    if spec.only_kl:
        return Bound(parts[0], parts[0], None)
    return Bound(parts[0], parts[1], parts[2] if len(parts) > 2 else spec.phi)


def _described(value: Any, tensors: list[Tensor], others: list[Any]) -> Hashable:
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor"
    if isinstance(value, Prior | BoundSpec):
        names = tuple(field.name for field in fields(value))
        kind: type = type(value)
        return kind, names, _described(tuple(getattr(value, x) for x in names), tensors, others)
    if isinstance(value, tuple) and any(isinstance(x, Tensor | Prior) for x in value):
        return tuple, (), tuple(_described(x, tensors, others) for x in value)
    others.append(_fixed(value))
    return "other"


def _fixed(value: Any) -> Any:
    """Labels are compiled in, even where the compiler would leave other numbers open."""
    if isinstance(value, tuple):
        return tuple(_fixed(part) for part in value)
    if isinstance(value, Distribution):  # The compiler of torch 2.11 can pass on only its address.
        return _ADDRESS, id(value)
    return guard_scalar(value) if isinstance(value, int | float) else value


def _rebuilt(structure: Any, tensors: Iterator[Tensor], others: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(tensors if structure == "tensor" else others)
    kind, names, parts = structure
    if kind is tuple:
        return tuple(_rebuilt(part, tensors, others) for part in parts)
    return records.build(kind, dict(zip(names, _rebuilt(parts, tensors, others), strict=True)))


@torch.compiler.assume_constant_result
def _register(function: Function, structure: Hashable, *others: Any) -> int:
    """Store a call, and return the number by which the operator will find it.

    This runs once, as the code is compiled, while the compiler holds every object in it.
    """
    _calls.append(_CompiledCall(function, structure, [_object_at(x) for x in others]))
    return len(_calls) - 1


def _object_at(value: Any) -> Any:
    is_address = isinstance(value, tuple) and value[:1] == (_ADDRESS,)
    return ctypes.cast(value[1], ctypes.py_object).value if is_address else value


def _hints(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


@contextlib.contextmanager
def _with_autograd(tracks: bool = True) -> Iterator[None]:
    """An operator's body runs below autograd, which even a search for φ may need."""
    with contextlib.ExitStack() as stack:
        for name in _AUTOGRAD:
            key = getattr(torch._C.DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.set_grad_enabled(tracks))
        yield


class _Recording:
    """A forward pass's graph, kept for the backward operator.

    Compiled code may reuse an input's memory and compute the input again, so what the graph saves
    of an input is a note of where to find it.
    """

    def __init__(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self.leaves = [
            x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)
        ]
        self.results: list[Tensor] = []
        self.inputs = inputs = list(tensors)
        owners = {x.untyped_storage().data_ptr(): i for i, x in enumerate(tensors)}
        shared = len(owners) < len(tensors)

        def pack(x: Tensor) -> Any:
            if (i := owners.get(x.untyped_storage().data_ptr())) is None or not x.numel():
                return x.detach()
            if shared or x.dtype != inputs[i].dtype:
                return x.detach().clone()
            return i, x.shape, x.stride(), x.storage_offset() - inputs[i].storage_offset()

        def unpack(note: Any) -> Tensor:
            if isinstance(note, Tensor):
                return note
            i, shape, strides, offset = note
            return (
                inputs[i].detach().as_strided(shape, strides, inputs[i].storage_offset() + offset)
            )

        self.hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@torch.library.custom_op(
    "torchbounds::bound",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
def _forward(
    call: int, tensors: list[Tensor], counts: list[int], needs: list[bool]
) -> list[Tensor]:
    """The results, and a ticket for the backward pass."""
    shapes, number = _calls[call].shapes(tensors, counts), next(_tickets)
    ticket = torch.full((), number, dtype=torch.int64, device="cpu")

    def results(inputs: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(_calls[call].results(inputs, counts), shapes, strict=True)
        return [x if list(x.shape) == s else x[tuple(map(slice, s))].expand(s) for x, s in parts]

    if not any(needs):
        with _with_autograd(False):
            return [*_unshared([x.contiguous() for x in results(tensors)]), ticket]
    with _with_autograd():
        recording = _recorded[number] = _Recording(tensors, needs)
        weakref.finalize(ticket.untyped_storage(), _recorded.pop, number)
        with recording.hooks:
            recording.results = results(recording.leaves)
    dense = torch.contiguous_format
    return [*(x.detach().clone(memory_format=dense) for x in recording.results), ticket]


def _unshared(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results may not alias each other."""
    seen, separate = set(), []
    for tensor in tensors:
        storage = tensor.untyped_storage().data_ptr()
        separate.append(tensor.clone() if storage in seen else tensor)
        seen.add(storage)
    return separate


@_forward.register_fake
def _forward_shapes(
    call: int, tensors: list[Tensor], counts: list[int], needs: list[bool]
) -> list[Tensor]:
    _, theta, spec = _calls[call].arguments(tensors, counts)
    parts = [theta.new_empty(x, dtype=spec.dtype) for x in _calls[call].shapes(tensors, counts)]
    return [*parts, torch.empty((), dtype=torch.int64, device="cpu")]


@torch.library.custom_op(
    "torchbounds::bound_gradients",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
def _backward(
    ticket: Tensor,
    tensors: list[Tensor],
    needs: list[bool],
    used: list[int],
    upstream: list[Tensor],
) -> list[Tensor]:
    recording = _recorded[ticket.tolist()]  # type: ignore[index]
    recording.inputs[:] = tensors
    pairs = [(recording.results[i], g) for i, g in zip(used, upstream, strict=True)]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    leaves = [leaf for leaf, need in zip(recording.leaves, needs, strict=True) if need]
    if not pairs:
        return [leaf.new_zeros(leaf.shape) for leaf in leaves]
    with _with_autograd():
        outputs, weights = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, leaves, weights, True, materialize_grads=True)
    return _unshared([*upstream, *(x.detach().contiguous() for x in gradients)])[len(upstream) :]


@_backward.register_fake
def _backward_shapes(
    ticket: Tensor,
    tensors: list[Tensor],
    needs: list[bool],
    used: list[int],
    upstream: list[Tensor],
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(tensors, needs, strict=True) if need]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.needs = inputs[3]
    ctx.save_for_backward(output[-1], *inputs[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    (ticket, *tensors), used = (
        ctx.saved_tensors,
        [i for i, g in enumerate(upstream[:-1]) if g is not None],
    )
    gradients = iter(_backward(ticket, tensors, ctx.needs, used, [upstream[i] for i in used]))
    return None, [next(gradients) if need else None for need in ctx.needs], None, None


_forward.register_autograd(_differentiate, setup_context=_keep)
