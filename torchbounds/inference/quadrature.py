"""The marginal likelihood of logistic, Poisson and softmax tasks, by numerical integration.

The variational bound is loose for short tasks, and the more so the wider the prior. Minimising it
would give spreads and effects that are too small, so a fit ends by minimising this estimate.
It can err either way, so it is never reported as a bound.

Each task's likelihood is first approximated by a Gaussian, its "site". The nodes are placed on
prior × site, and follow the prior while the sites are held still. The estimate is then a smooth
function of the prior, and autograd gives its exact gradient.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.nesting import Forest, Level, Sites
from torchbounds.inference.rows import Rows
from torchbounds.numerics.algebra import add_up, identity_like, inverse_root, normal_draws

MOST_AXES = 32  # at one level. With more, a few draws are less accurate than the bound.
_LEAST_INFORMATION = 1e-10  # A direction that the rows see less than this is not integrated over.
_SETTLED = 2e-5  # nats a task, between one rule and the next
_MOST_WORK = 2**23  # rows × nodes in one batch, beyond which no finer rule is tried
_FINEST_GAUSS_HERMITE = 40  # nodes on one axis
_EVEN_REACH = 14.0  # standard deviations that an evenly spaced rule covers on each side
# Ever finer rules, as the nodes on each axis, by the number of axes over all levels.
_GRIDS = {
    0: (1,),
    1: (5, 9, 17, 33, 81, 161, 321, 641),
    2: (5, 7, 11, 17, 27, 39),
    3: (4, 6, 8, 11),
}
MOST_GRID_AXES = max(_GRIDS)
_DRAWS, _NESTED_DRAWS = 128, 512  # for a task, where there are too many axes for a grid


class Rule(NamedTuple):
    """E f(z) ≈ Σ exp(log_weights) f(nodes), for z ~ N(0, I)."""

    nodes: Tensor  # (N, axes)
    log_weights: Tensor  # (N,)


class Proposal(NamedTuple):
    """What is held still while the prior moves."""

    sites: Sites  # about w = 0
    directions: list[Tensor]  # for each level (D, axes), the combinations of z that the rows see
    rules: list[Rule]  # for each level


@torch.no_grad()
def propose(
    data: Rows, forest: Forest, loc: Tensor, factors: Tensor, sites: Sites, levels: list[Level]
) -> Proposal | None:
    """The coarsest rule that a finer one confirms, or None if too many weights vary.

    `sites` and `levels` are from the variational solution under this prior.
    """
    directions = []
    for level, factor in zip(levels, factors, strict=True):
        seen = factor.T @ level.sites.precision.mean(0) @ factor
        values, vectors = torch.linalg.eigh(seen.nan_to_num(0.0, 0.0, 0.0))
        directions.append(vectors[:, values > _LEAST_INFORMATION * values.max().clamp(min=1)])
    axes = [part.shape[1] for part in directions]
    if max(axes) > MOST_AXES:
        return None
    proposals = [
        Proposal(sites, directions, [Rule(*(x.to(loc.device) for x in rule)) for rule in rules])
        for rules in _ever_finer(axes, _MOST_WORK // max(data.y.numel(), 1))
    ]
    chosen, loss = proposals[0], None
    for finer in proposals[1:]:
        loss = log_loss(data, forest, loc, factors, chosen) if loss is None else loss
        finer_loss = log_loss(data, forest, loc, factors, finer)
        if (finer_loss - loss).abs().sum() < _SETTLED * data.tasks:
            break
        chosen, loss = finer, finer_loss
    return chosen


def log_loss(
    data: Rows, forest: Forest, loc: Tensor, factors: Tensor, proposal: Proposal
) -> Tensor:
    """−ln p(y | X) of each group, (G,), for w = loc + Σ over levels of factor · z.

    With nested tasks, each level's rule is laid out at every node of the level above.
    """
    factors_seen = [x @ y for x, y in zip(factors, proposal.directions, strict=True)]
    precision, shift = proposal.sites
    conditionals = _conditionals(Sites(precision, shift - precision @ loc), factors_seen, forest)
    offsets, log_weights = loc.new_zeros(1, 1, len(loc)), []
    for level, (mean, gain, root, half_log_det) in enumerate(conditionals):
        rule = proposal.rules[level]
        z = mean[:, None, None] + (rule.nodes @ _reflected(root)).unsqueeze(1)
        if level:
            offsets = offsets[forest.parents[level - 1]]
            z = z - (offsets @ gain.mT).unsqueeze(2)
        density_ratio = (rule.nodes.square().sum(-1) - z.square().sum(-1)) / 2
        log_weights.append(rule.log_weights + density_ratio - half_log_det[:, None, None])
        offsets = (offsets.unsqueeze(2) + z @ factors_seen[level].T).flatten(1, 2)
    log_mass = -data.loss_at(loc + offsets)
    for level in reversed(range(len(factors))):
        log_mass = (log_weights[level] + log_mass.view_as(log_weights[level])).logsumexp(-1)
        if level:
            log_mass = add_up(log_mass, forest.parents[level - 1], forest.sizes[level - 1])
    return -log_mass[:, 0]


def _conditionals(
    sites: Sites, factors: list[Tensor], forest: Forest
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Under prior × sites, z is N(mean − gain · v, rootᵀ root) given its parent's offset v.

    Returns each level's mean, gain, root and −ln det root, outermost first.
    """
    (precision, shift), found = sites, []
    for level in reversed(range(len(factors))):
        pulled = precision @ factors[level]
        seen = pulled.mT @ factors[level]
        root, half_log_det = inverse_root(seen + identity_like(seen))
        covariance = root.mT @ root
        mean, gain = covariance @ (shift @ factors[level]).unsqueeze(-1), covariance @ pulled.mT
        found.append((mean[..., 0], gain, root, half_log_det))
        if level:
            sent = precision - pulled @ gain, shift - (pulled @ mean)[..., 0]
            parents, count = forest.parents[level - 1], forest.sizes[level - 1]
            precision, shift = (add_up(part, parents, count) for part in sent)
    return found[::-1]


