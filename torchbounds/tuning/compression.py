"""A few rows that have the same mean bound as all of θ, whatever the hyperparameters."""

import math
from typing import Protocol

import torch
from torch import Tensor

from torchbounds.bound import BoundSpec
from torchbounds.engine import job
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.moments import PanelMoments
from torchbounds.kernels.tables import TERMS, interpolation_error
from torchbounds.numerics.primitives import surrogate
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior
from torchbounds.priors.common.routes import summarize
from torchbounds.priors.independent.coordinatewise import has_columns, loc_of
from torchbounds.tuning.batch import WeightBatch

_BITS = 3
_BELOW, _TYPICAL_OCTAVES = 2.0**-14, 20  # The bins start this far below a typical weight.
_FEWEST_GAUSSIAN = 2**16  # weights
_MOST_COLUMNS = 2**12
_MOST_KEPT_ROWS, _MOST_KEPT_WEIGHTS = 2**11, 2**17


class Compression(Protocol):
    def add(self, batch: WeightBatch) -> None: ...

    def batches(self) -> list[WeightBatch]: ...

    def error(self, batch: WeightBatch, prior: Prior, spec: BoundSpec) -> Tensor:
        """How far the weighted mean bound on one of those batches may be from that on θ."""


def compression_for(
    prior: Prior, spec: BoundSpec, moving: set[str], rows: int, summary: Tensor | None
) -> Compression | None:
    """What serves an aligned prior, if anything does and there is enough to compress.

    `summary` is one row's, if the rows have summaries but too many to keep.
    """
    if job.differs_by_row(prior, spec, 0) or not prior._is_traceable or prior._event_axes > 1:
        return None
    if spec.loss and spec.inputs is not None:
        return None
    if summary is not None and job.can_condense(prior, summary.expand(rows, -1), spec, 0):
        return Norms(prior, spec)
    if prior._is_gaussian and prior.factorized:
        by_contrasts = spec.method == "tight" and spec.classes
        return None if by_contrasts or rows * spec.features < _FEWEST_GAUSSIAN else MeanAndSpread()
    columns = spec.features if has_columns(prior, spec) else 1
    points = columns * (TERMS << _BITS) * _TYPICAL_OCTAVES
    worthwhile = 4 * points < rows * spec.features and columns <= _MOST_COLUMNS
    if worthwhile and prior._sums_over_sizes(spec) and "loc" not in moving:
        return Bins(loc_of(prior), columns)
    return None


class MeanAndSpread:
    """A bound that is quadratic in each weight sees only its mean and its variance."""

    def __init__(self) -> None:
        self.pivot: Tensor | None = None
        self.sums: list[Tensor] = []

    @torch.enable_grad()
    def add(self, batch: WeightBatch) -> None:
        if self.pivot is None:  # Sums about one of the rows keep their digits.
            self.pivot = batch.data.index_select(0, batch.shares.argmax()[None]).double()
        factors = [torch.zeros_like(self.pivot, requires_grad=True) for _ in range(2)]
        total = fused(_quadratic, batch.data, self.pivot, *factors, like=batch.data, wide=True)
        sums = [batch.shares.sum(), *torch.autograd.grad(total, factors, batch.shares[:, None])]
        self.sums = [a + b for a, b in zip(self.sums, sums, strict=True)] if self.sums else sums

    def batches(self) -> list[WeightBatch]:
        if self.pivot is None or not self.sums[0] > 0:
            return []
        mass, mean, square = self.sums[0], *(total / self.sums[0] for total in self.sums[1:])
        spread = (square - mean.square()).clamp(min=0).sqrt()
        rows = self.pivot + torch.cat([mean - spread, mean + spread])
        return [WeightBatch(rows, slice(0, 2), (mass / 2).expand(2))]

    def error(self, batch: WeightBatch, prior: Prior, spec: BoundSpec) -> Tensor:
        return batch.shares.new_zeros(())


def _quadratic(theta: Tensor, pivot: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """A function whose gradients in `first` and `second` are Σ offset and Σ offset².

    Its value is never computed.
    """
    offset = centered(theta, pivot)
    total = (offset * first + offset.square() * second).sum(-1, keepdim=True)
    return surrogate(torch.zeros_like(total), total)


class Bins:
    """A sum over the weights sees only how many there are of each size."""

    def __init__(self, loc: Tensor | None, columns: int) -> None:
        self.loc, self.columns = loc, columns
        self.moments: PanelMoments | None = None

    def add(self, batch: WeightBatch) -> None:
        if self.moments is None:
            some = centered(batch.data[:: math.ceil(batch.data.numel() / 2**14)], self.loc).abs()
            typical = float(some[some > 0].median().nan_to_num(1.0))
            self.moments = PanelMoments(typical * _BELOW, _BITS, some.device, self.columns)
        self.moments.add(batch.data, self.loc, batch.shares[:, None])

    def batches(self) -> list[WeightBatch]:
        if self.moments is None:
            return []
        points, weights = self.moments.points()
        return [WeightBatch(points.view(-1, 1, 1), slice(0, 1), weights, "sizes")]

    def error(self, batch: WeightBatch, prior: Prior, spec: BoundSpec) -> Tensor:
        values = batch.bound(prior, spec).value
        each = interpolation_error(values.reshape(1, TERMS, -1))
        interpolation = each.flatten() @ batch.shares.reshape(TERMS, -1).sum(0)
        assert self.moments is not None
        return (
            interpolation
            + self.moments.rounding * (values.flatten() @ batch.shares.flatten()).abs()
        )


class Norms(Bins):
    """A bound that is a function of one norm of θ sees only how many there are of each size."""

    def __init__(self, prior: Prior, spec: BoundSpec) -> None:
        super().__init__(None, 1)
        self.prior, self.spec = prior, spec

    def add(self, batch: WeightBatch) -> None:
        norms = summarize(self.prior, batch.data, self.spec)
        assert norms is not None
        super().add(WeightBatch(norms, batch.rows, batch.shares, "summaries"))

    def batches(self) -> list[WeightBatch]:
        return [
            WeightBatch(b.data[:, 0], b.rows, b.shares[:, 0], "summaries")
            for b in super().batches()
        ]


class LargestRows:
    """The rows of largest norm, which are the first to gain by shrinking θ.

    No compression can hold that gain, so these are kept beside it.
    """

    def __init__(self, features: int) -> None:
        self.most = max(2, min(_MOST_KEPT_ROWS, _MOST_KEPT_WEIGHTS // features))
        self.columns: list[Tensor] = []  # the rows' squared norms, weights, numbers and shares

    def add(self, batch: WeightBatch, squares: Tensor) -> None:
        squares, order = squares.topk(min(self.most, len(squares)))
        taken = batch.take(order)
        assert isinstance(taken.rows, Tensor)
        columns = [squares, taken.data, taken.rows, taken.shares]
        if self.columns:
            columns = [torch.cat(pair) for pair in zip(self.columns, columns, strict=True)]
        order = columns[0].topk(min(self.most, len(columns[0]))).indices
        self.columns = [column[order] for column in columns]

    def gains(self, part: slice = slice(None)) -> list[WeightBatch]:
        """Batches whose weighted sum is what these rows gain, to add to the compression's."""
        if not self.columns:
            return []
        _, data, rows, shares = (column[part] for column in self.columns)
        return [
            WeightBatch(data, rows, shares),
            WeightBatch(data, rows, -shares, without_shrinking=True),
        ]

    def smaller_half(self) -> list[WeightBatch]:
        """The `gains` of the smaller half. If those gain anything, so may rows not kept."""
        return self.gains(slice(len(self.columns[0]) // 2, None)) if self.columns else []
