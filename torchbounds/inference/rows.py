"""Tasks whose rows have no summary: logistic, Poisson and softmax."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.links import Link, Terms
from torchbounds.inference.records import Expected, Parameters, add_up, outer, times

_LONGEST_TILE = 128
_TILE_OVERHEAD = 3  # in rows


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows cut into equal tiles. A long task takes many, and only its last one is padded."""

    x: Tensor  # (tiles, length, n), zero where padded
    y: Tensor  # (tiles, length)
    present: Tensor  # (tiles, length), 0 or 1
    owner: Tensor  # (tiles,)
    tasks: int
    predictors: int
    link: Link

    @classmethod
    def tiled(cls, x: Tensor, y: Tensor, lengths: np.ndarray, predictors: int, link: Link) -> Self:
        """From rows that are sorted by task."""
        distinct, counts = np.unique(lengths, return_counts=True)
        options = np.arange(1, _LONGEST_TILE + 1)
        costs = counts @ -(-distinct[:, None] // options) * (options + _TILE_OVERHEAD)
        length = options[costs.argmin()]
        tiles = -(-lengths // length)
        owner, ends = np.repeat(np.arange(len(lengths)), tiles), np.cumsum(lengths)
        within = np.arange(len(owner)) - (np.cumsum(tiles) - tiles)[owner]
        rows = ((ends - lengths)[owner] + within * length)[:, None] + np.arange(length)
        index = torch.as_tensor(np.where(rows < ends[owner, None], rows, len(y)), device=x.device)
        pad = torch.nn.functional.pad
        return cls(
            pad(x, (0, 0, 0, 1))[index],
            pad(y, (0, 1))[index],
            (index < len(y)).to(x.dtype),
            torch.as_tensor(owner, device=x.device),
            len(lengths),
            predictors,
            link,
        )

    def gram(self) -> Tensor:
        flat = self.x.flatten(0, 1)
        return flat.T @ flat

    def first_sites(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The quadratic that matches the loss at a rough guess of each row's predictors."""
        guess = self.link.guess(self.y).unsqueeze(-1).expand(-1, -1, self.predictors)
        value, slope, bend = self.link.expected(self.y, guess, 0 * outer(guess, guess))
        _, shift, precision = self._by_task((value, times(bend, guess) - slope, bend))
        return precision, shift

    def expected(
        self, mean: Tensor, covariance: Tensor, parameters: Parameters, bound: bool
    ) -> Expected:
        x, k, n = self.x, self.predictors, self.x.shape[-1]
        if k == 1:
            width = (x @ covariance[self.owner] * x).sum(-1).clamp(min=0)[..., None, None]
        else:
            blocks = covariance.view(-1, k, n, k, n).permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)
            width = (outer(x, x).flatten(2) @ blocks[self.owner]).unflatten(-1, (k, k))
        center = x @ mean.view(-1, k, n).mT[self.owner]
        loss, slope, curvature = self._by_task(self.link.expected(self.y, center, width))
        return Expected(loss, slope, curvature, loss.new_zeros(len(loss), 2), loss * 0)

    def loss_at(self, weights: Tensor) -> Tensor:
        """Each task's log-loss at its own draws (B, draws, D), of shape (B, draws)."""
        n = self.x.shape[-1]
        eta = self.x @ weights.reshape(self.tasks, -1, n).mT[self.owner]
        loss = self.link.loss(self.y.unsqueeze(-1), eta.unflatten(-1, (-1, self.predictors)))
        return add_up((loss * self.present.unsqueeze(-1)).sum(1), self.owner, self.tasks)

    def _by_task(self, terms: Terms) -> Terms:
        """Rows' terms in the predictors, as tasks' terms in the weights."""
        (value, slope, bend), x, k, n = terms, self.x, self.predictors, self.x.shape[-1]
        if k == 1:
            curvature = x.mT @ (x * bend[..., 0])
        else:
            blocks = (bend.flatten(2).mT @ outer(x, x).flatten(2)).view(-1, k, k, n, n)
            curvature = blocks.transpose(2, 3).reshape(-1, k * n, k * n)
        return (
            add_up((value * self.present).sum(-1), self.owner, self.tasks),
            add_up((slope.mT @ x).flatten(1), self.owner, self.tasks),
            add_up(curvature, self.owner, self.tasks),
        )
