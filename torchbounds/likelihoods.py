"""Likelihoods, described by what a bound needs of them: the curvature of their log-loss."""

import numbers
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.numerics import records
from torchbounds.numerics.tensors import TensorLike, as_tensor, checked, in_float64

_QUARTER, _HALF = (torch.tensor(c, dtype=torch.float64, device="cpu") for c in (0.25, 0.5))


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A log-loss whose second derivative in its linear predictors has a known ceiling."""

    name: ClassVar[str]

    def _curvature(self) -> Tensor:
        """That ceiling, c, in float64."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Linear(Likelihood):
    """Linear regression, y ~ N(θ·x, noise²), with c = 1/noise².

    `noise` is a standard deviation. Like the horizon, it may differ between rows or tasks.
    """

    name = "linear"
    noise: TensorLike = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise", checked(self.noise, "noise", constraints.positive))

    def _curvature(self) -> Tensor:
        return in_float64(as_tensor(self.noise, "noise")) ** -2


@dataclass(frozen=True)
class Logistic(Likelihood):
    """Logistic regression, P(y = 1) = sigmoid(θ·x), with c = 1/4."""

    name = "logistic"

    def _curvature(self) -> Tensor:
        return _QUARTER


@dataclass(frozen=True)
class Softmax(Likelihood):
    """Multi-class regression, P(y = k) ∝ exp(θₖ·x), with c = 1/2.

    θ has shape (…, K, n). A flat prior covers all K·n weights as one vector.
    """

    name = "softmax"

    def _curvature(self) -> Tensor:
        return _HALF


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Poisson regression, y ~ Poisson(exp(θ·x)). For `fit` only: its curvature is unbounded."""

    name = "poisson"

    def _curvature(self) -> Tensor:
        raise ValueError(
            "the Poisson log-loss has unbounded curvature, so no regret bound holds for it; "
            "use fit and certify, which read the rows themselves"
        )


@dataclass(frozen=True, eq=False)
class Smooth(Likelihood):
    """Any log-loss whose Hessian in its predictors and extras has norm at most `curvature`.

    θ is one flat vector: each of the `predictors` weight vectors in turn, then the `extras`,
    which are parameters that multiply no input.
    """

    name = "smooth"
    curvature: TensorLike
    predictors: int = 1
    extras: int = 0

    def __post_init__(self) -> None:
        curvature = checked(self.curvature, "curvature", constraints.nonnegative)
        object.__setattr__(self, "curvature", curvature)
        for name, count, least in ("predictors", self.predictors, 1), ("extras", self.extras, 0):
            if not isinstance(count, numbers.Integral) or count < least:
                raise ValueError(f"{name} must be a whole number, {least} or more; got {count!r}")

    def _curvature(self) -> Tensor:
        return in_float64(as_tensor(self.curvature, "curvature"))


records.register(Linear, ["noise"])
records.register(Smooth, ["curvature"])
for _kind in Logistic, Softmax, Poisson:
    records.register(_kind, [])
