"""What a backend must be able to do. Loops are generators that yield once, for their body."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchbounds.kernels.tracing.graph import TILE, Axes, Place

NONE: Axes = frozenset()
SHORT_ROW = 16  # weights, which one thread of a GPU holds by itself
IDENTITY = {"sum": 0.0, "max": -math.inf}


class Format(NamedTuple):
    """What a kernel assumes of a tensor."""

    dtype: torch.dtype
    dense: bool = True  # whether its `column` stride is 1
    terms: int = 0  # in each entry, if it is a table


class Strided(NamedTuple):
    """A tensor as a kernel addresses it: its place in a launch's list of tensors, and its strides.

    A table has its terms along `level` and its `entries` along `column`. A tensor that is added
    to has copies along `row`, so that threads seldom meet.
    """

    tensor: int
    level: int
    row: int
    task: int
    column: int
    entries: int = 0
    setting: int = 0


class Sizes(NamedTuple):
    """The extent of a launch."""

    rows: int
    columns: int
    number: int  # which the formula may read
    settings: int  # how many times the rows are run through, each time at the next `setting`
    copies: int  # of each sum over the rows


class Value(NamedTuple):
    code: str
    bits: int  # 1 for a truth value
    axes: Axes


class Instructions(abc.ABC):
    native: frozenset[str] = frozenset()  # special functions that need no expansion

    @abc.abstractmethod
    def constant(self, value: float, bits: int) -> Value: ...

    @abc.abstractmethod
    def index(self, kind: str, which: str) -> Value:
        """A "position" or a "size" along an axis, or the caller's "number", in float64."""

    @abc.abstractmethod
    def cast(self, value: Value, bits: int) -> Value: ...

    @abc.abstractmethod
    def operate(self, op: str, *operands: Value) -> Value: ...

    @abc.abstractmethod
    def load(self, place: Place, axes: Axes) -> Value: ...

    def load_if(self, condition: Value, place: Place) -> Value:
        """A value for each weight, or 0 where the memory has not been written."""
        stored = self.load(place, TILE)
        return self.operate("where", condition, stored, self.constant(0, stored.bits))

    @abc.abstractmethod
    def store(self, place: Place, value: Value, axes: Axes) -> None: ...

    @abc.abstractmethod
    def add(self, place: Place, value: Value, axes: Axes) -> None:
        """Add to a sum over the rows."""

    @abc.abstractmethod
    def gather(self, table: str, index: Value) -> Sequence[Value]:
        """An entry's terms. An index out of range, or NaN, gives the first entry."""

    @abc.abstractmethod
    def scatter(self, table: str, index: Value, terms: Sequence[Value]) -> None: ...

    @abc.abstractmethod
    def variable(self, start: Value, axes: Axes) -> Value: ...

    @abc.abstractmethod
    def read(self, variable: Value) -> Value: ...

    @abc.abstractmethod
    def write(self, variable: Value, value: Value) -> None: ...

    @abc.abstractmethod
    def any(self, condition: Value) -> Value:
        """Whether it holds for any element in hand, padding aside."""

    @abc.abstractmethod
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]: ...

    @abc.abstractmethod
    def columns(self) -> Iterator[None]:
        """A pass over the columns. It may yield again, for a body that handles the last few."""

    @abc.abstractmethod
    def running(self, op: str) -> Value:
        """A sum or a maximum that is yet to `include` a pass's terms and be made a `total`."""

    @abc.abstractmethod
    def include(self, op: str, running: Value, terms: Value) -> None: ...

    @abc.abstractmethod
    def total(self, op: str, running: Value) -> Value: ...

    def collapse(self, op: str, terms: Value, steers: bool = False) -> Value:
        """The total of terms that are all in hand. One that only `steers` need not be widened."""
        running = self.running(op)
        self.include(op, running, terms)
        return self.total(op, running)
