"""What comes out of inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchbounds.priors.common.covariance import Covariance

Purpose = Literal["search", "total", "bound"]
"""A search needs speed and gradients, and a total is a search that may sum the groups into one.
A bound is never too low, and comes with a posterior."""


class Component(NamedTuple):
    """The moments of one part of each task's posterior, which is a mixture of these."""

    log_weight: Tensor  # (G,), not normalised
    mean: Tensor  # (B, D)
    covariance: Covariance
    noise_variance: Tensor  # (B,)
    # How the mean moves (B, D, p) when the prior's loc moves along each column of a (D, p) matrix.
    transfer: Callable[[Tensor], Tensor]
    # Each weight's own posterior, where that is known and is not Gaussian.
    marginals: Callable[[], "Marginals"] | None = None


class Marginals(NamedTuple):
    """Each weight's posterior as a mixture of J Gaussians. All three are (J, B, D)."""

    shares: Tensor
    means: Tensor
    deviations: Tensor


@dataclass(frozen=True, eq=False)
class Factored(Covariance):
    """factor · factorᵀ, which is cheap to use when the factor has few columns."""

    factor: Tensor  # (B, D, r)

    def dense(self) -> Tensor:
        return self.factor @ self.factor.mT

    def of_predictors(self, x: Tensor, at: Tensor, predictors: int) -> Tensor:
        root = (x[:, None, None] @ self.factor[at].unflatten(1, (predictors, -1)))[:, :, 0]
        return root @ root.mT


def variances_along(covariance: Covariance, matrix: Tensor) -> Tensor:
    """The variance (B, k) of each entry of matrix · w, for a matrix of shape (k, D)."""
    if isinstance(covariance, Factored):
        return (matrix @ covariance.factor).square().sum(-1)
    return (matrix @ covariance.dense() * matrix).sum(-1).clamp(min=0)


def transfer(covariance: Tensor, precision: Tensor, moves: Tensor) -> Tensor:
    """From a posterior's covariance and its likelihood's precision, or a prior's and Fisher's."""
    return moves - covariance @ (precision @ moves)


class Sensitivity(NamedTuple):
    """How a Gaussian prior's loss responds to a shift of the weights."""

    score: Tensor  # (G, D), minus the gradient in loc
    information: Tensor  # (G, levels, D, D), Fisher's, about each level's nodes


class Solution(NamedTuple):
    loss: Tensor  # (G,), which autograd can differentiate in a search
    posterior: tuple[Component, ...] = ()
    exact: bool = False  # whether the loss is the log-loss itself
    sensitivity: Callable[[], Sensitivity] | None = None


class Expected(NamedTuple):
    """E ℓ(w) for each task, or a bound on it, and its derivatives."""

    loss: Tensor  # (B,)
    gradient: Tensor  # (B, D), in the mean
    hessian: Tensor  # (B, D, D), twice the gradient in the covariance
    in_noise: Tensor  # (B, 2), the gradient in ln noise and its spread
    noise_variance: Tensor  # (B,)


def mixed(log_weights: Sequence[Tensor], parts: Sequence[Solution]) -> Solution:
    """The solution under a mixture of priors: −ln Σ weight · exp(−loss)."""
    pairs = list(zip(log_weights, parts, strict=True))
    heights = torch.stack([weight - part.loss for weight, part in pairs])
    posterior = [
        component._replace(log_weight=component.log_weight + weight)
        for weight, part in pairs
        for component in part.posterior
    ]
    return Solution(-heights.logsumexp(0), tuple(posterior), all(part.exact for part in parts))
