"""A Student-t prior as a mixture of Gaussians, whose precision is scaled by λ ~ Gamma(ν/2, ν/2)."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.inference.solution import Solution, mixed
from torchbounds.numerics.special import LOG_2_PI, stirling_remainder

Solver = Callable[[float, Tensor | float], Solution]
"""Maps a stretch of the prior's scale and a tolerance to the solution."""

_FURTHEST = 50.0  # in ln λ
_MOST_NODES = 2000  # on each side


def mix_scales(solve: Solver, df: Tensor, size: int, negligible: float, bound: bool) -> Solution:
    """−ln E exp(−loss(λ)) by the trapezoid rule in ln λ, with a Q of its own at each node.

    Nodes are added outwards until each task's gain is `negligible`, so an outlier is followed as
    far as it goes; what is left out can only raise the result. A `bound` has twice the nodes, and
    is raised by the difference that they make.
    """
    half, tolerance = df.reshape(()) / 2, negligible / 1000
    spacing = (0.4 if bound else 0.9) * math.sqrt(2 / (df.detach().item() + size))
    constant = math.log(spacing) + (half.log() - LOG_2_PI) / 2 - stirling_remainder(half)
    nodes: dict[int, tuple[Tensor, Solution]] = {}
    mass = first = None
    for side in 1, -1:
        precise: Tensor | float = tolerance
        last = first
        for node in itertools.islice(itertools.count(min(side, 0), side), _MOST_NODES):
            log_scale = node * spacing
            log_weight = constant - half * (math.expm1(log_scale) - log_scale)
            found = solve(math.exp(-log_scale / 2), precise)
            nodes[node] = log_weight, found._replace(sensitivity=None)
            height = (log_weight - found.loss).detach()
            mass, first = (height, height) if mass is None else (mass.logaddexp(height), first)
            share = (height - mass).exp()
            rising = height > last if last is not None else share > 0
            if abs(log_scale) > _FURTHEST or not ((share > negligible) | rising).any():
                break
            last, precise = height, (tolerance / share).clamp(max=1e-2)
    whole = mixed(*zip(*nodes.values(), strict=True))
    if not bound:
        return whole
    even = torch.stack([w - found.loss for node, (w, found) in nodes.items() if node % 2 == 0])
    return whole._replace(loss=whole.loss + (even.logsumexp(0) + math.log(2) + whole.loss).abs())
