"""Gaussian noise around the predictor."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.likelihoods.base import Likelihood, likelihood
from torchbounds.numerics import quantiles
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import TensorLike, as_tensor, checked, in_float64


@likelihood("noise")
@dataclass(frozen=True, eq=False)
class Linear(Likelihood):
    """Linear regression, y ~ N(θ·x, noise²), with c = 1/noise².

    `noise` is a standard deviation. Like the horizon, it may differ between rows or tasks.

    Example:
        >>> y, eta = torch.tensor(1.0), torch.tensor([1.0])
        >>> round(tb.Linear(noise=2.0).log_prob(y, eta).exp().item(), 4)  # 1/(2 √(2π))
        0.1995
    """

    name = "linear"
    noise: TensorLike = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise", checked(self.noise, "noise", constraints.positive))

    def _noise_like(self, eta: Tensor) -> Tensor:
        return as_tensor(self.noise, "noise").to(eta)

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        noise = self._noise_like(eta)
        return -(((y - eta[..., 0]) / noise).square() + LOG_2_PI) / 2 - noise.log()

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        mean = eta[..., 0]
        return mean + self._noise_like(eta) * torch.empty_like(mean).normal_(generator=generator)

    def _curvature(self) -> Tensor:
        return in_float64(as_tensor(self.noise, "noise")) ** -2

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        return mean, covariance[..., 0] + self._noise_like(mean).square().unsqueeze(-1)

    def _quantile(self, shares: Tensor, mean: Tensor, covariance: Tensor, level: float) -> Tensor:
        deviation = self._predictive(mean, covariance)[1].sqrt()
        return quantiles.of_gaussians(shares.unsqueeze(-1), mean, deviation, level)
