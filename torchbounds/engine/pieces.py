"""Going on in smaller pieces when the GPU's memory runs out."""

import logging
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.devices import does_not_fit
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sources import Source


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
