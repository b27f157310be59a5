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

_FURTHEST = 100.0  # in ln λ
_MOST_NODES = 2000  # on each side


def mix_scales(
    solve: Solver, df: Tensor, size: int, least_loss: Tensor, negligible: float, bound: bool
) -> Solution:
    """−ln E exp(−loss(λ)) by the trapezoid rule in ln λ, with a Q of its own at each node.

    An outlier has a second mode at a wide scale, beyond a valley. So nodes are added outwards
    until the rest could add only a `negligible` share to any task, even at its `least_loss`. What
    is left out can only raise the result. A `bound` has twice the nodes, and is raised by the
    difference that they make.
    """
    half, tolerance = df.reshape(()) / 2, negligible / 1000
    shape = half.detach().item()
    spacing = (0.4 if bound else 0.9) / math.sqrt(shape + size / 2)
    constant = math.log(spacing) + (half.log() - LOG_2_PI) / 2 - stirling_remainder(half)
    nodes: dict[int, tuple[Tensor, Solution]] = {}
    log_mass, is_complete = torch.full_like(least_loss, -math.inf), True
    for side in 1, -1:
        precision: Tensor | float = tolerance
        for node in itertools.count(min(side, 0), side):
            log_scale = node * spacing
            log_weight = constant - half * (math.expm1(log_scale) - log_scale)
            found = solve(math.exp(-log_scale / 2), precision)
            height = (log_weight - found.loss).detach()
            log_mass = log_mass.logaddexp(height)
            share = (height - log_mass).exp()
            if not (share < tolerance).all():
                nodes[node] = log_weight, found._replace(sensitivity=None)
            may_matter = log_weight.detach() - least_loss - log_mass > math.log(negligible)
            # Narrowing a prior raises a likelihood by at most λ^(size/2), which this outruns.
            if shape * math.expm1(log_scale) > size / 2:
                may_matter &= share > negligible
            if not may_matter.any():
                break
            if abs(log_scale) > _FURTHEST or abs(node) >= _MOST_NODES:
                is_complete = False
                break
            precision = (tolerance / share).clamp(max=1e-2)
    whole = mixed(*zip(*nodes.values(), strict=True))
    if not bound:
        return whole
    even = torch.stack([w - found.loss for node, (w, found) in nodes.items() if node % 2 == 0])
    error = (even.logsumexp(0) + math.log(2) + whole.loss).abs()
    return whole._replace(loss=whole.loss + error, exact=whole.exact and is_complete)
