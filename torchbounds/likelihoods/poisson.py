"""Counts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.likelihoods.base import ExpectedLoss, Likelihood, likelihood
from torchbounds.numerics import quantiles
from torchbounds.numerics.special import LOG_2_PI, stirling_remainder

_LARGEST = 1e15  # count, beyond which a float skips some
_HIGHEST_LOG_RATE = 300.0  # No count is likely there, and its loss is still finite.


@likelihood()
@dataclass(frozen=True)
class Poisson(Likelihood):
    """Poisson regression, y ~ Poisson(exp(θ·x)). Its curvature is unbounded, so it needs inputs.

    Example:
        >>> y, eta = torch.tensor(2.0), torch.tensor([0.0])
        >>> round(tb.Poisson().log_prob(y, eta).exp().item(), 4)  # e⁻¹/2!
        0.1839
    """

    name = "poisson"
    _support = constraints.nonnegative_integer
    _refusal = "is not a count: 0, 1, 2, …"
    _is_smooth = False
    _has_width_cost = True
    _mean_grows_with_variance = True

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        """Measured from η = ln y, so that large counts cancel no digits."""
        count, eta = y.clamp(min=1), eta[..., 0]
        miss, least = eta - count.log(), (count.log() + LOG_2_PI) / 2 + stirling_remainder(count)
        return -torch.where(y > 0, count * (miss.expm1() - miss) + least, eta.exp())

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return torch.poisson(eta[..., 0].exp(), generator)

    def _curvature(self) -> Tensor:
        raise ValueError(
            "the Poisson log-loss has unbounded curvature, so a regret bound needs the inputs: "
            "use Design.from_inputs, or --inputs. Or use fit and certify, which read the rows"
        )

    def _width_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        rate = (eta + variance / 2).exp()
        return (rate * -(-variance / 2).expm1())[..., 0], rate

    def _typical_curvature(self, y: Tensor) -> float:
        return float(y.nanmean()) + 1e-3

    def _loss_and_slope(self, y: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        eta = eta.clamp(max=_HIGHEST_LOG_RATE)
        return -self.log_prob(y, eta), eta.exp() - y.unsqueeze(-1)

    def _expected_loss(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        half = covariance[..., 0] / 2
        rate, value = (mean + half).exp(), y * half[..., 0] - self.log_prob(y, mean + half)
        return ExpectedLoss(value, rate - y.unsqueeze(-1), rate.unsqueeze(-1))

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        rate = (mean + covariance[..., 0] / 2).exp()
        return rate, rate + rate.square() * covariance[..., 0].expm1()

    def _added_variance(self, mean: Tensor, covariance: Tensor, more: Tensor) -> Tensor:
        """At the same mean rate, which is the one that is reported."""
        return (2 * (mean + covariance[..., 0]) + more[..., 0].expm1().log()).exp()

    def _quantile(self, shares: Tensor, mean: Tensor, covariance: Tensor, level: float) -> Tensor:
        """The least count whose distribution function reaches the level, by bisection."""
        mean, deviation = mean[..., 0], covariance[..., 0, 0].sqrt()
        rate = quantiles.of_gaussians(shares, mean, deviation, (1 + level) / 2).exp()
        high = (2 * rate + 50).clamp(max=_LARGEST).floor()
        low = torch.full_like(high, -1.0)
        while (high - low > 1).any():
            middle = (((low + 2) * (high + 2)).sqrt().floor() - 2).maximum(low + 1)
            below = (shares * _at_most(middle, mean, deviation)).nansum(0) < level
            low, high = middle.where(below & (middle < high), low), high.where(below, middle)
        return high.unsqueeze(-1)

    def _guess(self, y: Tensor) -> Tensor:
        return (y + 0.5).log()


def _at_most(count: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """P(y ≤ count) is P(η < ln G) for G ~ Gamma(count + 1). The narrower one is integrated."""
    shape = (count + 1).unsqueeze(-1)
    steps = torch.linspace(-12, 5, 52, dtype=mean.dtype, device=mean.device) * shape.rsqrt()
    masses = (shape * (steps - steps.expm1())).softmax(-1)
    gaps = (shape.log() + steps - mean.unsqueeze(-1)) / deviation.unsqueeze(-1)
    rates = torch.stack([mean - deviation, mean + deviation], -1).exp()
    return torch.where(
        deviation * shape[..., 0].sqrt() > 0.3,
        (masses * torch.special.ndtr(gaps)).sum(-1),
        torch.special.gammaincc(shape, rates).mean(-1),
    )
