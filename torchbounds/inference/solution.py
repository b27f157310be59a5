"""What comes out of inference."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchbounds.numerics.algebra import identity_like
from torchbounds.priors.covariance import Covariance

Purpose = Literal["search", "total", "bound", "estimate"]
"""A search needs speed and gradients, and a total is a search that may sum the groups into one.
A bound is never too low, and an estimate may err either way. Those two come with a posterior."""


def is_search(purpose: Purpose) -> bool:
    return purpose in ("search", "total")


class Component(NamedTuple):
    """The moments of one part of each task's posterior, which is a mixture of these."""

    log_weight: Tensor  # (G,), not normalised
    mean: Tensor  # (B, D)
    covariance: Covariance
    noise_variance: Tensor  # (B,)
    transfer: Callable[[], Tensor]  # (B, D, D), the mean's derivative in the prior's loc


def transfer(covariance: Tensor, precision: Tensor) -> Tensor:
    """From a posterior's covariance and its likelihood's precision, or a prior's and Fisher's."""
    return identity_like(covariance) - covariance @ precision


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
