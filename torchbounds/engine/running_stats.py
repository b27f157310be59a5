"""What `evaluate` remembers of the rows so far. It can be saved, and merged over ranks."""

import math

import torch
from torch import Tensor

_SHIFT = 52 - 16  # A bin is the values that share their first 16 bits: 1.5e-5 wide, relatively.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**64  # Values beyond these share the end bins.
WORST_ROWS = 10


class FineHistogram:
    """Quantiles and tail means of any number of values, in memory that does not grow with it.

    It holds the count, sum and largest value in each of many narrow bins. Answers err upward.
    """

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
        """Count the values that were added. It allocates nothing, so it cannot fail halfway."""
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


class RunningStats:
    """Each setting's sum and peak. Without a grid, also the bounds' spread and the worst rows."""

    def __init__(self, settings: int, device: torch.device) -> None:
        self.sums = torch.zeros(settings, dtype=torch.float64, device=device)
        self.peaks = torch.full_like(self.sums, -torch.inf)
        self.worst = self.sums.new_zeros(2, 0)  # bounds, and their rows
        self.bounds, self.phis = FineHistogram(device), FineHistogram(device)
        self._committed = self.sums.clone(), self.peaks.clone(), self.worst

    def commit(self) -> None:
        """Make what has been added final. Like `undo`, this allocates nothing."""
        sums, peaks, _ = self._committed
        self._committed = sums.copy_(self.sums), peaks.copy_(self.peaks), self.worst
        self.bounds.commit()
        self.phis.commit()

    def undo(self) -> None:
        """Forget what has been added since the last `commit` or `merge`."""
        sums, peaks, self.worst = self._committed
        self.sums.copy_(sums)
        self.peaks.copy_(peaks)
        self.bounds.pending.clear()
        self.phis.pending.clear()

    def add(self, settings: slice, sums: Tensor, peaks: Tensor) -> None:
        self.sums[settings] += sums
        self.peaks[settings] = torch.maximum(self.peaks[settings], peaks)

    def add_rows(self, first_row: int, values: Tensor, phi: Tensor | None) -> None:
        """Record the spread of one setting's bounds."""
        self.bounds.add(values)
        if phi is not None:
            self.phis.add(phi)
        if self.worst.shape[1] < WORST_ROWS or values.max() > self.worst[0, -1]:
            top = values.flatten().topk(min(WORST_ROWS, values.numel()))
            self._keep_worst(torch.stack([top.values.double(), (top.indices + first_row).double()]))

    def _keep_worst(self, candidates: Tensor) -> None:
        both = torch.cat([self.worst, candidates], 1)
        both = both[:, both[1].argsort()]
        self.worst = both[:, both[0].argsort(descending=True, stable=True)[:WORST_ROWS]]

    def state(self) -> dict[str, Tensor]:
        totals = {"sums": self.sums, "peaks": self.peaks, "worst": self.worst}
        spreads = {"bounds": self.bounds.state(), "phis": self.phis.state()}
        return {name: value.cpu().contiguous() for name, value in (totals | spreads).items()}

    def can_merge(self, state: dict[str, Tensor]) -> bool:
        """Whether this could be a `state` of the same job. An occupied bin counts 1 or more."""
        sizes = {name: len(value) for name, value in self.state().items()}
        alike = sizes == {name: len(value) for name, value in state.items()}
        return alike and all(bool((state[name][1] >= 1).all()) for name in ("bounds", "phis"))

    def merge(self, state: dict[str, Tensor]) -> None:
        device = self.sums.device
        self.add(slice(None), state["sums"].to(device), state["peaks"].to(device))
        self._keep_worst(state["worst"].to(device))
        self.bounds.merge(state["bounds"])
        self.phis.merge(state["phis"])
        self.commit()
