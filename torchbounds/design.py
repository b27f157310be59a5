"""What is known of the inputs and the loss, and the curvature that it implies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.likelihoods import Likelihood
from torchbounds.numerics import records
from torchbounds.numerics.tensors import (
    TensorLike,
    as_tensor,
    broadcast_shape,
    checked,
    everywhere,
    is_transforming,
    number_in,
    widened,
)


@dataclass(frozen=True, eq=False)
class Design:
    """What a bound may assume of the T inputs x and of the likelihood, whose curvature is c.

    Build one with `ball`, `standardized` or `from_inputs`. The horizon broadcasts against θ, so
    it is a number, (B, 1) for each row, or (K, 1) for each task.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear(), radius=2.0)
        >>> bound = tb.regret_bound(tb.Gaussian(1.0), [0.0], design)
        >>> round(bound.value.item(), 4)  # ½ ln(1 + 3 × 2²)
        1.2825
    """

    kind: Literal["ball", "standardized", "inputs"]
    horizon: Tensor
    likelihood: Likelihood
    radius: Tensor | None = None
    inputs: Tensor | None = None
    files: tuple[Path, ...] = ()  # that hold the inputs, and so must never be overwritten

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(
                "likelihood must be Linear(), Logistic(), Softmax(), Poisson() or Smooth(c); "
                f"got {self.likelihood!r}"
            )
        for name, value in self._row_values().items():
            if value.ndim and value.shape[-1] != 1:
                raise ValueError(
                    f"{name} broadcasts against θ and cannot differ between features, so its last "
                    f"axis must be 1; got shape {tuple(value.shape)}. For one value a row or a "
                    f"task, pass shape {(*value.shape, 1)}"
                )

    @classmethod
    def ball(
        cls, horizon: TensorLike, likelihood: Likelihood, radius: TensorLike = 1.0
    ) -> "Design":
        """At most T inputs, with ‖x‖ ≤ radius. Q's variance costs (T c radius²/2) maxᵢ φᵢ²."""
        radius = checked(radius, "radius", constraints.nonnegative)
        return cls("ball", checked(horizon, "horizon", constraints.nonnegative), likelihood, radius)

    @classmethod
    def standardized(cls, horizon: TensorLike, likelihood: Likelihood) -> "Design":
        """T inputs, where each feature's mean square is at most 1. Q costs (T c/2) Σᵢ φᵢ²."""
        return cls("standardized", checked(horizon, "horizon", constraints.nonnegative), likelihood)

    @classmethod
    def from_inputs(cls, x: TensorLike, likelihood: Likelihood) -> "Design":
        """The inputs are the rows of x, (…, T, n). Q's variance costs (c/2) Σᵢ (XᵀX)ᵢᵢ φᵢ².

        Leading axes give each row of θ, or each task, its own inputs. Pad with rows of zeros.
        For a logistic, softmax or Poisson loss, `tight` uses its curvature at θ in place of c.
        """
        inputs = as_tensor(x, "x")
        if not everywhere(inputs.sum().isfinite()):  # The full check takes many passes.
            inputs = checked(inputs, "x", constraints.real)
        if inputs.ndim < 2:
            raise ValueError(f"x must have shape (…, T, n); got {tuple(inputs.shape)}")
        horizon = torch.tensor(inputs.shape[-2], dtype=torch.float64)
        files = (Path(x.filename),) if isinstance(x, np.memmap) and x.filename else ()
        return cls("inputs", horizon, likelihood, inputs=inputs, files=files)

    def _row_values(self) -> dict[str, Tensor]:
        values = {"horizon": self.horizon}
        if self.likelihood._is_smooth or self.inputs is None:
            values["noise or curvature"] = self.likelihood._curvature()
        return values if self.radius is None else values | {"radius": self.radius}


records.register(Design, ["horizon", "likelihood", "radius", "inputs"])


def curvature_of(design: Design, features: int, device: torch.device) -> Tensor | float:
    """The ball's budget H for one task or class, or else each coordinate's hᵢ = c (XᵀX)ᵢᵢ."""
    likelihood = design.likelihood
    horizon, c, *radius = _factors(design, device)
    predictors, extras = likelihood._layout
    width, left_over = (features - extras) // predictors, (features - extras) % predictors
    if left_over or width < 1:
        raise ValueError(
            f"θ has {features} weights, which is not {predictors} equal predictors "
            f"followed by {extras} extras"
        )
    if design.kind == "ball":
        reach = radius[0] * radius[0]
        return horizon * c * (predictors * reach + extras if predictors + extras > 1 else reach)
    if design.inputs is None:
        return horizon * c
    _require_width(design.inputs, width)
    energy = widened(design.inputs, device).square().sum(-2)
    energy = torch.cat([energy] * predictors + [horizon.expand(*energy.shape[:-1], extras)], -1)
    return c * (energy.unsqueeze(-2) if likelihood._has_classes else energy)


def examples_in(design: Design, features: int, device: torch.device) -> Tensor:
    """How many of the known inputs are not padding, in a shape that broadcasts against θ."""
    assert design.inputs is not None
    _require_width(design.inputs, features)
    inputs = design.inputs.detach()
    is_real = (inputs.amax(-1) != 0) | (inputs.amin(-1) != 0)
    counts = widened(is_real.sum(-1, keepdim=True).double(), device)
    return counts.unsqueeze(-1) if design.likelihood._has_classes else counts


def _require_width(inputs: Tensor, width: int) -> None:
    if inputs.shape[-1] != width:
        raise ValueError(f"x has {inputs.shape[-1]} features, but θ has {width} for each predictor")


def _factors(design: Design, device: torch.device) -> list[Any]:
    """The horizon, c and any radius: as floats if they are constants, and otherwise as tensors."""
    values = design._row_values()
    if design.inputs is None and not is_transforming():
        numbers = [number_in(value) for value in values.values()]
        if None not in numbers:
            return numbers
    broadcast_shape({name: value.shape for name, value in values.items()})
    if design.likelihood._has_classes and any(
        value.ndim > 1 and value.shape[-2] != 1 for value in values.values()
    ):
        raise ValueError(
            "every class of a softmax sees every input, so the horizon and radius cannot differ "
            "between classes; for one value a row of θ (B, K, n), pass shape (B, 1, 1)"
        )
    # A few numbers on the host are cheaper to combine there, and to send once.
    on_host = design.inputs is None and all(value.device.type == "cpu" for value in values.values())
    return [
        widened(value, design.horizon.device if on_host else device) for value in values.values()
    ]
