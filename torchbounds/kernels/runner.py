"""A program on tensors of one signature: running it forward and back."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.kernels.cpu.threads import free_threads
from torchbounds.kernels.layout import Domain, Pattern, as_table, is_readable, signature
from torchbounds.kernels.program import Program
from torchbounds.kernels.schedule import Pipeline, Schedule
from torchbounds.kernels.tracing.graph import COLUMN
from torchbounds.kernels.tracing.instructions import Format


def launch_settings() -> Hashable:
    """What a schedule depends on besides its tensors."""
    return free_threads(), torch.are_deterministic_algorithms_enabled()


class Pass(NamedTuple):
    """A schedule, and the tensors that must be copied into another layout for it."""

    schedule: Schedule
    copied: list[tuple[int, Format]]

    @classmethod
    def of(
        cls, pipeline: Pipeline, tensors: Sequence[Tensor], domain: Domain, tiled_for: Domain | None
    ) -> "Pass":
        laid_out, copied = list(tensors), []
        for i, (tensor, pattern) in enumerate(zip(tensors, pipeline.given.values(), strict=True)):
            if pattern.format.terms or not is_readable(tensor, pattern, domain):
                laid_out[i] = _copy(tensor.detach(), pattern.format)
                copied.append((i, pattern.format))
        return cls(Schedule(pipeline, laid_out, domain, tiled_for), copied)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.copied:
            tensors = list(tensors)
            for i, format in self.copied:
                tensors[i] = _copy(tensors[i], format)
        return self.schedule(tensors)


def _copy(tensor: Tensor, format: Format) -> Tensor:
    return as_table(tensor, format) if format.terms else tensor.contiguous()


class Runner:
    """Runs a program on inputs with the shapes and strides of those that it was made with."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        domain: Domain,
        tiled_for: Domain | None = None,
    ) -> None:
        self.program, self.domain, self._tiled_for = program, domain, tiled_for
        self.forward_pass = Pass.of(program.forward, inputs, domain, tiled_for)
        self.backward_passes: dict[Hashable, Pass] = {}
        names = [*program.forward.given, *program.forward.results, *program.forward.buffers]
        self._outputs = slice(len(inputs), len(inputs) + len(program.outputs))
        self._kept = [*range(len(inputs)), *map(names.index, program.saved)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the inputs and buffers that a backward pass reads."""
        tensors = self.forward_pass.run(inputs)
        return tensors[self._outputs], [tensors[i] for i in self._kept]

    @staticmethod
    def backward_key(kept: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Hashable:
        """A saved tensor may come back from a hook with other strides, so none are assumed."""
        return launch_settings(), *[x if x is None else signature(x) for x in (*kept, *upstream)]

    def backward_pass(self, kept: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Pass:
        pairs = zip(upstream, self.program.outputs, strict=True)
        patterns = tuple(None if x is None else _upstream_pattern(x, output) for x, output in pairs)
        tensors = [*kept, *(x for x in upstream if x is not None)]
        return Pass.of(self.program.backward(patterns), tensors, self.domain, self._tiled_for)

    def backward(
        self, backward_pass: Pass, kept: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Each input's gradient, or None where it needs none."""
        given = [*kept, *[x for x in upstream if x is not None]]
        results = iter(backward_pass.run(given)[len(given) :])
        gradients = [next(results) if need else None for need in self.program.needs]
        for i, format in backward_pass.copied:
            if format.terms and (copies := gradients[i]) is not None:
                gradients[i] = copies.sum(0).view(-1, format.terms).T.reshape(kept[i].shape)
        return gradients


def _upstream_pattern(gradient: Tensor, output: Pattern) -> Pattern:
    step = gradient.stride(-1) if COLUMN in output.axes else 0
    axes = output.axes if step else output.axes - {COLUMN}
    return output._replace(format=Format(gradient.dtype, dense=step <= 1), axes=axes)
