"""The rows that tuning passes over again and again, kept in the smallest form that will do."""

import dataclasses
import math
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
from torchbounds.tuning.batch import Batch, Kept
from torchbounds.tuning.compression import Compression, LargestRows, compression_for
from torchbounds.tuning.tails import FEWEST_HELD

# The sample sets the search's units, so its size must not depend on the budget.
_SAMPLE_WEIGHTS, _SAMPLE_ROWS = 2**20, 2**15
_KEPT, _CHUNKS, _TAIL = 3 / 8, 1 / 4, 1 / 8  # shares of the budget, which leave some for the sample
_TAIL_BYTES = 96  # for each bound that a tail objective holds, with its temporaries
_PLACE_BYTES = 16  # a kept row's number and its share, where ranks take turns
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
        self.layout, spec, self.route = job.plan_job(prior, design, source, method, torch.float64)
        job.require_budget(memory)
        self.chunk = job.rows_per_chunk(source, self.layout, memory * _CHUNKS, 16)
        working = source, self.layout, prior, spec, memory * _CHUNKS
        self.chunk = job.within_working_room(self.chunk, *working)
        self.room = max(FEWEST_HELD, int(memory * _TAIL / _TAIL_BYTES))
        if source.rows is None:
            for _ in source.chunks(self.chunk, ranks):
                pass
            self.layout, spec, self.route = job.plan_job(
                prior, design, source, method, torch.float64
            )
        self.count, self.rows = self.layout.batch[0], math.prod(self.layout.batch)
        self.spec = spec.using(wants_phi=False, envelope=True)
        self.shares = _shares(weights, self.layout.batch, source.device)
        sampled = max(64, min(_SAMPLE_ROWS, _SAMPLE_WEIGHTS // math.prod(source.row_shape)))
        self.stride = math.ceil(self.count / sampled)
        self.stride += self.stride % 2 == 0  # An odd stride is less likely to match a period.
        aligned, row_budget = self.layout.prior(prior), memory * _KEPT * ranks.size / self.count
        row_budget -= _PLACE_BYTES * (ranks.size > 1)
        blank = torch.zeros(1, *source.row_shape, dtype=source.dtype, device=source.device)
        one, asked = select_rows(aligned, self.spec, 0, slice(1))
        summary = job.reusable_summary(one, self.layout.pad(blank), asked, moving)
        self.summarized = not keep_theta and summary is not None and summary.nbytes <= row_budget
        self.streamed = not (self.summarized or source.resident or source.row_bytes <= row_budget)
        compression = None
        if for_the_mean and len(self.layout.batch) == 1 and not (keep_theta or self.summarized):
            compression = compression_for(aligned, self.spec, moving, self.count, summary)
        at_once = job.rows_per_chunk(source, self.layout, memory * _CHUNKS, 16, holds_weights=False)
        self.sample_at_once = job.within_working_room(self.count, *working)
        self._first_pass(aligned, compression, min(at_once, self.sample_at_once), fingerprint)

    def _first_pass(
        self, prior: Prior, compression: Compression | None, at_once: int, fingerprint: bool
    ) -> None:
        mine = min(self.count, math.ceil(self.count / self.ranks.size) + self.chunk)
        copies = Kept(mine * (not self.streamed), self.shares, are_all=self.ranks.size == 1)
        sample = Kept(math.ceil(self.count / self.stride), self.shares)
        self.largest = LargestRows(self.spec.features)
        views, total, mass = [], 0, 0.0
        sizes = torch.zeros(0, dtype=torch.float64, device=self.source.device)
        for batch in self._read():
            theta, start = batch.data, batch.rows.start  # type: ignore[union-attr]
            some, asked = select_rows(prior, self.spec, 0, batch.rows)
            summary = summarize(some, theta, asked) if self.summarized else None
            if summary is not None and _is_squared_norm(prior, asked) and theta.ndim == 2:
                squares = summary[:, 0]
            else:
                squares = fused(_squares, theta.flatten(1), like=theta.flatten(1), wide=True)[:, 0]
            if not squares.sum().isfinite():
                self.source.refuse_rows(
                    theta.unflatten(-1, self.layout.row) if self.layout.merged else theta, start
                )
            size = squares * batch.shares.reshape(len(theta), -1).mean(1)
            mass += float(size.sum())
            sizes = torch.cat([sizes, size.topk(min(len(size), _FEW_ROWS)).values])
            sizes = sizes.topk(min(len(sizes), _FEW_ROWS)).values
            total += checksum(theta, start) if fingerprint else 0
            picks = torch.arange(
                -start % self.stride,
                max(len(theta), -start % self.stride),
                self.stride,
                device=theta.device,
            )
            sample.add(batch.take(picks))
            if compression is not None:
                compression.add(batch)
                if self.spec.loss:
                    self.largest.add(batch, squares)
            if summary is not None:
                copies.add(Batch(summary, batch.rows, batch.shares, "summaries"))
            elif self.source.resident:
                views.append(batch)
            elif not self.streamed:
                copies.add(batch)
        kept = views or copies.batches(at_once)
        reports = self.ranks.gather((total, mass, sizes.cpu()))
        self.fingerprint = sum(report[0] for report in reports) % MODULUS
        self.batches: Callable[[], Iterable[Batch]] = self._read if self.streamed else lambda: kept
        condensed = [self._condensed(prior, batch) for batch in kept if self.summarized]
        self.compression: Compression | None = None
        if compression is not None:
            condensed = [dataclasses.replace(b, is_plain=True) for b in compression.batches()]
            if self.total(batch.shares.sum() for batch in condensed).isfinite():
                self.compression = compression
        self.compressed = condensed
        condensed = condensed + self.largest.gains()
        small = self.summarized or self.compression
        self.for_mean = (lambda: condensed) if small else self.batches
        self.sample = self._normalized(sample.batches(self.sample_at_once))
        self.few = min(_FEW_ROWS, self.count // 20)
        largest = torch.cat([report[2] for report in reports]).sort(descending=True).values
        self.share_of_few = float(largest[: self.few].sum()) / (sum(r[1] for r in reports) or 1.0)

    def _read(self) -> Iterator[Batch]:
        for start, stop, theta in self.source.chunks(self.chunk, self.ranks):
            if theta is not None:
                # Autograd cannot keep a tensor that was made in inference mode.
                theta = theta.clone() if theta.is_inference() else theta
                yield Batch(self.layout.pad(theta), slice(start, stop), self.shares[start:stop])

    def _condensed(self, prior: Prior, batch: Batch) -> Batch:
        possible = self.for_the_mean and job.can_condense(prior, batch.data, self.spec, 0)
        if not possible:
            return batch
        points, weights = condense(batch.data.reshape(-1, 1), batch.shares)
        if not weights.sum().isfinite():
            return batch
        spare = (1,) * (batch.shares.ndim - 1)
        return Batch(points.view(-1, *spare, 1), slice(0, 1), weights.view(-1, *spare), "summaries")

    def _normalized(self, batches: list[Batch]) -> list[Batch]:
        total = self.total(batch.shares.sum() for batch in batches)
        if total == 0:  # The row weights miss the whole sample, so count its rows equally.
            return self._normalized([dataclasses.replace(b, shares=b.shares + 1) for b in batches])
        return [dataclasses.replace(batch, shares=batch.shares / total) for batch in batches]

    def thinned_sample(self, rows: int) -> list[Batch]:
        """About this many of the sample's rows, whose shares sum to 1."""
        step = (self.count // (self.stride * rows)) | 1
        taken = [
            b.take(torch.arange(0, len(b.data), step, device=b.data.device)) for b in self.sample
        ]
        return self._normalized(taken)

    def total(self, terms: Iterable[Tensor], shape: tuple[int, ...] = ()) -> Tensor:
        """The sum over every rank's terms. A rank may have none."""
        if (first := next(terms := iter(terms), None)) is None:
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
        return float(self.total(compression.error(b, aligned, spec) for b in self.compressed))

    def moments(self) -> Moments:
        row, size = self.layout.row, math.prod(self.layout.row)
        rows = [
            (b.shares.flatten(), b.data.to(torch.float64, copy=True).reshape(-1, size))
            for b in self.sample
        ]
        center = self.total((shares @ x for shares, x in rows), (size,))
        variance = self.total((shares @ x.sub_(center).square_() for shares, x in rows), (size,))
        return Moments(center.view(row).cpu(), variance.view(row).cpu())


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
