"""Reverse-mode derivatives of a graph, as more graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.graph import COLUMN, ROW, Loop, Node, apply, where

_BELL = 2 / math.sqrt(math.pi)

# For each argument: (the result's gradient, the result, *arguments) → that argument's gradient.
_RULES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "+": (lambda g, *_: g, lambda g, *_: g),
    "-": (lambda g, *_: g, lambda g, *_: -g),
    "*": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "/": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, *_: g),
    "where": (None, lambda g, y, c, *_: where(c, g, 0), lambda g, y, c, *_: where(c, 0, g)),
    "surrogate": (None, lambda g, *_: g),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x < 0, -g, where(x > 0, g, 0)),),
    "sqrt": (lambda g, y, x: 0.5 * g / y,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "erfc": (lambda g, y, x: g * -_BELL * apply("exp", -(x * x)),),
    "sinh": (lambda g, y, x: g * apply("cosh", x),),
    "cosh": (lambda g, y, x: g * apply("sinh", x),),
    "asinh": (lambda g, y, x: g / apply("cosh", y),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sum": (lambda g, *_: g,),
    "max": (lambda g, y, x: _among_the_largest(g, y, x),),
}


def _among_the_largest(gradient: Node, largest: Node, terms: Node) -> Node:
    # Recomputed terms may round another way, so the maximum is found among them afresh.
    terms = terms.plain + 0
    hits = where(terms < graph.reduce("max", terms, largest.detail), 0, 1)
    return hits * (gradient / graph.reduce("sum", hits, largest.detail))


def gradients(
    seeds: Iterable[tuple[Node, Node, graph.Axes]], is_source: Callable[[Node], bool]
) -> dict[Node, Node]:
    """For each source, the gradient of Σ result × seed.

    Each seed is a result, its factor, and the axes of that sum.
    """
    incoming: dict[Node, list[tuple[Node, graph.Axes]]] = defaultdict(list)
    for result, seed, axes in seeds:
        incoming[result].append((seed, axes))
    order, active, by_source = graph.ordered(incoming), set(), {}
    for current in order:
        if is_source(current) or any(x in active for x, _ in _links(current)):
            active.add(current)
    for current in reversed(order):
        if current not in active or not incoming[current]:
            continue
        total = _gathered(incoming[current], current.axes)
        if is_source(current):
            by_source[current] = total.plain
        for argument, rule in _links(current):
            if argument in active:
                term = rule(total, current, *current.arguments)
                incoming[argument].append((term, current.axes | argument.axes))
    return by_source


def derivative(result: Node, x: Node) -> Node:
    return gradients([(result, graph.constant(1), result.axes)], lambda node: node is x)[x]


def _links(node: Node) -> list[tuple[Node, Callable[..., Node]]]:
    pairs = zip(node.arguments, _RULES.get(node.op, ()), strict=False)
    return [(argument, rule) for argument, rule in pairs if rule]


def _gathered(terms: list[tuple[Node, graph.Axes]], kept: graph.Axes) -> Node:
    """The terms' total, each summed along the axes over which its source was broadcast."""
    alike: dict[graph.Axes, Node] = {}
    for term, axes in terms:
        alike[axes] = alike[axes] + term if axes in alike else term
    totals = []
    for axes, total in alike.items():
        loops = [axis for axis in axes - kept if isinstance(axis, Loop)]
        for axis in (*loops, *(axis for axis in (COLUMN, ROW) if axis in axes - kept)):
            total = graph.reduce("sum", total, axis)
        totals.append(total)
    return sum(totals[1:], totals[0])
