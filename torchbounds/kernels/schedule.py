"""Compiled stages, and their launches at one call's sizes."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.layout import Domain, Pattern, dense_strides, strided
from torchbounds.kernels.tracing.graph import COLUMN
from torchbounds.kernels.tracing.instructions import Format, Sizes, Strided
from torchbounds.kernels.tracing.stages import KernelStages


class Pipeline:
    """The kernels of a forward or a backward pass, for any sizes.

    Attributes:
        given: The tensors that the caller brings, by name and in order.
        results: Those that the pass makes for the caller.
        buffers: Those that carry values from one kernel to another.
    """

    def __init__(
        self,
        stages: KernelStages,
        given: Mapping[str, Pattern],
        results: Mapping[str, Pattern],
        narrow: bool,
        backend: ModuleType,
    ) -> None:
        self.given, self.results, self.backend = given, results, backend
        self.buffers = {
            name: Pattern(Format(torch.float64), levels, 0, axes)
            for name, (levels, axes) in stages.buffers.items()
        }
        formats = {name: x.format for name, x in {**given, **results, **self.buffers}.items()}
        with dispatch.compiling(backend.NAME):
            self.before, self.after = (
                [backend.Kernel(stage, formats, narrow) for stage in group]
                for group in (stages.before, stages.after)
            )


class _Blank(NamedTuple):
    make: Callable[..., Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Schedule:
    """What a pipeline allocates and launches for tensors of these shapes and strides.

    Everything but the addresses is worked out here, once. `tiled_for` gives the sizes that the
    kernels are chosen for, where those are not the domain's own.

    Attributes:
        kernels: Tells apart the compiled kernels that it launches.
        is_usable: False if torch's deterministic mode is on, and a kernel cannot keep to it.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        tensors: Sequence[Tensor],
        domain: Domain,
        tiled_for: Domain | None = None,
    ) -> None:
        self.pipeline, self.domain = pipeline, domain
        self._blanks: list[_Blank] = []
        self._layouts: dict[str, Strided] = {}
        for (name, pattern), x in zip(pipeline.given.items(), tensors, strict=True):
            self._layouts[name] = strided(len(self._layouts), x.shape, x.stride(), pattern, domain)
        typical = tiled_for or domain
        self._copies, self.is_usable = self._count_copies(), True
        if torch.are_deterministic_algorithms_enabled():
            self._fix_the_order_of_sums(typical)
        self._totalled: list[int] = []
        for name, pattern in {**pipeline.results, **pipeline.buffers}.items():
            self._plan_tensor(name, pattern)

        def launches(kernels: list[Any], layouts: dict[str, Strided], copies: int) -> list[Any]:
            sizes, tiled = (
                Sizes(x.rows, x.columns, x.number, x.settings, copies) for x in (domain, typical)
            )
            with dispatch.compiling(pipeline.backend.NAME):
                return [kernel.prepare(layouts, sizes, tiled, domain.device) for kernel in kernels]

        self._before = launches(pipeline.before, self._layouts, self._copies)
        totals = {
            name: x._replace(level=x.row, row=0) if name.endswith("sums") else x
            for name, x in self._layouts.items()
        }
        self._after = launches(pipeline.after, totals, 1)
        self.kernels = tuple(launch.kernel for launch in (*self._before, *self._after))

    def _count_copies(self) -> int:
        """How many copies a sum over the rows has, so that threads seldom meet on one."""
        pipeline, domain = self.pipeline, self.domain
        sizes = [domain.columns if name.endswith("sums") else 1 for name in pipeline.buffers]
        sizes += [
            self._table_of(name).entries * pattern.format.terms
            for name, pattern in pipeline.results.items()
            if pattern.format.terms
        ]
        return pipeline.backend.copies(domain.rows, max([1, *sizes]))

    def _fix_the_order_of_sums(self, typical: Domain) -> None:
        for kernel in self.pipeline.before:
            needed = kernel.copies_for_a_fixed_order(typical.rows, typical.columns, typical.device)
            self.is_usable &= needed is not None
            self._copies = max(self._copies, min(needed or 1, self.domain.rows))

    def _table_of(self, gradient: str) -> Strided:
        return self._layouts[gradient.replace("gradient", "input")]

    def _plan_tensor(self, name: str, pattern: Pattern) -> None:
        index, domain, backend = len(self._layouts), self.domain, self.pipeline.backend
        make: Callable[..., Tensor] = torch.empty
        width = domain.columns if COLUMN in pattern.axes else 1
        shape: tuple[int, ...]
        if terms := pattern.format.terms:
            make, entries = torch.zeros, self._table_of(name).entries
            shape = self._copies, entries * terms
            layout = Strided(index, 1, entries * terms, 0, terms, entries)
        elif name.endswith("sums"):
            make, shape = torch.zeros, (pattern.levels, self._copies, width)
            layout = Strided(index, self._copies * width, width, 0, 1)
            if self._copies > 1:
                self._totalled.append(index)
        elif name.endswith("scratch"):
            height = backend.scratch_rows(domain.rows, self._copies)
            shape = pattern.levels, domain.settings, height, width
            level, setting, row, column = dense_strides(shape)
            layout = Strided(index, level, row, 0, column, setting=setting)
        else:
            shape = domain.shape_of(pattern)
            layout = strided(index, shape, dense_strides(shape), pattern, domain)
        self._layouts[name] = layout
        self._blanks.append(_Blank(make, shape, pattern.format.dtype))

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        """The given tensors, then the results, and then the buffers."""
        device = self.domain.device
        made = [make(shape, dtype=dtype, device=device) for make, shape, dtype in self._blanks]
        tensors = [*given, *made]
        for launch in self._before:
            launch(tensors)
        for index in self._totalled:
            tensors[index] = tensors[index].sum(1)
        for launch in self._after:
            launch(tensors)
        return tensors
