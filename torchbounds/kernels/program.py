"""A traced formula's kernels, forward and back, for tensors of any size."""

from collections.abc import Sequence
from types import ModuleType

import torch

from torchbounds.kernels.layout import Pattern
from torchbounds.kernels.schedule import Pipeline
from torchbounds.kernels.tracing import graph, stages
from torchbounds.kernels.tracing.gradients import gradients
from torchbounds.kernels.tracing.graph import TILE, Node
from torchbounds.kernels.tracing.instructions import Format
from torchbounds.kernels.tracing.symbolic import Symbolic

_NEXT_UP = 1 + 2.0**-24  # Rounding a result this much larger to float32 never lowers it.


class Program:
    """Inputs are named "input 0", …, and `needs` says which of them want gradients.

    With `short_rows`, one thread holds a whole row, so a row's own arithmetic needs no kernel of
    its own.

    Attributes:
        forward: Takes the inputs, and gives the outputs.
        saved: The buffers of `forward` that a backward pass reads.
    """

    def __init__(
        self,
        inputs: Sequence[Pattern],
        results: Sequence[Symbolic],
        needs: Sequence[bool],
        tasks: bool,
        narrow: bool,
        short_rows: bool,
        backend: ModuleType,
    ) -> None:
        self.inputs, self.needs, self.narrow, self.backend = inputs, needs, narrow, backend
        self.outputs = [_pattern_of(result, tasks) for result in results]
        self._nodes = [list(result.nodes.flat) for result in results]
        self._short_rows = short_rows
        effects = []
        for i, (nodes, pattern) in enumerate(zip(self._nodes, self.outputs, strict=True)):
            rounds = pattern.format.dtype == torch.float32 and not (narrow and pattern.axes >= TILE)
            for place, node in zip(pattern.places(f"output {i}"), nodes, strict=True):
                value = node.plain * _NEXT_UP if rounds else node.plain
                effects.append(stages.store(place, value, pattern.axes))
        cut = stages.KernelStages(effects, {}, saves=any(needs), short_rows=short_rows)
        given, made = _named("input", inputs), _named("output", self.outputs)
        self.forward = Pipeline(cut, given, made, narrow, backend)
        self._kept = cut.kept
        self.saved = sorted({place.tensor for place in cut.kept.values()})
        self._backward: dict[tuple[Pattern | None, ...], Pipeline] = {}

    def backward(self, upstream: tuple[Pattern | None, ...]) -> Pipeline:
        """Takes the inputs, the `saved` buffers and the upstream gradients that are not None.

        It gives the gradient of each input that `needs` one.
        """
        if upstream not in self._backward:
            self._backward[upstream] = self._differentiated(upstream)
        return self._backward[upstream]

    def _differentiated(self, upstream: Sequence[Pattern | None]) -> Pipeline:
        seeds = []
        for i, (nodes, pattern) in enumerate(zip(self._nodes, upstream, strict=True)):
            if pattern is not None:
                loads = (graph.load(x, pattern.axes) for x in pattern.places(f"upstream {i}"))
                pairs = zip(nodes, loads, strict=True)
                seeds += [(node, load, self.outputs[i].axes) for node, load in pairs]
        wanted = {f"input {i}": i for i, need in enumerate(self.needs) if need}
        slopes = gradients(
            seeds, lambda x: x.op in ("load", "gather") and x.detail.tensor in wanted
        )
        effects, made = [], {}
        for name, i in wanted.items():
            pattern, target = self.inputs[i], f"gradient {i}"
            terms, single = pattern.format.terms, pattern.format.dtype != torch.float64
            dtype = torch.float32 if single and not terms else torch.float64
            made[target] = pattern._replace(format=Format(dtype, terms=terms))
            if terms:
                effects += _scatters(slopes, name, target, terms)
                continue
            for place in pattern.places(name):
                gradient = slopes.get(graph.load(place, pattern.axes), graph.constant(0))
                effects.append(stages.store(place._replace(tensor=target), gradient, pattern.axes))
        cut = stages.KernelStages(effects, self._kept, saves=False, short_rows=self._short_rows)
        buffers = {name: self.forward.buffers[name] for name in self.saved}
        given = {**self.forward.given, **buffers, **_named("upstream", upstream)}
        return Pipeline(cut, given, made, self.narrow, self.backend)


def _named(kind: str, patterns: Sequence[Pattern | None]) -> dict[str, Pattern]:
    return {f"{kind} {i}": pattern for i, pattern in enumerate(patterns) if pattern is not None}


def _scatters(slopes: dict[Node, Node], table: str, target: str, terms: int) -> list[Node]:
    entries: dict[Node, list[Node]] = {}
    for source, gradient in slopes.items():
        if source.op == "gather" and source.detail.tensor == table:
            row = entries.setdefault(source.arguments[0].plain, [graph.constant(0)] * terms)
            row[source.detail.level] += gradient
    return [stages.scatter(target, index, row) for index, row in entries.items()]


def _pattern_of(result: Symbolic, tasks: bool) -> Pattern:
    shape, axes = result.nodes.shape, TILE & result.axes
    dtype = result.dtype or (torch.float32 if result.is_narrow() else torch.float64)
    levels = shape[0] if len(shape) > 2 + tasks else 0
    return Pattern(Format(dtype), levels, shape[-2] if tasks else 0, axes)
