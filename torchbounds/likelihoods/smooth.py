"""A log-loss that is known only by its curvature."""

import numbers
from dataclasses import dataclass

from torch import Tensor
from torch.distributions import constraints

from torchbounds.likelihoods.base import Likelihood, likelihood
from torchbounds.numerics.tensors import TensorLike, as_tensor, checked, in_float64


@likelihood("curvature")
@dataclass(frozen=True, eq=False)
class Smooth(Likelihood):
    """Any log-loss whose Hessian in its predictors and extras has norm at most `curvature`.

    θ is one flat vector: each of the `predictors` weight vectors in turn, then the `extras`,
    which are parameters that multiply no input.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Smooth(curvature=2.0))
        >>> bound = tb.regret_bound(tb.Gaussian(1.0), [0.0], design)
        >>> round(bound.value.item(), 4)  # ½ ln(1 + 3 × 2)
        0.973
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

    @property
    def _layout(self) -> tuple[int, int]:
        return self.predictors, self.extras

    def _curvature(self) -> Tensor:
        return in_float64(as_tensor(self.curvature, "curvature"))
