"""Running a formula once on symbols in place of its tensors, to record what it computes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.layout import Pattern
from torchbounds.kernels.program import Program
from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.instructions import Format
from torchbounds.kernels.tracing.symbolic import (
    Entries,
    NeedsFloat64,
    Opaque,
    Symbolic,
    Untraceable,
)
from torchbounds.numerics import records
from torchbounds.numerics.primitives import LookupTable

MOST_TASKS = 16  # Tasks are unrolled, and so are the levels of a hyperparameter.
MOST_LEVELS = 64
COUNT, OPAQUE = "count", "opaque"  # the kinds of leaf that have no `Pattern`


class Trace:
    """A formula's graph, for arguments that have one structure and one pattern in each leaf.

    Raises:
        Untraceable: If the formula does what only real tensors can.

    Attributes:
        given: The leaves that are the kernels' inputs.
        returned: The structure of the formula's result.
        sources: Where each leaf of that result is among the inputs followed by the outputs.
    """

    def __init__(
        self,
        formula: Callable[..., Any],
        structure: Hashable,
        patterns: Sequence[Pattern | str],
        needs: Sequence[bool],
        axes: int,
        wide: bool,
        backend: dispatch.Backend,
    ) -> None:
        self.formula, self.structure = formula, structure
        self.needs, self.axes, self.backend = needs, axes, backend
        self.given = [i for i, x in enumerate(patterns) if isinstance(x, Pattern)]
        inputs = [x for x in patterns if isinstance(x, Pattern)]
        if any(x.levels > MOST_LEVELS or x.tasks > MOST_TASKS for x in inputs):
            raise Untraceable("too many levels or tasks to unroll")
        tiles = [x.format.dtype for x in inputs if x.axes == graph.TILE]
        try:
            self._record(patterns, narrow=bool(tiles) and not wide and torch.float64 not in tiles)
        except NeedsFloat64:
            self._record(patterns, narrow=False)
        held = torch.float32 if self.narrow else torch.float64
        self.inputs = [
            x._replace(format=Format(held, terms=x.format.terms)) if x.format.terms else x
            for x in inputs
        ]
        self._programs: dict[bool, Program] = {}

    def _record(self, patterns: Sequence[Pattern | str], narrow: bool) -> None:
        names = {leaf: f"input {i}" for i, leaf in enumerate(self.given)}
        leaves = [_symbolic(x, names.get(i, ""), self.axes, narrow) for i, x in enumerate(patterns)]
        results: list[Any] = []
        arguments = records.unflatten(self.structure, iter(leaves))
        self.returned = records.flatten(self.formula(*arguments), results)
        positions = {id(leaves[leaf]): i for i, leaf in enumerate(self.given)}
        self.outputs = list({id(x): x for x in results if id(x) not in positions}.values())
        positions |= {id(x): i for i, x in enumerate(self.outputs, len(self.given))}
        self.sources, self.narrow = [positions[id(x)] for x in results], narrow

    def program(self, short_rows: bool) -> Program:
        if short_rows not in self._programs:
            self._programs[short_rows] = Program(
                self.inputs,
                self.outputs,
                self.needs,
                self.axes > 1,
                self.narrow,
                short_rows,
                dispatch.load(self.backend, "launch"),
            )
        return self._programs[short_rows]

    def reference(self, leaves: Sequence[Any], *inputs: Tensor) -> list[Tensor]:
        """The kernels' outputs for these inputs, from the formula as torch code."""
        rebuilt = list(leaves)
        for i, tensor, pattern in zip(self.given, inputs, self.inputs, strict=True):
            rebuilt[i] = LookupTable(tensor) if pattern.format.terms else tensor
        results: list[Tensor] = []
        records.flatten(self.formula(*records.unflatten(self.structure, iter(rebuilt))), results)
        outputs = range(len(inputs), len(inputs) + len(self.outputs))
        return [results[self.sources.index(output)] for output in outputs]


def _symbolic(pattern: Pattern | str, name: str, axes: int, narrow: bool) -> Any:
    if pattern == COUNT:
        return Symbolic(np.full((1,) * (axes + 1), graph.node("number", (), None, ())), narrow)
    if not isinstance(pattern, Pattern):
        return Opaque()
    if pattern.format.terms:
        return Entries(name, pattern.format.terms)
    levels, tasks = [pattern.levels] if pattern.levels else [], [pattern.tasks] if axes > 1 else []
    shape = [*levels, 1, *tasks, 1]
    nodes = [graph.load(place, pattern.axes) for place in pattern.places(name)]
    return Symbolic(np.reshape(np.array(nodes, dtype=object), shape), narrow)
