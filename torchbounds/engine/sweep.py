"""One chunk of rows under every setting of a grid, with no tensor of settings × rows × n."""

import logging
import math
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.design import Design
from torchbounds.devices import does_not_fit, is_cheap_to_read
from torchbounds.engine import job
from torchbounds.engine.grid import Grid
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sources import Chunk, Ranges, Source
from torchbounds.kernels import dispatch
from torchbounds.kernels.moments import condense
from torchbounds.numerics import records
from torchbounds.numerics.tensors import result_dtype
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import select_rows
from torchbounds.priors.common.routes import from_summary, is_one_formula

_PIECE_BYTES = {False: 2**23, True: 2**26}  # to stay in cache if read, or else mapped
_SUMMARIES = 2**19  # More to a chunk would gain nothing, and make progress coarse.
_SHARED_CALL = 2**17  # Any settings share a call while copies of the data stay under this size.
_FOR_SETTINGS, _BOUND_BYTES = 1 / 4, 48  # the budget's share for their bounds, and one's size
_WRITTEN_BYTES, _PHI_BYTES = 24, 32  # of a bound that is to be written and of a φ, with copies


class Sweep:
    """Bounds chunks of a source under each setting, and adds them to statistics and outputs."""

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
        self.layout, spec, self.route = job.plan_job(
            priors, designs, source, method, self.dtype, (grid.size,)
        )
        self.prior, self.spec = self.layout.prior(priors), spec.using(wants_phi=wants_phi)
        self.first_setting = select_rows(self.prior, self.spec, 0, slice(1))
        self.phi_size, self.reduced, self._shared_bounds = 0, False, 0
        if wants_phi or outputs.writers:
            first = select_rows(*self.first_setting, 1, slice(1))
            bound = self._shaped(self.route(first[0], self.layout.pad(probe), first[1]), 1, 1)
            outputs.expect(bound.value[0], None if bound.phi is None else bound.phi[0])
            self.phi_size = 0 if bound.phi is None else bound.phi.numel()

    def chunks(self, memory: float, ranks: Ranks, needs_weights: bool) -> Iterator[Chunk]:
        """The source's chunks for `add`, as summaries already if θ itself is not needed."""
        source, layout = self.source, self.layout
        if self.grid.size > 1:
            job.require_budget(memory)
            self._shared_bounds = int(memory * _FOR_SETTINGS / _BOUND_BYTES)
            memory *= 1 - _FOR_SETTINGS
        extra = _PHI_BYTES * self.phi_size
        if self.outputs.writers:
            extra += _WRITTEN_BYTES * self.grid.size * job.bounds_per_row(source, layout)
        size = job.rows_per_chunk(source, layout, memory, extra)
        size = job.within_working_room(size, source, layout, self.prior, self.spec, memory)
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
        """Bound some rows under every setting, with one read to see that all went well."""
        prior, spec = select_rows(self.prior, self.spec, 1, slice(start, start + len(theta)))
        summary = self._summary(theta, start) if self.grid.size > 1 and not self.reduced else None
        summary = theta[None] if self.reduced else summary
        only_totals = bool(self.grid.axes) and not self.outputs.writers
        if summary is not None and only_totals and job.can_condense(prior, summary, spec, 1):
            sums, peaks = self._condensed(prior, summary, spec)
            if (sums + peaks).sum().isfinite():
                stats.add(slice(None), sums, peaks)
                return
            self._require_numbers(summary, theta, start)
        data = self.layout.pad(theta[None]) if summary is None else summary
        sums, peaks, bound = self._every_setting(prior, data, spec, summary is not None)
        if not sums.sum().isfinite():
            if theta.isfinite().all():  # The weights are only out of a kernel's range.
                with dispatch.using("reference"):
                    sums, peaks, bound = self._every_setting(prior, data, spec, summary is not None)
            self._require_numbers(sums, theta, start)
        stats.add(slice(None), sums, peaks)
        phi = None if bound.phi is None else bound.phi[0]
        if not self.grid.axes:
            stats.add_rows(start * (bound.value.numel() // len(theta)), bound.value.flatten(1), phi)
        if self.outputs.writers:
            self.outputs.write(start, bound.value, phi)

    def _every_setting(
        self, prior: Prior, data: Tensor, spec: BoundSpec, is_summary: bool
    ) -> tuple[Tensor, Tensor, Bound]:
        """Each setting's sum and peak, and the bounds: all of them if they are to be written."""
        route: Callable[..., Bound] = from_summary if is_summary else self.route
        sums, peaks, kept = [], [], []
        for settings in self._groups(prior, data, spec, is_summary):
            some, asked = select_rows(prior, spec, 0, settings)
            bound = self._shaped(
                route(some, data, asked), settings.stop - settings.start, data.shape[1]
            )
            sums.append(bound.value.flatten(1).sum(1, dtype=torch.float64))
            peaks.append(bound.value.flatten(1).amax(1))
            if self.outputs.writers:
                kept.append(bound.value)
        every = Bound(torch.cat(kept), bound.kl, bound.phi) if len(kept) > 1 else bound
        return torch.cat(sums), torch.cat(peaks), every

    def _condensed(self, prior: Prior, summary: Tensor, spec: BoundSpec) -> tuple[Tensor, Tensor]:
        """Each setting's sum from a few weighted points, and its peak from the largest summary."""
        points, weights = condense(summary.reshape(-1, 1), None, is_cheap_to_read(summary.device))
        largest = summary.max().view(1)
        # A point that no summary is near has no weight, and must not overflow.
        points = torch.cat([torch.where(weights != 0, points, largest), largest])
        points, spec = (
            points.view(1, -1, *(1,) * (summary.ndim - 2)),
            spec.using(dtype=torch.float64),
        )
        sums, peaks = [], []
        for settings in self._groups(prior, points, spec, is_summary=True):
            some, asked = select_rows(prior, spec, 0, settings)
            values = from_summary(some, points, asked).value.flatten(1)
            values = values.expand(settings.stop - settings.start, -1)
            sums.append(values[:, :-1] @ weights)
            peaks.append(values[:, -1])
        return torch.cat(sums), torch.cat(peaks)

    def _groups(self, prior: Prior, data: Tensor, spec: BoundSpec, is_summary: bool) -> list[slice]:
        """Slices of the grid's settings, each of which is bounded in one call.

        One formula serves many with no more memory than their bounds take. Any other route would
        copy the data for each, or lose the table that each has by itself.
        """
        step, size = max(1, _SHARED_CALL // data.numel()), self.grid.size
        if spec.loss and spec.inputs is not None:
            step = 1  # The chunk was sized for one setting's systems.
        shared = min(size, self._shared_bounds // math.prod(data.shape[: len(self.layout.batch)]))
        if shared > step:
            some, asked = select_rows(prior, spec, 0, slice(shared))
            step = shared if is_one_formula(some, data, asked, is_summary) else step
        return [slice(first, min(first + step, size)) for first in range(0, size, step)]

    def _require_numbers(self, results: Tensor, theta: Tensor, start: int) -> None:
        if results.sum().isfinite():
            return
        if self.reduced and isinstance(self.source, Ranges):
            start += int(theta.flatten(1).nan_to_num(math.inf, math.inf).amax(1).argmax())
            theta = self.source.row(start)
        self.source.refuse_rows(theta, start)


class Pieces:
    """Adds chunks to the statistics, halving the rows taken at once until they fit.

    The chunks keep their size, because the ranks must agree on it and only one may be short.
    """

    def __init__(
        self, source: Source, stats: RunningStats, add: Callable[[RunningStats, Tensor, int], None]
    ) -> None:
        self.source, self.stats, self.add_piece, self.most = source, stats, add, sys.maxsize
        source.may_spill = True

    def add(self, theta: Tensor, start: int) -> None:
        while len(theta):
            count = min(self.most, len(theta))
            try:
                self.add_piece(self.stats, theta[:count].to(self.source.device), start)
            except torch.OutOfMemoryError as error:
                # Outputs are written by position, so only the statistics could count a row twice.
                self.stats.undo()
                if count == 1:
                    raise does_not_fit(error, f"even one row of {self.source.name}") from error
                self.most, self.source.spilled = count // 2, True
                logging.getLogger("torchbounds").info("out of memory at %d rows; halving", count)
            else:
                self.stats.commit()
                theta, start = theta[count:], start + count
