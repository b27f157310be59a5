"""What `evaluate` remembers of the rows so far. It can be saved, and merged over ranks."""

import torch
from torch import Tensor

from torchbounds.engine.histogram import Histogram

WORST_ROWS = 10


class RunningStats:
    def __init__(self, settings: int, device: torch.device) -> None:
        self.sums = torch.zeros(settings, dtype=torch.float64, device=device)
        self.peaks = torch.full_like(self.sums, -torch.inf)
        self.worst = self.sums.new_zeros(2, 0)  # bounds, and their rows
        self.bounds, self.phis = Histogram(device), Histogram(device)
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
