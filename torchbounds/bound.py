"""What a bound is asked for, and the bound itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from torchbounds.numerics import records
from torchbounds.numerics.primitives import rounding, sum_up
from torchbounds.numerics.tensors import sum_features

Method = Literal["closed", "exact", "tight"]
SPEC_TENSORS = "curvature", "phi", "inputs", "rank", "examples"


@dataclass(frozen=True, eq=False)
class Bound:
    """A regret bound in nats.

    Attributes:
        value: The bound, of shape (…).
        kl: The part of it that pays for KL(Q‖P). The rest pays for Q's variance, and
            for moving its mean.
        phi: Q's standard deviation, which broadcasts against θ, or None if no φ describes Q.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> bound = tb.regret_bound(tb.Gaussian(1.0), [1.0], design)
        >>> round(bound.value.item(), 4)  # ½ + ½ ln 4
        1.1931
        >>> round(bound.phi.item(), 4)  # φ² = 1/(1 + 3)
        0.5
    """

    value: Tensor
    kl: Tensor
    phi: Tensor | None


records.register(Bound, ["value", "kl", "phi"])


def lower_of(first: Bound, second: Bound) -> Bound:
    """The better of two valid bounds in each row. A NaN in the second is kept."""
    better = first.value < second.value
    value = torch.where(better, first.value, second.value)
    return Bound(value, torch.where(better, first.kl, second.kl), None)


def mixed(log_weights: Tensor, parts: Bound, axis: int) -> Bound:
    """−ln Σ w exp(−bound), which is valid for the mixture of the priors along an axis."""
    terms = log_weights - parts.value
    value = -terms.logsumexp(axis)
    variance_costs = torch.where(parts.value < math.inf, parts.value - parts.kl, 0.0)
    kl = value - (terms.softmax(axis) * variance_costs).sum(axis)
    return Bound(value - value.detach().clamp(max=0), kl - kl.detach().clamp(max=0), parts.phi)


@dataclass(frozen=True, eq=False)
class BoundSpec:
    """All that a bound depends on besides the prior and θ.

    Tensors have as many axes as θ, and are float64 but for a φ as large as θ. Priors give values
    and KLs that keep θ's reduced axes, at size 1.
    """

    method: str
    features: int
    tasks: int  # 1 for a flat prior
    ball: bool
    curvature: Tensor  # the budget H under the ball, and otherwise each coordinate's h
    dtype: torch.dtype  # the precision that the caller will see
    phi: Tensor | None = None
    wants_phi: bool = True  # if not, a φ that would be as large as θ may be left out
    wants_kl: bool = True  # if not, a KL that would cost as much as the value may be NaN
    envelope: bool = False  # only the value's first derivatives will be taken
    only_kl: bool = False  # the KL is of one Q, so a mixture's parts may not each choose theirs
    point_masses: bool = True  # whether Q may have them
    repeated: bool = False  # many calls will follow, so a table pays however few the weights
    classes: int = 0  # K for a softmax whose prior gives every class the same scales
    by_class: tuple[str, ...] = ()  # for any other softmax, the hyperparameters that do not
    predictors: int = 1  # weight vectors on the last axis that share the inputs
    inputs: Tensor | None = None  # √c x, (…, T, n), when the inputs are known and can be used
    rank: Tensor | None = None  # the most directions that inputs in a ball can span, if it matters
    # With a `loss`, the bound goes by way of `priors/tight/`, and `inputs` are x itself.
    loss: str = ""  # the likelihood's name, if `tight` gains from the shape of its loss
    loss_classes: int = 0  # K, if that is a softmax
    examples: Tensor | None = None  # how many a classifier sees in all, if Q's mean may shrink

    def map(self, function: Callable[[Tensor], Tensor]) -> "BoundSpec":
        return self.using(**{name: function(value) for name, value in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in SPEC_TENSORS if (x := getattr(self, name)) is not None}

    def plain(self) -> "BoundSpec":
        """What a family is asked, which knows of the loss only its highest curvature."""
        return self.using(loss="", loss_classes=0, examples=None)

    def within_rank(self) -> "BoundSpec":
        """For a prior that is the same in every direction, only those that the inputs span."""
        return self if self.rank is None else self.using(features=self.rank, rank=None)

    def using(self, **changes: Any) -> "BoundSpec":
        return records.changed(self, **changes)

    def sum(self, terms: Tensor) -> Tensor:
        return sum_features(terms, self.features)

    def pooled(self, terms: Tensor) -> Tensor:
        """Each coordinate's term, or their mean where the ball makes them share one φ."""
        return terms.mean(-1, keepdim=True) if self.ball else terms

    @property
    def budget(self) -> Tensor:
        """H, such that one φ for all coordinates costs H φ²/2."""
        return self.curvature if self.ball else self.sum(self.curvature)

    @property
    def per_coordinate(self) -> Tensor:
        """Each coordinate's h, or its equal share of H. That share is valid only with one φ."""
        return self.curvature / self.features if self.ball else self.curvature

    def variance_cost(self, variance: Tensor) -> Tensor:
        """The first term of the bound, for a Q with these variances and independent features."""
        if self.ball:
            return self.curvature * ((1 + rounding(variance)) / 2) * variance.amax(-1, keepdim=True)
        return sum_up(self.curvature * variance, self.features) / 2

    def optimal(self, phi: Tensor) -> Tensor:
        """A φ that minimises the value, and so adds nothing to its first derivatives."""
        return phi.detach() if self.envelope else phi

    def at_width(self, kl: Tensor, phi: Tensor) -> Bound:
        """The bound for Q = N(θ, diag φ²)."""
        return Bound(kl + self.variance_cost(phi.square()), kl, phi)


records.register(BoundSpec, SPEC_TENSORS, features=records.Count, inputs=records.Carried)
