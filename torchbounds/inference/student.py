"""A Student-t prior as a mixture of Gaussians, whose precision is scaled by λ ~ Gamma(ν/2, ν/2)."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.inference.records import Belief, Slopes, Solution, leading
from torchbounds.numerics.special import LOG_2_PI, stirling_remainder

Solver = Callable[[float, Tensor | float], Solution]
_FURTHEST = 50.0  # in ln λ
_MOST_NODES = 2000  # on each side


def mix_scales(solve: Solver, df: float, size: int, negligible: float, bound: bool) -> Solution:
    """−ln E exp(−loss(λ)) by the trapezoid rule in ln λ, with a Q of its own at each node.

    Nodes are added outwards until each task's gain is `negligible`, so an outlier is followed as
    far as it goes; what is left out can only raise the result. A `bound` has twice the nodes, and
    is raised by the difference that they make.
    """
    half = df / 2
    spacing = (0.4 if bound else 0.9) * math.sqrt(2 / (df + size))
    tolerance = negligible / 1000
    shape = torch.tensor(half, dtype=torch.float64, device="cpu")
    constant = (
        math.log(spacing) + (math.log(half) - LOG_2_PI) / 2 - stirling_remainder(shape).item()
    )
    in_shape = math.log(half) - shape.digamma().item()
    total = _Total()
    for side in 1, -1:
        precise: Tensor | float = tolerance
        last = total.first
        for node in itertools.islice(itertools.count(min(side, 0), side), _MOST_NODES):
            log_scale = node * spacing
            gap = math.expm1(log_scale) - log_scale
            found = solve(math.exp(-log_scale / 2), precise)
            height = constant - half * gap - found.loss
            share = total.add(node, height, found, half * (gap - in_shape))
            rising = height > last if last is not None else share > 0
            if abs(log_scale) > _FURTHEST or not bool(((share > negligible) | rising).any()):
                break
            last, precise = height, (tolerance / share).clamp(max=1e-2)
    assert total.mass is not None
    assert total.even is not None
    allowance = (total.even + math.log(2) - total.mass).abs() if bound else 0.0
    return Solution(allowance - total.mass, total.slopes, tuple(total.beliefs))


class _Total:
    """The mixture so far, in logarithms. Gradients are averaged as they come, to save memory."""

    def __init__(self) -> None:
        self.first: Tensor | None = None
        self.mass: Tensor | None = None
        self.even: Tensor | None = None
        self.slopes: Slopes | None = None
        self.beliefs: list[Belief] = []

    def add(self, node: int, height: Tensor, found: Solution, in_df: float) -> Tensor:
        """Take in a node, and return its share of each task's mass."""
        if self.mass is None or self.even is None:
            self.first = self.mass = self.even = height
        else:
            self.mass = self.mass.logaddexp(height)
            self.even = self.even if node % 2 else self.even.logaddexp(height)
        share = (height - self.mass).exp()
        self.beliefs += [belief._replace(log_weight=height) for belief in found.beliefs]
        if found.slopes is not None:
            new = found.slopes._replace(df=found.slopes.df + in_df)
            pairs = zip(self.slopes or new, new, strict=True)
            self.slopes = Slopes(*(a.lerp(b.nan_to_num(), leading(share, a)) for a, b in pairs))
        return share
