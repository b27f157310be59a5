"""Activation checkpointing inside the module, which runs its layers again during `backward`.

By then the module holds its means again. So each step of `backward` that can run the module's code
gets the draw of its own call put back, for that step alone.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from torchbounds.nn import holdings
from torchbounds.nn.weights import Holding, Place


def keep_the_draw(
    module: nn.Module, where: Sequence[Sequence[Place]], drawn: Sequence[Tensor], output: Any
) -> None:
    """Arrange for any recomputation of `output` to see `drawn`."""
    born = [node._sequence_nr() for weight in drawn if (node := weight.grad_fn) is not None]
    first = max(born, default=-1) + 1  # Anything older belongs to the draw or to the inputs.
    if not any(map(_may_recompute, _nodes(_tensors_in(output), first))):
        return
    # A side result, such as an auxiliary loss, may be what sets a recomputation off.
    stored = [value for _, value, _ in holdings.reachable(module) if isinstance(value, Tensor)]
    holding = Holding(module, where, [_cut_off(weight) for weight in drawn])
    for node in filter(_may_recompute, _nodes([*_tensors_in(output), *stored], first)):
        node.register_prehook(functools.partial(_enter, holding))
        node.register_hook(holding.__exit__)


def _tensors_in(output: Any) -> list[Tensor]:
    tensors = []
    for leaf in tree_leaves(output):
        inner = [leaf] if isinstance(leaf, Tensor) else tree_leaves(holdings.members(leaf))
        tensors += [value for value in inner if isinstance(value, Tensor)]
    return tensors


def _nodes(tensors: list[Tensor], first: int) -> Iterator[Node]:
    """The steps of `backward` that lead from the tensors, back to the one numbered `first`."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _may_recompute(node: Node) -> bool:
    """A reentrant checkpoint is a Python function, and the other kind hooks the saved tensors."""
    if isinstance(node, BackwardCFunction):
        return not node.name().startswith("CompiledFunction")
    for name in _saved_names(type(node)):
        saved = getattr(node, name)
        for entry in saved if isinstance(saved, tuple) else (saved,):
            if entry.unpack_hook is not None:
                return True
    return False


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _cut_off(weight: Tensor) -> Tensor:
    """The weight as a leaf that hands its gradient on.

    A reentrant checkpoint calls `backward` itself, which would free the draw's graph too soon.
    """
    leaf = weight.detach().requires_grad_(weight.requires_grad)

    def hand_on(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        weight.backward(gradient, retain_graph=True)

    if leaf.requires_grad:
        leaf.register_post_accumulate_grad_hook(hand_on)
    return leaf


def _enter(holding: Holding, *gradients: Any) -> None:
    def backward_is_running() -> None:
        """Autograd drops its callbacks when `backward` ends, even by an error."""

    weakref.finalize(backward_is_running, holding.__exit__)
    torch.autograd.Variable._execution_engine.queue_callback(backward_is_running)
    holding.__enter__()
