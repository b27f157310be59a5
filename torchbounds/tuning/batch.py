"""Some rows of θ, or what stands for them in a weighted mean of their bounds."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import select_rows
from torchbounds.priors.common.routes import Route, compute_bound, from_summary
from torchbounds.priors.independent.coordinatewise import without_loc

Holds = Literal["weights", "summaries", "sizes"]


@dataclass(frozen=True)
class WeightBatch:
    """`data` holds θ, its summaries, or "sizes" |θᵢ − locᵢ| that are each a row of one weight."""

    data: Tensor
    rows: slice | Tensor  # where they stand in the whole source
    shares: Tensor  # each bound's weight in the objective, shaped like the bounds
    holds: Holds = "weights"
    without_shrinking: bool = False  # whether its bound leaves out the gains from the loss's shape

    def take(self, index: Tensor) -> "WeightBatch":
        rows = index + self.rows.start if isinstance(self.rows, slice) else self.rows[index]
        return WeightBatch(self.data.index_select(0, index), rows, self.shares[index], self.holds)

    def bound(self, prior: Prior, spec: BoundSpec, route: Route | None = None) -> Bound:
        """Values and KLs shaped like `shares`, for an aligned prior and the source's plan."""
        some, asked = select_rows(
            prior, spec.plain() if self.without_shrinking else spec, 0, self.rows
        )
        if self.holds == "summaries":
            bound = from_summary(some, self.data, asked)
        elif self.holds == "weights":
            bound = (route or compute_bound)(some, self.data, asked)
        else:
            some = without_loc(some)._map(lambda name, value, declared: value.unsqueeze(-1))
            asked = asked.using(features=1, curvature=asked.curvature.unsqueeze(-1))
            bound = compute_bound(some, self.data, asked)
        return Bound(self._like_shares(bound.value), self._like_shares(bound.kl), bound.phi)

    def _like_shares(self, part: Tensor) -> Tensor:
        part = part.squeeze(tuple(range(self.shares.ndim, part.ndim)))
        return part if part.shape == self.shares.shape else part.expand_as(self.shares)


class KeptRows:
    """Up to `capacity` rows of many batches, end to end.

    One allocation holds them, because a small one that outlives each chunk fragments the heap.
    """

    def __init__(self, capacity: int, shares: Tensor, are_all: bool = False) -> None:
        """`shares` are the whole source's, and `are_all` says that every row will come in turn."""
        self.capacity, self.shares, self.count = capacity, shares, 0
        self.rows = None if are_all else shares.new_empty(capacity, dtype=torch.int64)
        self.data = shares.new_empty(0)
        self.holds: Holds = "weights"

    def add(self, batch: WeightBatch) -> None:
        if not len(self.data):
            self.data = batch.data.new_empty(self.capacity, *batch.data.shape[1:])
        place, rows = slice(self.count, self.count + len(batch.data)), batch.rows
        self.data[place], self.count, self.holds = batch.data, place.stop, batch.holds
        if self.rows is not None:
            if isinstance(rows, slice):
                rows = torch.arange(rows.start, rows.stop, device=self.rows.device)
            self.rows[place] = rows

    def batches(self, size: int) -> list[WeightBatch]:
        batches = []
        for start in range(0, self.count, size):
            place = slice(start, min(start + size, self.count))
            rows = place if self.rows is None else self.rows[place]
            batches.append(WeightBatch(self.data[place], rows, self.shares[rows], self.holds))
        return batches
