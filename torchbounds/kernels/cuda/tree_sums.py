"""Squared steps along a tree's edges. Each program walks rows with its own room for the nodes."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbounds.kernels.cuda import launch
from torchbounds.kernels.tree_sums import InnerNodes
from torchbounds.numerics.tensors import result_dtype

_STRIP = 256
_PROGRAMS = 4096
_ROOM = 2**24  # float64 values that the programs' nodes may take together


def _programs(theta: Tensor, layout: InnerNodes) -> tuple[int, int]:
    """How many programs there are, and how many columns each takes at a time."""
    block = _STRIP if theta.shape[-1] > 32 else 32
    return max(1, min(len(theta), _PROGRAMS, _ROOM // (len(layout.parent) * block))), block


def _launch(theta: Tensor, loc: Tensor | None, layout: InnerNodes, levels: int, *rest: Any) -> None:
    (rows, tasks, n), count = theta.shape, len(layout.parent)
    programs, block = _programs(theta, layout)
    nodes = theta.new_empty(programs, count, block, dtype=torch.float64)
    arguments = theta, rows, tasks, *theta.stride(), loc, *layout, count, nodes, *rest, n
    constants = {"BLOCK": block, "LEVELS": levels, "SLOTS": triton.next_power_of_2(levels)}
    launch.launch(_walk, (programs,), theta, *arguments, **constants)


def forward(theta: Tensor, loc: Tensor | None, layout: InnerNodes, levels: int) -> Tensor:
    out = theta.new_empty(len(theta), levels, dtype=torch.float64)
    _launch(theta, loc, layout, levels, out, None, None, None, 1)
    return out


def backward(
    theta: Tensor, loc: Tensor | None, layout: InnerNodes, upstream: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    in_theta = theta.new_empty(theta.shape, dtype=result_dtype(theta)) if needed[0] else None
    copies = launch.copies(len(theta), theta[0].numel())
    if torch.are_deterministic_algorithms_enabled():
        copies = _programs(theta, layout)[0]  # Each then adds to its own, in the order of its rows.
    in_loc = loc.new_zeros(copies, *loc.shape) if needed[1] and loc is not None else None
    _launch(theta, loc, layout, 2, None, upstream, in_theta, in_loc, copies)
    return in_theta, None if in_loc is None else in_loc.sum(0)


@triton.jit
def _load_task(strip, task_stride, loc, task, column, N):
    x = tl.load(strip + task * task_stride, mask=column < N, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32).to(tl.float64)
    if loc is not None:
        x -= tl.load(loc + task * N + column, mask=column < N, other=0.0)
    return x


@triton.jit
def _average_tasks(
    strip, task_stride, loc, column, tasks, starts, count, nodes, base,
    N, BLOCK: tl.constexpr,
):  # fmt: skip
    """Store each node's mean of its own tasks, less `base`, and return the squares about them."""
    spread, node = tl.zeros((BLOCK,), tl.float64), tl.full((), 0, tl.int64)
    while node < count:
        first, end = tl.load(starts + node), tl.load(starts + node + 1)
        mean = tl.zeros((BLOCK,), tl.float64)
        if first < end:
            pivot = _load_task(strip, task_stride, loc, tl.load(tasks + first), column, N)
            sums, squares, index = mean, mean, first + 1
            while index < end:
                x = _load_task(strip, task_stride, loc, tl.load(tasks + index), column, N)
                sums += x - pivot
                squares += (x - pivot) * (x - pivot)
                index += 1
            shift = sums / (end - first).to(tl.float64)
            spread += squares - sums * shift
            mean = (pivot - base) + shift
        tl.store(nodes + node * BLOCK, mean)
        node += 1
    return tl.sum(spread, 0)


@triton.jit
def _place_nodes(
    starts, parent, level, share, slack, count, nodes, base,
    BLOCK: tl.constexpr, LEVELS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Move the nodes to their most probable values, and return each level's squared steps."""
    node = tl.full((), 0, tl.int64) + count - 1
    while node > 0:
        tl.debug_barrier()
        above = nodes + tl.load(parent + node) * BLOCK
        total = tl.load(above) + tl.load(share + node) * tl.load(nodes + node * BLOCK)
        tl.debug_barrier()
        tl.store(above, total)
        node -= 1
    energy, slot = tl.zeros((SLOTS,), tl.float64), tl.arange(0, SLOTS)
    while node < count:
        tl.debug_barrier()
        origin = tl.where(node > 0, tl.load(nodes + tl.load(parent + node) * BLOCK), -base)
        own = tl.load(nodes + node * BLOCK)
        gap, drawn = own - origin, tl.load(slack + node)
        squares = tl.sum(gap * gap, 0)
        size = (tl.load(starts + node + 1) - tl.load(starts + node)).to(tl.float64)
        energy += tl.where(slot == tl.load(level + node), (1 - drawn) * (1 - drawn) * squares, 0.0)
        energy += tl.where(slot == LEVELS - 1, size * drawn * drawn * squares, 0.0)
        tl.debug_barrier()
        tl.store(nodes + node * BLOCK, own - drawn * gap)
        node += 1
    tl.debug_barrier()
    return energy


# Triton 3.6 cannot compile the upward loop once it knows that there is a single node.
@triton.jit(do_not_specialize=["count", "N"])
def _walk(
    theta, rows, K, row_stride, task_stride, column_stride, loc,
    tasks, starts, parent, level, share, slack, count, room,
    out, upstream, in_theta, in_loc, copies,
    N, BLOCK: tl.constexpr, LEVELS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    nodes, copy = room + row * count * BLOCK + tl.arange(0, BLOCK), row % copies
    while row < rows:
        energy = tl.zeros((SLOTS,), tl.float64)
        start = tl.full((), 0, tl.int64)
        while start < N:
            column = (start + tl.arange(0, BLOCK)).to(tl.int64)
            strip = theta + row * row_stride + column * column_stride
            base = _load_task(strip, task_stride, loc, 0, column, N)
            tl.debug_barrier()
            spread = _average_tasks(
                strip, task_stride, loc, column, tasks, starts, count, nodes, base, N, BLOCK
            )
            energy += tl.where(slot == LEVELS - 1, spread, 0.0)
            energy += _place_nodes(
                starts, parent, level, share, slack, count, nodes, base, BLOCK, LEVELS, SLOTS
            )
            if upstream is not None:
                on_step, on_node = tl.load(upstream + 2 * row), tl.load(upstream + 2 * row + 1)
                node = tl.full((), 0, tl.int64)
                while node < count:
                    center, index = tl.load(nodes + node * BLOCK), tl.load(starts + node)
                    while index < tl.load(starts + node + 1):
                        task = tl.load(tasks + index)
                        x = _load_task(strip, task_stride, loc, task, column, N)
                        slope = on_step * ((x - base) - center) + on_node * (center + base)
                        if in_theta is not None:
                            tl.store(in_theta + (row * K + task) * N + column, slope, column < N)
                        if in_loc is not None:
                            place = in_loc + (copy * K + task) * N + column
                            tl.atomic_add(place, -slope, column < N, sem="relaxed")
                        index += 1
                    node += 1
            start += BLOCK
        if out is not None:
            tl.store(out + row * LEVELS + slot, energy, mask=slot < LEVELS)
        row += tl.num_programs(0)
