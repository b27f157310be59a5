"""Some rows of θ, or what stands for them in a weighted mean of their bounds."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.priors.base import Prior
from torchbounds.priors.blocks import select_rows
from torchbounds.priors.coordinatewise import without_loc
from torchbounds.priors.routes import compute_bound, from_summary


@dataclass(frozen=True)
class Batch:
    """`data` holds θ, its summaries, or "sizes" |θᵢ − locᵢ| that are each a row of one weight."""

    data: Tensor
    rows: slice | Tensor  # where they stand in the whole source
    shares: Tensor  # each bound's weight in the objective, shaped like the bounds
    holds: Literal["weights", "summaries", "sizes"] = "weights"

    def take(self, index: Tensor) -> "Batch":
        rows = index + self.rows.start if isinstance(self.rows, slice) else self.rows[index]
        return Batch(self.data.index_select(0, index), rows, self.shares[index], self.holds)

    def bound(self, prior: Prior, spec: BoundSpec) -> Bound:
        """Values and KLs shaped like `shares`, for an aligned prior and the source's spec."""
        some, asked = select_rows(prior, spec, 0, self.rows)
        if self.holds == "sizes":
            some = without_loc(some)._map(lambda name, value, declared: value.unsqueeze(-1))
            asked = asked.using(features=1, curvature=asked.curvature.unsqueeze(-1))
        found = (from_summary if self.holds == "summaries" else compute_bound)(
            some, self.data, asked
        )
        axes = self.shares.ndim
        value, kl = (
            x.reshape(x.shape[:axes]).expand_as(self.shares) for x in (found.value, found.kl)
        )
        return Bound(value, kl, found.phi)


def joined(batches: list[Batch]) -> list[Batch]:
    """Many small batches as one, which saves each step their overheads."""
    batches = [batch for batch in batches if len(batch.data)]
    if len(batches) < 2 or sum(batch.data.numel() for batch in batches) > 2**24:
        return batches
    device = batches[0].data.device
    rows = [
        torch.arange(b.rows.start, b.rows.stop, device=device)
        if isinstance(b.rows, slice)
        else b.rows
        for b in batches
    ]
    data, shares = torch.cat([b.data for b in batches]), torch.cat([b.shares for b in batches])
    return [Batch(data, torch.cat(rows), shares, batches[0].holds)]
