"""Tasks whose rows have no summary: logistic, Poisson and softmax."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.population import Noise
from torchbounds.inference.solution import Expected
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood
from torchbounds.numerics.algebra import DRAWS, add_up, outer, times

_LONGEST_TILE = 128
_TILE_OVERHEAD = 3  # in rows


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows cut into equal tiles. A long task takes many, and only its last one is padded."""

    x: Tensor  # (tiles, length, n), zero where padded
    y: Tensor  # (tiles, length)
    weight: Tensor  # (tiles, length), how many times a row counts, so 0 where padded
    offset: Tensor | None  # (tiles, length), added to the predictor
    owner: Tensor  # (tiles,)
    tasks: int
    predictors: int
    likelihood: Likelihood
    longest: int  # the most rows of a task
    draws: int = DRAWS  # for an estimate of the log-loss

    @classmethod
    def tiled(
        cls,
        x: Tensor,
        y: Tensor,
        lengths: np.ndarray,
        predictors: int,
        likelihood: Likelihood,
        weight: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> Self:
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
            pad(torch.ones_like(y) if weight is None else weight, (0, 1))[index],
            None if offset is None else pad(offset, (0, 1))[index],
            torch.as_tensor(owner, device=x.device),
            len(lengths),
            predictors,
            likelihood,
            int(lengths.max()),
        )

    @property
    def size(self) -> int:
        return self.predictors * self.x.shape[-1]

    def gram(self) -> Tensor:
        flat = self.x.flatten(0, 1)
        return flat.T @ flat

    def first_sites(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """The quadratic that matches the loss at a rough guess of each row's predictors."""
        guess = self.likelihood._guess(self.y).unsqueeze(-1).expand(-1, -1, self.predictors)
        found = self.likelihood._expected_loss(self.y, guess, 0 * outer(guess, guess))
        shifts = times(found.hessian, self._shifted(guess, -1)) - found.gradient
        _, shift, precision = self._by_task(found._replace(gradient=shifts))
        return precision, shift

    def expected(
        self, mean: Tensor, covariance: Tensor, noise: Noise, bound: bool, gaussian: bool
    ) -> Expected:
        x, k, n = self.x, self.predictors, self.x.shape[-1]
        if k == 1:
            width = (x @ covariance[self.owner] * x).sum(-1).clamp(min=0)[..., None, None]
        else:
            blocks = covariance.view(-1, k, n, k, n).permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)
            width = (outer(x, x).flatten(2) @ blocks[self.owner]).unflatten(-1, (k, k))
        center = self._shifted(x @ mean.view(-1, k, n).mT[self.owner])
        rule = self.likelihood._expected_loss if gaussian else self.likelihood._loss_from_moments
        loss, gradient, hessian = self._by_task(rule(self.y, center, width))
        return Expected(loss, gradient, hessian, loss.new_zeros(len(loss), 2), loss * 0)

    def loss_at(self, weights: Tensor) -> Tensor:
        """Each task's log-loss at its own draws (B, draws, D), of shape (B, draws)."""
        n = self.x.shape[-1]
        eta = self.x @ weights.reshape(self.tasks, -1, n).mT[self.owner]
        eta = self._shifted(eta).unflatten(-1, (-1, self.predictors))
        loss = -self.likelihood.log_prob(self.y.unsqueeze(-1), eta)
        return add_up((loss * self.weight.unsqueeze(-1)).sum(1), self.owner, self.tasks)

    def _shifted(self, eta: Tensor, sign: int = 1) -> Tensor:
        return eta if self.offset is None else eta.add(self.offset.unsqueeze(-1), alpha=sign)

    def _by_task(self, terms: ExpectedLoss) -> tuple[Tensor, Tensor, Tensor]:
        """Rows' terms in the predictors, as tasks' terms in the weights."""
        (value, gradient, hessian), x, k, n = terms, self.x, self.predictors, self.x.shape[-1]
        weight = self.weight.unsqueeze(-1)
        gradient, hessian = gradient * weight, hessian * weight.unsqueeze(-1)
        if k == 1:
            summed = x.mT @ (x * hessian[..., 0])
        else:
            blocks = (hessian.flatten(2).mT @ outer(x, x).flatten(2)).view(-1, k, k, n, n)
            summed = blocks.transpose(2, 3).reshape(-1, k * n, k * n)
        return (
            add_up((value * self.weight).sum(-1), self.owner, self.tasks),
            add_up((gradient.mT @ x).flatten(1), self.owner, self.tasks),
            add_up(summed, self.owner, self.tasks),
        )
