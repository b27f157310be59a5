"""The rows that tuning passes over again and again, kept in the smallest form that will do."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import BoundSpec
from torchbounds.design import Design
from torchbounds.engine import job
from torchbounds.engine.checksum import MODULUS, checksum
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.sources import Source
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.moments import condense
from torchbounds.numerics.tensors import TensorLike, checked, widened
from torchbounds.optimize.coordinates import Moments
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import select_rows
from torchbounds.priors.common.routes import summarize, summary_reads
from torchbounds.tuning.batch import KeptRows, WeightBatch
from torchbounds.tuning.compression import Compression, LargestRows, compression_for
from torchbounds.tuning.tails import FEWEST_HELD

# The sample sets the search's units, so its size must not depend on the budget.
_SAMPLE_WEIGHTS, _SAMPLE_ROWS = 2**20, 2**15
_KEPT, _CHUNKS, _TAIL = 3 / 8, 1 / 4, 1 / 8  # shares of the budget, which leave some for the sample
_TAIL_BYTES = 96  # for each bound that a tail objective holds, with its temporaries
_PLACE_BYTES = 16  # a kept row's number and its share, where ranks take turns
_SHARE_BYTES = 16  # a row's share and its size, beside its weights in a chunk
_FEW_ROWS = 100
_NO_GAIN = 1e-12  # nats


class Workload:
    """One rank's rows. Making it reads them once, which checks them and gathers all that is kept.

    Attributes:
        batches: Gives every row, from summaries, from memory or by reading the source again.
        for_mean: Batches with the same weighted mean, which may be far smaller.
        compression: What made those, if they are not summaries and so need confirming.
        sample: Evenly spaced rows, whose shares sum to 1 over the ranks.
        room: How many bounds a tail objective may hold at once.
        count, rows: How many rows θ has, and how many bounds, which is more for tasks in each row.
        shares: Each bound's weight in the objective. They sum to 1.
        stride: The sample holds one row in this many.
        few, share_of_few: So many of the largest rows hold this share of the squared weights.
    """

    def __init__(
        self,
        prior: Prior,
        design: Design,
        source: Source,
        method: str,
        *,
        weights: TensorLike | None,
        moving: set[str],
        memory: float,
        ranks: Ranks,
        fingerprint: bool,
        keep_theta: bool = False,
        for_the_mean: bool = False,
    ) -> None:
        if not source.repeatable:
            raise ValueError(
                "tuning passes over the source many times, and an iterator gives its chunks only "
                "once; pass a list, a DataLoader or another object that can be iterated again"
            )
        if weights is not None:
            source.require_fixed_order("row weights")
        self.source, self.ranks, self.for_the_mean = source, ranks, for_the_mean
        self._plan(prior, design, method, memory)
        self.shares = _shares(weights, self.layout.batch, source.device)
        sampled = max(64, min(_SAMPLE_ROWS, _SAMPLE_WEIGHTS // math.prod(source.row_shape)))
        self.stride = math.ceil(self.count / sampled) | 1  # An odd one seldom matches a period.

        # What is kept is the first that fits the budget: summaries, θ, or nothing.
        row_budget = memory * _KEPT * ranks.size / self.count
        if ranks.size > 1:
            row_budget -= _PLACE_BYTES
        aligned = self.layout.prior(prior)
        blank = torch.zeros(1, *source.row_shape, dtype=source.dtype, device=source.device)
        first_prior, first_spec = select_rows(aligned, self.spec, 0, slice(1))
        summary = job.reusable_summary(first_prior, self.layout.pad(blank), first_spec, moving)
        self.summarized = not keep_theta and summary is not None and summary.nbytes <= row_budget
        self.streamed = not (self.summarized or source.resident or source.row_bytes <= row_budget)
        self.compression: Compression | None = None
        if for_the_mean and len(self.layout.batch) == 1 and not (keep_theta or self.summarized):
            self.compression = compression_for(aligned, self.spec, moving, self.count, summary)

        kept = self._first_pass(aligned, fingerprint)
        self.batches: Callable[[], Iterable[WeightBatch]]
        self.batches = self._read if self.streamed else lambda: kept
        self.for_mean = self._smallest_for_the_mean(aligned, kept)

    def _plan(self, prior: Prior, design: Design, method: str, memory: float) -> None:
        """Line the prior and the design up with the rows, and say how many to take at once."""
        source, for_chunks = self.source, memory * _CHUNKS
        layout, spec, route = job.plan_job(prior, design, source, method, torch.float64)
        job.require_budget(memory)
        most = job.within_working_room(sys.maxsize, source, layout, prior, spec, for_chunks)
        self.chunk = min(most, job.rows_per_chunk(source, layout, for_chunks, _SHARE_BYTES))
        if source.rows is None:  # An iterable's rows must be counted first.
            for _ in source.chunks(self.chunk, self.ranks):
                pass
            layout, spec, route = job.plan_job(prior, design, source, method, torch.float64)
        self.layout, self.route = layout, route
        self.spec = spec.using(wants_phi=False, envelope=True)
        self.count, self.rows = layout.batch[0], math.prod(layout.batch)
        self.room = max(FEWEST_HELD, int(memory * _TAIL / _TAIL_BYTES))
        self._sample_at_once = min(most, self.count)
        in_memory = job.rows_per_chunk(
            source, layout, for_chunks, _SHARE_BYTES, holds_weights=False
        )
        self._kept_at_once = min(self._sample_at_once, in_memory)

    def _first_pass(self, prior: Prior, fingerprint: bool) -> list[WeightBatch]:
        """Check each row, and gather the sample and any compression. Returns the rows to keep."""
        own_rows = min(self.count, math.ceil(self.count / self.ranks.size) + self.chunk)
        capacity = 0 if self.streamed else own_rows
        copies, views = KeptRows(capacity, self.shares, are_all=self.ranks.size == 1), []
        sample = KeptRows(math.ceil(self.count / self.stride), self.shares)
        self.largest = LargestRows(self.spec.features)
        digest, total_size = 0, 0.0
        top_sizes = torch.zeros(0, dtype=torch.float64, device=self.source.device)
        for batch in self._read():
            theta, start = batch.data, batch.rows.start  # type: ignore[union-attr]
            summary, squares = self._summary_and_squares(prior, batch)
            if not squares.sum().isfinite():
                as_given = theta.unflatten(-1, self.layout.row) if self.layout.merged else theta
                self.source.refuse_rows(as_given, start)
            sizes = squares * batch.shares.reshape(len(theta), -1).mean(1)
            total_size += float(sizes.sum())
            top_sizes = _largest_few(torch.cat([top_sizes, _largest_few(sizes)]))
            if fingerprint:
                digest += checksum(theta, start)
            first = min(-start % self.stride, len(theta))
            sample.add(
                batch.take(torch.arange(first, len(theta), self.stride, device=theta.device))
            )
            if self.compression is not None:
                self.compression.add(batch)
                if self.spec.loss:
                    self.largest.add(batch, squares)
            if summary is not None:
                copies.add(WeightBatch(summary, batch.rows, batch.shares, "summaries"))
            elif self.source.resident:
                views.append(batch)
            elif not self.streamed:
                copies.add(batch)
        every_rank = self.ranks.gather((digest, total_size, top_sizes.cpu()))
        digests, total_sizes, tops = zip(*every_rank, strict=True)
        self.fingerprint = sum(digests) % MODULUS
        self.few = min(_FEW_ROWS, self.count // 20)
        size_of_few = float(_largest_few(torch.cat(tops))[: self.few].sum())
        self.share_of_few = size_of_few / (sum(total_sizes) or 1.0)
        self.sample = self._normalized(sample.batches(self._sample_at_once))
        return views or copies.batches(self._kept_at_once)

    def _summary_and_squares(
        self, prior: Prior, batch: WeightBatch
    ) -> tuple[Tensor | None, Tensor]:
        """Each row's summary, if those are kept, and its sum of squared weights."""
        theta, summary = batch.data, None
        if self.summarized:
            own_prior, own_spec = select_rows(prior, self.spec, 0, batch.rows)
            summary = summarize(own_prior, theta, own_spec)
        if summary is not None and _is_squared_norm(prior, self.spec) and theta.ndim == 2:
            return summary, summary[:, 0]
        return summary, fused(_squares, theta.flatten(1), like=theta.flatten(1), wide=True)[:, 0]

    def _smallest_for_the_mean(
        self, prior: Prior, kept: list[WeightBatch]
    ) -> Callable[[], Iterable[WeightBatch]]:
        if self.summarized:
            condensed = [self._condensed(prior, batch) for batch in kept]
            return lambda: condensed
        if self.compression is not None:
            self._compressed = [
                dataclasses.replace(batch, without_shrinking=True)
                for batch in self.compression.batches()
            ]
            if self.total(batch.shares.sum() for batch in self._compressed).isfinite():
                with_gains = self._compressed + self.largest.gains()
                return lambda: with_gains
            self.compression = None  # Some weight is beyond the range of its bins.
        return self.batches

    def _read(self) -> Iterator[WeightBatch]:
        for start, stop, theta in self.source.chunks(self.chunk, self.ranks):
            if theta is not None:
                # Autograd cannot keep a tensor that was made in inference mode.
                theta = theta.clone() if theta.is_inference() else theta
                yield WeightBatch(
                    self.layout.pad(theta), slice(start, stop), self.shares[start:stop]
                )

    def _condensed(self, prior: Prior, batch: WeightBatch) -> WeightBatch:
        possible = self.for_the_mean and job.can_condense(prior, batch.data, self.spec, 0)
        if not possible:
            return batch
        points, weights = condense(batch.data.reshape(-1, 1), batch.shares)
        if not weights.sum().isfinite():
            return batch
        spare = (1,) * (batch.shares.ndim - 1)
        return WeightBatch(
            points.view(-1, *spare, 1), slice(0, 1), weights.view(-1, *spare), "summaries"
        )

    def _normalized(self, batches: list[WeightBatch]) -> list[WeightBatch]:
        total = self.total(batch.shares.sum() for batch in batches)
        if total == 0:  # The row weights miss the whole sample, so count its rows equally.
            return self._normalized([dataclasses.replace(b, shares=b.shares + 1) for b in batches])
        return [dataclasses.replace(batch, shares=batch.shares / total) for batch in batches]

    def thinned_sample(self, rows: int) -> list[WeightBatch]:
        """About this many of the sample's rows, whose shares sum to 1."""
        step = (self.count // (self.stride * rows)) | 1
        taken = [
            b.take(torch.arange(0, len(b.data), step, device=b.data.device)) for b in self.sample
        ]
        return self._normalized(taken)

    def total(self, terms: Iterable[Tensor], shape: tuple[int, ...] = ()) -> Tensor:
        """The sum over every rank's terms. A rank may have none."""
        terms = iter(terms)
        if (first := next(terms, None)) is None:
            first = torch.zeros(shape, dtype=torch.float64, device=self.source.device)
        return self.ranks.sum(sum(terms, first))

    @torch.no_grad()
    def compression_error(self, prior: Prior) -> float:
        """How far this prior's mean bound on `for_mean` may be from that on all the rows."""
        if (compression := self.compression) is None:
            return 0.0
        aligned, spec = self.layout.prior(prior), self.spec.plain()
        gains = (
            (b.bound(aligned, self.spec).value * b.shares).sum()
            for b in self.largest.smaller_half()
        )
        if self.spec.loss and self.total(gains) < -_NO_GAIN:
            return math.inf
        return float(self.total(compression.error(b, aligned, spec) for b in self._compressed))

    def moments(self) -> Moments:
        row, size = self.layout.row, math.prod(self.layout.row)
        rows = [
            (b.shares.flatten(), b.data.to(torch.float64, copy=True).reshape(-1, size))
            for b in self.sample
        ]
        center = self.total((shares @ x for shares, x in rows), (size,))
        variance = self.total((shares @ x.sub_(center).square_() for shares, x in rows), (size,))
        return Moments(center.view(row).cpu(), variance.view(row).cpu())


def _largest_few(sizes: Tensor) -> Tensor:
    return sizes.topk(min(len(sizes), _FEW_ROWS)).values


def _squares(theta: Tensor) -> Tensor:
    return theta.double().square().sum(-1, keepdim=True)


def _is_squared_norm(prior: Prior, spec: BoundSpec) -> bool:
    """Whether the summary is that of `_squares`, which then needs no pass of its own."""
    return prior._norm_power == 2 and not summary_reads(prior) and not spec.classes


def _shares(weights: TensorLike | None, batch: tuple[int, ...], device: torch.device) -> Tensor:
    if weights is None:
        return torch.full((), 1 / math.prod(batch), dtype=torch.float64, device=device).expand(
            batch
        )
    given = checked(weights, "weights", constraints.nonnegative).detach()
    given = widened(given, device)
    if tuple(given.shape) not in (batch, batch[:1], (*batch, 1)):
        raise ValueError(
            f"weights must have one entry a row, shape {batch}; got {tuple(given.shape)}"
        )
    if not given.any():
        raise ValueError("weights are all zero; at least one row must count")
    given = given.reshape(batch[0], -1).expand(-1, math.prod(batch[1:])).reshape(batch)
    return given / given.sum()
