"""Counts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.likelihoods.base import ExpectedLoss, Likelihood, likelihood
from torchbounds.numerics.special import LOG_2_PI, stirling_remainder


@likelihood()
@dataclass(frozen=True)
class Poisson(Likelihood):
    """Poisson regression, y ~ Poisson(exp(θ·x)). Its curvature is unbounded, so it needs rows."""

    name = "poisson"
    _support = constraints.nonnegative_integer
    _refusal = "is not a count: 0, 1, 2, …"
    _is_smooth = False

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        """Measured from η = ln y, so that large counts cancel no digits."""
        count, eta = y.clamp(min=1), eta[..., 0]
        miss, least = eta - count.log(), (count.log() + LOG_2_PI) / 2 + stirling_remainder(count)
        return -torch.where(y > 0, count * (miss.expm1() - miss) + least, eta.exp())

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return torch.poisson(eta[..., 0].exp(), generator)

    def _curvature(self) -> Tensor:
        raise ValueError(
            "the Poisson log-loss has unbounded curvature, so no regret bound holds for it; "
            "use fit and certify, which read the rows themselves"
        )

    def _typical_curvature(self, y: Tensor) -> float:
        return float(y.nanmean()) + 1e-3

    def _expected_loss(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        half = covariance[..., 0] / 2
        rate, value = (mean + half).exp(), y * half[..., 0] - self.log_prob(y, mean + half)
        return ExpectedLoss(value, rate - y.unsqueeze(-1), rate.unsqueeze(-1))

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        rate = (mean + covariance[..., 0] / 2).exp()
        return rate, rate + rate.square() * covariance[..., 0].expm1()

    def _guess(self, y: Tensor) -> Tensor:
        return (y + 0.5).log()
