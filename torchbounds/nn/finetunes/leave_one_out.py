"""Choosing the prior from each tensor's Gram matrix of the moves δ₁ … δ_K.

The mean and the directions are combinations of the δ, so nothing here has the size of a network.
In the sample they would leave no residual. So each δ is scored under a prior made from the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbounds.optimize.lbfgs import Box, Point
from torchbounds.optimize.search import minimize

DEFAULT_RANK = 8
_MOST_FOLDS = 64  # More checkpoints than this are left out a few at a time.
_CURVATURE = 1e12  # h, times the least mean square of a tensor's moves: too large to matter
_LEAST_SCALE = 1e-4  # of a tensor's moves. Less is rounding.
_LARGEST_SCALE = 1e3
_LEAST_GAIN = 10.0  # nats over all the checkpoints. Chance gives a mean about 1.


@dataclass(frozen=True)
class Choice:
    """A prior, as combinations of the checkpoints' moves.

    Attributes:
        combinations: (1 + rank, K). The first row gives the mean, and the others the directions.
        scales: (tensors,) Each tensor's residual standard deviation.
        shrinkage: The prior's mean over the moves' mean.
        explained: The share of a left-out move's sum of squares that the prior accounts for.
        explained_by_tensor: (tensors,) The same, within each tensor.
        history: The bound at each step.
        weight_decay: The bound of plain weight decay, with a scale for each tensor.
    """

    combinations: Tensor
    scales: Tensor
    shrinkage: float
    explained: float
    explained_by_tensor: Tensor
    history: list[float]
    weight_decay: float
    exhausted: bool


def choose(
    grams: Tensor,
    sizes: Tensor,
    rank: int,
    max_steps: int,
    on_step: Callable[[float, float, Tensor, float], None],
) -> Choice:
    """The first of three priors whose bound is clearly below that of plain weight decay.

    They are a mean and `rank` directions, a mean alone, and weight decay itself. `on_step` gets
    the bound, its gain over weight decay's, s and a, at each step of the descent.
    """
    count = grams.shape[1]
    decay = LeftOut(grams, sizes, 0, has_mean=False)
    plain = decay(decay.start()).value
    candidates = (LeftOut(grams, sizes, size) for size in (min(rank, count), 0))
    bound = next((x for x in candidates if x(x.start()).value < plain - _LEAST_GAIN / count), decay)
    history = []

    def note(point: Point) -> None:
        scales, shrinkage = _split(torch.from_numpy(point.x))
        history.append(point.value)
        on_step(point.value, plain - point.value, scales, float(shrinkage))

    note(start := bound(bound.start()))
    search = minimize(
        bound, start, bound.box(start), tolerance=1e-3, max_steps=max_steps, on_step=note
    )
    scales, shrinkage = _split(torch.from_numpy(search.point.x))
    combinations = bound.combinations(torch.ones(count, dtype=torch.bool))
    combinations[0] *= shrinkage
    left = bound.residuals(scales, shrinkage) if bound.has_mean else bound.squares
    explained = float(1 - left.sum() / bound.squares.sum())
    by_tensor = 1 - left / bound.squares
    return Choice(
        combinations,
        scales,
        float(shrinkage),
        explained,
        by_tensor,
        history,
        plain,
        search.exhausted,
    )


class LeftOut:
    """The mean bound on a left-out move δ, as a function of x = (ln s, a).

    The prior is N(aμ, Σ = FFᵀ + diag(s²)). μ is the others' mean, and F their leading principal
    directions about the shrunk mean, each scaled by its deviation. The bound is
    ½ (δ − aμ)ᵀΣ⁻¹(δ − aμ) + ½ ln det(I + hΣ): the regret of a linear model of curvature h.

    F's scales are not searched. The bound would shorten them, since it counts all directions
    alike, but the shared ones are those that matter to the loss, and new tasks then do worse.
    """

    def __init__(self, grams: Tensor, sizes: Tensor, rank: int, has_mean: bool = True) -> None:
        self.grams, self.sizes, self.rank, self.has_mean = grams, sizes, rank, has_mean
        self.count = grams.shape[1]
        self.squares = grams.diagonal(dim1=1, dim2=2).mean(1)
        self.moves = (self.squares / sizes).sqrt()
        self.curvature = _CURVATURE / float(self.moves.min()) ** 2
        # Each tensor is measured against its own moves, so that no layer's units decide.
        self.metric = self._summed(self.moves**-2)
        self.fold_of = torch.arange(self.count) % _MOST_FOLDS
        others = self.fold_of != self.fold_of[:, None]
        means = others.double() / others.sum(1, keepdim=True)
        with_moves = means @ self.metric
        slope = (with_moves.trace() / (with_moves * means).sum()).nan_to_num(0, 0, 0)
        self.first_shrinkage = slope.clamp(0, 1) * has_mean
        self.folds = torch.stack([self.combinations(kept) for kept in others[:_MOST_FOLDS]])

    def combinations(self, kept: Tensor) -> Tensor:
        """The kept moves' mean and scaled directions, as (1 + rank, K) combinations of all."""
        count = int(kept.sum())
        combinations = self.grams.new_zeros(1 + self.rank, self.count)
        combinations[0, kept] = 1 / count
        if self.rank:
            centering = torch.eye(count, dtype=torch.float64) - self.first_shrinkage / count
            centered = centering @ self.metric[kept][:, kept] @ centering
            vectors = torch.linalg.eigh(centered).eigenvectors.T.flip(0)[: self.rank]
            # A direction's sign is arbitrary, so it is fixed in a way that rounding keeps.
            vectors = (
                vectors * (vectors @ torch.arange(1.0, count + 1).double().sqrt()).sign()[:, None]
            )
            directions = vectors @ centering / math.sqrt(max(count - 1, 1))
            combinations[1 : 1 + len(directions), kept] = directions
        return combinations

    def start(self) -> np.ndarray:
        """The closed form: each s is the root mean square of what the others leave unexplained."""
        scales = (self.residuals(self.moves, self.first_shrinkage) / self.sizes).sqrt()
        scales = scales.maximum(_LEAST_SCALE * self.moves)
        return torch.cat([scales.log(), self.first_shrinkage[None]]).numpy()

    def box(self, start: Point) -> Box:
        low = np.append((_LEAST_SCALE * self.moves).log(), 0)
        high = np.append((_LARGEST_SCALE * self.moves).log(), float(self.has_mean))
        precision = self._summed(_split(torch.from_numpy(start.x))[0] ** -2)
        curvature = np.append(2 * self.sizes, 1 + precision.mean())
        # The bound is a small difference of terms of this size.
        noise = 1e-14 * float(precision.diagonal().mean() + abs(start.value))
        return Box(low, high, 1 / curvature, noise)

    def __call__(self, x: np.ndarray) -> Point:
        leaf = torch.tensor(x, requires_grad=True)
        scales, shrinkage = _split(leaf)
        squares, reach, overlap = self._products(scales**-2, shrinkage)
        explained = (reach * torch.linalg.solve(overlap, reach)).sum(1)
        widened = 1 + self.curvature * scales**2
        log_det = self._products(self.curvature / widened, shrinkage)[2].logdet().mean()
        value = ((squares - explained).mean() + log_det + self.sizes @ widened.log()) / 2
        return Point(x, value.item(), torch.autograd.grad(value, leaf)[0].numpy())

    def residuals(self, scales: Tensor, shrinkage: Tensor) -> Tensor:
        """Each tensor's mean sum of squares of δ − aμ − Fz, at the most probable z."""
        _, reach, overlap = self._products(scales**-2, shrinkage)
        z = torch.cat([shrinkage.expand(self.count, 1), torch.linalg.solve(overlap, reach)], 1)
        fitted = torch.stack([own @ self.folds[at % _MOST_FOLDS] for at, own in enumerate(z)])
        left = torch.eye(self.count) - fitted
        return (self.grams.flatten(1) @ (left.T @ left).flatten()).clamp(min=0) / self.count

    def _summed(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights, self.grams, 1)

    def _products(self, weights: Tensor, shrinkage: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """eᵀe, Fᵀe and I + FᵀF for each left-out e = δ − aμ, with these weights on the tensors."""
        gram = self._summed(weights)
        with_moves = self.folds @ gram
        among = (with_moves @ self.folds.mT)[self.fold_of]
        own = with_moves[self.fold_of, :, torch.arange(self.count)]
        squares = gram.diagonal() - 2 * shrinkage * own[:, 0] + shrinkage**2 * among[:, 0, 0]
        reach = own[:, 1:] - shrinkage * among[:, 0, 1:]
        return squares, reach, torch.eye(self.rank) + among[:, 1:, 1:]


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[:-1].exp(), x[-1]
