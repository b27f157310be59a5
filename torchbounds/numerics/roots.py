"""Batched root finding by Newton's method inside a bracket, with implicit derivatives."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.numerics.primitives import is_narrow, iterate, surrogate
from torchbounds.numerics.tensors import needs_derivatives

Equation = Callable[..., tuple[Tensor, Tensor]]
"""Maps (x, *arguments) to a residual that rises through zero, and its slope in x."""

_MAX_STEPS = 100
_LAST_STEPS = 1e-9, 1e-5  # After a step this small, Newton's or Halley's error is mere rounding.
_LAST_NARROW_STEPS = 1e-3, 2e-2  # likewise, for sums of float32 terms
_EQUATIONS: dict[str, Equation] = {}


def equation(function: Equation) -> Equation:
    """Register a module-level equation, so that torch.compile sees its solution as one operator."""
    _EQUATIONS[_name(function)] = function
    return function


def _name(function: Equation) -> str:
    return f"{function.__module__}.{function.__name__}"


def find_root(
    function: Equation,
    start: Tensor,
    low: Tensor,
    high: Tensor,
    *arguments: Tensor,
    relative: bool = False,
    cubic: bool = False,
    rough: bool = False,
) -> Tensor:
    """The root in [low, high], twice differentiable in the arguments, and once in a kernel.

    `start` has the shape of the result. The tolerance is absolute, so x should be a logarithm
    or have a natural unit of 1, unless it is positive and the tolerance `relative`. A function
    that gives a `halley_slope` converges at a `cubic` rate, and so may stop after a longer step.
    Where x and the equation are of order 1, a `rough` search on float32 weights is all float32.
    """
    inputs = [tensor.detach() for tensor in (start, low, high, *arguments)]
    if torch.compiler.is_compiling() and not start.is_meta:
        root = _search_operator(_name(function), inputs, relative, cubic)
    else:
        root = _search(function, inputs, relative, cubic, rough)
    # Each step with the slope frozen makes one more order of derivative right.
    for _ in range(2 * needs_derivatives(*arguments) if isinstance(root, Tensor) else 1):
        residual, slope = function(root, *arguments)
        frozen = torch.where(slope > 0, slope.detach(), math.inf)
        root = surrogate(root, root - residual / frozen)
    return root


def halley_slope(residual: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """The slope that makes Newton's step Halley's. At the root it is the true one."""
    return (slope - residual * curvature / (2 * slope)).maximum(slope / 2)


def _search(
    function: Equation, inputs: list[Tensor], relative: bool, cubic: bool, rough: bool = False
) -> Tensor:
    start, low, high, *arguments = inputs
    narrow = any(map(is_narrow, arguments))
    small = (_LAST_NARROW_STEPS if narrow else _LAST_STEPS)[cubic]
    closest = 1e-6 if narrow else 1e-9  # where halving the bracket ends

    def step(x: Tensor, low: Tensor, high: Tensor, earlier: Tensor, last: Tensor) -> list[Tensor]:
        residual, slope = function(x, *arguments)
        low, high = torch.where(residual < 0, x, low), torch.where(residual > 0, x, high)
        newton = x - residual / slope
        per_unit = 1 / x if relative else 1.0
        length, middle = (newton - x).abs() * per_unit, _middle(low, high, relative)
        # Steps must keep shrinking, or Newton could cycle between the ends of the bracket.
        trusted = (newton >= low) & (newton <= high) & (length <= earlier / 2) & (length > small)
        # Far down an exponential tail, Halley's step is short too.
        arrived = (length <= small) & (residual.abs() <= 0.5)
        following = torch.where(trusted | arrived, newton, middle)
        moved = (following - x).abs() * per_unit
        done = arrived | ~(moved > closest) | residual.isnan()
        return [following, low, high, last, moved, done]

    unlimited = torch.full_like(start, math.inf)
    return iterate(start, [low, high, unlimited, unlimited], step, _MAX_STEPS, rough)[0]


def _middle(low: Tensor, high: Tensor, relative: bool) -> Tensor:
    return (low * high).sqrt() if relative else (low + high) / 2


@torch.library.custom_op("torchbounds::find_root", mutates_args=())
def _search_operator(name: str, inputs: list[Tensor], relative: bool, cubic: bool) -> Tensor:
    return _search(_EQUATIONS[name], inputs, relative, cubic).contiguous()


@_search_operator.register_fake
def _search_shape(name: str, inputs: list[Tensor], relative: bool, cubic: bool) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)
