"""What every likelihood is: the distribution of a target y given its linear predictors η.

Targets have shape (…), predictors (…, K) and their covariances (…, K, K). K is 1 but for a softmax.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.numerics import quantiles, records
from torchbounds.numerics.algebra import DRAWS, gaussian_draws, identity_like, normal_draws
from torchbounds.numerics.tensors import TensorLike, as_tensor, widened

L = TypeVar("L", bound=type["Likelihood"])
LIKELIHOODS: dict[str, type["Likelihood"]] = {}


class ExpectedLoss(NamedTuple):
    """An upper bound on E −ln p(y | η), with its derivatives."""

    value: Tensor
    gradient: Tensor  # in η's mean
    hessian: Tensor  # twice the gradient in η's covariance


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A new one needs `log_prob`, `sample` and `_curvature`. The rest follow, or can be tighter."""

    name: ClassVar[str]
    _support: ClassVar[constraints.Constraint] = constraints.real
    _refusal: ClassVar[str] = "is not a possible target"
    _has_noise: ClassVar[bool] = False  # whether a target is η plus Gaussian noise
    _has_classes: ClassVar[bool] = False
    _is_one_choice: ClassVar[bool] = False  # whether a target only says which outcome came up
    _is_smooth: ClassVar[bool] = True  # whether `_curvature` exists
    _has_width_cost: ClassVar[bool] = False  # whether `_width_cost` does
    _steepest_slope: ClassVar[float] = math.inf  # of the loss in any one predictor
    _mean_grows_with_variance: ClassVar[bool] = False  # without limit, as that of exp(η) does

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        """ln p(y | η), for targets (…) and linear predictors (…, K)."""
        raise NotImplementedError(f"the {self.name} likelihood has no distribution")

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A target (…) for each of the linear predictors (…, K)."""
        raise NotImplementedError(f"the {self.name} likelihood has no distribution")

    def _curvature(self) -> Tensor:
        """c, a ceiling on the log-loss's second derivative in η, in float64."""
        raise NotImplementedError

    @property
    def _layout(self) -> tuple[int, int]:
        """How many predictors share the last axis of θ, and how many extra weights follow them."""
        return 1, 0

    def _curvature_about(self, eta: Tensor) -> Tensor:
        """The curvature of a parabola that touches the loss at η and lies above it, shaped as η."""
        return widened(self._curvature(), eta.device).expand_as(eta)

    def _width_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """How much independent Gaussian noise on η (…, K) can add to the loss, for any target.

        Returns:
            An upper bound (…), and twice its derivative in each variance (…, K).
        """
        raise NotImplementedError

    def _margin_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """As `_width_cost`, for correlated noise, from the variance of each ηₖ less the largest."""
        raise NotImplementedError

    def _typical_curvature(self, y: Tensor) -> float:
        return float(self._curvature())

    def _loss_and_slope(self, y: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """−ln p(y | η) of shape (…), and its gradient in η of shape (…, K)."""
        loss, pull_back = torch.func.vjp(lambda eta: -self.log_prob(y, eta), eta)[:2]
        return loss, pull_back(torch.ones_like(loss))[0]

    def _expected_loss(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        """For Gaussian η."""
        return self._loss_from_moments(y, mean, covariance)

    def _loss_from_moments(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        """For any η with these moments: the loss at the mean, plus (c/2) tr(covariance)."""
        value, gradient = self._loss_and_slope(y, mean)
        hessian = identity_like(covariance) * self._curvature().to(mean.device)
        value = value + (hessian * covariance).sum((-2, -1)) / 2
        return ExpectedLoss(value, gradient, hessian.expand_as(covariance))

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """The target's mean and variance (…, K) for Gaussian η (…, K)."""
        generator = torch.Generator(mean.device).manual_seed(0)
        draws = self.sample(gaussian_draws(mean, covariance), generator)
        return draws.mean(-1, keepdim=True), draws.var(-1, keepdim=True)

    def _added_variance(self, mean: Tensor, covariance: Tensor, more: Tensor) -> Tensor:
        """What `more` covariance of η adds to the target's variance (…, K)."""
        if self._is_one_choice:  # An outcome's probability fixes its variance.
            return torch.zeros_like(mean)
        return self._predictive(mean, covariance + more)[1] - self._predictive(mean, covariance)[1]

    def _quantile(self, shares: Tensor, mean: Tensor, covariance: Tensor, level: float) -> Tensor:
        """Of the target (rows, K), when η is a mixture of Gaussians (parts, rows, K).

        Where targets are classes, it is of each class's probability.
        """
        each = max(32, DRAWS // len(mean))
        normal = normal_draws(mean.shape[-1], each * len(mean)).view(len(mean), 1, each, -1)
        eta = gaussian_draws(mean, covariance, normal).transpose(1, 2).flatten(0, 1)
        weights = shares.repeat_interleave(each, 0).unsqueeze(-1) / each
        return quantiles.of_draws(weights, self._outcome(eta), level)

    def _outcome(self, eta: Tensor) -> Tensor:
        return self.sample(eta, torch.Generator(eta.device).manual_seed(0)).unsqueeze(-1)

    @property
    def _noise_level(self) -> TensorLike:
        """The noise's standard deviation, or 1 if there is none."""
        return 1.0

    def _noise_like(self, eta: Tensor) -> Tensor:
        return as_tensor(self._noise_level, "noise").to(eta)

    def _with_noise(self, noise: Tensor) -> Self:
        """The same likelihood with this noise, unchecked, if it has any."""
        return self

    def _guess(self, y: Tensor) -> Tensor:
        """A predictor to start from, given the target."""
        return torch.zeros_like(y)


def likelihood(*tensors: str) -> Callable[[L], L]:
    """Make a dataclass known by its name, and a pytree of the fields that hold tensors."""

    def register(kind: L) -> L:
        records.register(kind, tensors)
        LIKELIHOODS[kind.name] = kind
        return kind

    return register


def checked_likelihood(given: object) -> Likelihood:
    """A likelihood that has a distribution, from itself or from its name."""
    known = [name for name, kind in LIKELIHOODS.items() if kind.log_prob is not Likelihood.log_prob]
    if isinstance(given, str) and given in known:
        return LIKELIHOODS[given]()
    if isinstance(given, Likelihood) and type(given).log_prob is not Likelihood.log_prob:
        return given
    got = given.name if isinstance(given, Likelihood) else given
    raise ValueError(f"likelihood must be {', '.join(known[:-1])} or {known[-1]}; got {got!r:.80}")
