"""Activation checkpointing inside the module, which runs its layers again during `backward`.

By then the module holds its means again. So each step of `backward` that can run the module's code
gets the draw of its own call put back, for that step alone.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from torchbounds.nn import holdings
from torchbounds.nn.weights import Holding, Place

_TORCHS_OWN = {*vars(nn.Module()), holdings.MARK}


@torch._disable_dynamo
def keep_the_draw(
    module: nn.Module,
    where: Sequence[Sequence[Place]],
    means: Callable[[], Sequence[Tensor]],
    drawn: Sequence[Tensor],
    output: Any,
) -> None:
    """Arrange for any recomputation of `output` to see `drawn`."""
    draws = [node for weight in drawn if (node := weight.grad_fn) is not None]
    if not draws:
        return
    first = max(node._sequence_nr() for node in draws) + 1
    # A checkpoint around the whole call hooks the draw too, and repeats it by itself.
    around = {None, *(hook for node in _nodes(draws[:1], 0) for hook in _unpack_hooks(node))}

    def may_recompute(node: Node) -> bool:
        """A reentrant checkpoint is a Python function, and the other kind hooks saved tensors."""
        if isinstance(node, BackwardCFunction):
            return not node.name().startswith("CompiledFunction")
        return not around.issuperset(_unpack_hooks(node))

    if not any(map(may_recompute, _nodes(_last_nodes(output), first))):
        return
    # A side result, such as an auxiliary loss, may be what sets a recomputation off.
    stored = [value for part in module.modules() for value in _attributes(part)]
    leaves = [_cut_off(weight, mean) for weight, mean in zip(drawn, means(), strict=True)]
    holding = Holding(module, where, leaves)
    for node in filter(may_recompute, _nodes(_last_nodes([output, stored]), first)):
        node.register_prehook(functools.partial(_enter, holding))
        node.register_hook(holding.__exit__)


def mean_behind(weight: Tensor) -> Tensor:
    """The parameter itself, even while a step of `backward` has a draw in its place."""
    return weight if isinstance(weight, nn.Parameter) else getattr(weight, "_mean", weight)


def _attributes(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _TORCHS_OWN]


def _last_nodes(values: Any) -> list[Node | None]:
    """What made each tensor in a nest of containers, or in an object among them."""
    nodes = []
    for leaf in tree_leaves(values):
        inner = [leaf] if isinstance(leaf, Tensor) else tree_leaves(holdings.members(leaf))
        nodes += [value.grad_fn for value in inner if isinstance(value, Tensor)]
    return nodes


def _nodes(last: Sequence[Node | None], first: int) -> Iterator[Node]:
    """The steps of `backward` that follow from these, back to the one numbered `first`."""
    waiting, seen = list(last), set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _unpack_hooks(node: Node) -> Iterator[Any]:
    for name in _saved_names(type(node)):
        saved = getattr(node, name)
        for entry in saved if isinstance(saved, tuple) else (saved,):
            yield entry.unpack_hook


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _cut_off(weight: Tensor, mean: Tensor) -> Tensor:
    """The weight as a leaf that hands its gradient on.

    A reentrant checkpoint calls `backward` itself, which would free the draw's graph too soon.
    """
    leaf = weight.detach().requires_grad_(weight.requires_grad)
    vars(leaf)["_mean"] = mean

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
