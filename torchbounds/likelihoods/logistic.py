"""A binary target."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.kernels.fusion import fused
from torchbounds.kernels.tables import constant
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood, likelihood
from torchbounds.numerics import quantiles

# sigmoid(x) ≈ Σ share · Φ(rate · x): Monahan and Stefanski (1992). Its integral is within
# SOFTPLUS_ERROR of ln(1 + eˣ) at every x, and has a closed Gaussian mean at every width.
PROBIT_SHARES = (
    *(0.003246343272134, 0.051517477033972, 0.195077912673858, 0.315569823632818),
    *(0.274149576158423, 0.131076880695470, 0.027912418727972, 0.001449567805354),
)
PROBIT_RATES = (
    *(1.365340806296348, 1.059523971016916, 0.830791313765644, 0.650732166639391),
    *(0.508135425366489, 0.396313345166341, 0.308904252267995, 0.238212616409306),
)
SOFTPLUS_ERROR = 1e-8
_CERTAIN = 600.0  # log odds whose probability is still a normal float
_QUARTER = torch.tensor(0.25, dtype=torch.float64, device="cpu")


@likelihood()
@dataclass(frozen=True)
class Logistic(Likelihood):
    """Logistic regression, P(y = 1) = sigmoid(θ·x), with c = 1/4.

    Example:
        >>> y, eta = torch.tensor(1.0), torch.tensor([2.0])
        >>> round(tb.Logistic().log_prob(y, eta).exp().item(), 4)  # 1/(1 + e⁻²)
        0.8808
    """

    name = "logistic"
    _is_one_choice = True
    _support = constraints.boolean
    _has_width_cost = True
    _steepest_slope = 1.0
    _refusal = (
        "is not binary; a logistic target is 0/1, yes/no or true/false, and the softmax "
        "likelihood takes any classes"
    )

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        """Here and below, y may also be the share of ones among several trials."""
        eta = eta[..., 0]
        return torch.nn.functional.logsigmoid(eta) - (1 - y) * eta

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return torch.bernoulli(eta[..., 0].sigmoid(), generator=generator)

    def _curvature(self) -> Tensor:
        return _QUARTER

    def _curvature_about(self, eta: Tensor) -> Tensor:
        """Jaakkola and Jordan's tanh(η/2)/(2η)."""
        is_small = eta.abs() < 1e-4
        size = torch.where(is_small, 1.0, eta)
        return torch.where(is_small, 0.25, (size / 2).tanh() / (2 * size))

    def _width_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        below = -eta.abs()  # The cost is even in η, and on this side nothing cancels.
        expected = self._expected_loss(torch.zeros_like(below[..., 0]), below, variance[..., None])
        cost = expected.value - below[..., 0].exp().log1p()
        # The second holds for any noise, and is exact where the first has only its margin left.
        return cost.minimum(variance[..., 0] / 8), expected.hessian[..., 0]

    def _loss_and_slope(self, y: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """With one exponential for both. Below the floor, the loss is linear in η."""
        floored = eta[..., 0].clamp(min=-_CERTAIN)
        chance = floored.sigmoid()
        loss = (floored - chance.log()).addcmul_(y, eta[..., 0], value=-1)
        return loss, (chance - y).unsqueeze(-1)

    def _expected_loss(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        arguments = y, mean[..., 0], covariance[..., 0, 0], *_probits(y.ndim, y.device)
        value, gradient, hessian = fused(_expected_loss, *arguments, like=mean[..., 0])
        return ExpectedLoss(value, gradient.unsqueeze(-1), hessian[..., None, None])

    def _loss_from_moments(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        """Jaakkola and Jordan's bound: ln cosh(η/2) is concave in η²."""
        mean, variance = mean[..., 0], covariance[..., 0, 0]
        size = (mean.square() + variance).sqrt().clamp(min=1e-100)
        value = variance / (2 * (size + mean.abs())) + (-size).exp().log1p() + _hinge(y, mean)
        hessian = (size / 2).tanh() / (2 * size)
        return ExpectedLoss(value, (0.5 - y + mean * hessian)[..., None], hessian[..., None, None])

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        zeros = torch.zeros_like(mean[..., 0])
        chance = self._expected_loss(zeros, mean, covariance).gradient.clamp(0, 1)
        return chance, chance * (1 - chance)

    def _quantile(self, shares: Tensor, mean: Tensor, covariance: Tensor, level: float) -> Tensor:
        deviation = covariance[..., 0].sqrt()
        return quantiles.of_gaussians(shares.unsqueeze(-1), mean, deviation, level).sigmoid()


@functools.cache
def _probits(ndim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    shares, rates = np.reshape([PROBIT_SHARES, PROBIT_RATES], (2, -1, *(1,) * ndim))
    return constant(shares, device), constant(2 / rates**2, device)


def _hinge(y: Tensor, mean: Tensor) -> Tensor:
    return torch.where(mean > 0, 1 - y, -y) * mean


def _expected_loss(
    y: Tensor, mean: Tensor, variance: Tensor, shares: Tensor, spreads: Tensor
) -> list[Tensor]:
    """The hinge, plus E softplus on the side where that is small, so that nothing cancels."""
    inverse = (2 * variance + spreads).rsqrt()
    # The clamp keeps exp and erfc off their slow paths for tiny results.
    z = (mean.abs() * inverse).clamp(max=20)
    tail, bell = shares * z.erfc() / 2, shares * (-z.square()).exp() * (1 / math.sqrt(math.pi))
    value = ((bell / 2 - z * tail) * inverse * (2 * variance + spreads)).sum(0)
    gradient = torch.where(mean > 0, (1 - y) - tail.sum(0), tail.sum(0) - y)
    return [value + _hinge(y, mean) + SOFTPLUS_ERROR, gradient, (bell * inverse).sum(0)]
