"""The hierarchical prior's pass over θ: squared steps along the edges of a tree of tasks.

A small tree is unrolled into a fused formula. These kernels walk a large one, in float64.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbounds.kernels import dispatch, replay, self_check
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.trace import MOST_TASKS
from torchbounds.numerics.primitives import precise, sum_up, whole_numbers
from torchbounds.numerics.tensors import centered, is_plain_memory
from torchbounds.numerics.tree import Messages, Tree

_CHECKED_WIDTH = 32  # Wider rows take another kernel on a GPU.


class InnerNodes(NamedTuple):
    """The inner nodes of a tree, root first and parents before their children."""

    tasks: Tensor  # (K,) the tasks, sorted by the inner node that holds them
    starts: Tensor  # (nodes + 1,) where each node's tasks begin in `tasks`
    parent: Tensor  # (nodes,) the root is its own parent
    level: Tensor  # (nodes,) 0 at the root
    share: Tensor  # (nodes,) the weight of a node's mean in its parent's mean
    slack: Tensor  # (nodes,) how far a node is drawn from its own mean towards its parent


def walks(theta: Tensor, loc: Tensor | None, scales: Tensor | None = None) -> bool:
    """Whether these kernels serve: the tree is large, and the same for every row and feature."""
    if dispatch.backend_for(theta) == "reference" or theta.shape[-2] <= MOST_TASKS:
        return False
    if not all(x is None or is_plain_memory(x) for x in (loc, scales)):
        return False
    one_loc = loc is None or loc.shape[:-2].numel() == 1
    return one_loc and (scales is None or scales[0].numel() == 1)


def center_and_spread(theta: Tensor, loc: Tensor | None) -> tuple[Tensor, Tensor]:
    """‖θ̄‖² and Σₖ ‖θₖ − θ̄‖² for θ − loc of shape (…, K, n), each as (…, 1, 1)."""
    if not walks(theta, loc):
        return fused(_center_and_spread, theta, loc, like=theta, axes=2)

    def walk(theta: Tensor, loc: Tensor | None = None) -> list[Tensor]:
        if dispatch.backend_for(theta) == "reference":
            return list(_center_and_spread(theta, loc))
        count = theta.shape[-2]
        index = torch.arange(count + 1, device=theta.device)
        one = torch.ones(1, dtype=torch.float64, device=theta.device)
        star = InnerNodes(
            index[:-1], index[::count].contiguous(), index[:1], index[:1], one, 0 * one
        )
        return list(_run(_OneLevel, theta, loc, star).split(1, -1))

    center, spread = _guarded(walk, 2, theta, loc)
    return center, spread


def _center_and_spread(theta: Tensor, loc: Tensor | None) -> tuple[Tensor, Tensor]:
    offset = theta.double() if loc is None else precise(centered(theta, loc))
    differences = offset - offset[..., :1, :]
    mean = differences.mean(-2, keepdim=True)
    spread = (differences - mean).square().sum(-2, keepdim=True)
    return sum_up((offset[..., :1, :] + mean).square(), 1), sum_up(spread, 1)


def quadratic(theta: Tensor, loc: Tensor | None, tree: Tree, variances: Tensor) -> Tensor:
    """Σᵢ θᵢᵀ Σ⁻¹ θᵢ for θ − loc of shape (…, K, n), as (…, 1, 1), where `walks` allows."""

    def walk(theta: Tensor, variances: Tensor, loc: Tensor | None = None) -> list[Tensor]:
        messages = tree.upward(variances, 1 / variances[-1])
        if dispatch.backend_for(theta) == "reference":
            return [tree.quadratic(centered(theta, loc), messages).sum(-1, keepdim=True)]
        with torch.no_grad():
            layout = _layout(tree, variances, messages)
        return [_run(_Quadratic, theta, loc, layout, variances.flatten())]

    return _guarded(walk, len(variances), theta, variances, loc)[0]


def _guarded(
    walk: Callable[..., list[Tensor]], levels: int, theta: Tensor, *others: Tensor | None
) -> list[Tensor]:
    given = [tensor for tensor in others if tensor is not None]

    def with_gradients(*tensors: Tensor) -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), _own_saved_tensors():
            leaves = [tensor.detach().clone().requires_grad_() for tensor in tensors]
            sums = walk(*leaves)
            return [*sums, *torch.autograd.grad([x.sum() for x in sums], leaves)]

    try:
        kind = walk.__qualname__, levels, theta.dtype, len(given), theta.shape[-1] > _CHECKED_WIDTH
        corner = (*[slice(2)] * (theta.ndim - 2), slice(None), slice(2 * _CHECKED_WIDTH))
        few = theta[corner], *(x[..., : 2 * _CHECKED_WIDTH] for x in given)
        self_check.written_by_hand(kind, with_gradients, with_gradients, *few)
        return replay.with_second_derivatives(walk, [theta, *given])
    except dispatch.CannotCompile:
        with dispatch.using("reference"):
            return walk(theta, *given)


def _own_saved_tensors() -> contextlib.AbstractContextManager[None]:
    """Keeps a caller's hooks, such as a checkpoint's, from counting what the check saves."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def _layout(tree: Tree, variances: Tensor, messages: Messages) -> InnerNodes:
    *inner, holders = (whole_numbers(level, variances.device) for level in tree.parents)
    firsts = list(itertools.accumulate(tree.sizes[:-1], initial=0))
    parents = [holders.new_zeros(1), *(p + first for p, first in zip(inner, firsts, strict=False))]
    shares = [torch.ones_like(messages.sent[0])]
    for level in range(len(inner)):
        shares.append(messages.sent[level + 1] / tree.spread(messages.received[level], level))
    slacks = [1 / (1 + v * total) for v, total in zip(variances, messages.received, strict=False)]
    levels = [torch.full_like(parent, level) for level, parent in enumerate(parents)]
    holders, tasks = (holders + firsts[-2]).sort(stable=True)
    starts = torch.searchsorted(holders, torch.arange(firsts[-1] + 1, device=tasks.device))
    joined = (
        torch.cat([part.flatten() for part in parts]) for parts in (parents, levels, shares, slacks)
    )
    return InnerNodes(tasks, starts, *joined)


