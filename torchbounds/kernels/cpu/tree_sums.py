"""Squared steps along a tree's edges, from one pass over each row's tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.kernels.cpu.loops import array, gradients, loop, ordered, over_rows, read_ahead
from torchbounds.kernels.tree_sums import InnerNodes

_STRIP = 1024  # Features handled together, so that the nodes' values stay in cache.


def forward(theta: Tensor, loc: Tensor | None, layout: InnerNodes, levels: int) -> Tensor:
    out = torch.from_numpy(np.zeros((len(theta), levels)))
    tree = tuple(map(array, layout))
    if len(layout.parent) == 1 and theta.shape[2] <= _STRIP:
        over_rows(theta, lambda block, rows: _one_level(block, array(loc), array(out, rows)))
    else:
        over_rows(theta, lambda block, rows: _energies(block, array(loc), tree, array(out, rows)))
    return out


def backward(
    theta: Tensor, loc: Tensor | None, layout: InnerNodes, upstream: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    tree = tuple(map(array, layout))

    def work(block: Any, rows: slice, *into: Any) -> None:
        _gradients(block, array(loc), tree, array(upstream, rows), *into)

    return gradients(theta, (loc,), needed, work)


@ordered
def _from(x: Any, loc: Any, task: int, i: int, origin: float) -> float:
    if loc is None:
        return np.float64(x[task, i]) - origin
    return (np.float64(x[task, i]) - loc[task, i]) - origin


@ordered
def _add(a: float, b: float) -> float:
    """A sum that the compiler may not regroup."""
    return a + b


@loop
def _place_nodes(
    x: Any, loc: Any, tree: Any, first: int, width: int, nodes: Any, energy: Any
) -> None:
    """Fill `nodes` with their most probable values, and add each level's squared steps.

    Values are measured from the first task, to keep their digits far from 0. The last three rows
    of `nodes` are a pivot, a running sum, and where that puts the root's parent.
    """
    tasks, starts, parent, level, share, slack = tree
    count, leaves = parent.size, energy.size - 1
    pivot, sums, zero = nodes[count], nodes[count + 1], nodes[count + 2]
    for i in range(width):
        zero[i] = -_from(x, loc, 0, np.uint64(first + i), 0.0)
    for node in range(count):
        size = starts[node + 1] - starts[node]
        if size == 0:
            for i in range(width):
                nodes[node, i] = 0
            continue
        # Differences from one task keep the spread's digits when the tasks nearly agree.
        task, squares = tasks[starts[node]], 0.0
        read_ahead(x[task])
        for i in range(width):
            pivot[i], sums[i] = _from(x, loc, task, np.uint64(first + i), 0.0), 0.0
        for index in range(starts[node] + 1, starts[node + 1]):
            task = tasks[index]
            read_ahead(x[task])
            for i in range(width):
                difference = _from(x, loc, task, np.uint64(first + i), pivot[i])
                sums[i] += difference
                squares += difference * difference
        own = nodes[node]
        for i in range(width):
            squares -= sums[i] * sums[i] / size
            own[i] = _add(pivot[i], zero[i]) + sums[i] / size
        energy[leaves] += squares
    for node in range(count - 1, 0, -1):
        own, above, weight = nodes[node], nodes[parent[node]], share[node]
        for i in range(width):
            above[i] += weight * own[i]
    for node in range(count):
        own, above = nodes[node], nodes[parent[node] if node else count + 2]
        drawn, squares = slack[node], 0.0
        for i in range(width):
            gap = _add(own[i], -above[i])
            squares += gap * gap
            own[i] -= drawn * gap
        energy[level[node]] += (1 - drawn) ** 2 * squares
        energy[leaves] += (starts[node + 1] - starts[node]) * drawn**2 * squares


@loop
def _one_level(theta: Any, loc: Any, out: Any) -> None:
    """‖θ̄‖² and the squares about it, without the passes that only a deeper tree needs."""
    tasks, n = theta.shape[1:]
    sums, pivot = np.zeros(n), np.empty(n)
    for row in range(theta.shape[0]):
        x, spread, center = theta[row], 0.0, 0.0
        read_ahead(x[0])
        for i in range(n):
            pivot[i] = _from(x, loc, 0, i, 0.0)
        for task in range(1, tasks):
            read_ahead(x[task])
            for i in range(n):
                difference = _from(x, loc, task, i, pivot[i])
                sums[i] += difference
                spread += difference * difference
        for i in range(n):
            spread -= sums[i] * sums[i] / tasks
            center += (pivot[i] + sums[i] / tasks) ** 2
            sums[i] = 0
        out[row, 0], out[row, 1] = center, spread


@loop
def _energies(theta: Any, loc: Any, tree: Any, out: Any) -> None:
    n = theta.shape[2]
    nodes = np.zeros((tree[2].size + 3, min(n, _STRIP)))
    for row in range(theta.shape[0]):
        for first in range(0, n, _STRIP):
            _place_nodes(theta[row], loc, tree, first, min(_STRIP, n - first), nodes, out[row])


@loop
def _gradients(theta: Any, loc: Any, tree: Any, upstream: Any, in_theta: Any, in_loc: Any) -> None:
    tasks, starts, n = tree[0], tree[1], theta.shape[2]
    nodes = np.zeros((tree[2].size + 3, min(n, _STRIP)))
    unused = np.zeros(tree[3].max() + 2)
    for row in range(theta.shape[0]):
        x, on_step, on_node = theta[row], upstream[row, 0], upstream[row, 1]
        for first in range(0, n, _STRIP):
            width = min(_STRIP, n - first)
            _place_nodes(x, loc, tree, first, width, nodes, unused)
            for node in range(starts.size - 1):
                for task in tasks[starts[node] : starts[node + 1]]:
                    for i in range(width):
                        column, center, zero = np.uint64(first + i), nodes[node, i], nodes[-1, i]
                        step = _add(_from(x, loc, task, column, -zero), -center)
                        slope = on_step * step + on_node * (center - zero)
                        if in_theta is not None:
                            in_theta[row, task, column] = slope
                        if in_loc is not None:
                            in_loc[task, column] -= slope
