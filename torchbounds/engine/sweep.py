"""One chunk of rows under every setting of a grid, with no tensor of settings × rows × n."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.design import Design
from torchbounds.engine import job
from torchbounds.engine.grid import Grid
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sources import Chunk, Ranges, Source
from torchbounds.kernels import dispatch
from torchbounds.kernels.tables import condense
from torchbounds.numerics import records
from torchbounds.numerics.tensors import result_dtype
from torchbounds.priors.base import Prior
from torchbounds.priors.blocks import select_rows
from torchbounds.priors.routes import compute_bound, from_summary

_PIECE_BYTES = {False: 2**23, True: 2**26}  # to stay in cache if read, or else mapped
_SUMMARIES = 2**19  # More to a chunk would gain nothing, and make progress coarse.
_SHARED_CALL = 2**17  # Settings share a call while they and the data stay under this size.


class Sweep:
    def __init__(
        self,
        prior: Prior,
        design: Design,
        source: Source,
        method: str,
        grid: Grid,
        outputs: Outputs,
        wants_phi: bool,
    ) -> None:
        self.source, self.grid, self.outputs = source, grid, outputs
        self.moving = {name.rstrip("0123456789").rstrip(".") for name in grid.axes}
        probe = torch.zeros(1, 1, *source.row_shape, dtype=source.dtype, device=source.device)
        self.dtype = result_dtype(probe)
        job.plan_job(prior, design, source, method, self.dtype)
        priors, designs = grid.batched(prior, design, 1 + len(source.row_shape))
        self.layout, spec = job.plan_job(priors, designs, source, method, self.dtype, (grid.size,))
        self.prior, self.spec = self.layout.prior(priors), spec.using(wants_phi=wants_phi)
        self.first_setting = select_rows(self.prior, self.spec, 0, slice(1))
        self.phi_size, self.reduced = 0, False
        if wants_phi or outputs.writers:
            first = select_rows(*self.first_setting, 1, slice(1))
            bound = self._shaped(compute_bound(first[0], self.layout.pad(probe), first[1]), 1, 1)
            outputs.expect(bound.value[0], None if bound.phi is None else bound.phi[0])
            self.phi_size = 0 if bound.phi is None else bound.phi.numel()

    def chunks(self, memory: float, ranks: Ranks, needs_weights: bool) -> Iterator[Chunk]:
        """The source's chunks for `add`, as summaries already if θ itself is not needed."""
        source, layout = self.source, self.layout
        kept = self.grid.size * job.bounds_per_row(source, layout) * bool(self.outputs.writers)
        extra = 24 * kept + 32 * self.phi_size
        size = job.rows_per_chunk(source, layout, memory, extra)
        on_host = source.device.type == "cpu" and not source.resident and not needs_weights
        if on_host and isinstance(source, Ranges) and not source.data.sequential:
            self.reduced = self._summary(source.row(0), 0) is not None
            if self.reduced:
                ideal = _PIECE_BYTES[source.data.mapped(0, 1) is not None]
                room = min(ideal, memory / 2 / torch.get_num_threads())
                piece = max(1, min(int(room // source.row_bytes), source.data.shape[0]))
                size = job.rows_per_chunk(source, layout, memory / 2, extra, holds_weights=False)
                return source.summaries(min(size, _SUMMARIES), ranks, self._reduce, piece)
        return source.chunks(size, ranks)

    def _reduce(self, theta: Tensor, start: int) -> Tensor:
        summary = self._summary(theta, start)
        assert summary is not None
        return summary[0]

    def _summary(self, theta: Tensor, start: int) -> Tensor | None:
        """A summary that serves every setting, if there is one."""
        prior, spec = select_rows(*self.first_setting, 1, slice(start, start + len(theta)))
        return job.reusable_summary(prior, self.layout.pad(theta[None]), spec, self.moving)

    def _shaped(self, bound: Bound, settings: int, rows: int) -> Bound:
        layout = records.changed(self.layout, batch=(settings, rows, *self.layout.batch[2:]))
        value, wanted = layout.rows(bound.value.to(self.dtype)), self.spec.wants_phi
        phi = layout.phi(bound.phi, self.dtype) if wanted and bound.phi is not None else None
        return Bound(value, value, phi)

    def add(self, stats: RunningStats, theta: Tensor, start: int) -> None:
        prior, spec = select_rows(self.prior, self.spec, 1, slice(start, start + len(theta)))
        summary = self._summary(theta, start) if self.grid.size > 1 and not self.reduced else None
        summary = theta[None] if self.reduced else summary
        data = self.layout.pad(theta[None]) if summary is None else summary
        only_totals = bool(self.grid.axes) and not self.outputs.writers
        if summary is not None and only_totals and job.can_condense(prior, summary, spec, 1):
            self._require_numbers(summary, theta, start)
            if condensed := condense(summary.reshape(-1, 1)):
                self._add_condensed(stats, prior, summary, spec, *condensed)
                return
        kept = []
        for settings in self._groups(data):
            some, asked = select_rows(prior, spec, 0, settings)
            # Out of a kernel's range a bound is not finite, and the reference then gives it.
            for backend in None, "reference":
                with dispatch.using(backend) if backend else contextlib.nullcontext():
                    route = compute_bound if summary is None else from_summary
                    bound = route(some, data, asked)
                bound = self._shaped(bound, settings.stop - settings.start, len(theta))
                values = bound.value.flatten(1)
                sums = values.sum(1, dtype=torch.float64)
                if sums.sum().isfinite() or not theta.isfinite().all():
                    break
            self._require_numbers(sums, theta, start)
            stats.add(settings, sums, values.amax(1))
            if self.outputs.writers:
                kept.append(bound.value)
        phi = None if bound.phi is None else bound.phi[0]
        if not self.grid.axes:
            stats.add_rows(start * (values.numel() // len(theta)), values, phi)
        if kept:
            self.outputs.write(start, torch.cat(kept), phi)

    def _add_condensed(
        self,
        stats: RunningStats,
        prior: Prior,
        summary: Tensor,
        spec: BoundSpec,
        points: Tensor,
        weights: Tensor,
    ) -> None:
        """Each setting's sum from a few hundred weighted points, and its peak from the largest."""
        points = torch.cat([points, summary.max().view(1)]).view(1, -1, *(1,) * (summary.ndim - 2))
        for settings in self._groups(points):
            some, asked = select_rows(prior, spec.using(dtype=torch.float64), 0, settings)
            values = from_summary(some, points, asked).value.flatten(1)
            if not values.sum().isfinite():
                raise ValueError(
                    "the bound overflows at some of the grid's settings; narrow the grid"
                )
            stats.add(settings, values[:, :-1] @ weights, values[:, -1])

    def _groups(self, data: Tensor) -> list[slice]:
        step, size = max(1, _SHARED_CALL // math.prod(data.shape)), self.grid.size
        return [slice(first, min(first + step, size)) for first in range(0, size, step)]

    def _require_numbers(self, results: Tensor, theta: Tensor, start: int) -> None:
        if results.sum().isfinite():
            return
        if self.reduced and isinstance(self.source, Ranges):
            start += int(theta.flatten(1).nan_to_num(math.inf, math.inf).amax(1).argmax())
            theta = self.source.row(start)
        self.source.refuse_rows(theta, start)