def _run(function: Any, theta: Tensor, loc: Tensor | None, *arguments: Any) -> Tensor:
    event = theta.shape[-2:]
    loc = None if loc is None else loc.reshape(loc.shape[-2:]).expand(event).contiguous()
    sums = function.apply(theta.reshape(-1, *event), loc, *arguments)
    return sums.view(*theta.shape[:-2], 1, -1)


def _energies(
    ctx: Any, theta: Tensor, loc: Tensor | None, layout: InnerNodes, levels: int
) -> Tensor:
    """Each level's summed squared steps from parent to child, as (rows, levels)."""
    backend = dispatch.backend_for(theta)
    ctx.kernel = dispatch.load(backend, "tree_sums")
    ctx.layout = layout
    ctx.set_materialize_grads(False)
    with dispatch.compiling(backend):
        return ctx.kernel.forward(theta, loc, layout, levels)


def _gradients(ctx: Any, on_step: Tensor, on_node: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The gradients in θ and loc, where task k's is on_step (θₖ − μ) + on_node μ at its node μ."""
    if not any(ctx.needs_input_grad[:2]):
        return None, None
    upstream = torch.stack([on_step, on_node], -1)
    theta, loc = ctx.saved_tensors[:2]  # A hook may have given them back in another layout.
    theta, loc = theta.resolve_neg(), None if loc is None else loc.resolve_neg().contiguous()
    return ctx.kernel.backward(theta, loc, ctx.layout, upstream, ctx.needs_input_grad[:2])


class _OneLevel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, theta: Tensor, loc: Tensor | None, layout: InnerNodes) -> Tensor:
        ctx.save_for_backward(theta, loc)
        return _energies(ctx, theta, loc, layout, 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        count = ctx.saved_tensors[0].shape[-2]
        return *_gradients(ctx, 2 * upstream[:, 1], 2 / count * upstream[:, 0]), None


class _Quadratic(torch.autograd.Function):
    """The form is a minimum over the inner nodes' values, so its gradient holds them fixed."""

    @staticmethod
    def forward(
        ctx: Any, theta: Tensor, loc: Tensor | None, layout: InnerNodes, variances: Tensor
    ) -> Tensor:
        energies = _energies(ctx, theta, loc, layout, len(variances))
        ctx.save_for_backward(theta, loc, variances, energies)
        return energies @ variances.reciprocal()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        variances, energies = ctx.saved_tensors[2:]
        gradients = _gradients(ctx, 2 * upstream / variances[-1], torch.zeros_like(upstream))
        return *gradients, None, -(upstream @ energies) / variances.square()
