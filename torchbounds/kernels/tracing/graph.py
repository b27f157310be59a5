"""Scalar expressions that vary along rows, columns and loops. Equal expressions are one object."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

ROW, COLUMN = "row", "column"
TILE = frozenset({ROW, COLUMN})
BOOLEAN = frozenset({"<", "<=", "==", "!=", "and", "or", "not"})
REDUCTIONS = frozenset({"sum", "max"})
LOOPS = REDUCTIONS | {"solution"}

Axes = frozenset[Hashable]


class Place(NamedTuple):
    """Where values lie: a named tensor, and an index along its stack and task axes."""

    tensor: str
    level: int = 0
    task: int = 0


@dataclass(eq=False)
class Loop:
    """An axis of its own: `count` terms of a sum, or at most `steps` steps of an iteration.

    A `rough` iteration, and whatever serves only it, may have the precision of the weights.
    """

    count: "Node | None" = None
    steps: int = 0
    rough: bool = False


class Node:
    """op(*arguments), with a `detail` such as a constant's value or a reduction's axis.

    `plain` is the same value without the operations that only steer derivatives.
    """

    __slots__ = ("__weakref__", "_plain", "arguments", "axes", "detail", "op")
    op: str
    arguments: tuple["Node", ...]
    detail: Any
    axes: Axes
    _plain: "Node | None"

    @property
    def plain(self) -> "Node":
        return self._plain or self

    def __add__(self, other: "Operand") -> "Node":
        return apply("+", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("-", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("-", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("*", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        divisor = lifted(other)
        if self.axes >= TILE and not divisor.axes >= TILE:
            return self * (1 / divisor)  # One division then serves many weights.
        return apply("/", self, divisor)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("/", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("<", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("<", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float
_known: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()


def node(op: str, arguments: Iterable[Node], detail: Any, axes: Iterable[Hashable]) -> Node:
    arguments, axes = tuple(arguments), frozenset(axes)
    key = op, tuple(map(id, arguments)), repr(detail) if op == "constant" else detail, axes
    if (unique := _known.get(key)) is None:
        unique = Node()
        unique.op, unique.arguments, unique.detail, unique.axes = op, arguments, detail, axes
        plain = tuple(argument.plain for argument in arguments)
        if op in ("detach", "surrogate"):
            unique._plain = plain[0]
        else:
            unique._plain = None if plain == arguments else node(op, plain, detail, axes)
        _known[key] = unique
    return unique


def constant(value: float, axes: Iterable[Hashable] = ()) -> Node:
    return node("constant", (), float(value), axes)


def lifted(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else constant(operand)


def apply(op: str, *operands: Operand, detail: Any = None) -> Node:
    """An operation on each element, which varies along every axis that an operand does."""
    arguments = [lifted(operand) for operand in operands]
    if op == "*":
        for one, other in arguments, arguments[::-1]:
            if one.op == "constant" and one.detail == 1 and one.axes <= other.axes:
                return other
    return node(op, arguments, detail, frozenset().union(*(x.axes for x in arguments)))


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, chosen, otherwise)


def load(place: Place, axes: Iterable[Hashable]) -> Node:
    return node("load", (), place, axes)


def reduce(op: str, terms: Node, axis: Hashable) -> Node:
    """The sum or the maximum along an axis, whether or not the terms vary along it."""
    if axis not in terms.axes:
        return terms if op == "max" else terms * size(axis)
    if isinstance(axis, Loop) and axis.count is not None:
        return node(op, (terms, axis.count), axis, (terms.axes | axis.count.axes) - {axis})
    return node(op, (terms,), axis, terms.axes - {axis})


def size(axis: Hashable) -> Node:
    if isinstance(axis, Loop) and axis.count is not None:
        return axis.count
    return node("size", (), axis, ())


def ordered(roots: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes under some roots, each after its arguments. A node that `stops` hides its own."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, finished = stack.pop()
        if finished:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if not stops(current):
                stack.extend((argument, False) for argument in reversed(current.arguments))
    return order


def frontier(roots: Iterable[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    """The topmost wanted nodes under some roots."""
    return [candidate for candidate in ordered(roots, wanted) if wanted(candidate)]


def sums_columns(candidate: Node) -> bool:
    return candidate.op in REDUCTIONS and candidate.detail == COLUMN


def repeats_passes(candidate: Node) -> bool:
    """Whether this is a loop that passes over the columns again at each of its steps."""
    loop = candidate.detail[0] if candidate.op == "solution" else candidate.detail
    return (
        candidate.op in LOOPS
        and isinstance(loop, Loop)
        and any(sums_columns(inner) and loop in inner.axes for inner in ordered([candidate]))
    )
