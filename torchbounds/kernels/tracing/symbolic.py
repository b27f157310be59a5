"""A symbol in place of a tensor, which records the formula that torch code computes.

It is an array of scalar nodes. Its batch axis and its last axis have size 1, because a node says
itself whether it varies by row and by column. Short axes of levels or tasks are unrolled.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.gradients import derivative
from torchbounds.kernels.tracing.graph import COLUMN, ROW, TILE, Loop, Node, apply
from torchbounds.numerics.special import LOG_2_PI, stirling_series

_FUNCTIONS = [
    "abs",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "erfc",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "floor",
    "detach",
]


class Untraceable(Exception):
    """The formula does something that only real tensors can."""


class NeedsFloat64(Exception):
    """The formula must be traced again, with float64 arithmetic on each weight."""


class Opaque:
    """A value that a formula may carry along, but not use."""

    is_leaf = True

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else Untraceable)(name)

    def _unknown(self, *_: Any) -> NoReturn:
        raise Untraceable("a branch on a value, or a value as a size")

    __bool__ = __index__ = __float__ = __floordiv__ = _unknown
    __getitem__: Callable[..., Any] = _unknown
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rtruediv__ = __getitem__


class _Many(Opaque):
    """The length of an axis that is known only to be more than 1."""

    def __eq__(self, other: object) -> bool:
        return not self > other

    def __gt__(self, other: object) -> bool:
        return other in (0, 1) or self.length  # which is untraceable


def _each(function: Callable[..., Node], *operands: Any) -> "Symbolic":
    traced = [x for x in operands if isinstance(x, Symbolic)]
    if not all(isinstance(x, Symbolic | int | float) for x in operands):
        raise Untraceable("a tensor that is not among the formula's arguments")
    arrays = [x.nodes if isinstance(x, Symbolic) else graph.constant(x) for x in operands]
    return traced[0]._like(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _method(function: Callable[..., Node]) -> Callable[..., "Symbolic"]:
    return lambda *operands: _each(function, *operands)


def _op(name: str, swapped: bool = False) -> Callable[..., "Symbolic"]:
    return _method(lambda *nodes: apply(name, *(nodes[::-1] if swapped else nodes)))


class Symbolic(Opaque):
    """`narrow` says that arithmetic on each weight is float32. `dtype` is asked of a result."""

    def __init__(self, nodes: Any, narrow: bool, dtype: torch.dtype | None = None) -> None:
        self.nodes, self.narrow, self.dtype = np.asarray(nodes, dtype=object), narrow, dtype

    def _like(self, nodes: Any) -> "Symbolic":
        return Symbolic(nodes, self.narrow)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if not hasattr(cls, function.__name__):
            raise Untraceable(function.__name__)
        return getattr(cls, function.__name__)(*arguments, **(options or {}))

    # Shapes

    @property
    def axes(self) -> graph.Axes:
        return frozenset().union(*(node.axes for node in self.nodes.flat))

    @property
    def ndim(self) -> int:
        return self.nodes.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return *self.nodes.shape[:-1], _Many() if COLUMN in self.axes else 1

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Any:
        return map(self._like, self.nodes)

    def __getitem__(self, index: Any) -> "Symbolic":
        last = index[-1] if isinstance(index, tuple) else slice(None)
        if last != slice(None) and COLUMN in self.axes:
            raise Untraceable("a slice of the features")
        return self._like(self.nodes[index])

    def expand(self, *shape: Any) -> "Symbolic":
        return self._like(np.broadcast_to(self.nodes, (*shape[:-1], 1)))

    def broadcast_tensors(*parts: "Symbolic") -> list["Symbolic"]:
        return list(map(parts[0]._like, np.broadcast_arrays(*(part.nodes for part in parts))))

    @staticmethod
    def stack(parts: Sequence["Symbolic"]) -> "Symbolic":
        return parts[0]._like(np.stack([part.nodes for part in Symbolic.broadcast_tensors(*parts)]))

    @staticmethod
    def cat(parts: Sequence["Symbolic"]) -> "Symbolic":
        return parts[0]._like(np.concatenate([part.nodes for part in parts]))

    # Arithmetic

    __add__ = __radd__ = _op("+")
    __mul__ = __rmul__ = _op("*")
    __sub__, __rsub__, __neg__ = _op("-"), _op("-", swapped=True), _op("neg")
    __truediv__, __rtruediv__ = _method(operator.truediv), _op("/", swapped=True)
    __lt__, __le__ = _op("<"), _op("<=")
    __gt__, __ge__ = _op("<", swapped=True), _op("<=", swapped=True)
    __eq__, __ne__ = _op("=="), _op("!=")  # type: ignore[assignment]
    __and__, __or__, __invert__ = _op("and"), _op("or"), _op("not")
    where, addcmul = _op("where"), _method(lambda c, a, b: apply("fma", a, b, c))
    exponent, power_of_two, surrogate = _op("exponent"), _op("power_of_two"), _op("surrogate")
    # Only the first operand's NaN is kept, which makes each of these one instruction.
    maximum = _method(lambda a, b: graph.where(a < b, b, a))
    minimum = _method(lambda a, b: graph.where(b < a, b, a))
    square, rsqrt = _method(lambda x: x * x), _method(lambda x: 1 / apply("sqrt", x))
    erf, isnan = _method(lambda x: 1 - apply("erfc", x)), _method(lambda x: apply("!=", x, x))

    def __pow__(self, power: int) -> "Symbolic":
        product = functools.reduce(operator.mul, [self] * abs(power))
        return product if power > 0 else 1 / product

    def lgamma(self) -> "Symbolic":
        """For 0 < x < 1e15, by Stirling's series at x + 16."""
        far: Any = self + 16
        product = functools.reduce(operator.mul, (self + k for k in range(16)))
        return (far - 0.5) * far.log() - far - product.log() + LOG_2_PI / 2 + stirling_series(far)

    def clamp(self, min: Any = None, max: Any = None) -> "Symbolic":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def full_like(self, value: float) -> "Symbolic":
        return _each(lambda node: graph.constant(value, node.axes), self)

    def zeros_like(self) -> "Symbolic":
        return self.full_like(0.0)

    def double(self) -> "Symbolic":
        """Precision follows from where a value varies, so there is nothing to do."""
        return self

    def to(self, dtype: torch.dtype) -> "Symbolic":
        return Symbolic(self.nodes, self.narrow, dtype)

    # Reductions

    def _reduced(self, op: str, axis: int | tuple[int, ...], keepdim: bool) -> "Symbolic":
        reduced = self
        for one in sorted(np.atleast_1d(axis) % self.ndim):
            if one < self.ndim - 1:
                pair = operator.add if op == "sum" else lambda a, b: graph.where(a < b, b, a)
                reduced = self._like(
                    np.frompyfunc(pair, 2, 1).reduce(reduced.nodes, one, keepdims=True)
                )
            elif not keepdim:
                raise Untraceable("dropping the features' axis")
            elif COLUMN in self.axes:
                reduced = _each(lambda node: graph.reduce(op, node, COLUMN), reduced)
        return reduced if keepdim else self._like(reduced.nodes.squeeze(axis))

    def sum(self, axis: int | tuple[int, ...], keepdim: bool = False) -> "Symbolic":
        return self._reduced("sum", axis, keepdim)

    def amax(self, axis: int, keepdim: bool = False) -> "Symbolic":
        return self._reduced("max", axis, keepdim)

    def amin(self, axis: int, keepdim: bool = False) -> "Symbolic":
        return -(-self).amax(axis, keepdim)

    def mean(self, axis: int, keepdim: bool = False) -> "Symbolic":
        across = axis % self.ndim == self.ndim - 1 and COLUMN in self.axes
        count = self._like(graph.size(COLUMN)) if across else self.nodes.shape[axis]
        return self.sum(axis, keepdim) * (1 / count)

    def logsumexp(self, axis: int, keepdim: bool = False) -> "Symbolic":
        peak: Symbolic = self.detach().amax(axis, keepdim=True)
        return ((self - peak).exp().sum(axis, keepdim=True).log() + peak).sum(axis, keepdim)

    def log_softmax(self, axis: int) -> "Symbolic":
        return self - self.logsumexp(axis, keepdim=True)

    def softmax(self, axis: int) -> "Symbolic":
        return self.log_softmax(axis).exp()

    # The operations of `numerics.primitives`

    def is_narrow(self) -> bool:
        return self.narrow and self.axes >= TILE

    def precise(self) -> "Symbolic":
        if self.is_narrow():
            raise NeedsFloat64
        return self

    def take_tasks(self, tasks: list[int]) -> "Symbolic":
        return self._like(self.nodes.take(tasks, -2))

    def task_sums(self, groups: list[int], count: int) -> "Symbolic":
        members = (np.flatnonzero(np.equal(groups, group)) for group in range(count))
        return self._like(np.stack([self.nodes.take(x, -2).sum(-2) for x in members], -2))

    def slopes(self, function: Callable[[Any], Any]) -> tuple["Symbolic", "Symbolic"]:
        x = self + 0.0  # a node of its own, which nothing else in the function can mean
        first = _each(derivative, function(x), x)
        return first, _each(derivative, first, x)

    def row_index(self) -> "Symbolic":
        return self._like(graph.node("position", (), ROW, {ROW}))

    def column_index(self) -> "Symbolic":
        return self._like(graph.node("position", (), COLUMN, {COLUMN}))

    def look_up(self, table: "Entries") -> list["Symbolic"]:
        def term(level: int) -> Callable[[Node], Node]:
            return lambda index: apply("gather", index, detail=graph.Place(table.name, level))

        return [_each(term(level), self) for level in range(table.terms)]

    def sum_over(self, terms: Callable[[Any], Sequence[Any]], most: int) -> list["Symbolic"]:
        count = self.clamp(max=most).nodes.item().plain
        loop = Loop(count)
        index = self._like(graph.node("position", (), loop, count.axes | {loop}))
        return [_each(lambda x: graph.reduce("sum", x, loop), term) for term in terms(index)]

    def iterate(
        self,
        others: Sequence["Symbolic"],
        step: Callable[..., Sequence[Any]],
        most: int,
        rough: bool = False,
    ) -> list["Symbolic"]:
        starts = [part.nodes.item().plain for part in (self, *others)]
        axes, loop = (
            frozenset().union(*(start.axes for start in starts)),
            Loop(steps=most, rough=rough),
        )
        while True:  # The state varies along every axis that a step turns out to.
            state = [graph.node("state", (), (loop, i), axes | {loop}) for i in range(len(starts))]
            shaped = (self._like(np.full(self.nodes.shape, part)) for part in state)
            results = [part.nodes.item().plain for part in step(*shaped)]
            reached = axes.union(*(result.axes for result in results)) - {loop}
            if reached == axes:
                break
            axes = reached
        ends = (graph.node("solution", starts + results, x.detail, axes) for x in state)
        return [self._like(np.full(self.nodes.shape, end)) for end in ends]


class Entries(Opaque):
    """A table among a formula's arguments."""

    def __init__(self, name: str, terms: int) -> None:
        self.name, self.terms = name, terms


for _name in _FUNCTIONS:
    setattr(Symbolic, _name, _op(_name))
