"""A traced formula, ready to run: its kernels forward and back, and the memory that they need."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.tracing import graph, stages
from torchbounds.kernels.tracing.gradients import gradients
from torchbounds.kernels.tracing.graph import COLUMN, ROW, TILE, Node, Place
from torchbounds.kernels.tracing.instructions import Format, Strided
from torchbounds.kernels.tracing.symbolic import Symbolic

_NEXT_UP = 1 + 2.0**-24  # Rounding a result this much larger to float32 never lowers it.


class Pattern(NamedTuple):
    """How a tensor of shape ([levels], *batch, [tasks], columns) varies, whatever its size."""

    format: Format
    levels: int  # 0 if it has no such axis
    tasks: int
    axes: graph.Axes

    def places(self, name: str) -> list[Place]:
        levels, tasks = range(self.levels or 1), range(self.tasks or 1)
        return [Place(name, level, task) for level in levels for task in tasks]


class Domain(NamedTuple):
    """The sizes of one call."""

    batch: tuple[int, ...]
    columns: int
    number: int  # which the formula may read
    device: torch.device


def strided(tensor: Tensor, pattern: Pattern, domain: Domain) -> Strided:
    """The tensor's strides. Its batch axes must be viewable as one."""
    strides, shape, first = tensor.stride(), tensor.shape, bool(pattern.levels)
    if pattern.format.terms:
        step = pattern.format.terms if strides[0] == 1 else 1  # See `_as_table`.
        return Strided(tensor, strides[0], 0, 0, step, tensor.numel() // pattern.format.terms)
    row = 0
    for axis in range(first, first + len(domain.batch)):
        row = strides[axis] if shape[axis] > 1 else row
    return Strided(
        tensor, strides[0] * first, row, strides[-2] if pattern.tasks else 0, strides[-1]
    )


class _Run:
    """Some stages, compiled, with the buffers that they pass values in."""

    def __init__(
        self, cut: stages.Stages, formats: dict[str, Format], narrow: bool, backend: ModuleType
    ) -> None:
        self.backend, self.buffers, self.kept = backend, cut.buffers, cut.kept
        self.formats = formats | dict.fromkeys(cut.buffers, Format(torch.float64))
        with dispatch.compiling(backend.NAME):
            self.before, self.after = (
                [(backend.Kernel(x, self.formats, narrow), ROW in x.axes) for x in group]
                for group in (cut.before, cut.after)
            )

    def __call__(self, tensors: dict[str, Strided], domain: Domain, copies: int) -> None:
        rows = math.prod(domain.batch)
        sizes = rows, domain.columns, domain.number
        for name, (levels, axes) in self.buffers.items():
            height, width = rows if ROW in axes else 1, domain.columns if COLUMN in axes else 1
            make: Callable[..., Tensor] = torch.empty
            if name.endswith("sums"):
                height, make = copies, torch.zeros
            elif name.endswith("scratch"):
                height = self.backend.scratch_rows(rows, copies)
            buffer = make((levels, height, width), dtype=torch.float64, device=domain.device)
            tensors[name] = Strided(buffer, height * width, width, 0, 1)
        for kernel, by_row in self.before:
            kernel(tensors, sizes, rows if by_row else 1, copies)
        for name in self.buffers:
            if name.endswith("sums") and copies > 1:
                total = tensors[name].tensor.sum(1)
                tensors[name] = Strided(total, total.shape[1], 0, 0, 1)
        for kernel, _ in self.after:
            kernel(tensors, sizes, 1, 1)


class Program:
    """Inputs are named "input 0", …, and `needs` says which of them want gradients."""

    def __init__(
        self,
        inputs: Sequence[Pattern],
        results: Sequence[Symbolic],
        needs: Sequence[bool],
        tasks: bool,
        narrow: bool,
        backend: ModuleType,
    ) -> None:
        self.inputs, self.needs, self.narrow, self.backend = inputs, needs, narrow, backend
        self.results = [list(result.nodes.flat) for result in results]
        self.outputs = [_pattern_of(result, tasks) for result in results]
        formats = {f"input {i}": pattern.format for i, pattern in enumerate(inputs)}
        effects = []
        for i, (nodes, pattern) in enumerate(zip(self.results, self.outputs, strict=True)):
            formats[f"output {i}"] = pattern.format
            rounds = pattern.format.dtype == torch.float32 and not (narrow and pattern.axes >= TILE)
            for place, found in zip(pattern.places(f"output {i}"), nodes, strict=True):
                value = found.plain * _NEXT_UP if rounds else found.plain
                effects.append(stages.store(place, value, pattern.axes))
        self._forward = _Run(stages.Stages(effects, {}, any(needs)), formats, narrow, backend)
        self._backward: dict[tuple[Pattern | None, ...], _Run] = {}
        self._saved = sorted({place.tensor for place in self._forward.kept.values()})

    def forward(
        self, inputs: Sequence[Tensor], domain: Domain
    ) -> tuple[list[Tensor], list[Strided]]:
        """The results, and the inputs and buffers that `backward` needs."""
        tensors = {}
        for i, (tensor, pattern) in enumerate(zip(inputs, self.inputs, strict=True)):
            if pattern.format.terms:
                tensor = self._as_table(tensor, pattern.format)
            tensors[f"input {i}"] = strided(tensor, pattern, domain)
        outputs = [self._blank(pattern, domain) for pattern in self.outputs]
        for i, (tensor, pattern) in enumerate(zip(outputs, self.outputs, strict=True)):
            tensors[f"output {i}"] = strided(tensor, pattern, domain)
        self._forward(tensors, domain, self.backend.copies(math.prod(domain.batch), 1))
        return outputs, [tensors[name] for name in self._kept_names()]

    def _kept_names(self) -> list[str]:
        return [*(f"input {i}" for i in range(len(self.inputs))), *self._saved]

    def _as_table(self, table: Tensor, format: Format) -> Tensor:
        together, shape = self.backend.INTERLEAVED, table.shape
        steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = [1, *(step * format.terms for step in steps[1:])] if together else steps
        if table.dtype == format.dtype and list(table.stride()) == strides:
            return table
        return table.new_empty_strided(shape, strides, dtype=format.dtype).copy_(table)

    def _blank(self, pattern: Pattern, domain: Domain) -> Tensor:
        batch = domain.batch if ROW in pattern.axes else (1,) * len(domain.batch)
        shape = [pattern.levels] * bool(pattern.levels) + [*batch]
        shape += [pattern.tasks] * bool(pattern.tasks)
        shape.append(domain.columns if COLUMN in pattern.axes else 1)
        return torch.empty(shape, dtype=pattern.format.dtype, device=domain.device)

    def backward(
        self, kept: Sequence[Strided], upstream: Sequence[Tensor | None], domain: Domain
    ) -> list[Tensor | None]:
        tensors = dict(zip(self._kept_names(), kept, strict=True))
        seeds: list[Pattern | None] = []
        for i, (gradient, pattern) in enumerate(zip(upstream, self.outputs, strict=True)):
            if gradient is not None:
                gradient = (
                    gradient if is_viewable(gradient, pattern, domain) else gradient.contiguous()
                )
                tensors[f"upstream {i}"] = seed = strided(gradient, pattern, domain)
                axes = pattern.axes - {COLUMN} if seed.column == 0 else pattern.axes
                dense = seed.column == 1 or COLUMN not in axes
                pattern = pattern._replace(format=Format(gradient.dtype, dense), axes=axes)
            seeds.append(None if gradient is None else pattern)
        if (run := self._backward.get(tuple(seeds))) is None:
            run = self._backward[tuple(seeds)] = self._differentiated(seeds)

        wanted = [i for i, need in enumerate(self.needs) if need]
        tables = [kept[i].tensor.numel() for i in wanted if self.inputs[i].format.terms]
        copies = self.backend.copies(math.prod(domain.batch), max([domain.columns, *tables]))
        for i in wanted:
            pattern = self.inputs[i]._replace(format=run.formats[f"gradient {i}"])
            if pattern.format.terms:
                tensors[f"gradient {i}"] = self._blank_table(kept[i], pattern.format.terms, copies)
            else:
                tensors[f"gradient {i}"] = strided(self._blank(pattern, domain), pattern, domain)
        run(tensors, domain, copies)
        found: list[Tensor | None] = [None] * len(self.inputs)
        for i in wanted:
            found[i] = tensors[f"gradient {i}"].tensor
            if self.inputs[i].format.terms:
                total = tensors[f"gradient {i}"].tensor.sum(0)
                found[i] = (total.T if self.backend.INTERLEAVED else total).reshape(
                    kept[i].tensor.shape
                )
        return found

    def _blank_table(self, like: Strided, terms: int, copies: int) -> Strided:
        entries, together = like.entries, self.backend.INTERLEAVED
        shape = (copies, entries, terms) if together else (copies, terms, entries)
        blank = like.tensor.new_zeros(shape, dtype=torch.float64)
        level, step = (1, terms) if together else (entries, 1)
        return Strided(blank, level, entries * terms, 0, step, entries)

    def _differentiated(self, seeds: Sequence[Pattern | None]) -> _Run:
        formats, pairs = dict(self._forward.formats), []
        for i, (nodes, pattern) in enumerate(zip(self.results, seeds, strict=True)):
            if pattern is not None:
                formats[f"upstream {i}"] = pattern.format
                loads = (graph.load(x, pattern.axes) for x in pattern.places(f"upstream {i}"))
                pairs += [
                    (x, load, self.outputs[i].axes) for x, load in zip(nodes, loads, strict=True)
                ]
        wanted = {f"input {i}": i for i, need in enumerate(self.needs) if need}
        found = gradients(pairs, lambda x: x.op in ("load", "gather") and x.detail.tensor in wanted)
        zero, effects = graph.constant(0), []
        for name, i in wanted.items():
            pattern, target = self.inputs[i], f"gradient {i}"
            terms, single = pattern.format.terms, pattern.format.dtype != torch.float64
            dtype = torch.float32 if single and not terms else torch.float64
            formats[target] = Format(dtype, terms=terms)
            if terms:
                effects += _scatters(found, name, target, terms)
                continue
            for place in pattern.places(name):
                gradient = found.get(graph.load(place, pattern.axes), zero)
                effects.append(stages.store(place._replace(tensor=target), gradient, pattern.axes))
        cut = stages.Stages(effects, self._forward.kept, saves=False)
        return _Run(cut, formats, self.narrow, self.backend)


def _scatters(found: dict[Node, Node], table: str, target: str, terms: int) -> list[Node]:
    entries: dict[Node, list[Node]] = {}
    for source, gradient in found.items():
        if source.op == "gather" and source.detail.tensor == table:
            row = entries.setdefault(source.arguments[0].plain, [graph.constant(0)] * terms)
            row[source.detail.level] += gradient
    return [stages.scatter(target, index, row) for index, row in entries.items()]


def _pattern_of(result: Symbolic, tasks: bool) -> Pattern:
    shape, axes = result.nodes.shape, TILE & result.axes
    dtype = result.dtype or (torch.float32 if result.is_narrow() else torch.float64)
    levels = shape[0] if len(shape) > 2 + tasks else 0
    return Pattern(Format(dtype), levels, shape[-2] if tasks else 0, axes)


def is_viewable(tensor: Tensor, pattern: Pattern, domain: Domain) -> bool:
    """Whether one stride steps through all of a tensor's batch axes."""
    if len(domain.batch) < 2:
        return True
    first = bool(pattern.levels)
    pairs = list(zip(tensor.shape, tensor.stride(), strict=True))[first : first + len(domain.batch)]
    long = [pair for pair in pairs if pair[0] > 1]
    return all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(long))
