"""How a tensor varies over a call's rows and columns, and how a kernel steps through its memory."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.kernels.tracing.graph import COLUMN, ROW, Axes, Place
from torchbounds.kernels.tracing.instructions import Format, Strided

_ALIGNMENT = 16  # bytes. Triton compiles wider loads for an address that is a multiple of this.


class Pattern(NamedTuple):
    """How a tensor of shape ([levels], *batch, [tasks], columns) varies, whatever its size."""

    format: Format
    levels: int  # 0 if it has no such axis
    tasks: int
    axes: Axes

    def places(self, name: str) -> list[Place]:
        levels, tasks = range(self.levels or 1), range(self.tasks or 1)
        return [Place(name, level, task) for level in levels for task in tasks]


class Domain(NamedTuple):
    """The sizes of one call.

    With several `settings`, the first batch axis lists them, and the kernels run on the rows once
    for each. `batch` then has 1 there.
    """

    batch: tuple[int, ...]
    columns: int
    number: int  # which the formula may read
    device: torch.device
    settings: int = 1

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def shape_of(self, pattern: Pattern) -> tuple[int, ...]:
        """The shape of a result."""
        batch = list(self.batch) if ROW in pattern.axes else [1] * len(self.batch)
        if self.settings > 1:
            batch[0] = self.settings
        levels, tasks = ([size] if size else [] for size in (pattern.levels, pattern.tasks))
        return *levels, *batch, *tasks, self.columns if COLUMN in pattern.axes else 1

    def row_axes(self, pattern: Pattern) -> range:
        """Where a tensor has the axes that count the rows."""
        first = bool(pattern.levels)
        return range(first + (self.settings > 1), first + len(self.batch))


def signature(tensor: Tensor) -> Hashable:
    """All that a launch depends on in a tensor, but for its address."""
    alignment = tensor.data_ptr() % _ALIGNMENT
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, alignment


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strided(
    index: int, shape: Sequence[int], strides: Sequence[int], pattern: Pattern, domain: Domain
) -> Strided:
    """The strides of a launch's tensor number `index`, which `is_readable`."""
    if terms := pattern.format.terms:
        return Strided(index, 1, 0, 0, terms, math.prod(shape) // terms)  # See `as_table`.
    steps = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    rows = [steps[axis] for axis in domain.row_axes(pattern) if shape[axis] > 1]
    return Strided(
        index,
        level=steps[0] if pattern.levels else 0,
        row=rows[-1] if rows else 0,
        task=steps[-2] if pattern.tasks else 0,
        column=steps[-1],
        setting=steps[bool(pattern.levels)] if domain.settings > 1 else 0,
    )


def is_readable(tensor: Tensor, pattern: Pattern, domain: Domain) -> bool:
    """Whether one stride steps through all the rows, and the columns lie as the kernel assumes."""
    shape, strides = tensor.shape, tensor.stride()
    if pattern.format.dense and COLUMN in pattern.axes and shape[-1] > 1 and strides[-1] != 1:
        return False
    long = [(shape[axis], strides[axis]) for axis in domain.row_axes(pattern) if shape[axis] > 1]
    return all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(long))


def as_table(table: Tensor, format: Format) -> Tensor:
    """A table (terms, *entries) in a kernel's dtype, with each entry's terms together."""
    strides = 1, *(step * format.terms for step in dense_strides(table.shape[1:]))
    if table.dtype == format.dtype and table.stride() == strides:
        return table
    return table.new_empty_strided(table.shape, strides, dtype=format.dtype).copy_(table)
