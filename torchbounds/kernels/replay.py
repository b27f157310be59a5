"""Gradients found by running a function again: to save memory, or to reach second derivatives."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.numerics.tensors import is_plain_memory, is_transforming

Function = Callable[..., list[Tensor]]


def recomputed(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    """function(*inputs), keeping only the inputs for the backward pass."""
    return list(_Recomputed.apply(function, *inputs))


def with_second_derivatives(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    """function(*inputs), whose graph is rebuilt from the torch references if it must be kept."""
    return list(_SecondDerivatives.apply(function, len(inputs), *inputs, *function(*inputs)))


def again(
    function: Function, saved: Sequence[Tensor], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients in the saved inputs, with a graph of their own if one is being recorded."""
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases, or an input computed from another would be counted twice.
        inputs = [tensor.view_as(tensor) for tensor in saved]
        pairs = zip(function(*inputs), upstream, strict=True)
        used = [(x.expand(g.shape), g) for x, g in pairs if g is not None and x.requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, weights = zip(*used, strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = iter(
        torch.autograd.grad(outputs, wanted, weights, create_graph=keep_graph, allow_unused=True)
    )
    return [next(gradients) if tensor.requires_grad else None for tensor in inputs]


def needs_reference(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass on these is being recorded, or has a tensor that no kernel reads."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    return not all(x is None or is_plain_memory(x) for x in tensors)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.context = function, contextvars.copy_context()
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in function(*inputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(g is None for g in upstream):
            return (None,) * (1 + len(ctx.saved_tensors))
        return None, *ctx.context.run(again, ctx.function, ctx.saved_tensors, upstream)


class _SecondDerivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in tensors[count:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if not needs_reference(upstream):
            return (None,) * (2 + len(ctx.saved_tensors)) + upstream
        with dispatch.using("reference"):
            return (
                None,
                None,
                *again(ctx.function, ctx.saved_tensors, upstream),
                *(None for _ in upstream),
            )
