"""How a prior declares a hyperparameter. Validation, tuning, saving and the CLI all read this."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to, transforms


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    constraint: constraints.Constraint
    units: Literal["scale", "loc"] | None
    per_feature: bool
    start: float
    stacked: bool

    @property
    def is_matrix(self) -> bool:
        """Whether it has a row for each weight, and columns of its own."""
        return self.constraint.event_dim == 2

    def weights_shape(self, value: Tensor) -> torch.Size:
        """The part of its shape that broadcasts against θ."""
        return value.shape[self.stacked : value.ndim - self.is_matrix]


def hyperparameter(
    constraint: constraints.Constraint,
    *,
    units: Literal["scale", "loc"] | None = None,
    per_feature: bool = True,
    start: float = 1.0,
    stacked: bool = False,
    default: Any = dataclasses.MISSING,
) -> Any:
    """Declare a field of a `Prior` that holds a tensor which `tune` may move.

    Args:
        constraint: The values it may take, from `torch.distributions.constraints`.
        units: "scale" or "loc" for a spread or a position in θ's units, which tuning then starts
            from the data.
        per_feature: Whether it may differ between the features of one θ.
        start: Where tuning and the command line start a field that has no units.
        stacked: Whether its first axis lists levels or components. The other axes broadcast.
        default: None makes the field optional.

    Example:
        >>> from torch.distributions.constraints import positive
        >>> class Ridge(tb.Prior):
        ...     width: torch.Tensor = tb.hyperparameter(positive, units="scale")
        ...
        ...     def kl(self, theta, phi):
        ...         return tb.Gaussian(self.width).kl(theta, phi)
        >>> Ridge(width=2.0).width.item()
        2.0
    """
    declaration = Declaration(constraint, units, per_feature, start, stacked)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


class _Probability(constraints.Constraint):
    words = "strictly between 0 and 1"

    def check(self, value: Tensor) -> Tensor:
        return (value > 0) & (value < 1)


class _Shares(constraints.Constraint):
    words = "positive, and sum to 1"

    def check(self, value: Tensor) -> Tensor:
        return (value > 0) & ((value.sum(0, dtype=torch.float64) - 1).abs() < 1e-6)


class _Normalize(transforms.Transform):
    """The softmax over the first axis, which lists the components."""

    domain = constraints.real
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(0)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


matrix = constraints.independent(constraints.real, 2)
probability = _Probability()
shares = _Shares()
transform_to.register(_Probability, lambda _: transforms.SigmoidTransform())
transform_to.register(_Shares, lambda _: _Normalize())
