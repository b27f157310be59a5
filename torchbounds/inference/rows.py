"""Tasks whose rows have no summary: logistic, Poisson and softmax."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.population import Noise
from torchbounds.inference.skew import loss_with_skew
from torchbounds.inference.solution import Expected
from torchbounds.inference.summaries import Summaries
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood
from torchbounds.numerics.algebra import add_up, outer, times

_LONGEST_TILE = 128
_TILE_OVERHEAD = 3  # in rows
_ENTRIES = 2**18  # predictors that are worked on at once


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows cut into equal tiles. A long task takes many, and only its last one is padded."""

    x: Tensor  # (tiles, length, n), zero where padded
    y: Tensor  # (tiles, length)
    weight: Tensor  # (tiles, length), how many times a row counts, so 0 where padded
    offset: Tensor | None  # (tiles, length, 1 or K), added to the predictors
    owner: Tensor  # (tiles,)
    tasks: int
    predictors: int
    likelihood: Likelihood
    longest: int  # the most rows of a task
    remembered: Summaries | None = None  # added to each task's log-loss, at noise 1
    # What Q is taken to be: Gaussian, anything with its moments, or the best such (no bound).
    q: Literal["gaussian", "any", "best"] = "gaussian"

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
            None if offset is None else pad(offset, (0, 1))[index, None],
            torch.as_tensor(owner, device=x.device),
            len(lengths),
            predictors,
            likelihood,
            int(lengths.max()),
        )

    @property
    def size(self) -> int:
        return self.predictors * self.x.shape[-1]

    @property
    def entries(self) -> int:
        """How many numbers `loss_at` works out for each draw."""
        return self.y.numel()

    def with_only(self, kept: Tensor, others: Tensor) -> Self:
        """As `Summaries.with_only`. Every predictor must keep the same features."""
        offset = self._shifted(self.x @ others.view(self.predictors, -1).T)
        x = self.x[..., kept[: len(kept) // self.predictors]]
        remembered = self.remembered and self.remembered.with_only(kept, others)
        return replace(self, x=x, offset=offset, remembered=remembered)

    def gram(self) -> Tensor:
        flat = self.x.flatten(0, 1)
        return flat.T @ flat

    def grams(self, features: list[int]) -> Tensor:
        """Each task's XᵀX for these features."""
        return add_up(self.x[..., features].mT @ self.x[..., features], self.owner, self.tasks)

    def first_sites(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """The quadratic that matches the loss at a rough guess of each row's predictors."""
        guess = self.likelihood._guess(self.y).unsqueeze(-1).expand(-1, -1, self.predictors)
        expected = self.likelihood._expected_loss(self.y, guess, 0 * outer(guess, guess))
        shifts = times(expected.hessian, self._shifted(guess, -1)) - expected.gradient
        _, shift, precision = self._by_task(expected._replace(gradient=shifts))
        if self.remembered is not None:
            more_precision, more_shift = self.remembered.first_sites(Noise())
            return precision + more_precision, shift + more_shift
        return precision, shift

    def expected(self, mean: Tensor, covariance: Tensor, noise: Noise, bound: bool) -> Expected:
        x, k, n = self.x, self.predictors, self.x.shape[-1]
        if k == 1:
            width = (x @ covariance[self.owner] * x).sum(-1).clamp(min=0)[..., None, None]
        else:
            blocks = covariance.view(-1, k, n, k, n).permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)
            width = (outer(x, x).flatten(2) @ blocks[self.owner]).unflatten(-1, (k, k))
        center = self._shifted(x @ mean.view(-1, k, n).mT[self.owner])
        rules: dict[str, Callable[..., ExpectedLoss]] = {
            "gaussian": self.likelihood._expected_loss,
            "any": self.likelihood._loss_from_moments,
            "best": functools.partial(loss_with_skew, self.likelihood),
        }
        loss, gradient, hessian = self._by_task(rules[self.q](self.y, center, width))
        if self.remembered is not None:
            more = self.remembered.expected(mean, covariance, Noise(), bound)
            loss, gradient = loss + more.loss, gradient + more.gradient
            hessian = hessian + more.hessian
        return Expected(loss, gradient, hessian, loss.new_zeros(len(loss), 2), loss * 0)

    def loss_at(self, weights: Tensor, noise: Noise | None = None) -> Tensor:
        """Each task's log-loss at its own draws (B, draws, D), of shape (B, draws).

        Autograd can follow the result to the draws, without keeping a number for each row.
        """
        tracked = weights.requires_grad and torch.is_grad_enabled()
        at_once = max(1, _ENTRIES // max(self.y.numel() * self.predictors, 1))
        losses, gradients = [], []
        for some in weights.detach().split(at_once, 1):
            eta = self.x @ some.reshape(self.tasks, -1, self.x.shape[-1]).mT[self.owner]
            eta = eta.unflatten(-1, (-1, self.predictors))
            eta = eta if self.offset is None else eta + self.offset.unsqueeze(-2)
            loss, slope = self.likelihood._loss_and_slope(self.y.unsqueeze(-1), eta)
            losses.append((self.weight.unsqueeze(1) @ loss)[:, 0])
            if tracked:
                gradient = slope.flatten(2).mT @ (self.x * self.weight.unsqueeze(-1))
                gradients.append(gradient.reshape(len(self.x), *some.shape[1:]))
        loss = add_up(torch.cat(losses, 1), self.owner, self.tasks)
        if not tracked:
            return loss
        gradient = add_up(torch.cat(gradients, 1), self.owner, self.tasks)
        return loss + (gradient * (weights - weights.detach())).sum(-1)

    def _shifted(self, eta: Tensor, sign: int = 1) -> Tensor:
        return eta if self.offset is None else eta.add(self.offset, alpha=sign)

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
