"""What goes into inference, and what comes out."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

Purpose = Literal["search", "bound", "estimate"]
"""A search needs speed and gradients; a bound is never too low; an estimate may err either way."""


@dataclass(frozen=True, eq=False)
class Parameters:
    """A prior as w = loc + Σ over levels of factor · z, so a singular covariance is ordinary.

    z is standard Gaussian, Student-t or Laplace. For a linear model, each task's ln noise is
    N(ln `noise`, `spread`²).
    """

    family: str
    loc: np.ndarray  # (D,)
    factors: np.ndarray  # (levels, D, D), outermost first
    noise: float = 1.0
    spread: float = 0.0
    df: float = math.inf

    def covariances(self) -> np.ndarray:
        """What each level adds to the covariance of w, of shape (levels, D, D)."""
        variance = 2.0 if self.family == "laplace" else 1 / (1 - 2 / self.df)
        return variance * self.factors @ self.factors.swapaxes(1, 2)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.loc, device=device), torch.tensor(self.factors, device=device)


class Belief(NamedTuple):
    """One Gaussian part of each task's posterior."""

    log_weight: Tensor  # (G,), not normalised
    mean: Tensor  # (B, D)
    covariance: Tensor  # (B, D, D)
    noise_variance: Tensor  # (B,)


class Slopes(NamedTuple):
    """Each group's gradient, and its Fisher information about a shift of each level's nodes."""

    loc: Tensor  # (G, D)
    factors: Tensor  # (G, levels, D, D)
    noise: Tensor  # (G, 2), in ln noise and spread
    df: Tensor  # (G,), in ln df
    information: Tensor  # (G, levels, D, D)


class Solution(NamedTuple):
    """For a search, the groups may come already summed into one."""

    loss: Tensor  # (G,)
    slopes: Slopes | None = None  # for a search
    beliefs: tuple[Belief, ...] = ()  # for any other purpose


class Expected(NamedTuple):
    """E ℓ(w) for Gaussian w, and its derivatives."""

    loss: Tensor  # (B,)
    slope: Tensor  # (B, D), in the mean
    curvature: Tensor  # (B, D, D), twice the derivative in the covariance
    noise_slopes: Tensor  # (B, 2)
    noise_variance: Tensor  # (B,)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def outer(left: Tensor, right: Tensor) -> Tensor:
    return left.unsqueeze(-1) * right.unsqueeze(-2)


def leading(values: Tensor, like: Tensor) -> Tensor:
    """A vector shaped to broadcast along the first axis of `like`."""
    return values.view(-1, *(1,) * (like.ndim - 1))


def add_up(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, owner, values)


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors and ½ ln det, which is infinite for a matrix that is not positive definite."""
    root, failed = torch.linalg.cholesky_ex(matrices)
    half_log_det = root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return root, half_log_det.masked_fill(failed != 0, math.inf)