def _reflected(root: Tensor) -> Tensor:
    """Each task mirrors the nodes its own way, so that the errors of draws cancel over tasks."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (*root.shape[:2], 1), generator=generator, device="cpu") * 2 - 1
    return root * signs.to(root.device)


def _ever_finer(axes: list[int], most_nodes: int) -> Iterator[list[Rule]]:
    """Choices of a rule for each level, which has so many axes."""
    if sum(axes) in _GRIDS:
        for rung, count in enumerate(_GRIDS[sum(axes)]):
            if not rung or count ** sum(axes) <= most_nodes:
                yield [_grid(own, count) for own in axes]
        return
    levels = sum(own > 0 for own in axes)
    each = _DRAWS if levels == 1 else round(_NESTED_DRAWS ** (1 / levels))
    yield [
        _grid(own, max(2, int(each ** (1 / max(own, 1))))) if own < 3 else _draws(own, each)
        for own in axes
    ]


@functools.lru_cache(64)
def _grid(axes: int, count: int) -> Rule:
    """Gauss–Hermite's rule on each axis. A very fine rule is evenly spaced instead."""
    if count <= _FINEST_GAUSS_HERMITE:
        points, weights = np.polynomial.hermite_e.hermegauss(count)
    else:
        points = np.linspace(-_EVEN_REACH, _EVEN_REACH, count)
        weights = np.exp(-(points**2) / 2)
    picks = np.indices((count,) * axes).reshape(axes, count**axes).T
    log_weights = np.log(weights / weights.sum())[picks].sum(1)
    with torch.inference_mode(False):
        return Rule(torch.from_numpy(points[picks]), torch.from_numpy(log_weights))


@functools.lru_cache(64)
def _draws(axes: int, count: int) -> Rule:
    """Quasi-random draws in opposite pairs, widened because a posterior has heavier tails."""
    with torch.inference_mode(False):
        half = normal_draws(axes, max(count // 2, 1))
        if len(half) >= 2 * axes:  # Give them exactly the covariance I.
            half = half @ inverse_root(half.T @ half / len(half))[0].T
        widening = math.sqrt(1 + 0.5 / math.sqrt(axes))
        nodes = widening * torch.cat([half, -half])
        return Rule(nodes, (nodes.square().sum(-1) * (widening**-2 - 1) / 2).log_softmax(0))
