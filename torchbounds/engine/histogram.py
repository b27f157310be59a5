"""Quantiles and tail means of any number of values, in memory that does not grow with it."""

import math

import torch
from torch import Tensor

_SHIFT = 52 - 16  # A bin is the values that share their first 16 bits: 1.5e-5 wide, relatively.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**64  # Values beyond these share the end bins.


class Histogram:
    """The count, sum and largest value in each of many narrow bins. Answers err upward."""

    def __init__(self, device: torch.device) -> None:
        self.first = 0
        self.bins = torch.zeros(3, 0, dtype=torch.float64, device=device)
        self.pending: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def add(self, values: Tensor) -> None:
        """Make room for values, which count from the next `commit`."""
        values = values.flatten().double()
        keys = values.clamp(_SMALLEST, _LARGEST).view(torch.int64) >> _SHIFT
        self._add(keys, values.new_ones(1).expand_as(values), values, values)

    def _add(self, keys: Tensor, counts: Tensor, sums: Tensor, peaks: Tensor) -> None:
        if not len(keys):
            return
        low, high = torch.stack(keys.aminmax()).tolist()
        if not self.bins.numel():
            self.first = low
        room = max(0, self.first - low), max(0, high + 1 - self.first - self.bins.shape[1])
        if any(room):
            self.bins, self.first = torch.nn.functional.pad(self.bins, room), self.first - room[0]
        self.pending.append((keys, counts, sums, peaks))

    def commit(self) -> None:
        """This allocates nothing, so it cannot run out of memory halfway."""
        while self.pending:
            keys, counts, sums, peaks = self.pending.pop()
            keys -= self.first
            self.bins[0].scatter_add_(0, keys, counts)
            self.bins[1].scatter_add_(0, keys, sums)
            self.bins[2].scatter_reduce_(0, keys, peaks, "amax")

    def state(self) -> Tensor:
        """The occupied bins in rising order, as rows of keys, counts, sums and peaks."""
        self.commit()
        occupied = self.bins[0].nonzero()[:, 0]
        return torch.cat([(occupied + self.first)[None], self.bins[:, occupied]]).cpu()

    def merge(self, state: Tensor) -> None:
        keys, counts, sums, peaks = state.to(self.bins.device)
        self._add(keys.long(), counts, sums, peaks)

    def quantile(self, level: float) -> float:
        """The smallest value that at least this share of the values do not exceed."""
        _, counts, _, peaks = self.state()
        rank = max(1, math.ceil(level * float(counts.sum()) - 1e-9))
        return float(peaks[torch.searchsorted(counts.cumsum(0), rank)])

    def tail_mean(self, share: float) -> float:
        """The mean of the largest `share` of the values."""
        _, counts, sums, peaks = self.state().flip(1)
        wanted = share * counts.sum()
        taken = (wanted - (counts.cumsum(0) - counts)).clamp(min=0).minimum(counts)
        return float(torch.minimum(sums, taken * peaks).sum() / wanted)
